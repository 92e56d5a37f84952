"""Writes docs/detection.md: `python benchmarks/detection.py [FOLDER]`. It fails on a miss or a false alarm.

Each part's JSON report is kept in FOLDER, and one that is already there is not made again.
"""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from samestep.scenario.case import trainer_label
from samestep.scenario.requirements import package_name

ROOT = Path(__file__).resolve().parents[1]
PARTS = {
    "real": "regressions",
    "planted": ROOT / "tests/integration/faults/planted.yaml",
    "first_try": ROOT / "benchmarks/first_try.yaml",
    "healthy": ROOT / "benchmarks/healthy.yaml",
}
CAUSES = YAML(typ="safe").load(ROOT / "benchmarks/causes.yaml")

Entry = dict[str, Any]

PAGE = """# Detection record

`python benchmarks/detection.py` writes this page from runs, here on {devices} devices. The checks know no bug,
version or scenario by name.

## Real bugs

Each is a file in [scenarios/regressions](../scenarios/regressions), with a link to its report. samestep was
built against these, apart from the last two, which it found. {caught} of {bugs} are caught on the bad side and clean
on the other.

{real}

`b07` needs a guessed trigger, `f3` and `f4` are patterns written out from their reports, and `f2` sets its device map
directly. Their files say why.
Where one release is on both sides, the clean case is a control without the trigger.

## First tries

Sixteen public reports were listed, and then each tried once through `check`, in a version that stopped after the
compared steps. It caught 4, and 11 passed; seven show only in evaluation, in saving or at an epoch's end. Their list is
not in this repository, so that figure cannot be measured again.

The ten public reports in [first_try.yaml](../benchmarks/first_try.yaml) were each tried once, before anything was
changed for them. {first_try}

Eight public reports of failures in evaluating, saving and resuming were listed, and then each tried once through
`check` with its defaults. {rehearsed_caught} of 8 were caught.
The [scripts](../tests/history/test_rehearsing_real_bugs.py) are written from the reports, and no fixed release was run
as a control. Those tests hold today's results.

{rehearsed}

## Explanations

The [stage, side and line](explaining.md) of each silent bug are held to [causes.yaml](../benchmarks/causes.yaml),
which is model-labelled. A line is right if it lies in a function that the upstream fix changed, or in one that this
function calls. Any other line counts as wrong.

{explained}

The side is right in {sides} of {silent}, and the stage in {stages}. Of the {fixed} that have a fix,
{right} get a right line, {wrong} a wrong one, and {none} none.

## Planted faults

The faults are in [planted.py](../tests/integration/faults/planted.py). An exit code catches a fault if the run dies.

{planted}

Of {faults} faults, samestep catches {by_checks}, and an exit code {by_exit}.
{staged} get their stage. {lined} of the {one_line} that are one line of the running code get that line.

## False alarms

Of the {healthy} cases of [benchmarks/healthy.yaml](../benchmarks/healthy.yaml), {alarms} have a finding and
{undecided} are inconclusive. They are six trainers, three modes, three precisions and four seeds, on the pinned default
stack. Meshes, forms of data and further architectures have
[a benchmark of their own](parity.md#false-alarms).
"""


def cases_of(part: str, folder: Path) -> list[Entry]:
    report = folder / f"{part}.json"
    if not report.exists():
        subprocess.run([sys.executable, "-m", "samestep", "run", PARTS[part], "--json", report], check=False)
    return json.loads(report.read_text())["cases"]


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def signatures(cases: Iterable[Entry]) -> str:
    """The first finding of each. An exception's kind goes on with words from its message."""
    firsts = (case["findings"][0] for case in cases if case["findings"])
    names = (f"`{f['check']}`: {f['kind'].split()[0] if f['kind'][:1].isupper() else f['kind']}" for f in firsts)
    return "; ".join(dict.fromkeys(names)) or "missed"


def releases(cases: Iterable[Entry]) -> str:
    pins = ((case, map(package_name, case["settings"]["stack"]["packages"][:2])) for case in cases)
    stacks = (" with ".join(f"{name} {case['versions'][name]}" for name in names) for case, names in pins)
    return ", ".join(dict.fromkeys(stack or "the pinned stack" for stack in stacks))


