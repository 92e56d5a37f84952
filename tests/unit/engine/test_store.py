"""When a stored run stands in for a new one. The stack is an empty environment, and its runs are made up."""

import json
import sys
import venv
from pathlib import Path

import pytest
import safetensors.numpy

import samestep
from samestep.engine.jobs import job_for
from samestep.engine.store import RunStore
from samestep.launch.execution import Executor
from samestep.records import codec
from samestep.records.events import Outcome
from samestep.scenario.load import make_case
from samestep.stacks.recipe import Recipe
from samestep.stacks.stack import survey
from support.runs import healthy_run_of, train_on_paper

SITE = Path("env/lib/python{}.{}/site-packages".format(*sys.version_info))


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("env", symlinks=True)
    Path("mine.py").touch()
    Path("config.json").touch()


def write_run(job, folder):
    run = healthy_run_of(job)
    folder.output.mkdir(parents=True)
    (folder.output / "checkpoint").write_bytes(b"saved" * 9)
    folder.events.touch()
    codec.write(folder.recording_of(0), run.recording)
    safetensors.numpy.save_file(run.stored_tensors[0], folder.tensors(0))
    return Outcome()


def in_session(name, **settings):
    stack, job = survey(Path("env/bin/python").absolute(), "a test's"), job_for(make_case(settings, Path()), "virtual")
    return RunStore(name, use_stored=True).get(stack, job, "warm", lambda folder: write_run(job, folder))


@pytest.mark.parametrize(
    "settings", [{"trainer": "mine.py:go"}, {"model": "."}, {"trainer_args": {"chat_template_path": "owner/name"}}]
)
def test_a_run_with_unknown_inputs_is_shared_only_within_its_session(settings):
    first = in_session("a", **settings)
    assert in_session("a", **settings).folder == first.folder
    assert in_session("b", **settings).folder != first.folder


@pytest.mark.parametrize("way", ["editable", "path file", "PYTHONPATH"])
def test_a_stack_with_code_of_the_user_is_run_afresh(way, monkeypatch):
    if way == "editable":
        (info := SITE / "mine-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (info / "direct_url.json").write_text(json.dumps({"dir_info": {"editable": True}}))
    elif way == "path file":
        (SITE / "mine.pth").write_text(str(Path.cwd()))
    else:
        monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    assert [in_session(name).cached for name in "ab"] == [False, False]


def test_each_call_from_python_runs_a_function_afresh(monkeypatch):
    execute = samestep.Session.execute
    train_on_paper(monkeypatch)
    monkeypatch.setattr(samestep.Session, "execute", execute)
    monkeypatch.setattr(Executor, "run", lambda executor, stack, job, timeout, folder: write_run(job, folder))
    with samestep.Session() as session:
        own, built_in = ({session.run(trainer=name).logs for _ in range(2)} for name in ("mine.py:go", "sft"))
    assert (len(own), len(built_in)) == (2, 1)


@pytest.mark.parametrize("file", ["__init__.py", "kernels.so"])
def test_an_edit_to_any_installed_package_is_noticed(file):
    (SITE / "minor").mkdir()
    (SITE / "minor" / file).write_text("before")
    assert [in_session(name).cached for name in "ab"] == [False, True]
    (SITE / "minor" / file).write_text("and after")
    assert not in_session("c").cached


@pytest.mark.parametrize("name", ["rank-0.safetensors", "output/checkpoint"])
def test_a_file_with_zeroed_blocks_is_not_used(name):
    file = in_session("a").folder.path / name
    assert in_session("b").cached
    file.write_bytes(file.read_bytes()[:-32] + bytes(32))
    assert not in_session("c").cached


def test_a_git_stack_follows_its_own_branch_and_no_namesake(make_repository):
    repository = make_repository({}, "file", ["a", "b", "c"])
    repository.git("checkout", "--quiet", "--detach")
    recipe, keys = Recipe((f"trl @ git+file://{repository.path}@main",)), []
    for own, other in ((0, 0), (0, 1), (2, 1)):
        repository.git("branch", "--force", "main", repository.commits[own])
        repository.git("branch", "--force", "alice/main", repository.commits[other])
        keys.append(recipe.key())
    assert keys[0] == keys[1] != keys[2]


def test_an_event_that_comes_after_the_run_is_no_damage():
    first = in_session("a")
    first.folder.events.write_text('{"kind": "reaped"}\n')
    assert in_session("b").folder == first.folder
