"""The workflows and the action. Their scripts run in bash, with a `samestep` that only records its arguments."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from ruamel.yaml import YAML

from samestep.cli import main

ROOT = Path(__file__).parents[2]
WORKFLOWS = {file.stem: YAML(typ="safe").load(file) for file in sorted(ROOT.glob(".github/workflows/*.yml"))}
ACTION = YAML(typ="safe").load(ROOT / ".github/actions/samestep/action.yml")
STEPS = {name: [step for job in flow["jobs"].values() for step in job["steps"]] for name, flow in WORKFLOWS.items()}
STEPS["action"] = ACTION["runs"]["steps"]
DEFAULTS = {name: entry["default"] for name, entry in ACTION["inputs"].items()} | {
    "python-path": "/tools/3.11/x64/bin/python"
}
AWKWARD = "a b; $(touch pasted) `touch pasted` \"'*"


def calls(name, values, folder):
    """The parsed options of each call. `values` gives what each expression in a step's `env` stands for."""
    recorder = folder / "samestep/bin/samestep"
    recorder.parent.mkdir(parents=True, exist_ok=True)
    recorder.write_text('#!/bin/sh\nprintf \'%s\\0\' "$@"\necho "$LD_LIBRARY_PATH" > libraries\n')
    recorder.chmod(0o755)
    runner = {"PATH": f"{recorder.parent}:{os.environ['PATH']}", "RUNNER_TEMP": folder, "GITHUB_STEP_SUMMARY": "s.md"}
    parsed = {}
    for step in STEPS[name]:
        if "samestep" in step.get("run", "") and "pip" not in step["run"]:
            own = {
                variable: values[text.strip("${} ").split(".")[-1]] for variable, text in step.get("env", {}).items()
            }
            shell = ["bash", "-eo", "pipefail", "-c", step["run"]]
            words = subprocess.check_output(shell, env={**runner, **own}, cwd=folder, text=True).split("\0")[:-1]
            command = main
            while isinstance(command, click.Group) and words:
                command = command.get_command(click.Context(command), words.pop(0))
            parsed[command.name] = command.make_context(command.name, words).params
    assert not (folder / "pasted").exists()
    return parsed


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_workflow_can_only_read(name):
    workflow = WORKFLOWS[name]
    assert workflow["permissions"] == {"contents": "read"}
    assert all("permissions" not in job and "timeout-minutes" in job for job in workflow["jobs"].values())
    checkouts = [step for step in STEPS[name] if step.get("uses", "").startswith("actions/checkout@")]
    assert [step["with"]["persist-credentials"] for step in checkouts] == [False] * len(workflow["jobs"])


def test_pull_requests_run_the_projects_checks_on_hosted_runners_only():
    triggered = {name for name, flow in WORKFLOWS.items() if any("pull_request" in event for event in flow["on"])}
    assert triggered == {"pull-request"}
    assert [job["runs-on"] for job in WORKFLOWS["pull-request"]["jobs"].values()] == ["ubuntu-latest", "macos-latest"]
    scripts = [step["run"] for step in STEPS["pull-request"] if "run" in step]
    assert scripts == [".ci/run", "python3 dev.py unit", "python3 dev.py smoke"]
    assert os.access(ROOT / ".ci/run", os.X_OK)


@pytest.mark.parametrize("name", STEPS)
def test_no_expression_is_pasted_into_a_script(name):
    assert [step["run"] for step in STEPS[name] if "${{" in step.get("run", "")] == []


def test_the_nightly_covers_three_stacks_on_real_gpus(tmp_path):
    matrix = WORKFLOWS["nightly"]["jobs"]["gpu"]["strategy"]["matrix"]["include"]
    nights = [calls("nightly", values, tmp_path)["nightly"] for values in matrix]
    assert [night["stack"] for night in nights] == ["pinned", "newest", "main"]
    assert {(night["devices"], night["summary"]) for night in nights} == {("cuda", Path("s.md"))}


