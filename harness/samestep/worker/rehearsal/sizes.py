"""Cutting large data sets, and shrinking thresholds with the models. Replays do the same as the first run."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from samestep.records import changes
from samestep.virtual.core import hollow
from samestep.virtual.core.patching import after_import
from samestep.worker.compat import deepspeed_api
from samestep.worker.fit.longest import longest_first
from samestep.worker.hooks import around

#: A cut data set keeps this many rows and its remainder, which is then the same for any batch that divides this number.
_KEPT_ROWS = 2**8 * 3 * 5
_DDP_BUCKET_MIB = 25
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
            chosen = [row * len(dataset) // kept for row in range(kept)]
            if hollow.is_on:
                chosen = sorted([*dict.fromkeys([*longest_first(dataset)[: kept // 4], *chosen])][:kept])
            dataset = dataset.select(chosen, keep_in_memory=True)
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
        for name in deepspeed_api.BUCKET_SIZES if full > small else ():
            if (size := getattr(zero, name)) > 2 * small**2:  # or transformers has set it from the shrunk width
                setattr(zero, name, max(int(size) * small**2 // full**2 // 64, 1) * 64)
                changes.note("ZeRO's buckets were shrunk with the model.")

    def wrap_in_ddp(original: Callable[..., None], *args: Any, **options: Any) -> None:
        full, small = _widths()
        if full > small and len(args) < 7:
            options["bucket_cap_mb"] = (options.get("bucket_cap_mb") or _DDP_BUCKET_MIB) * (small / full) ** 2
            changes.note("DDP's buckets were shrunk with the model.")
        original(*args, **options)

    def save_in_shards(original: Callable[..., Any], model: Any, *args: Any, **options: Any) -> Any:
        given = options.get("max_shard_size") or inspect.signature(original).parameters["max_shard_size"].default
        limit = sys.modules["transformers.utils.hub"].convert_file_size_to_int(given)
        shrunk = sum(getattr(p, "ds_numel", p.numel()) * p.element_size() for p in model.parameters())
        if len(args) < 2 and shrunk <= limit < (whole := shrunk * _full_size_factor(model, counts_layers=True)):
            options["max_shard_size"] = int(limit * shrunk / whole)
            changes.note("The size of a saved model's files was shrunk with the model.")
        return original(model, *args, **options)

    def wrap_by_size(
        original: Callable[..., bool], module: Any, recurse: bool, nonwrapped_numel: int, *args: Any, **options: Any
    ) -> bool:
        return original(module, recurse, int(nonwrapped_numel * _full_size_factor(module)), *args, **options)

    after_import(
        "deepspeed.runtime.config", lambda m: around(m.DeepSpeedConfig, "_initialize_params", read_deepspeed_config)
    )
    after_import("torch.distributed.fsdp.wrap", lambda m: around(m, "size_based_auto_wrap_policy", wrap_by_size))
    after_import("torch.nn.parallel.distributed", lambda m: around(m.DistributedDataParallel, "__init__", wrap_in_ddp))
    after_import("transformers.modeling_utils", lambda m: around(m.PreTrainedModel, "save_pretrained", save_in_shards))


def _full_size_factor(module: Any, *, counts_layers: bool = False) -> float:
    """Estimate how many times as many elements a module has at full size."""
    full, small = _widths()
    layers = _sizes("num_hidden_layers") if counts_layers else (1, 1)
    shapes, whole = [getattr(parameter, "ds_shape", parameter.shape) for parameter in module.parameters()], 0.0
    for shape in shapes:
        # The axes of a vocabulary or of positions were not shrunk, and such a tensor lies in no layer.
        axes = sum(size <= 4 * small for size in shape)
        whole += math.prod(shape) * (full / small) ** axes * (layers[0] / layers[1] if axes == len(shape) else 1)
    return whole / (sum(map(math.prod, shapes)) or 1)


def _widths() -> tuple[int, int]:
    return _sizes("hidden_size")


def _sizes(name: str) -> tuple[int, int]:
    configs = sys.modules.get("samestep.worker.shrink.configs")
    return configs.sizes(name) if configs else (1, 1)


def _shrunk(threshold: int, full: int, small: int) -> int:
    """Vectors and adapters shrink with the width, and matrices with its square."""
    if threshold < full**2 // 8:
        return min(threshold * small // full, small**2 // 4)
    return threshold * small**2 // full**2
