"""Finding the settings of a script that keep an event out of reach."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from typing import Any

from samestep.worker.hooks import around

_COUNTS_STEPS = re.compile(
    r"(?i)(eval|val|save|ckpt|checkpoint)\w*_(interval|every|freq|steps)\w*|((max|num|n|total)_(train_)?)?(steps|iters|iterations|epochs)"
)
_options: dict[str, object] = {}


def watch_options() -> None:
    def parse(original: Callable[..., Any], parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = original(parser, *args, **kwargs)
        named = (action for action in parser._actions if action.option_strings)
        _options.update({action.option_strings[-1]: getattr(parsed[0], action.dest, None) for action in named})
        return parsed

    around(argparse.ArgumentParser, "parse_known_args", parse)


def distant_settings(steps: int, epochs: int) -> str:
    """The options, or else the script's variables, that count more steps or epochs than the run has taken."""
    for settings in (_options, vars(sys.modules["__main__"])):
        counts = {n: v for n, v in settings.items() if _COUNTS_STEPS.fullmatch(n.lstrip("-").replace("-", "_"))}
        distant = (f"{n} ({v})" for n, v in counts.items() if type(v) is int and v > (epochs if "poch" in n else steps))
        if text := ", ".join(distant):
            return text
    return ""
