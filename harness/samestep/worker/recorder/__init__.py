"""Observing a run without changing its numbers. The same code runs on virtual and on real devices."""
