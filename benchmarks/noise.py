"""How far healthy runs are from their references, beside the bounds: `python benchmarks/noise.py [SCENARIO...]`."""

import sys
from collections import defaultdict
from pathlib import Path

from samestep.checks.gaps import step_gaps

from samestep.checks.compare.tolerances import bounds_for
from samestep.engine.jobs import job_for
from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.scenario.load import load_cases
from samestep.scenario.vocabulary import DEFAULT_CHECKS


def main(scenarios: list[str]) -> None:
    worst: dict[tuple[str, str], tuple[float, float, str]] = {}
    counts: dict[str, int] = defaultdict(int)
    with Session(Options()) as session:
        for case in load_cases(scenarios or ["full", "variants", str(Path(__file__).parent)]):
            settings = case.settings
            if settings.why_impossible() or any(
                e.check in DEFAULT_CHECKS or e.check == "crash" for e in case.expectations
            ):
                continue
            target = session.target(case, session.options.stack)
            run = session.execute(target.stack, job_for(case, target.devices), settings.timeout)
            if not run.outcome.completed:
                continue
            reference = session.execute(target.stack, run.job.reference(run.traces[0].reference), settings.timeout)
            if reference.job == run.job or not reference.outcome.completed:
                continue
            group = "int8" if settings.quantization == "int8" and settings.precision != "bf16" else settings.precision
            counts[group] += 1
            bounds = bounds_for(run.job)
            for step in range(1, settings.steps + 1):
                for gap in step_gaps(run, reference, step, bounds):
                    limit = getattr(bounds, gap.quantity.replace(" ", "_"))
                    key, entry = (group, gap.quantity), (gap.gap / gap.bound * limit, limit, case.id)
                    worst[key] = max(worst.get(key, entry), entry)
    for (group, quantity), (gap, limit, case_id) in sorted(worst.items()):
        print(f"{group:5} {counts[group]:3} cases  {quantity:14} {gap:.1e} of {limit:.0e}  {case_id}")


if __name__ == "__main__":
    main(sys.argv[1:])
