"""Storages on virtual devices, which is what `torch.save`, `torch.load`, pickle and deepcopy work with."""

from __future__ import annotations

from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from samestep.records.usage import PARAMETERS
from samestep.virtual.core import devices, labels
from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.labels import Label, Storage, Tensor
from samestep.virtual.core.sites import caller

_StorageBase = torch._C.StorageBase


def _new(cls: type, *args: Any, **kwargs: Any) -> Storage:
    device = CPU if kwargs.get("device") is None else devices.resolve(kwargs["device"])
    if device.type != "cuda":
        return _StorageBase.__new__(cls, *args, **kwargs)
    storage = _StorageBase.__new__(cls, *args, **{**kwargs, "device": CPU})
    labels.mark(storage, Label(device, caller()))
    return storage


def _device(storage: Storage) -> Device:
    label = labels.storage_label(storage)
    return label.device or label.presumed


def _resize(storage: Storage, size: int, *args: Any, **kwargs: Any) -> Storage:
    """FSDP frees and restores parameters this way."""
    labels.rebook(storage, size if storage.resizable() and size >= 0 else storage.nbytes(), PARAMETERS)
    return _StorageBase.resize_(storage, size, *args, **kwargs)


def _share_tensor(tensor: Tensor) -> Any:
    """CUDA shares device memory between processes by handle. Here it is shared memory, and the label goes along."""
    device, storage = labels.device_of(tensor), labels.holder(tensor)
    if device.type != "cuda" or storage is None:
        return torch.multiprocessing.reductions.reduce_tensor(tensor)
    label, storage.virtual_label = storage.virtual_label, Label(CPU, None)
    try:
        return _receive_tensor, (bytes(ForkingPickler.dumps(tensor)), device.index)
    finally:
        storage.virtual_label = label


def _receive_tensor(pickled: bytes, index: int) -> Tensor:
    return labels.place(ForkingPickler.loads(pickled), devices.cuda(index), "received")


def install() -> None:
    torch.UntypedStorage.__new__ = staticmethod(_new)
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.device = property(_device)
    torch.UntypedStorage.is_pinned = lambda storage, device="cuda": labels.is_pinned(storage)
    ForkingPickler.register(torch.Tensor, _share_tensor)
    ForkingPickler.register(torch.nn.Parameter, _share_tensor)
