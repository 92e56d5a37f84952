"""Checks: pure functions from what the ranks observed to findings."""
