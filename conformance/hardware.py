"""Holds virtual devices to this machine's real GPUs. `python3 dev.py gpu` starts it.

Every part runs on both kinds of device, on one environment as it is, and without the network. A part for which that
environment lacks a library, or the machine a GPU, is listed as not checked.

Exit status: 0 the two kinds agree, 1 they differ, 3 a part could not run.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

try:
    from samestep.engine.jobs import required_libraries
    from samestep.engine.options import Options, stack_choice
    from samestep.engine.results import CaseResult
    from samestep.engine.session import Session
    from samestep.errors import CannotRun, SamestepError
    from samestep.launch.gpus import real_gpus
    from samestep.records.job import Command
    from samestep.scenario.case import Case, unaltered_case
    from samestep.scenario.load import load_cases, make_case
except ModuleNotFoundError as missing:
    print(f"error: samestep needs {missing.name}; run `pip install .` or `python3 dev.py unit` once", file=sys.stderr)
    sys.exit(3)

HERE = Path(__file__).resolve().parent
GALLERY = HERE.parent / "examples" / "gallery"
#: The share by which a virtual peak may differ from the real one, whose allocator hands out some blocks unsplit.
MEMORY_BOUND = 0.1
TIMEOUT_SECONDS = 120

Verdict = Literal["agree", "DIFFER", "not checked", "ERROR"]
#: A verdict, what it is about, and why.
Row = tuple[Verdict, str, str]


class Machine:
    """One environment, with a session for real GPUs, one for virtual ones, and one that compares the two."""

    def __init__(self, python: str, folder: Path) -> None:
        choice = dataclasses.replace(stack_choice((), None, python), may_fall_back=False)
        self.folder, self.gpus = folder, len(real_gpus())
        self.sessions = {kind: Session(Options(choice, kind, use_stored=False)) for kind in ("cuda", "virtual", "both")}
        self.stack = self.sessions["cuda"].target(self._command([], 1), choice).stack

    def output_of(self, words: Callable[[str], list[str]], gpus: int) -> list[Any]:
        """Run a command on real and on virtual GPUs, and return the JSON that it wrote each time."""
        outputs = []
        for kind in ("cuda", "virtual"):
            file = self.folder / f"{kind}.json"
            file.unlink(missing_ok=True)
            result = self.sessions[kind].run_case(self._command(words(str(file)), gpus))
            if not file.exists():
                cause = result.crash.message if result.crash else _story(result)
                raise CannotRun(f"on {kind} devices: {cause}; see {result.logs}")
            outputs.append(json.loads(file.read_text()))
        return outputs

    def compare(self, case: Case, expected: str | None = None) -> Row:
        """Run a case on both kinds of device. Both must pass, or both show the `expected` signature alone."""
        needed = required_libraries(case, "warm")
        if absent := [name for name in needed if name not in self.stack.packages]:
            return "not checked", case.id, f"the environment lacks {', '.join(absent)}"
        if "trl" in needed and not self.stack.has_trl_trainer(case.settings.trainer):
            return "not checked", case.id, f"trl {self.stack.packages['trl']} has no such trainer"
        result = self.sessions["both"].run_case(case)
        if result.status in ("skipped", "error"):
            return "not checked" if result.status == "skipped" else "ERROR", case.id, _story(result)
        is_right = [finding.signature for finding in result.findings] == ([expected] if expected else [])
        return "agree" if is_right else "DIFFER", case.id, _story(result)

    def _command(self, words: list[str], gpus: int) -> Case:
        return unaltered_case(Command(tuple(words), str(self.folder)), gpus, TIMEOUT_SECONDS)


def _story(result: CaseResult) -> str:
    gaps = result.comparison.largest_gaps if result.comparison else {}
    parts = [result.reason, *(finding.headline for finding in result.findings)]
    return "; ".join(filter(None, [*parts, *(f"gap in {name} {gap:.1e}" for name, gap in gaps.items())]))


def rules(machine: Machine) -> Iterator[Row]:
    for name, gpus, ranks in (("recorded", 1, None), ("recorded", 1, 1), ("recorded", 1, 2), ("unrecorded", 2, None)):
        title = f"{name}.json" + (f", NCCL with {ranks} rank(s)" if ranks else "")
        if gpus > machine.gpus:
            yield "not checked", title, f"these rules need {gpus} GPUs"
            continue
        real, virtual = (_answers(document, ranks) for document in _recordings(machine, name, gpus, ranks))
        differing = [rule for rule in real if real[rule] != virtual[rule]]
        yield from (("DIFFER", rule, f"real {real[rule]}, virtual {virtual[rule]}") for rule in differing)
        yield "agree", title, f"{len(real) - len(differing)} of {len(real)} rules"


def _recordings(machine: Machine, name: str, gpus: int, ranks: int | None) -> list[Any]:
    def words(output: str) -> list[str]:
        script = [str(HERE / "record.py"), str(HERE / f"{name}.json"), output, "--signatures"]
        if not ranks:
            return [str(machine.stack.python), *script]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            rendezvous = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
        return [*_torchrun(machine, ranks), *rendezvous, *script, "--nccl"]

    return machine.output_of(words, gpus)


def _answers(document: dict[str, Any], ranks: int | None) -> dict[str, list[Any]]:
    """By rule: its result, or the type of its error and, for a misplaced tensor, the signature."""
    cases = [case for case in document["nccl" if ranks else "cases"] if case.get("world_size") == ranks]
    return {
        case["name"]: [case.get("result") or case["error_type"], *filter(_is_placement, [case.get("signature", "")])]
        for case in cases
    }


def _is_placement(signature: str) -> bool:
    return signature.startswith("placement:")


def _torchrun(machine: Machine, ranks: int) -> list[str]:
    return [str(machine.stack.python), "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]


def memory(machine: Machine) -> Iterator[Row]:
    real, virtual = machine.output_of(
        lambda output: [str(machine.stack.python), str(HERE / "peak_memory.py"), output], 1
    )
    is_near = real > 0 and abs(virtual - real) <= MEMORY_BOUND * real
    yield "agree" if is_near else "DIFFER", "peak memory", f"real {real:,} bytes, virtual {virtual:,}"


def check(machine: Machine) -> Iterator[Row]:
    gpus = min(2, machine.gpus)
    command = [*_torchrun(machine, gpus), str(GALLERY / "healthy" / "ddp_accumulation.py")]
    yield machine.compare(make_case({"command": command, "gpus": gpus}, machine.folder))


def sandbox(machine: Machine) -> Iterator[Row]:
    (kept := machine.folder / "kept").touch()
    command = [str(machine.stack.python), str(HERE / "in_sandbox.py"), kept.name]
    # A run on one GPU has no plainer one, and would be inconclusive. So it is held to a second run of itself.
    case = make_case({"command": command, "reference": command, "gpus": 1}, machine.folder)
    result = machine.sessions["cuda"].run_case(case)
    verdict: Verdict = "agree" if result.status == "passed" and kept.exists() else "DIFFER"
    detail = _story(result) if kept.exists() else "the command removed a real file"
    yield "ERROR" if result.status == "error" else verdict, f"{result.sandbox}, in {result.seconds:.0f} s", detail


def f1(machine: Machine) -> Iterator[Row]:
    if "trl" not in machine.stack.packages:
        yield "not checked", "F1", "the environment lacks trl"
        return
    case = make_case({"trainer": "reference_on_cpu.py:build", "parallelism": "fsdp1", "steps": 1}, HERE)
    yield machine.compare(dataclasses.replace(case, id="F1"), "placement:embedding")


def smoke(machine: Machine) -> Iterator[Row]:
    return map(machine.compare, load_cases(["smoke"]))


PARTS: dict[str, Callable[[Machine], Iterator[Row]]] = {
    part.__name__: part for part in (rules, memory, check, sandbox, f1, smoke)
}


def run_parts(machine: Machine, names: list[str]) -> int:
    counts: collections.Counter[Verdict] = collections.Counter()

    def show(verdict: Verdict, subject: str, detail: str) -> None:
        counts[verdict] += 1
        print(f"  {verdict:<12}{subject}" + (f": {detail}" if detail else ""), flush=True)

    started = time.monotonic()
    print(f"{machine.gpus} GPU(s);", ", ".join(map(" ".join, machine.stack.versions.items())), flush=True)
    for name in names:
        print(name, flush=True)
        try:
            for row in PARTS[name](machine):
                show(*row)
        except CannotRun as error:
            show("ERROR", name, str(error))
    print(
        ", ".join(f"{count} {verdict}" for verdict, count in counts.items()), f"in {time.monotonic() - started:.0f} s"
    )
    return 1 if counts["DIFFER"] else 3 if counts["ERROR"] or not counts["agree"] else 0


def main() -> int:
    parser = argparse.ArgumentParser("dev.py gpu", description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the environment with torch")
    parser.add_argument("--only", action="append", choices=PARTS, help="run this part alone; repeatable")
    arguments = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        try:
            machine = Machine(arguments.python, Path(folder))
        except SamestepError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_status
        try:
            return run_parts(machine, arguments.only or [*PARTS])
        finally:
            for session in machine.sessions.values():
                session.close()


if __name__ == "__main__":
    sys.exit(main())