def real_rows(cases: list[Entry]) -> Iterator[list[str]]:
    for name in dict.fromkeys(case["scenario"] for case in cases):
        own = [case for case in cases if case["scenario"] == name]
        bad, good = ([case for case in own if case["status"] == status] for status in ("xfailed", "passed"))
        if len(good) < len(own):
            is_right = len(bad) + len(good) == len(own) and bad and good
            yield [f"`{name}`", releases(bad), signatures(bad) if is_right else "missed", releases(good)]


def explained_rows(cases: list[Entry]) -> Iterator[list[str]]:
    for name, cause in CAUSES["real"].items():
        found = next(f for case in cases if case["scenario"] == name for f in case["findings"] if f["stage"])
        is_right = found["function"] in cause.get("functions", ())
        line = (
            "no fix" if "functions" not in cause else "right" if is_right else "wrong" if found["location"] else "none"
        )
        place = f"`{found['function']}` in `{found['location'].rpartition(':')[0]}`" if found["location"] else ""
        stage = found["stage"] + " (wrong)" * (found["stage"] != cause["stage"])
        yield [f"`{name}`", found["side"], stage, line, place]


def first_try_text(cases: list[Entry]) -> str:
    record = CAUSES["first_try"]
    now = {case["settings"]["params"]["report"]: case for case in cases}
    rows = ([report, first, signatures([now[report]])] for report, first in record.items())
    caught = sum(first == "caught" for first in record.values())
    return (
        f"{caught} of {len(record)} were caught. That is no fair sample: we chose the reports and their settings,\n"
        "ran no fixed release as a control, and several repeat a kind of bug that samestep was built against.\n\n"
    ) + table(["Report", "First try", "Today's finding"], rows)


def dies(case: Entry) -> bool:
    return "the run ended early" in case["not_checked"].values()


def planted_row(case: Entry) -> list[str]:
    name, found = trainer_label(case["settings"]["trainer"]), case["findings"][0]
    cause = CAUSES["planted"].get(name, {})
    stage = (found["stage"] or "") + " (wrong)" * (found["stage"] != cause.get("stage"))
    line = "" if "source" not in cause else "yes" if cause["source"] in (found["source"] or "") else "no"
    return [name.replace("_", " "), signatures([case]), stage, line, "yes" if dies(case) else "no"]


def main(folder: Path) -> int:
    real, planted, first_try, healthy = (cases_of(part, folder) for part in PARTS)
    bugs, explained, faults = list(real_rows(real)), list(explained_rows(real)), list(map(planted_row, planted))
    lines = Counter(row[3] for row in explained)
    page = PAGE.format(
        devices=" and ".join(sorted({case["devices"] for case in real + planted + healthy if case["devices"]})),
        bugs=len(bugs),
        caught=sum(row[2] != "missed" for row in bugs),
        real=table(["Bug", "Bad on", "Caught by", "Clean on"], bugs),
        first_try=first_try_text(first_try),
        rehearsed=table(
            ["Report", "First try", "Today"], ([name, *each] for name, each in CAUSES["rehearsed"].items())
        ),
        rehearsed_caught=sum(first == "caught" for first, _ in CAUSES["rehearsed"].values()),
        explained=table(["Bug", "Side", "Stage", "Line", "In"], explained),
        silent=len(explained),
        sides=sum(row[1] == "run" for row in explained),
        stages=sum("wrong" not in row[2] for row in explained),
        fixed=len(explained) - lines["no fix"],
        **{verdict: lines[verdict] for verdict in ("right", "wrong", "none")},
        planted=table(["Fault", "Caught by", "Stage", "Its line", "Exit code"], faults),
        faults=len(faults),
        by_checks=sum(case["status"] == "xfailed" for case in planted),
        by_exit=sum(row[4] == "yes" for row in faults),
        staged=sum(bool(row[2]) and "wrong" not in row[2] for row in faults),
        lined=sum(row[3] == "yes" for row in faults),
        one_line=sum(bool(row[3]) for row in faults),
        alarms=sum(bool(case["findings"]) for case in healthy),
        undecided=sum(case["status"] == "inconclusive" for case in healthy),
        healthy=sum(case["status"] in ("passed", "failed", "inconclusive") for case in healthy),
    )
    (ROOT / "docs/detection.md").write_text(page, encoding="utf-8")
    return int(any(case["status"] not in ("passed", "xfailed") for case in real + planted + healthy))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if len(sys.argv) > 1 else scratch)))
