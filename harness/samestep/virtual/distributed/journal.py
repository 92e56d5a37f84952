"""Writing down every collective before it is entered. It needs no virtual devices, so it works on real NCCL too."""

from __future__ import annotations

import functools
import inspect
import math
import os
import uuid
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from samestep.records import codec
from samestep.records.collective import JOURNAL_SUFFIX, Collective, Member
from samestep.virtual.core import sites
from samestep.virtual.distributed import interception
from samestep.virtual.distributed.interception import CollectiveCall

# The argument whose shapes all ranks must share, where that is not the first. Other shapes may lawfully differ.
_COMMON_ARGUMENT = {
    "allgather_base": "input_tensor",
    "allgather_into_tensor_coalesced": "inputs",
    "gather": "input_tensors",
    "gather_into_tensor": "input_tensor",
    "reduce_scatter": "input_tensors",
    "reduce_scatter_base": "input_tensor",
}


class _Journal:
    folder: Path | None = None
    file: int | None = None
    worlds_joined = 0


_journal = _Journal()
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def start(folder: Path) -> None:
    """Keep this process's journals in `folder`. Call it before `init_process_group`, in each rank or before a fork."""
    started, _journal.folder = _journal.folder is not None, folder
    folder.mkdir(parents=True, exist_ok=True)
    if started or not dist.is_available():
        return
    create = c10d._new_process_group_helper
    signature = inspect.signature(create)

    @functools.wraps(create)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        if not arguments["global_ranks_in_group"]:  # only the default group is given none
            _join(arguments["store"], arguments["group_rank"], arguments["group_size"], arguments["backend"])
        return create(*args, **kwargs)

    c10d._new_process_group_helper = create_group
    interception.observers.append(_write)
    interception.start()


def _join(store: Any, rank: int, size: int, backend: str) -> None:
    if _journal.file is not None:
        os.close(_journal.file)
    _journal.file = None
    if _journal.folder is None or backend == "fake":
        return
    _journal.worlds_joined += 1
    # The first rank to arrive names the world. A launcher's store outlives a world, hence the count.
    name = store.compare_set(f"samestep/world/{_journal.worlds_joined}", "", uuid.uuid4().hex).decode()
    path = _journal.folder / f"{name}-{rank}{JOURNAL_SUFFIX}"
    _journal.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    _append(Member(name, rank, os.getpid()))
    _append(Collective("init_process_group", "world", tuple(range(size)), **_whereabouts()))


def _whereabouts() -> dict[str, Any]:
    chain = sites.call_chain()
    return {"locations": tuple(map(sites.site_location, chain)), "source": sites.site_source(chain[0])}


def _append(record: Member | Collective) -> None:
    if _journal.file is not None:
        os.write(_journal.file, f"{codec.dumps(record)}\n".encode())


def _flatten(value: Any) -> list[Any]:
    return [tensor for item in value for tensor in _flatten(item)] if isinstance(value, list) else [value]


def _counts(value: Any, splits: list[int] | None, size: int) -> tuple[int, ...]:
    if isinstance(value, list):
        return tuple(tensor.numel() for tensor in value)
    row = math.prod(value.shape[1:])
    return tuple(rows * row for rows in splits) if splits else (value.numel() // size,) * size


def _ignores_tags(group: Any, tensors: list[Any]) -> bool:
    """NCCL matches messages by their order alone."""
    return "cuda:nccl" in c10d._world.pg_backend_config.get(group, "") and any(tensor.is_cuda for tensor in tensors)


def _shared_name(group: Any) -> str:
    """Return a name on which the members agree. A hashed name can depend on the other groups that a rank is in."""
    if group.group_name.isdecimal():
        return str(group.group_name)
    if group not in _names:
        members = c10d._world.pg_group_ranks
        alike = [other for other, ranks in members.items() if ranks == members[group]]
        _names[group] = f"{alike.index(group)} of its ranks"
    return _names[group]


def _write(call: CollectiveCall) -> None:
    ranks = tuple(c10d._world.pg_group_ranks.get(call.group, ()))
    if _journal.file is None or not ranks:
        return  # a group built by hand, whose ranks are not known
    arguments = call.arguments
    first, second, *_ = arguments.values()
    common = [] if "barrier" in call.name else _flatten(arguments.get(_COMMON_ARGUMENT.get(call.name, ""), first))
    uneven = call.name.startswith("alltoall")
    root, peer = arguments.get("root_rank"), arguments.get("dst", arguments.get("src"))
    _append(
        Collective(
            kind=call.public_name,
            group=_shared_name(call.group),
            ranks=ranks,
            shapes=() if uneven else tuple(tuple(tensor.shape) for tensor in common),
            dtypes=tuple(dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in common)),
            root=None if root is None else ranks[root % len(ranks)],
            reduction=call.reduction,
            sends=_counts(second, arguments.get("input_split_sizes"), len(ranks)) if uneven else (),
            receives=_counts(first, arguments.get("output_split_sizes"), len(ranks)) if uneven else (),
            peer=None if peer is None else ranks[peer % len(ranks)],
            tag=0 if _ignores_tags(call.group, common) else arguments.get("tag", 0),
            blocking=arguments.get("async_op") is False,
            **_whereabouts(),
        )
    )
