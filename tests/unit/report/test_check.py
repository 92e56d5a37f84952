"""What the check of one command shows: its table, its verdict, its progress and its pages."""

import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from click.testing import CliRunner
from rich.console import Console

from samestep import cli
from samestep.checks.basis import Against, Basis
from samestep.cli.outputs import holds_report
from samestep.engine.results import CaseResult, not_checked_note
from samestep.engine.stretches import Moment, Stretch
from samestep.launch.output import ending, own_lines
from samestep.progress import Progress
from samestep.records.finding import Finding
from samestep.records.fit import Fit, PhaseMemory
from samestep.report import table
from samestep.report.check_terminal import CheckTerminal
from samestep.report.fit import fit_rows
from samestep.report.html import html_page
from samestep.report.json_report import cases_json
from samestep.report.live import PhasedLines
from samestep.report.markdown import markdown_page
from samestep.report.text import describe_result
from samestep.scenario.load import make_case

WHY = "the script does not resume by itself"
PASSED = CaseResult(
    make_case({"command": ["python", "train.py"], "gpus": 2}, Path()),
    status="passed",
    devices="virtual",
    seconds=41.2,
    checked=["placement", "parity", "files"],
    not_checked={"resume": WHY},
    compared_with={"parity": [Basis(Against.ONE_PROCESS, (1, 3), ("in fp32",))], "files": [Basis(Against.RANKS)]},
    reached=["step", "save", "exit"],
    notes=[not_checked_note("resume", WHY)],
    remarks=["the gradient is 75.6% away"],
    changed=["The model was shrunk."],
    output="loss 1.0",
)
RACE = Finding("files", "rank 0 saves last.pt while rank 1 reads it", "train.py:56")
FAILED = replace(PASSED, status="failed", findings=[RACE])
MARKUP = """</pre><img src=x onerror="alert(1)"> | `@name` [bold]"""
TOKEN = "hf_" + "a1" * 17


def printed(result, capsys, **options):
    CheckTerminal(**options).summary([result], lambda case: "samestep check -- train")
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]


def report(result):
    return json.loads(cases_json([result]))


def page(result):
    return BeautifulSoup(html_page(report(result)), "html.parser")


def texts(soup, selector):
    return [" ".join(element.get_text(" ").split()) for element in soup.select(selector)]


def test_a_pass_is_a_table_and_one_sentence(capsys):
    assert printed(PASSED, capsys) == [
        "phase reached check result compared with, or why not",
        "step yes parity held one process, steps 1 to 3, in fp32",
        "epoch end no",
        "evaluation no",
        "save yes",
        f"resume no resume not checked {WHY}",
        "exit yes",
        "throughout placement held",
        "files held the other ranks",
        "PASSED on 2 virtual GPUs in 41 s: 3 checks held, and the run got to its end but was not resumed; "
        "go ahead and launch it.",
    ]


def test_verbose_adds_what_is_routine(capsys):
    lines = printed(PASSED, capsys, is_verbose=True)
    assert lines[:2] == ["remark the gradient is 75.6% away", "changed The model was shrunk."]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reached": ["step"]}, "did not get to its end; rehearse the rest"),
        ({"reached": ["step", "save", "resume", "exit"]}, "got to its end; go ahead"),
        ({"notes": ["the command used 1 of the 2 GPUs"]}, "read the notes, then"),
        ({"status": "failed", "findings": [RACE]}, "files did not hold; start at train.py:56"),
        ({"status": "failed", "findings": [Finding("crash", "boom")]}, "the run crashed; `samestep explain`"),
        (
            {"status": "failed", "findings": [Finding("crash", "boom"), Finding("data", "lost rows"), RACE]},
            ": data and files did not hold and the run crashed;",
        ),
        ({"status": "xfailed", "findings": [RACE]}, "2 checks held, and only what was expected"),
        ({"status": "xpassed", "reason": "expected a finding of data"}, "data, but there was none"),
        ({"status": "inconclusive", "reason": "give --reference"}, "41 s: give --reference"),
        ({"status": "error", "reason": "add --with art"}, "ERROR in 41 s: add --with art"),
    ],
)
def test_the_last_line_has_the_verdict_and_the_next_step(capsys, changes, words):
    result = replace(PASSED, **changes)
    last = printed(result, capsys)[-1]
    assert (last.startswith(result.status.upper()), words in last) == (True, True), last


@pytest.mark.parametrize(
    ("status", "finding", "state"),
    [("failed", RACE, "failed"), ("xfailed", RACE, "known"), ("passed", replace(RACE, side="base"), "held")],
)
def test_a_finding_decides_its_checks_row(status, finding, state):
    rows = table.table_of(replace(PASSED, status=status, findings=[finding]))
    assert [row.state for row in rows if row.check in ("placement", "files")] == ["held", state]


def test_every_reference_has_words():
    assert {value for name, value in vars(Against).items() if name.isupper()} == set(table._REFERENCES)


def test_pytest_and_junit_get_the_table_too():
    text = " ".join(describe_result(FAILED, None).split())
    assert ("files failed the other ranks" in text, "shrunk" in text, text.count(WHY)) == (True, False, 1)


TORCHRUN_LOG = """\
W0101 torch/distributed/run.py:851] Setting OMP_NUM_THREADS
[rank1]: Traceback (most recent call last):
[rank1]:   File "train.py", line 4, in <module>
[rank1]: \x1b[31mValueError: give --data\x1b[0m
[rank0]: ValueError: give --data
E0101 torch/distributed/elastic/multiprocessing/api.py:1002] failed (exitcode: 2) local_rank: 0 (pid: 6)
Traceback (most recent call last):
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
======
{ranks}Root Cause (first observed failure):
  exitcode  : 2 (pid: 6)
======
""".format(ranks="  exitcode  : -15\n" * 200)


