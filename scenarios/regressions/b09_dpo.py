"""The trainer of the b09 scenario."""

import contextlib
from typing import Any

import datasets

from samestep.recipes.support.run import Run


def dpo_from_disk(run: Run) -> Any:
    """With the fix, ranks share their log-probabilities through the dataset's folder, which one in memory lacks."""
    own, shared = run.output_dir / f"rows-{run.rank}", run.output_dir / "rows"
    run.dataset("preference").save_to_disk(own)
    with contextlib.suppress(OSError):  # another rank was quicker
        own.rename(shared)
    run.dataset = lambda kind: datasets.load_from_disk(shared)
    return run.build("dpo")
