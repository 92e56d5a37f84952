"""Writes docs/detection.md from live runs: `python benchmarks/detection.py`. It fails on a miss or a false alarm."""

import math
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from samestep.engine.options import Options
from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.launch.capacity import cores
from samestep.records import codec
from samestep.records.events import Event
from samestep.records.job import RunFolder
from samestep.scenario.case import trainer_label
from samestep.scenario.load import load_cases
from samestep.scenario.requirements import package_name

ROOT = Path(__file__).resolve().parents[1]
#: The least gap between two plotted loss curves that a reader would notice.
VISIBLE_GAP = 0.01

PAGE = """# Detection record

`python benchmarks/detection.py` writes this page from live runs, here on {devices} devices. The checks know no bug,
version or scenario by name.

## Real bugs

Each is a file in [scenarios/regressions](../scenarios/regressions), with a link to its report. Those that start with
`f` or `b` were known before; the rest were found by samestep. {caught} of {bugs} are caught on the bad side and clean
on the other.

{real}

`b07` needs a guessed trigger, `f3` and `f4` are patterns written out from their reports, and `f2` sets its device map
directly. Their files say why.
Where one release is on both sides, the clean case is a control without the trigger.

## Planted faults

The faults are in [tests/faults/planted.py](../tests/faults/planted.py). An exit code catches a fault if the run dies.
A loss curve catches it if, within three steps, it has another length than the reference's, is not finite, or is off
by {visible:.0%}.

{planted}

Of {faults} faults, samestep catches {by_checks}, an exit code {by_exit}, and a loss curve {by_curve}.

## False alarms

{alarms} in the {healthy} cases of [benchmarks/healthy.yaml](../benchmarks/healthy.yaml): six trainers, three modes,
three precisions and four seeds, on the pinned default stack.
"""


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def signatures(results: Iterable[CaseResult]) -> str:
    """The first finding of each. An exception's kind goes on with words from its message."""
    firsts = (result.findings[0] for result in results if result.findings)
    names = (f"`{f.check}`: {f.kind.split()[0] if f.kind[:1].isupper() else f.kind}" for f in firsts)
    return "; ".join(dict.fromkeys(names)) or "missed"


def releases(results: Iterable[CaseResult]) -> str:
    stacks = (
        " with ".join(f"{name} {r.packages[name]}" for name in map(package_name, r.case.settings.stack.packages[:2]))
        for r in results
    )
    return ", ".join(dict.fromkeys(stack or "the pinned stack" for stack in stacks))


def real_rows(results: list[CaseResult]) -> Iterator[list[str]]:
    for name in dict.fromkeys(result.case.scenario for result in results):
        own = [result for result in results if result.case.scenario == name]
        bad, good = ([result for result in own if result.status == status] for status in ("xfailed", "passed"))
        if any(result.case.expectations for result in own):
            is_right = len(bad) + len(good) == len(own) and bad and good
            yield [f"`{name}`", releases(bad), signatures(bad) if is_right else "missed", releases(good)]


def dies(result: CaseResult) -> bool:
    assert result.logs
    events = RunFolder(result.logs).events.read_text().splitlines()
    return any(codec.loads(Event, line).kind == "failed" for line in events)


def curve_shows(result: CaseResult) -> bool:
    if dies(result) or not result.curves:
        return False
    losses = result.curves.loss
    if len(losses) != result.case.settings.steps or not all(map(math.isfinite, losses)):
        return True
    assert result.reference_curves
    return any(abs(a - b) > VISIBLE_GAP * abs(b) for a, b in zip(losses, result.reference_curves.loss, strict=True))


def main() -> int:
    with Session(Options()) as session, ThreadPoolExecutor(cores()) as pool:

        def run(scenario: str | Path) -> list[CaseResult]:
            results = []
            for result in pool.map(session.run_case, load_cases([str(scenario)])):
                print(result.status, result.case.scenario, result.case.id, flush=True)
                results.append(result)
            return results

        real, planted = run("regressions"), run(ROOT / "tests/faults/planted.yaml")
        healthy = run(ROOT / "benchmarks/healthy.yaml")
    bugs = list(real_rows(real))
    columns = [(result.status == "xfailed", dies(result), curve_shows(result)) for result in planted]
    faults = [
        [trainer_label(result.case.settings.trainer).replace("_", " "), signatures([result])]
        + ["yes" if shows else "no" for shows in column[1:]]
        for result, column in zip(planted, columns, strict=True)
    ]
    by_checks, by_exit, by_curve = map(sum, zip(*columns, strict=True))
    page = PAGE.format(
        devices=" and ".join(sorted({result.devices for result in real + planted + healthy if result.devices})),
        bugs=len(bugs),
        caught=sum(row[2] != "missed" for row in bugs),
        real=table(["Bug", "Bad on", "Caught by", "Clean on"], bugs),
        visible=VISIBLE_GAP,
        planted=table(["Fault", "Caught by", "Exit code", "Loss curve"], faults),
        faults=len(faults),
        by_checks=by_checks,
        by_exit=by_exit,
        by_curve=by_curve,
        alarms=sum(bool(result.findings) for result in healthy) or "None",
        healthy=sum(result.status in ("passed", "failed") for result in healthy),
    )
    (ROOT / "docs/detection.md").write_text(page, encoding="utf-8")
    return int(any(result.status not in ("passed", "xfailed") for result in real + planted + healthy))


if __name__ == "__main__":
    sys.exit(main())
