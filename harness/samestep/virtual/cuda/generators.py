"""Random numbers. Each device has its own generator, whose state is a seed and an offset, as on CUDA.

The numbers themselves come from the CPU's algorithm, so they are repeatable but are not the ones a GPU would draw.
"""

from __future__ import annotations

import hashlib
import os
import struct
import threading
import weakref
from typing import Any

import torch

from samestep.virtual.core import devices, labels, patching, violations
from samestep.virtual.core.known_devices import CPU, CUDA, META, Device
from samestep.virtual.core.labels import Tensor
from samestep.virtual.core.operators import Operator, argument, with_argument

_CpuGenerator = torch.Generator
_tensor = torch.tensor
_STATE = struct.Struct("<QQ")
_DEFAULT_SEED = 67280421310721  # what torch seeds every new generator with
_borrowing = threading.RLock()

# An operator is handed a new Python object for the same C++ generator, so ours are found by address.
_by_address: weakref.WeakValueDictionary[int, CudaGenerator] = weakref.WeakValueDictionary()


class CudaGenerator(_CpuGenerator):  # type: ignore[misc,valid-type]
    """The generator of a virtual GPU. It subclasses the CPU's, so that C++ accepts it as an argument."""

    def __new__(cls, device: Device) -> CudaGenerator:
        return super().__new__(cls)  # type: ignore[no-any-return]

    def __init__(self, device: Device) -> None:
        self._device = device
        self._seed, self._offset = _DEFAULT_SEED, 0
        _by_address[self._cdata] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGenerator, (self._device,), (self._seed, self._offset)

    def __setstate__(self, state: tuple[int, int]) -> None:
        self._seed, self._offset = state

    @property
    def device(self) -> Device:
        return self._device

    def manual_seed(self, seed: int) -> CudaGenerator:
        self._seed, self._offset = int(seed) % 2**64, 0
        return self

    def seed(self) -> int:
        return self.manual_seed(int.from_bytes(os.urandom(6), "little"))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> CudaGenerator:
        self._offset = offset
        return self

    def get_state(self) -> Tensor:
        return _tensor(list(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Tensor) -> CudaGenerator:
        _require_cpu_state(state)
        if state.dtype is not torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if state.numel() != _STATE.size:
            raise RuntimeError("RNG state is wrong size")
        self._seed, self._offset = _STATE.unpack(bytes(state.tolist()))
        return self

    def clone_state(self) -> CudaGenerator:
        return CudaGenerator(self._device).manual_seed(self._seed).set_offset(self._offset)

    def advance(self) -> int:
        """Move the offset on, and return the seed from which the CPU draws the next numbers."""
        digest = hashlib.blake2b(_STATE.pack(self._seed, self._offset), digest_size=7).digest()
        self._offset += 4
        return int.from_bytes(digest, "little")


_defaults = tuple(CudaGenerator(device) for device in CUDA)
for _each in _defaults:
    _each.seed()  # as `getDefaultCUDAGenerator` does, so ranks that set no seed draw different numbers


class _DefaultGenerators:
    """A replacement for `torch.cuda.default_generators`, whose length follows the device count."""

    def __len__(self) -> int:
        return devices.count()

    def __getitem__(self, index: Any) -> Any:
        return _defaults[: devices.count()][index]


def draw(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], device: Device) -> Any:
    """Run a random operator for `device` from the right generator."""
    given = argument(operator, args, kwargs, "generator")
    generator = None if given is None else _by_address.get(given._cdata)
    kind = "cpu" if generator is None else "cuda"
    if given is not None and device is not META and kind != device.type:
        error = RuntimeError(f"Expected a '{device.type}' device type for generator but found '{kind}'")
        violations.report(error, operator.family, f"{operator.family} on {device} got a {kind} generator")
    if generator is None and (given is not None or device.type != "cuda"):
        return operator.call(*args, **kwargs)
    if "dropout_p" in operator.positions and not argument(operator, args, kwargs, "dropout_p"):
        return operator.call(*args, **kwargs)  # attention without dropout draws nothing
    seed = (generator or _defaults[device.index]).advance()
    if "generator" in operator.positions:
        args, kwargs = with_argument(operator, args, kwargs, "generator", _CpuGenerator().manual_seed(seed))
        return operator.call(*args, **kwargs)
    with _borrowing:
        before = torch.default_generator.get_state()
        torch.default_generator.manual_seed(seed)
        try:
            return operator.call(*args, **kwargs)
        finally:
            torch.default_generator.set_state(before)


def _require_cpu_state(state: Tensor) -> None:
    device = labels.device_of(state) if torch.is_tensor(state) else CPU
    if device.type == "cuda":
        error = TypeError("RNG state must be a torch.ByteTensor")
        violations.report(error, "set_rng_state", f"set_rng_state got a state on {device}", [state])


def _generator(device: Any = "cpu") -> Any:
    parsed = devices.parse(device)
    return CudaGenerator(parsed) if parsed.type == "cuda" else _CpuGenerator(device)


def _default(device: Any = None) -> CudaGenerator:
    return _defaults[devices.index_of(device)]


def _manual_seed(seed: int) -> None:
    _default().manual_seed(seed)


def _manual_seed_all(seed: int) -> None:
    for generator in _defaults:
        generator.manual_seed(seed)


def _set_cuda_state(new_state: Tensor, device: Any = "cuda") -> None:
    _default(device).set_state(new_state)


def _set_cpu_state(new_state: Tensor) -> None:
    _require_cpu_state(new_state)
    torch.default_generator.set_state(new_state)


def install() -> None:
    torch.Generator = patching.stand_in(_CpuGenerator, _generator)
    torch.set_rng_state = torch.random.set_rng_state = _set_cpu_state
    torch.cuda.default_generators = _DefaultGenerators()
    functions = {
        "manual_seed": _manual_seed,
        "manual_seed_all": _manual_seed_all,
        "seed": lambda: _manual_seed(_default().seed()),
        "seed_all": lambda: _manual_seed_all(_default().seed()),
        "initial_seed": lambda: _default().initial_seed(),
        "get_rng_state": lambda device="cuda": _default(device).get_state(),
        "set_rng_state": _set_cuda_state,
    }
    patching.replace(torch.cuda, functions)
    if hasattr(torch._C, "_accelerator_getDefaultGenerator"):
        torch._C._accelerator_getDefaultGenerator = _default
