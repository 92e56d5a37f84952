"""What cannot be emulated is refused by name, with what to change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


class Refused(NotImplementedError):
    """Virtual devices cannot run what the program asked for, which is no fault of the program."""


def refuse(what: str, instead: str) -> Callable[..., NoReturn]:
    """Return a function that raises an error which names `what` and gives the advice in `instead`."""

    def refused(*args: Any, **kwargs: Any) -> NoReturn:
        raise Refused(f"{what} cannot run on samestep's virtual GPUs. {instead}")

    return refused
