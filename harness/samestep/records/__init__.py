"""Plain data that the controller and the stacks exchange. Standard library only."""
