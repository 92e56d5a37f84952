"""`memory`, `traffic` and changed defaults, in comparisons and searches, on made-up stacks and runs."""

import dataclasses
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner

from samestep.cli import main
from samestep.records.events import Outcome
from samestep.records.finding import Finding
from samestep.records.source import module_path
from samestep.records.usage import Level, Share
from support.runs import MIB, change_step, train_on_paper

SIDES = ["--base=trl==1.1", "--head=trl==1.4"]
CACHE = Share("activations", "cache.py:3", "kept.append(keys)", "cache.py:update", 0, 8)


@pytest.fixture(autouse=True)
def scenario(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.yaml").write_text("parallelism: ddp\n")


@pytest.fixture
def releases(index):
    for minor in range(1, 5):
        index.publish("trl", f"1.{minor}", f"2026-04-0{minor}")
    for name in ("transformers", "accelerate", "peft", "datasets", "deepspeed", "bitsandbytes"):
        index.publish(name, "1.0", "2026-03-01")


def samestep(command, *arguments):
    done = CliRunner().invoke(main, [command, "s.yaml", "--json=r.json", *arguments], catch_exceptions=False)
    done.report = json.loads(Path("r.json").read_text()) if Path("r.json").exists() else None
    return done


def case_of(command, *arguments):
    (case,) = samestep(command, *arguments).report["cases"]
    return case


def signatures(case):
    return [finding["signature"] for finding in case["findings"]]


def since(monkeypatch, release, *changes):
    def alter(stack, run):
        for change in changes if stack.packages["trl"] >= release else ():
            change(run)

    train_on_paper(monkeypatch, alter)


def holding(level, size):
    """The level with more bytes at a new line, and with all other lines moved, as in a new release."""
    moved = [replace(share, location=f"{share.location}0") for share in level.shares]
    return Level(level.bytes + size, level.phase, [*moved, replace(CACHE, bytes=size)])


def higher_peak(size, when=lambda job: True):
    def change(run):
        if when(run.job.training):
            steps = run.recordings[-1].usage.steps
            steps[1] = replace(steps[1], peak=holding(steps[1].peak, size))

    return change


def more_traffic(size, calls):
    def change(run):
        steps, extra = (
            run.recordings[0].usage.steps,
            Share("all_gather", "log.py:2", "gather(x)", "log.py:f", size, calls),
        )
        sent = {"collective_bytes": MIB + size, "collectives": 1 + calls, "senders": [*steps[-1].senders, extra]}
        steps[-1] = replace(steps[-1], **sent)

    return change


def leaking(sizes):
    def change(run):
        steps = run.recordings[-1].usage.steps
        steps[:] = [replace(step, kept=holding(step.kept, size)) for step, size in zip(steps, sizes, strict=False)]

    return change


def other_loss(run):
    for rank in range(run.job.layout.world_size):
        change_step(run, rank, 2, loss=5.0)


def test_every_case_reports_its_usage_and_a_plain_run_measures_nothing(monkeypatch):
    jobs = []
    train_on_paper(monkeypatch, lambda stack, run: jobs.append(run.job))
    case = case_of("run")
    assert (case["usage"]["peak_bytes"], case["usage"]["collective_bytes"]) == ([4 * MIB] * 2, [MIB] * 2)
    assert "memory" not in case["checked"]
    assert not any(job.is_measuring for job in jobs)


def test_bytes_that_only_move_to_another_function_are_not_blamed(monkeypatch):
    def rename(run):
        steps = run.recordings[-1].usage.steps
        shares = [replace(share, function=f"{share.function}_anew") for share in steps[1].peak.shares]
        steps[1] = replace(steps[1], peak=replace(steps[1].peak, shares=shares))

    since(monkeypatch, "1.4", rename, higher_peak(MIB))
    (finding,) = case_of("compare", *SIDES)["findings"]
    assert (finding["location"], [label for label, _ in finding["details"]].count("also")) == (CACHE.location, 0)


def test_a_checkout_and_a_release_name_their_files_alike():
    Path("v2/src/lib/models").mkdir(parents=True)
    Path("v2/src/lib/__init__.py").touch()
    files = (Path("v2/src/lib/models/a.py").absolute(), "/env/site-packages/lib/models/a.py")
    assert [module_path(str(file)) for file in files] == ["lib/models/a.py"] * 2


def test_the_markdown_of_a_comparison_that_passes_says_what_was_compared(monkeypatch):
    train_on_paper(monkeypatch)
    assert samestep("compare", *SIDES, "--markdown=r.md").exit_code == 0
    assert all(words in Path("r.md").read_text() for words in ("trl 1.1 -> 1.4", "`sft-ddp`: largest gaps `loss 0.0"))


@pytest.mark.parametrize(
    ("more", "words"), [(["--python", sys.executable], "--python is the side"), (["python", "train.py"], "after --")]
)
def test_a_comparison_refuses_what_it_would_not_use(more, words):
    done = samestep("compare", *SIDES, *more)
    assert (done.exit_code, words in done.stderr) == (2, True)


def test_a_peak_that_grows_is_found_with_its_rank_phase_and_line(monkeypatch):
    since(monkeypatch, "1.4", higher_peak(MIB))
    (finding,) = case_of("compare", *SIDES)["findings"]
    assert finding["message"] == "peak memory grew from 4.0 MiB to 5.0 MiB (+25%), in the forward pass"
    assert (finding["signature"], finding["rank"], finding["step"]) == ("memory:changed peak", 1, 2)
    assert (finding["location"], finding["details"]) == ("cache.py:3", [["adds", "1.0 MiB of activations"]])


@pytest.mark.parametrize(("share", "status"), [(0.14, "passed"), (0.16, "failed")])
def test_the_bound_is_15_percent(monkeypatch, share, status):
    since(monkeypatch, "1.4", higher_peak(int(share * 4 * MIB)))
    case = case_of("compare", *SIDES)
    assert (case["status"], case["checked"][-2:]) == (status, ["memory", "traffic"])


@pytest.mark.parametrize(
    ("when", "status"),
    [
        (lambda job: (job.width, job.layers, job.least_vocabulary) == (2048, 16, 1 << 15), "failed"),
        (lambda job: job.width == 64, "passed"),
    ],
    ids=["at full size", "in a tiny model"],
)
def test_growth_counts_where_it_shows_at_a_real_scale(monkeypatch, when, status):
    since(monkeypatch, "1.4", higher_peak(MIB, when))
    assert case_of("compare", *SIDES)["status"] == status


@pytest.mark.parametrize(("head", "found"), [(1.6, True), (1.4, False)])
def test_activations_that_weights_hide_count_by_themselves(monkeypatch, head, found):
    def grow(stack, run):
        steps, size = run.recordings[0].usage.steps, int(MIB * (head if stack.packages["trl"] == "1.4" else 1))
        steps[-1] = dataclasses.replace(steps[-1], activations=Level(size, "forward"))

    train_on_paper(monkeypatch, grow)
    assert signatures(case_of("compare", *SIDES)) == ["memory:changed peak"] * found


@pytest.mark.parametrize(("base", "head", "found"), [(MIB, 2 * MIB, True), (0, MIB, False)])
def test_loading_counts_where_it_needs_more_than_training_keeps(monkeypatch, base, head, found):
    def load(stack, run):
        run.recordings[0].usage.loading = Level(head if stack.packages["trl"] == "1.4" else base)

    train_on_paper(monkeypatch, load)
    assert signatures(case_of("compare", *SIDES)) == ["memory:changed loading peak"] * found


@pytest.mark.parametrize(
    ("size", "calls", "found"), [(MIB, 1, ["traffic:changed bytes"]), (64, 40, ["traffic:changed count"]), (64, 4, [])]
)
def test_traffic(monkeypatch, size, calls, found):
    since(monkeypatch, "1.4", more_traffic(size, calls))
    case = case_of("compare", *SIDES)
    assert signatures(case) == found
    assert [finding["source"] for finding in case["findings"]] == ["gather(x)"] * len(found)


def test_savings_are_notes(monkeypatch):
    since(monkeypatch, "1.4", higher_peak(4 * MIB), more_traffic(MIB, 1))
    case = case_of("compare", "--base=trl==1.4", "--head=trl==1.1")
    assert (case["status"], case["measured_usage"]["base"]["peak_bytes"]) == ("passed", [4 * MIB, 8 * MIB])
    assert case["notes"] == [
        "in sft-ddp, peak memory fell from 8.0 MiB to 4.0 MiB (-50%)",
        "in sft-ddp, a step's traffic fell from 2.0 MiB to 1.0 MiB (-50%)",
    ]


@pytest.mark.parametrize(("checks", "found"), [("parity", []), ("traffic", ["traffic:changed bytes"])])
def test_a_case_that_chooses_its_checks_gets_only_those(monkeypatch, checks, found):
    Path("s.yaml").write_text(f"parallelism: ddp\nchecks: [{checks}]\n")
    since(monkeypatch, "1.4", higher_peak(MIB), more_traffic(MIB, 1))
    case = case_of("compare", *SIDES)
    assert (signatures(case), case["not_checked"], case["notes"]) == (found, {}, [])


def crash_when_measuring(run):
    if run.job.is_measuring:
        vars(run)["outcome"] = Outcome(Finding("crash", "it broke"))


def test_a_measuring_run_that_fails_is_no_finding_and_no_pass(monkeypatch):
    since(monkeypatch, "1.4", crash_when_measuring)
    case = case_of("compare", *SIDES)
    assert (case["findings"], list(case["not_checked"])[-2:]) == ([], ["memory", "traffic"])
    assert "memory was not checked: its measuring run did not finish: it broke" in case["notes"][0]


@pytest.mark.parametrize(
    ("sizes", "found", "notes"),
    [
        (range(0, 8 * MIB, MIB), ["memory:leak"], 0),
        ([step // 2 * MIB for step in range(8)], ["memory:leak"], 0),
        ([0, *[MIB] * 7], [], 0),
        ([0, MIB, 2 * MIB, 3 * MIB] * 2, [], 0),
        (range(0, 8 * 512, 512), [], 1),
    ],
    ids=["a leak", "every second step", "state that is made once", "a buffer that is emptied", "one scalar a step"],
)
def test_a_single_run_finds_memory_that_grows_with_every_step(monkeypatch, sizes, found, notes):
    Path("s.yaml").write_text("parallelism: ddp\nchecks: [memory]\n")
    since(monkeypatch, "", leaking(sizes))
    case = case_of("run")
    assert (signatures(case), case["checked"], len(case["notes"])) == (found, ["memory"], notes)
    assert [(finding["location"], finding["rank"]) for finding in case["findings"]] == [("cache.py:3", 1)] * len(found)


def test_changed_defaults_and_removed_arguments_are_in_every_report(monkeypatch):
    def configure(stack, run):
        run.recordings[0].usage.config_classes = ["trl.sft:SFTConfig"]
        is_old = stack.packages["trl"] == "1.1"
        own = {"bf16": False, "<b>gone</b>": 1} if is_old else {"bf16": True, "new": 1}
        run.recordings[0].defaults = {
            name: {"seed": 42, **own} for name in run.job.training.task_input.get("classes", ())
        }

    train_on_paper(monkeypatch, configure)
    done = samestep("compare", *SIDES, "--html=r.html", "--markdown=r.md")
    changed = [{"config": "SFTConfig", "name": "bf16", "base": False, "head": True}]
    assert (done.exit_code, done.report["changed_defaults"]) == (0, changed)
    assert done.report["cases"][0]["changed_defaults"] == changed
    assert done.report["removed_arguments"] == [{"config": "SFTConfig", "name": "<b>gone</b>"}]
    assert "defaults of SFTConfig changed: bf16 False -> True" in done.stdout
    assert "| `SFTConfig.bf16` | `False` | `True` |" in Path("r.md").read_text()
    assert "were removed: &lt;b&gt;gone" in Path("r.html").read_text()
    assert CliRunner().invoke(main, ["report", "r.json", "--json=merged.json"]).exit_code == 0
    assert json.loads(Path("merged.json").read_text())["changed_defaults"] == changed


def test_the_page_draws_memory_by_kind_and_refuses_a_timeline_that_does_not_add_up(monkeypatch):
    train_on_paper(monkeypatch)
    report = samestep("run", "--html=r.html").report
    page = Path("r.html").read_text()
    assert "Memory of ranks 0 to 1" in page
    assert "peak of 4.0 MiB in the forward phase: parameters 1.0 MiB, activations 3.0 MiB" in page
    assert '<path class="band activations" d="M56,108V10.0H172.0V83.5H288.0V108Z">' in page
    report["cases"][0]["usage"]["timelines"][0]["phases"].pop()
    Path("r.json").write_text(json.dumps(report))
    done = CliRunner().invoke(main, ["report", "r.json", "--html=r.html"])
    assert (done.exit_code, "cases[0].usage.timelines[0]" in done.stderr) == (2, True)


def faults_by_release(stack, run):
    """The numbers move one release before the usage does."""
    if stack.packages["trl"] >= "1.2":
        other_loss(run)
    if stack.packages["trl"] >= "1.3":
        for change in (higher_peak(MIB), more_traffic(MIB, 1), leaking(range(0, 8 * MIB, MIB))):
            change(run)


@pytest.mark.parametrize(
    ("option", "first_bad"),
    [
        ("--signature=memory", "1.3"),
        ("--signature=memory:changed peak", "1.3"),
        ("--signature=memory:leak", "1.3"),
        ("--signature=traffic", "1.3"),
        ("--numbers", "1.2"),
    ],
)
def test_a_bisect_follows_one_difference_past_the_others(monkeypatch, releases, option, first_bad):
    train_on_paper(monkeypatch, faults_by_release)
    report = samestep("bisect", "--package=trl", "--good=1.1", "--bad=1.4", option).report
    assert (report["first_bad"], report["unknown_between"]) == (first_bad, [])
    assert report["finding"]["signature"].startswith(option.partition("=")[2] or "parity")


def test_a_scenario_that_names_the_check_is_bisected_without_a_signature(monkeypatch, releases):
    Path("s.yaml").write_text("parallelism: ddp\nchecks: [traffic]\n")
    train_on_paper(monkeypatch, faults_by_release)
    assert samestep("bisect", "--package=trl", "--good=1.1", "--bad=1.4").report["first_bad"] == "1.3"


def test_a_scan_holds_each_release_against_the_first_and_gives_no_verdict_without_a_measurement(monkeypatch, releases):
    def alter(stack, run):
        {"1.2": higher_peak(MIB), "1.3": crash_when_measuring}.get(stack.packages["trl"], lambda run: None)(run)

    train_on_paper(monkeypatch, alter)
    report = samestep("scan", "--package=trl", "--from=1.1", "--to=1.4", "--signature=memory").report
    assert [probe["verdict"] for probe in report["probes"]] == ["good", "bad", "unknown", "good"]


def test_a_nightly_traces_memory_to_its_release(monkeypatch, releases):
    since(monkeypatch, "1.3", higher_peak(MIB))
    culprits = samestep("nightly", *SIDES).report["culprits"]
    assert [culprit["conclusion"] for culprit in culprits] == ["trl 1.3 is the first bad release"]


def test_one_probe_cannot_judge_growth(monkeypatch):
    train_on_paper(monkeypatch)
    done = samestep("probe", "--signature=traffic")
    assert (done.exit_code, "only between two stacks" in done.stderr) == (128, True)
