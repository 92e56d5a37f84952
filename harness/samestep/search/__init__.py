"""Searching across versions: which release, day or commit changed the outcome."""
