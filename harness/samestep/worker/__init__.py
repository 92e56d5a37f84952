"""Runs inside a stack. Imports only the standard library, the records, the virtual devices and the stack itself."""
