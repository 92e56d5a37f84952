"""How near healthy runs come to the tolerances: `python benchmarks/noise.py ARGUMENTS`, with those of `samestep run`.

After the cases' own output, it prints the largest gaps among the comparisons that held.
"""

import math
import sys
from collections import Counter
from unittest import mock

from samestep import cli
from samestep.checks.compare import tolerances
from samestep.checks.compare.comparison import Comparison
from samestep.checks.compare.differences import update_gaps
from samestep.checks.compare.gaps import tensor_gaps
from samestep.checks.compare.tensors import total_norm

NAMES = {
    (each.gradient_norm, each.parameter): name
    for name, each in vars(tolerances).items()
    if isinstance(each, tolerances.Tolerances)
}
#: By the tolerances' name and the quantity, the largest gap and its tolerance.
worst: dict[tuple[str, str], tuple[float, float]] = {}
counts: Counter[str] = Counter()


def gaps_of(own, expected, updated, limits, *, losses):
    if losses and not math.isnan(own.loss + expected.loss):
        small, large = sorted((own.loss, expected.loss), key=abs)
        factor = max(round(large / small), 1) if small else 1  # some loops divide the gradient instead of the loss
        yield "loss", abs(large - factor * small) / max(1, abs(large)), limits.loss
    if size := total_norm(expected.gradient):
        yield "gradient norm", abs(total_norm(own.gradient) / size - 1), limits.gradient_norm
    by_parameter = {
        "one gradient": tensor_gaps("", 0, own.gradient, expected.gradient, limits.parameter),
        "one update": update_gaps(own, updated, limits) if updated else (),
    }
    for quantity, gaps in by_parameter.items():
        yield from ((quantity, gap.gap / gap.tolerance * limits.parameter, limits.parameter) for gap in gaps if gap.gap)


def measuring(self, references, expected, name, original=Comparison._after_the_gradient, **options):
    findings, limits = original(self, references, expected, name, **options), self._tolerances
    if not findings and options.get("clipping", True):
        counts[group := NAMES[limits.gradient_norm, limits.parameter]] += 1
        updates = [None] * len(expected) if self._has_other_optimizer(references[0]) else references[0].steps
        for steps in zip(self._steps, expected, updates, strict=True):
            for quantity, *pair in gaps_of(*steps, limits, losses=bool(self._replays.declared_kind)):
                worst[group, quantity] = max(worst.get((group, quantity), (0, 0)), tuple(pair))
    return findings


if __name__ == "__main__":
    sys.argv[1:1] = ["run"]
    try:
        with mock.patch.object(Comparison, "_after_the_gradient", measuring):
            cli.main()
    finally:
        for (group, quantity), (gap, tolerance) in sorted(worst.items()):
            print(f"{group:6} {counts[group]:3} comparisons  {quantity:14} {gap:.1e} of {tolerance:.0e}")
