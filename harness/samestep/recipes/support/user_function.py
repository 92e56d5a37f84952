"""Loading a user's own training function, which a scenario gives as `path.py:function`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.recipes.support.run import Run
from samestep.worker.refusals import Misconfigured


def load_function(trainer: str) -> Callable[[Run], Any]:
    file, _, name = trainer.rpartition(":")
    path = Path(file)
    sys.path.insert(0, str(path.parent))  # as for a script, so that it can import its neighbours
    # The prefix keeps a file such as trl.py or data.py from replacing a module that is loaded already.
    spec = importlib.util.spec_from_file_location(f"samestep_trainer_{path.stem}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # From the source: cached bytecode misses an edit that is made within the same second.
    exec(compile(path.read_bytes(), file, "exec", dont_inherit=True), module.__dict__)
    driver: Callable[[Run], Any] | None = getattr(module, name, None)
    if not callable(driver):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == spec.name]
        raise Misconfigured(f"{path} has no function {name!r} (it defines: {', '.join(defined) or 'nothing'})")
    return driver
