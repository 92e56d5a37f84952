"""What cannot be emulated is refused by name, with what to change."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


class Refused(NotImplementedError):
    """Virtual devices cannot run what the program asked for, which is no fault of the program."""


def sentence(what: str, instead: str) -> str:
    return f"{what} cannot run on samestep's virtual GPUs. {instead}"


def refuse(what: str, instead: str) -> Callable[..., NoReturn]:
    """Return a function that raises an error which names `what` and gives the advice in `instead`."""

    def refused(*args: Any, **kwargs: Any) -> NoReturn:
        raise Refused(sentence(what, instead))

    return refused


def refused_class(what: str, instead: str) -> type:
    """Return a class that can be imported and derived from, and that refuses to be called or applied."""
    refused = staticmethod(refuse(what, instead))
    return type("Refused", (), {"__new__": refused, "apply": refused})
