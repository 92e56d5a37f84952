"""Python imports this at start-up in every process of a command, for which samestep puts this folder on PYTHONPATH."""

import importlib
import sys
from pathlib import Path


def _start() -> None:
    importlib.import_module("_samestep_startup").attach()
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]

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
