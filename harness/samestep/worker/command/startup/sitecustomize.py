"""Python imports this at start-up in every process of a command, for which samestep puts this folder on PYTHONPATH."""

import importlib
import sys
from pathlib import Path


def _start() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    if sys.version_info >= (3, 10):  # noqa: UP036 - a program may start any Python
        importlib.import_module("samestep.worker.command.attach").attach()

    # This file hides any sitecustomize of the environment's own.
    itself = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", itself)


_start()
