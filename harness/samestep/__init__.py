"""Multi-GPU regression tests without a GPU. Stacks import this package too, so it imports nothing."""
