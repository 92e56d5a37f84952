"""Replacing the models that a process loads by tiny ones of the same architecture."""
