"""bisect, scan and probe, over toy releases and commits that a command tells apart."""

import signal
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.records.finding import Finding
from samestep.search.halving import find_boundary
from samestep.search.probe import Observation, judge

GOOD, BAD, BROKEN = "", "raise ValueError('the bug')", "import missing_module"
IMPORT_TOY = ["--", "python", "-c", "import toy"]

BACKEND = """
import os, zipfile
def build_editable(folder, *args, **kwargs):
    with zipfile.ZipFile(f"{folder}/toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy.pth", os.getcwd())
        wheel.writestr("toy-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: toy\\nVersion: 1\\n")
        wheel.writestr("toy-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("toy-1.dist-info/RECORD", "")
    return "toy-1-py3-none-any.whl"
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.booleans(), max_size=60), st.lists(st.booleans(), max_size=60))
def test_halving_finds_the_narrowest_range_and_tries_nothing_twice(before, after):
    verdicts = ["good", *("good" if known else "unknown" for known in before)]
    verdicts += [*("bad" if known else "unknown" for known in after), "bad"]
    tried = []
    good, bad = find_boundary(len(verdicts), lambda index, _: tried.append(index) or verdicts[index])
    assert (verdicts[good], verdicts[bad]) == ("good", "bad")
    assert set(verdicts[good + 1 : bad]) <= {"unknown"}
    assert len(tried) == len(set(tried))
    assert "unknown" in verdicts or len(tried) <= len(verdicts).bit_length()


def publish(index, *codes):
    """Releases 1.0, 1.1 and so on, a day apart. None stands for one that cannot be installed."""
    for name in ("deepspeed", "bitsandbytes"):  # without them, each build would first have to find out what fits
        index.publish(name, "0.1", "2026-03-01")
    for number, code in enumerate(codes):
        index.publish("toy", f"1.{number}", f"2026-04-{number + 1:02}", code or "", ["peft>=9"] * (code is None))


def verdicts(done):
    return {probe["version"]: probe["verdict"] for probe in done.report["probes"]}


def test_bisect_steps_around_unknown_releases_and_says_what_else_changed(index, cli):
    publish(index, GOOD, GOOD, None, BROKEN, GOOD, BAD, BAD)
    index.publish("peft", "0.2", "2026-04-06")
    done = cli("bisect", "--package", "toy", "--good", "1.0", "--bad", "1.6", *IMPORT_TOY)
    assert (done.status, done.report["last_good"], done.report["first_bad"]) == (0, "1.4", "1.5")
    assert list(verdicts(done))[:2] == ["1.0", "1.6"]
    assert verdicts(done)["1.3"] == "unknown"
    assert "toy 1.5 is the first bad release" in done.out
    assert "changed: peft 0.1 -> 0.2" in done.out


@pytest.mark.long
def test_a_date_of_the_users_holds_for_every_probe(index, cli):
    publish(index, GOOD, BAD)
    index.publish("peft", "0.2", "2026-04-02")
    done = cli("bisect", "--package", "toy", "--good", "1.0", "--bad", "1.1", "--as-of", "2026-03-20", *IMPORT_TOY)
    assert [probe["versions"]["peft"] for probe in done.report["probes"]] == ["0.1", "0.1"]


@pytest.mark.long
def test_bisect_says_when_it_is_left_with_a_range(index, cli):
    publish(index, GOOD, None, BROKEN, BAD)
    done = cli("bisect", "--package", "toy", "--good", "1.0", "--bad", "1.3", *IMPORT_TOY)
    assert done.report["unknown_between"] == ["1.1", "1.2"]
    assert "is one of toy 1.1, 1.2, 1.3" in done.out


@pytest.mark.long
def test_bisect_finds_a_fix(index, cli):
    publish(index, BAD, BAD, GOOD, GOOD)
    done = cli("bisect", "--package", "toy", "--good", "1.3", "--bad", "1.0", *IMPORT_TOY)
    assert done.report["is_fix"]
    assert "toy 1.2 is the first good release; 1.1 is the last bad one" in done.out


@pytest.mark.long
def test_bisect_over_dates_blames_one_of_the_packages_that_changed(index, cli):
    for name, code in (("accelerate", GOOD), ("peft", BAD), ("trl", GOOD)):
        index.publish(name, "0.2", "2026-04-03", code)
    done = cli("bisect", "--good", "2026-04-01", "--bad", "2026-04-05", "--", "python", "-c", "import peft")
    assert (done.report["first_bad"], done.report["blamed"]) == ("2026-04-03", ["peft"])
    assert "blame   peft 0.1 -> 0.2" in done.out


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--package", "toy", "--good", "1.0", "--bad", "1.1"], 2, "both ends are good"),
        (["--package", "toy", "--good", "1.2", "--bad", "1.3"], 2, "both ends are bad"),
        (["--package", "toy", "--good", "1.2", "--bad", "1.0"], 2, "swap them"),
        (["--package", "toy", "--good", "1.0", "--bad", "1.0"], 2, "the same release"),
        (["--package", "toy", "--good", "1.4", "--bad", "1.2"], 3, "--good 1.4 gives no verdict"),
        (["--package", "toy", "--good", "1.0", "--bad", "1.9"], 2, "no release matches toy==1.9"),
        (["--package", "tyo", "--good", "1.0", "--bad", "1.2"], 2, "no package named 'tyo'"),
        (["--package", "toy", "--good", "main", "--bad", "1.2"], 2, "give --repo"),
        (["--good", "1.0", "--bad", "1.2"], 2, "give --package"),
        (["--package", "toy", "--good", "a", "--bad", "b", "--repo", "nowhere"], 2, "no folder nowhere"),
    ],
)
def test_a_bisect_that_cannot_start_says_why(index, cli, arguments, status, words):
    publish(index, GOOD, GOOD, BAD, BAD, None)
    done = cli("bisect", *arguments, *IMPORT_TOY)
    assert done.status == status
    assert words in done.err


@pytest.mark.long
def test_an_interrupted_search_of_a_command_starts_afresh(index, tmp_path):
    publish(index, GOOD, GOOD, BAD, BAD)
    command = [sys.executable, "-m", "samestep", "scan", "--package=toy", "--from=1.0", "--to=1.3", *IMPORT_TOY]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as first:
        while "probing 1.2" not in first.stdout.readline():
            assert first.poll() is None
        first.send_signal(signal.SIGINT)
    second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "resuming" not in second and "probing 1.1" in second
    assert second.endswith("toy!=1.2,!=1.3\n")


def test_scan_shows_a_bug_that_came_back(index, cli):
    publish(index, GOOD, BAD, BAD, GOOD, BROKEN, BAD)
    done = cli("scan", "--package", "toy", "--from", "1.0", "--to", "1.5", *IMPORT_TOY)
    assert done.status == 1
    assert list(verdicts(done).values()) == ["good", "bad", "bad", "good", "unknown", "bad"]
    assert "bad     1.1 to 1.2  crash: ValueError: the bug" in done.out
    assert done.out.endswith("toy!=1.1,!=1.2,!=1.5\n")


@pytest.mark.long
def test_scan_says_when_the_version_makes_no_difference(index, cli):
    publish(index, BAD, BAD)
    done = cli("scan", "--package", "toy", "--from", "1.0", "--to", "1.1", *IMPORT_TOY)
    assert "makes no difference" in done.out
    assert done.report["requirement"] is None


@pytest.fixture
def repository(make_repository):
    codes = [GOOD, GOOD, GOOD, BROKEN, GOOD, BAD, "def (", BAD]
    return make_repository({"backend.py": BACKEND, "pyproject.toml": PYPROJECT}, "toy.py", codes)


@pytest.mark.long
def test_a_commit_bisect_leaves_the_work_tree_alone(index, cli, repository):
    (repository.path / "toy.py").write_text("unsaved work")
    before = {file: file.read_bytes() for file in repository.path.rglob("*") if file.is_file()}
    done = cli("bisect", "--package=toy", "--repo", repository.path, "--good=HEAD~7", "--bad=HEAD", *IMPORT_TOY)
    assert (done.report["last_good"], done.report["first_bad"]) == tuple(repository.commits[4:6]), done.err
    assert "commit  change 5" in done.out
    assert {file: file.read_bytes() for file in repository.path.rglob("*") if file.is_file()} == before


@pytest.mark.long
def test_git_bisect_can_drive_samestep(index, repository):
    repository.git("bisect", "start", repository.commits[-1], repository.commits[0])
    printed = repository.git("bisect", "run", sys.executable, "-m", "samestep", "probe", "--with", ".", *IMPORT_TOY)
    assert f"{repository.commits[5]} is the first bad commit" in printed
    assert "git bisect skip" in repository.git("bisect", "log")


def test_a_wrong_call_stops_git_bisect_instead_of_counting_as_bad(cli):
    wrong_calls = ("missing.yaml", "--no-such-option", "--json=/dev/null/report.json")
    assert {cli("probe", wrong).status for wrong in wrong_calls} == {128}


def test_a_signature_from_the_bad_end_is_followed_whole():
    seen = Observation({"case": [Finding("parity", "", kind="gradient norm")]})
    assert judge("1.0", seen, "parity:gradient", whole=True).verdict == "unknown"
    assert judge("1.0", seen, "parity:gradient").verdict == "bad"
