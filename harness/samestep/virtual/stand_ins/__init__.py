"""What libraries get in place of their compiled GPU code."""
