"""Where ZeRO keeps the pieces of a parameter, across DeepSpeed's releases. Each piece comes with its first element."""

from __future__ import annotations

from typing import Any

#: The fields of a ZeRO config that count the elements which are reduced, gathered or stepped at once.
BUCKET_SIZES = ("reduce_bucket_size", "allgather_bucket_size", "prefetch_bucket_size", "sub_group_size")
#: The loader of sequence parallelism, under which each rank reads a batch and all ranks then share each in turn.
BATCH_SHARER = "deepspeed.runtime.sequence_parallel.ulysses_sp", "UlyssesSPDataLoaderAdapter"


def zero_stage(model: Any) -> int | None:
    """Return the stage of an engine, and None for any other model."""
    return int(model.zero_optimization_stage()) if hasattr(type(model), "zero_optimization_stage") else None


def weight_partition(parameter: Any) -> tuple[int, Any] | None:
    """This rank's piece of a ZeRO-3 parameter, without its padding."""
    piece = getattr(parameter, "ds_tensor", None)
    if piece is None:
        return None
    start = parameter.ds_process_group.rank() * piece.ds_numel
    return min(start, parameter.ds_numel), piece.data[: max(parameter.ds_numel - start, 0)]


def has_master_copy(parameter: Any) -> bool:
    """Whether the optimizer steps a flat copy instead of the parameter itself."""
    return hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")


def master_partition(parameter: Any) -> tuple[int, Any] | None:
    """The slice of the optimizer's flat copy that stands for a parameter, if this rank has any of it."""
    if optimizer := getattr(parameter, "_z3_optimizer", None):
        position, partition = (
            optimizer.grad_position.get(optimizer.get_param_id(parameter)),
            weight_partition(parameter),
        )
        if not position or not partition:
            return None
        flat = optimizer.fp32_partitioned_groups_flat[position[0]]
        return partition[0], flat.data[position[1] : position[1] + partition[1].numel()]
    mapping = parameter._hp_mapping
    return (mapping.lp_fragment_address.start, mapping.hp_fragment) if mapping else None
