"""How far equal runs may differ. docs/parity.md gives the measured noise behind each figure."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from samestep.records.recording import Recording


@dataclass(frozen=True)
class Tolerances:
    """The largest gaps between two runs that still count as rounding noise."""

    #: Relative, or absolute where the loss is below 1.
    loss: float
    gradient_norm: float
    #: For one parameter's gradient or update, relative to its norm.
    parameter: float
    #: An update is read off the stored weights, and so may also be off by this share of a weight's norm.
    rounding: float = 2.0**-22
    #: By parameter, the absolute noise that was measured in its gradient, where that was needed.
    noise: Mapping[str, float] = field(default_factory=dict)


#: In fp32, equal runs of tiny models on short rows differ only by the order of a few sums.
EXACT = Tolerances(loss=1e-5, gradient_norm=1e-5, parameter=1e-4)
#: A user's model may be deeper, and its rows longer.
FP32 = Tolerances(loss=1e-4, gradient_norm=2e-4, parameter=2e-3)
#: fp16 has 11 significant bits, and DeepSpeed and FSDP round weights where autocast does not.
FP16 = Tolerances(loss=4e-3, gradient_norm=5e-3, parameter=3e-2)
#: bf16 has 8 significant bits.
BF16 = Tolerances(loss=4e-2, gradient_norm=4e-2, parameter=3e-1, rounding=2.0**-7)
#: Activations are rounded to 8 bits in every layer, so a last-digit difference can move one by a whole step.
INT8 = Tolerances(loss=4e-3, gradient_norm=5e-3, parameter=1e-1)


def tolerances_for(recording: Recording, *others: Recording) -> Tolerances:
    """Return the tolerances for holding a run against others."""
    intent, sides = recording.intent, (recording, *others)
    is_narrow = any(side.uses_16_bits for side in sides)
    if is_narrow and not (intent.is_exact and intent.precision != "bf16"):
        tolerances = BF16
    elif recording.engagement and "int8" in recording.engagement.quantized_layers:
        tolerances = INT8
    else:
        tolerances = FP16 if is_narrow else EXACT if intent.is_exact else FP32
    rounding = recording.weight_rounding + max(side.weight_rounding for side in sides)
    return replace(tolerances, rounding=rounding) if intent.is_exact else tolerances
