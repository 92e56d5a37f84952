"""The healthy gallery under several seeds, beside the bounds: `python benchmarks/command_noise.py [SEEDS [NAME...]]`.

It prints each case that did not pass, and the largest gaps among the comparisons that held.
"""

import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from samestep.checks.gaps import tensor_gaps

from samestep.checks.compare import comparison, fit, gaps
from samestep.checks.compare.numbers import total_norm
from samestep.engine.session import Session
from samestep.scenario.load import load_scenario

GALLERY = Path(__file__).parents[1] / "examples" / "gallery"
#: By precision and quantity, the largest gap and its bound.
worst: dict[tuple[str, str], tuple[float, float]] = {}


def note(bounds, quantity, gap, bound):
    key = "16 bits" if bounds.is_for_16_bits else "fp32", quantity
    worst[key] = max(worst.get(key, (0, 0)), (gap, bound))


def agree(gradient, expected, bounds, original=fit.agree):
    if (holds := original(gradient, expected, bounds)) and total_norm(expected):
        note(bounds, "gradient norm", abs(total_norm(gradient) / total_norm(expected) - 1), bounds.gradient_norm)
        for gap in tensor_gaps("", 0, gradient, expected, bounds.update):
            note(bounds, "one gradient", gap.gap / gap.bound * bounds.update, bounds.update)
    return holds


def update_gaps(own, expected, bounds, original=gaps.update_gaps):
    found = original(own, expected, bounds)
    for gap in found if all(gap.is_within_bound for gap in found) else ():
        note(bounds, "one update", gap.gap / (gap.bound or 1) * bounds.update, bounds.update)
    return found


def main(seeds: int, names: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder, Session() as session:
        for seed in range(seeds):
            gallery = shutil.copytree(GALLERY, Path(folder, str(seed)))
            for script in gallery.glob("healthy/*.py"):
                script.write_text(re.sub(r"seed\(0\)", f"seed({seed})", script.read_text()))
            cases = [case for case in load_scenario(gallery / "healthy.yaml") if case.id in names or not names]
            results = session.run_cases(cases, jobs=2)
            for result in (result for result in results if result.status != "passed"):
                print(seed, result.case.id, result.status, result.reason, *(f.message for f in result.findings))
            print(f"seed {seed}: {sum(r.status == 'passed' for r in results)} of {len(results)} passed", flush=True)
    for (precision, quantity), (gap, bound) in sorted(worst.items()):
        print(f"{precision:8} {quantity:14} {gap:.1e} of {bound:.0e}")


if __name__ == "__main__":
    with (
        mock.patch.object(fit, "agree", agree),
        mock.patch.object(comparison, "agree", agree),
        mock.patch.object(gaps, "update_gaps", update_gaps),
    ):
        main(int(sys.argv[1]) if sys.argv[1:] else 5, sys.argv[2:])
