"""Reasons not to run a job that are no fault of the libraries under test."""

import contextlib
from collections.abc import Callable, Iterator

#: Each is told of a fault of samestep's at once, since the program might catch the error and go on.
listeners: list[Callable[[BaseException], None]] = []


class Unsupported(Exception):
    """This stack has no way to run the job. The case is skipped."""


class Misconfigured(Exception):
    """The job's own settings are wrong. The case is an error, and the call a wrong one."""


class CannotShrink(Exception):
    """samestep could not make a working tiny model. The case is an error, which blames no library."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(f"samestep cannot make a tiny {model} that trains in plain torch ({reason})")


@contextlib.contextmanager
def own_work(what: str, passing: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    """Mark code that runs none of the program's. What goes wrong in it must not pass for a crash of the program."""
    try:
        yield
    except passing:
        raise
    except Exception as error:
        is_worded = isinstance(error, Unsupported | Misconfigured)
        fault = error if is_worded else Unsupported(f"samestep failed to {what}: {type(error).__name__}: {error}")
        for listener in listeners:
            listener(fault)
        raise fault from error.__cause__ if is_worded else error
