"""Labels record the device of a tensor. They sit on its storage, so views and `.data` swaps keep them."""

from __future__ import annotations

from typing import Any

import torch

from samestep.virtual.core import ledger
from samestep.virtual.core.known_devices import CARRIED, CPU, META, Device
from samestep.virtual.core.sites import Site, caller, site_location

Tensor = Any
Storage = Any

TensorBase = torch._C.TensorBase
storage_of = TensorBase.untyped_storage
#: The tensor classes that are safe to ask for a storage. Others may object in their `__torch_function__`.
ORDINARY = frozenset({torch.Tensor, torch.nn.Parameter})
_real_device = TensorBase.device.__get__
_real_storage_device = torch._C.StorageBase.device.__get__
_functorch = torch._C._functorch


class Label:
    """A label says which device a storage is on, and which line put it there.

    C++ makes helper tensors "on the device of that input", which reaches us as the CPU. Their `device` is None:
    they agree with whatever they meet, and `presumed` stands in if the program asks first.
    """

    __slots__ = ("device", "presumed", "site", "verb")

    def __init__(self, device: Device | None, site: Site | None, verb: str = "made", presumed: Device = CPU) -> None:
        self.device = device
        self.site = site
        self.verb = verb
        self.presumed = presumed

    def origin(self) -> str:
        return (
            "loaded or made outside torch's operators"
            if self.site is None
            else f"{self.verb} at {site_location(self.site)}"
        )


class TensorProperty(property):
    """A property that replaces one of C++'s tensor attributes, with the name and class that dynamo asks for."""

    __objclass__ = TensorBase

    def __init__(self, name: str, *accessors: Any) -> None:
        super().__init__(*accessors)
        self.__name__ = name


_UNSEEN = Label(CPU, None)
_ON_META = Label(META, None)


def mark(storage: Storage, label: Label) -> None:
    """Label a storage, and move its memory to the account of that label's device."""
    storage.virtual_memory = None
    account = ledger.accounts.get(label.device or label.presumed)
    if ledger.host and account is None and (label.device or label.presumed) is CPU:
        account = ledger.host
    if account is not None:
        storage.virtual_memory = account.allocate(storage.nbytes(), label.site)
    storage.virtual_label = label


def rebook(storage: Storage, size: int, kind: str = "") -> None:
    """Book the new size of a storage. As on CUDA, the new block is taken before the old one is released."""
    label = storage_label(storage)
    account = ledger.accounts.get(label.device or label.presumed)
    # The storage of a wrapper subclass has a label but no memory.
    if (
        account is not None
        and hasattr(storage, "virtual_memory")
        and not ledger.is_size_of(storage.virtual_memory, size)
    ):
        storage.virtual_memory = account.allocate(size, caller(), kind)


def holder(tensor: Tensor) -> Storage | None:
    """The storage that holds the values, through vmap's wrappers, subclasses such as DTensor, and sparse layouts."""
    with torch._C.DisableTorchFunction():
        while True:
            if _functorch.is_functorch_wrapped_tensor(tensor):
                tensor = _functorch.get_unwrapped(tensor)
            elif hasattr(tensor, "__tensor_flatten__") and (inner := tensor.__tensor_flatten__()[0]):
                tensor = getattr(tensor, inner[0])
            elif tensor.layout is torch.strided:
                return storage_of(tensor)
            elif tensor.is_mkldnn:
                return None
            else:
                with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch(), torch.no_grad():
                    return storage_of(tensor._values() if tensor.is_sparse else tensor.values())


def storage_label(storage: Storage) -> Label:
    label: Label | None = getattr(storage, "virtual_label", None)
    return label or (_ON_META if _real_storage_device(storage).type == "meta" else _UNSEEN)


def known_label(tensor: Tensor) -> Label | None:
    if type(tensor) in ORDINARY:
        try:
            return storage_of(tensor).virtual_label  # type: ignore[no-any-return]
        except (AttributeError, RuntimeError):
            pass
    return getattr(holder(tensor), "virtual_label", None)


def label_of(tensor: Tensor) -> Label:
    label = known_label(tensor)
    if label is not None:
        return label
    with torch._C.DisableTorchFunction():
        seen = _real_device(tensor)
    if seen.type == "cpu" and seen.index:
        return Label(CARRIED[seen.index], None)  # a fake tensor, which tells C++ its device by a carrier
    return _ON_META if seen.type == "meta" else _UNSEEN


def device_of(tensor: Tensor) -> Device:
    label = label_of(tensor)
    return label.device or label.presumed


def attach(tensor: Tensor, label: Label) -> None:
    storage = holder(tensor)
    if storage is not None:
        mark(storage, label)


def place(tensor: Tensor, device: Device, verb: str = "made") -> Tensor:
    """Declare that `tensor`, which nothing else shares, is on `device`."""
    attach(tensor, Label(device, caller(), verb))
    return tensor


#: The host memory that `cudaHostRegister` has pinned, by its first address.
pinned_ranges: dict[int, range] = {}


def is_pinned(storage: Storage | None) -> bool:
    if getattr(storage, "virtual_pinned", False):
        return True
    return storage is not None and any(storage.data_ptr() in pinned for pinned in list(pinned_ranges.values()))


def pin(tensor: Tensor) -> Tensor:
    storage = holder(tensor)
    if storage is not None:
        storage.virtual_pinned = True
    return tensor
