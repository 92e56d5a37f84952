"""Wrapping functions of torch and the libraries, so as to see them being called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a function or method by `wrapper`, which is given the original and then its arguments."""
    original = getattr(owner, name, None)
    if original is None:
        return  # this release does not have it

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def after(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """Call `action` with the instance each time that a method has returned."""

    def call_and_act(original: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(instance, *args, **kwargs)
        action(instance)
        return result

    around(owner, name, call_and_act)
