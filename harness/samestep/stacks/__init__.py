"""The Python environments under test."""
