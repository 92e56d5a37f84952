"""The errors that end a command with a message instead of a traceback."""

from __future__ import annotations

from samestep.credentials import hide


class SamestepError(Exception):
    """An error whose text is meant for the user. The command ends with its `exit_status`."""

    exit_status: int

    def __init__(self, message: object) -> None:
        super().__init__(hide(str(message)))


class UsageError(SamestepError):
    """The call or the scenario is wrong."""

    exit_status = 2


class CannotRun(SamestepError):
    """The call is right, but this machine could not carry it out."""

    exit_status = 3


class NoSuitablePython(SamestepError):
    """A stack needs a Python that this machine lacks. Unlike `CannotRun`, it ends the run, so that it is said once."""

    exit_status = 3


class Misconfigured(CannotRun):
    """A case's own settings are wrong, in a way that showed only when it was started."""