def test_a_failure_to_start_shows_the_scripts_own_error(tmp_path, capsys):
    (log := tmp_path / "log").write_text(TORCHRUN_LOG)
    assert own_lines(ending(log)) == ["ValueError: give --data"]
    result = replace(PASSED, status="error", reason="it failed", notes=[], output=ending(log))
    assert printed(result, capsys) == ["output ValueError: give --data", "ERROR in 41 s: it failed"]
    assert "ValueError: give --data" in markdown_page(report(result))


def test_progress_has_the_time_the_phase_and_what_remains_and_says_nothing_twice():
    file, now = io.StringIO(), [0.0]
    show = PhasedLines(Console(file=file, soft_wrap=True, force_terminal=False), lambda: now[0])
    for now[0], progress in (
        (1, Progress("phase", "rehearsal", ("metrics", "resume"))),
        (2, Progress("running", "running train")),
        (9, Progress("running", "step 1 of 3")),
        (60, Progress("phase", "metrics", ("resume",))),
        (61, Progress("running", "evaluating")),
        (70, Progress("running", "evaluating")),
        (80, Progress("running", "step 1 of 3")),
    ):
        show(progress)
    for now[0] in (90, 91, 92):
        show.tick()
    assert file.getvalue().splitlines() == [
        " 0:02  rehearsal  running train (then metrics, resume)",
        " 0:09  rehearsal  step 1 of 3",
        " 1:01  metrics    evaluating (then resume)",
        " 1:31  metrics    still at work (then resume)",
    ]


def test_the_page_opens_with_the_table_and_the_timeline():
    steps = [Moment("steps", steps=(1, 7))]
    race = [[Moment(kind, "last.pt", location="train.py:5", is_fault=True)] for kind in ("saves", "reads")]
    soup = page(replace(FAILED, timeline=[Stretch([steps, steps]), Stretch(race, 1, "barrier")]))
    assert [each["id"] for each in soup.select("main [id]")] == ["checks", "rehearsal", "output"]
    assert texts(soup, "#checks tr")[-1] == "files ✕ failed the other ranks"
    assert texts(soup, "#rehearsal tr") == [
        "rank 0 rank 1",
        "steps 1 to 7 steps 1 to 7",
        "barrier",
        "✕ saves last.pt at train.py:5 ✕ reads last.pt at train.py:5",
    ]
    assert {"The model was shrunk.", "the gradient is 75.6% away"} <= set(texts(soup, "dd"))
    assert not soup.select("script, form")


def test_an_interrupted_check_is_not_said_to_have_run_nothing():
    text = markdown_page(json.loads(cases_json([], selected=1)))
    assert ("1 of 1 cases did not finish" in text, "Nothing ran" in text) == (True, False)


def test_a_rank_that_does_not_save_has_no_peak_in_saving():
    sizes = [2048, 0]
    rows = fit_rows(Fit(sizes, sizes, "saving", [PhaseMemory("saving", sizes, sizes)]))
    assert rows[0] == ("memory", "saving: 2.0 KiB allocated, 2.0 KiB reserved")


def test_many_ranks_that_did_the_same_share_a_column():
    soup = page(replace(PASSED, timeline=[Stretch([[Moment("saves", "a")], *[[Moment("exit")]] * 4])]))
    assert texts(soup, "#rehearsal th") == ["rank 0", "ranks 1, 2, 3, 4"]


def test_a_users_text_stays_text_and_has_no_secret(capsys):
    said = f"{MARKUP} {TOKEN}"
    moment, finding = Moment("crashes", said, location=said), Finding("crash", said, said)
    result = replace(FAILED, output=said, timeline=[Stretch([[moment]])], findings=[finding])
    soup = page(result := replace(result, not_checked={"resume": said}))
    assert (soup.select("img"), soup.select_one("#output").text) == ([], f"{MARKUP} ***")
    assert TOKEN not in str(soup) + markdown_page(report(result)) + "".join(printed(result, capsys))


def test_the_summary_of_a_job_has_the_table(tmp_path):
    text = markdown_page(report(FAILED))
    assert text.startswith("## samestep check: failed\n\n❌ FAILED on 2 virtual GPUs in 41 s: `files` did not hold")
    assert "| step | yes | `parity` | ✅ held | `one process, steps 1 to 3, in fp32` |" in text
    for name, content in (("r.md", text), ("r.html", html_page(report(FAILED)))):
        (tmp_path / name).write_text(content, encoding="utf-8")
        assert holds_report(tmp_path / name)


def test_a_report_from_before_the_table_still_opens():
    old = report(FAILED)
    for key in ("compared_with", "remarks", "timeline", "output"):
        del old["cases"][0][key]
    assert "files ✕ failed" in texts(BeautifulSoup(html_page(old), "html.parser"), "#checks tr")


def test_the_help_has_every_command_under_a_task():
    tasks = CliRunner().invoke(cli.main, ["--help"]).output.split("\n\n")[-3:]
    assert [task.partition(":")[0] for task in tasks] == ["Check my training", "Test library versions", "Run in CI"]
    modules = {file.stem.removesuffix("_command") for file in Path(cli.__file__).parent.glob("*_command.py")}
    assert sorted(line.split()[0] for task in tasks for line in task.splitlines()[1:]) == sorted(modules)
