"""Reasons not to run a job that are no fault of the libraries under test."""


class Unsupported(Exception):
    """This stack has no way to run the job. The case is skipped."""


class Misconfigured(Exception):
    """The job's own settings are wrong. The case is an error, and the call a wrong one."""


class CannotShrink(Exception):
    """samestep could not make a working tiny model. The case is an error, which blames no library."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"samestep cannot make a tiny {model} that trains in plain torch ({reason})")
