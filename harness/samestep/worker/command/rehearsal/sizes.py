"""Cutting large data sets, and shrinking thresholds with the models. Replays do the same as the first run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core.patching import after_import
from samestep.worker.hooks import around

#: A cut data set keeps this many rows and its remainder, which is then the same for any batch that divides this number.
_KEPT_ROWS = 2**8 * 3 * 5
#: How many real rows each row of the data sets stands for.
rows_per_kept_row = 1.0


def cut_datasets(on_cut: Callable[[], None]) -> None:
    def cut_and_call(original: Callable[..., Any], dataset: Any, *args: Any, **kwargs: Any) -> Any:
        global rows_per_kept_row
        kept = _KEPT_ROWS + len(dataset) % _KEPT_ROWS
        if len(dataset) > 2 * kept:
            changes.note(f"A data set of {len(dataset):,} rows was cut to {kept:,} before it was mapped or filtered.")
            rows_per_kept_row = max(rows_per_kept_row, len(dataset) / kept)
            on_cut()
            # Evenly spread, since rows may be sorted by their label.
            dataset = dataset.select([row * len(dataset) // kept for row in range(kept)], keep_in_memory=True)
        return original(dataset, *args, **kwargs)

    def install(module: ModuleType) -> None:
        for name in ("map", "filter"):
            around(module.Dataset, name, cut_and_call)

    after_import("datasets.arrow_dataset", install)


def shrink_thresholds() -> None:
    """A tensor must fall on the side of each threshold on which it would at full size."""

    def read_deepspeed_config(original: Callable[..., None], config: Any, *args: Any) -> None:
        original(config, *args)
        (full, small), zero = _widths(), config.zero_config
        # transformers sets ten times the width, which it reads from the shrunk model.
        if zero.stage == 3 and full > small and zero.param_persistence_threshold > 10 * small:
            zero.param_persistence_threshold = _shrunk(zero.param_persistence_threshold, full, small)
            changes.note("ZeRO-3's threshold for parameters that stay gathered was shrunk with the model.")

    def wrap_by_size(
        original: Callable[..., bool], module: Any, recurse: bool, nonwrapped_numel: int, *args: Any, **options: Any
    ) -> bool:
        (full, small), parameters = _widths(), list(module.parameters())
        # The axes of a vocabulary or of positions were not shrunk.
        whole = sum(p.numel() * (full / small) ** sum(size <= 4 * small for size in p.shape) for p in parameters)
        factor = whole / (sum(parameter.numel() for parameter in parameters) or 1)
        return original(module, recurse, int(nonwrapped_numel * factor), *args, **options)

    after_import(
        "deepspeed.runtime.config", lambda m: around(m.DeepSpeedConfig, "_initialize_params", read_deepspeed_config)
    )
    after_import("torch.distributed.fsdp.wrap", lambda m: around(m, "size_based_auto_wrap_policy", wrap_by_size))


def _widths() -> tuple[int, int]:
    configs = sys.modules.get("samestep.worker.command.shrink_configs")
    return configs.widths() if configs else (1, 1)


def _shrunk(threshold: int, full: int, small: int) -> int:
    """Vectors and adapters shrink with the width, and matrices with its square."""
    if threshold < full**2 // 8:
        return min(threshold * small // full, small**2 // 4)
    return threshold * small**2 // full**2
