"""The errors that end a command with a message instead of a traceback."""

from __future__ import annotations


class SamestepError(Exception):
    exit_status: int


class UsageError(SamestepError):
    """A wrong call or scenario."""

    exit_status = 2


class CannotRun(SamestepError):
    """The call is right, but this machine could not carry it out."""

    exit_status = 3