def test_the_inputs_of_a_bisect_arrive_as_typed(tmp_path):
    inputs = dict.fromkeys(WORKFLOWS["bisect"]["on"]["workflow_dispatch"]["inputs"], AWKWARD)
    given = calls("bisect", {**inputs, "package": "trl", "devices": "cuda"}, tmp_path)["bisect"]
    assert [given[key] for key in ("expression", "good", "bad", "repo")] == [AWKWARD] * 4
    assert (given["files"], given["package"], given["markdown_file"]) == ((AWKWARD,), "trl", Path("s.md"))
    given = calls("bisect", {**inputs, "package": "", "repo": "", "devices": "virtual"}, tmp_path)["bisect"]
    assert (given["package"], given["repo"]) == (None, None)


def test_the_inputs_of_the_action_arrive_as_typed(tmp_path):
    given = calls("action", DEFAULTS, tmp_path)["run"]
    assert (given["files"], given["requirements"], given["shard"], given["python"]) == (("smoke",), (), None, None)
    inputs = {"scenarios": f"{AWKWARD}\n\n--b\n", "with": ".\ntrl >= 1\n", "as-of": AWKWARD, "shard": "2/3"}
    given = calls("action", {**DEFAULTS, **inputs}, tmp_path)["run"]
    assert (given["files"], given["requirements"]) == ((AWKWARD, "--b"), (".", "trl >= 1"))
    assert (given["as_of"], given["shard"]) == (AWKWARD, (2, 3))


def test_the_action_installs_the_checkout_that_it_is_in():
    [script] = [step["run"] for step in STEPS["action"] if "pip" in step.get("run", "")]
    place = script.split()[-1].strip('"').replace("$GITHUB_ACTION_PATH", str(ROOT / ".github/actions/samestep"))
    assert Path(place).resolve() == ROOT.resolve()


@pytest.mark.parametrize(
    ("setting", "sudo", "said"),
    [("echo 1", 'echo "$@"', "_userns=0"), ("echo 1", "exit 1", "::notice::"), ("exit 255", "echo called", None)],
    ids=["restricted", "no sudo", "no such setting"],
)
def test_the_action_allows_namespaces_on_a_hosted_runner_only(tmp_path, setting, sudo, said):
    [step] = [step for step in STEPS["action"] if "sysctl" in step.get("run", "")]
    assert step["if"] == "runner.environment == 'github-hosted' && runner.os == 'Linux'"
    for name, script in (("sysctl", setting), ("sudo", sudo)):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    shell = [shutil.which("bash"), "-eo", "pipefail", "-c", step["run"]]
    output = subprocess.check_output(shell, env={"PATH": str(tmp_path)}, text=True)
    assert said in output if said else not output


def test_the_action_checks_a_command(tmp_path):
    given = calls("action", {**DEFAULTS, "command": AWKWARD, "gpus": "4", "with": "frozen.txt"}, tmp_path)["check"]
    assert (given["words"], given["gpus"], given["requirements"]) == (("bash", "-ec", AWKWARD), 4, ("frozen.txt",))


def test_the_actions_python_finds_its_library_on_a_self_hosted_runner(tmp_path):
    calls("action", DEFAULTS, tmp_path)
    assert (tmp_path / "libraries").read_text() == "/tools/3.11/x64/lib\n"
    [script] = [step["run"] for step in STEPS["action"] if "pip" in step.get("run", "")]
    assert script.index("export LD_LIBRARY_PATH") < script.index("-m venv")


@pytest.mark.parametrize("name", STEPS)
def test_actions_are_pinned_by_commit(name):
    used = [step["uses"] for step in STEPS[name] if "uses" in step]
    assert used
    assert [action for action in used if not re.fullmatch(r"[\w/-]+@[0-9a-f]{40}", action)] == []


def test_the_long_tests_run_every_week_with_the_whole_history():
    assert WORKFLOWS["weekly"]["on"]["schedule"][0]["cron"].split()[2:] == ["*", "*", "0"]
    assert (STEPS["weekly"][0]["with"]["fetch-depth"], STEPS["weekly"][-1]["run"]) == (0, "python3 dev.py long")
