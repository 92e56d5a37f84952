"""Watching a process train, through torch's own hooks. The same code runs on virtual and on real devices."""
