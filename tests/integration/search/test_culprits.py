"""The nightly's search, over toy releases and commits. A stack is bad if importing its packages raises."""

import datetime
import math
import subprocess
from pathlib import Path

import pytest

from samestep.engine.options import Options
from samestep.engine.results import CaseResult
from samestep.records.finding import Finding
from samestep.report.nightly import failure_entry, nightly_markdown
from samestep.scenario.case import Case
from samestep.scenario.schema import Expectation
from samestep.scenario.settings import Settings
from samestep.search import nightly
from samestep.search.nightly import Investigator, distinct_failures
from samestep.search.nightly_git import at_current_commit
from samestep.search.nightly_stacks import base_stack, head_stack
from samestep.search.probe import Observation
from samestep.stacks.installer import BuildFailed
from samestep.stacks.provider import StackChoice, StackProvider
from support.toy_package import BACKEND, PYPROJECT

BUG = "raise ValueError('the bug')"
CASE = Case("sft-ddp", Settings(), file=Path("cases.yaml"))
TODAY = datetime.date(2026, 5, 1)
MARCH = StackChoice(as_of=datetime.date(2026, 3, 31))
NEWEST = head_stack("newest", StackChoice(), StackChoice(), TODAY)


class Imports:
    own_date = None

    def identity(self):
        return "imports"

    def observe(self, stack, only=None, base=None):
        try:
            built = StackProvider().get(stack)
        except BuildFailed as error:
            return Observation(obstacle=str(error))
        done = subprocess.run([built.python, "-c", "import accelerate, transformers, peft, trl"], capture_output=True)
        last_lines = done.stderr.decode().splitlines()[-1:]
        findings = [Finding("crash", line, kind=line.partition(":")[0]) for line in last_lines]
        return Observation({CASE.id: findings}, packages=built.packages)


def investigate(base, head, deadline=math.inf, listener=lambda _: None):
    """The failure's JSON entry, and the summary."""
    seen = Imports().observe(head)
    [failure] = distinct_failures(
        [CaseResult(CASE, status="failed", findings=seen.findings[CASE.id], packages=seen.packages)]
    )
    Investigator(lambda _: Imports(), base, head, deadline, listener).investigate(failure)
    return failure_entry(failure), nightly_markdown([failure], base, Options(head), None)


def publish(index, name, *codes, requires=()):
    for number, code in enumerate(codes, 2):
        index.publish(name, f"0.{number}", f"2026-04-{number:02}", code, requires)


def test_one_of_several_upgraded_libraries_is_blamed_and_bisected(index):
    publish(index, "accelerate", "")
    publish(index, "transformers", "", "", BUG, BUG)
    publish(index, "trl", "", requires=["transformers>=0.3"])
    entry, summary = investigate(MARCH, NEWEST)
    assert (entry["is_new"], entry["suspects"]) == (True, {"transformers": ("0.1", "0.5")})
    assert "### `transformers 0.4` is the first bad release" in summary
    assert "--package transformers --good 0.3 --bad 0.4 --with" in summary


@pytest.mark.long
def test_a_dependency_can_be_the_culprit(index):
    index.publish("peft", "0.1.1", "2026-03-02", "import hub", ["hub", "other"])
    for name in ("hub", "other"):
        index.publish(name, "0.1", "2026-03-01")
    publish(index, "hub", "", BUG, BUG)
    publish(index, "other", "")
    publish(index, "trl", "")
    entry, _ = investigate(MARCH, NEWEST)
    assert entry["conclusion"] == "hub 0.3 is the first bad release"


@pytest.mark.long
def test_libraries_that_cannot_be_upgraded_apart_are_tried_in_turn(index):
    index.publish("trl", "0.1.1", "2026-03-02", requires=["transformers<0.2"])
    publish(index, "transformers", "", BUG)
    publish(index, "trl", "")
    entry, _ = investigate(MARCH, NEWEST)
    assert list(entry["suspects"]) == ["transformers", "trl"]
    assert entry["conclusion"] == "transformers 0.3 is the first bad release"


def test_a_branch_is_bisected_from_where_the_release_left_it(index, make_repository):
    repository = make_repository({"backend.py": BACKEND, "pyproject.toml": PYPROJECT}, "trl.py", ["", "", BUG, BUG])
    release = repository.git("commit-tree", "-p", repository.commits[0], "-m", "release", "HEAD~3^{tree}")
    repository.git("tag", "-a", "-m", "release", "v0.1", release)
    url = f"trl @ git+{repository.path.rename(repository.path.with_name('trl')).as_uri()}"
    assert at_current_commit(f"{url}@v0.1") == f"{url}@{release}"
    head = head_stack(None, StackChoice(), StackChoice((url,)), TODAY)
    assert head == StackChoice((f"{url}@{repository.commits[-1]}",), TODAY)
    entry, summary = investigate(MARCH, head)
    assert entry["conclusion"] == f"trl {repository.commits[2][:12]} is the first bad commit"
    assert "commit  change 2" in summary


@pytest.mark.parametrize(
    ("on_base", "is_new", "obstacle"),
    [(BUG, False, "the base fails in the same way"), ("raise KeyError('`<b>`')", None, "the base gives no verdict")],
)
def test_nothing_is_blamed_unless_the_base_passes(index, on_base, is_new, obstacle):
    index.publish("trl", "0.1.1", "2026-03-02", on_base)
    publish(index, "trl", BUG)
    entry, summary = investigate(MARCH, NEWEST)
    assert (entry["is_new"], entry["suspects"], entry["bisect"]) == (is_new, {}, None)
    assert f"stopped {obstacle}" in summary


def test_a_search_that_runs_out_of_time_tells_how_far_it_got(index, monkeypatch):
    publish(index, "trl", "", "", "", "", BUG, BUG)
    probed = []
    monkeypatch.setattr(nightly, "time", type("Clock", (), {"monotonic": lambda: "0.4" in probed}))
    entry, summary = investigate(MARCH, NEWEST, 1, lambda probe: probed.append(probe.version))
    assert entry["obstacle"] == "the time budget ran out"
    assert "### The change lies between `trl 0.4`, which is good, and `trl 0.7`" in summary
    assert "--good 0.4 --bad 0.7" in summary


def test_failures_are_told_apart_by_their_unexpected_finding():
    known, new = Finding("placement", "known"), Finding("parity", "new")
    expecting = Case("a", Settings(), expectations=(Expectation(check="placement", reason="known"),))
    results = [
        CaseResult(CASE, status="failed", findings=[known]),
        CaseResult(expecting, status="failed", findings=[known, new]),
    ]
    results += [
        CaseResult(CASE, status="failed", findings=[new]),
        CaseResult(expecting, status="xfailed", findings=[known]),
    ]
    assert [(failure.finding, len(failure.results)) for failure in distinct_failures(results)] == [(new, 2), (known, 1)]


def test_only_heads_without_a_pin_take_todays_date():
    nothing, pin = StackChoice(), StackChoice(("trl==1.0",))
    assert head_stack(None, nothing, nothing, TODAY) == StackChoice((), TODAY)
    assert head_stack(None, pin, nothing, TODAY) == StackChoice(pin.packages, TODAY)
    assert head_stack(None, nothing, pin, TODAY) == pin
    assert head_stack("pinned", pin, nothing, TODAY) == base_stack(pin, nothing)
