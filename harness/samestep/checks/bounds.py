"""How far equal runs may differ. docs/checks.md gives the measured noise behind each figure."""

from __future__ import annotations

from dataclasses import dataclass

from samestep.records.job import Job


@dataclass(frozen=True)
class Bounds:
    """The largest gaps between two runs that still count as rounding noise."""

    #: The bound on the loss: relative, or absolute where the loss is below 1.
    loss: float
    #: The relative bound on the gradient norm.
    gradient_norm: float
    #: The bound on the difference between two updates of one parameter, relative to the update's norm.
    update: float

    @property
    def is_for_16_bits(self) -> bool:
        return self in (_FP16, _BF16)


#: In fp32, equal runs differ only by the order of their sums.
_FP32 = Bounds(loss=1e-5, gradient_norm=1e-5, update=1e-4)
#: fp16 has 11 significant bits, and DeepSpeed and FSDP round weights where autocast does not.
_FP16 = Bounds(loss=4e-3, gradient_norm=5e-3, update=3e-2)
#: bf16 has 8 significant bits.
_BF16 = Bounds(loss=4e-2, gradient_norm=4e-2, update=3e-1)
#: Activations are rounded to 8 bits in every layer, so a last-digit difference can move one by a whole step.
_INT8 = Bounds(loss=4e-3, gradient_norm=5e-3, update=1e-1)


def bounds_for(job: Job) -> Bounds:
    if job.precision == "bf16":
        return _BF16
    if job.quantization == "int8":
        return _INT8
    return _FP16 if job.precision == "fp16" else _FP32


def command_bounds(*, uses_16_bits: bool) -> Bounds:
    """A user's model may be deeper and its rows longer than ours. `update` bounds one parameter's gradient."""
    return _BF16 if uses_16_bits else Bounds(loss=1e-4, gradient_norm=2e-4, update=2e-3)
