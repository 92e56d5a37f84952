"""Choosing, building and pruning stacks."""

import datetime
import os
import platform
import signal
import subprocess
import sys
import sysconfig
import types

import pytest
from click.testing import CliRunner
from packaging.specifiers import SpecifierSet

import samestep
from samestep import Options
from samestep.cli import main
from samestep.errors import CannotRun, UsageError
from samestep.launch.environment import stack_environment
from samestep.progress import ignore
from samestep.scenario.requirements import normalize_requirement, overlay, package_name
from samestep.stacks import build as stack_building
from samestep.stacks import fitting, installer
from samestep.stacks.build import MANIFEST
from samestep.stacks.index import Sources, pip_sources
from samestep.stacks.provider import StackChoice, StackProvider
from samestep.stacks.recipe import DEFAULT_TORCH, Recipe

BUILD = """
from samestep.stacks.provider import StackChoice, StackProvider
StackProvider(lambda progress: print(progress.activity)).get(StackChoice(("trl==0.1",)))
"""


def build(*packages, as_of=None, needs=()):
    return StackProvider().get(StackChoice(packages, as_of and datetime.date.fromisoformat(as_of)), needs)


@pytest.fixture
def history(index):
    index.publish("trl", "0.2", "2026-03-10")
    index.publish("peft", "0.2", "2026-03-10")
    index.publish("peft", "0.3", "2026-03-11")
    index.publish("deepspeed", "0.1", "2026-03-01")
    return index


def test_unpinned_packages_follow_the_newest_pin_but_torch_does_not(history):
    versions = build("trl==0.2", "accelerate==0.1").versions
    assert (versions["peft"], versions["torch"]) == ("0.2", "2.13.0")
    assert "deepspeed" not in versions
    assert "deepspeed" in build("trl==0.2", needs=["deepspeed"]).versions


def test_a_given_date_binds_all_but_the_pins(history):
    versions = build("trl==0.2", as_of="2026-03-05").versions
    assert (versions["trl"], versions["peft"]) == ("0.2", "0.1")


def test_an_unpinned_library_is_not_taken_from_years_ago_unless_a_pin_needs_it(history):
    for number, day in enumerate(("2020-01-01", "2025-01-01", "2025-06-01", "2026-03-01")):
        history.publish("fsspec", f"1.{number}", day)
    history.pages["datasets"].clear()
    history.publish("datasets", "1.0", "2020-01-01")
    for minor in range(12):
        history.publish("datasets", f"2.{minor}", "2025-01-01", requires=["fsspec<1.3"])
    history.publish("trl", "0.3", "2026-03-10", requires=["fsspec"])
    assert build("trl==0.3").versions["datasets"] == "2.11"
    assert build("trl==0.3", "fsspec==1.3").versions["datasets"] == "1.0"


def test_a_bare_torch_is_the_torch_of_the_date(history):
    history.publish("torch", "2.10.0", "2026-02-01")
    assert build("trl==0.2", "torch").versions["torch"] == "2.10.0"


def test_a_pin_may_come_from_a_folder_of_wheels(history, tmp_path, monkeypatch):
    history.publish("private", "1.0+local", "2026-03-01")
    del history.pages["private"]
    (name,) = (name for name in history.wheels if name.startswith("private"))
    (tmp_path / name).write_bytes(history.wheels[name])
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    assert build("trl==0.2", "private==1.0+local").packages["private"] == "1.0+local"


def test_a_built_stack_needs_no_index(history):
    first = build("trl==0.2")
    history.pages.clear()
    assert build("trl==0.2").python == first.python


@pytest.mark.parametrize(
    ("requirement", "words"),
    [("nosuch==1.0", "no package named 'nosuch'"), ("peft==0.2.5", "the nearest are 0.1, 0.2, 0.3")],
)
def test_what_the_index_lacks_is_a_wrong_call(history, requirement, words):
    with pytest.raises(UsageError, match=words):
        build(requirement)


def test_an_unreachable_index_is_named_without_its_password(index, monkeypatch):
    index.shutdown()
    index.server_close()
    monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{index.server_port}/simple/")
    with pytest.raises(CannotRun, match=r"cannot reach the package index http://\*\*\*@127\.0\.0\.1"):
        build("trl==0.1")


def test_a_failed_build_says_why_and_leaves_nothing(index, tmp_path):
    index.publish("trl", "0.3", "2026-03-10", requires=["peft>=9"])
    with pytest.raises(CannotRun, match="peft>=9"):
        build("trl==0.3")
    assert not [entry for entry in (tmp_path / "cache/stacks").iterdir() if entry.is_dir()]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_leaves_no_half_stack(index, tmp_path, stop):
    index.serving.clear()
    process = subprocess.Popen([sys.executable, "-c", BUILD], start_new_session=True, stderr=subprocess.DEVNULL)
    assert index.asked_for_wheel.wait(60)
    os.killpg(process.pid, stop)
    process.wait()
    stacks = tmp_path / "cache/stacks"
    assert not list(stacks.glob(f"*/{MANIFEST}"))
    assert stop == signal.SIGKILL or not list(stacks.glob("*/bin"))
    index.serving.set()
    assert build("trl==0.1").versions["trl"] == "0.1"


def test_two_processes_that_ask_for_one_stack_build_it_once(index):
    index.serving.clear()
    first = subprocess.Popen([sys.executable, "-u", "-c", BUILD], stdout=subprocess.PIPE, text=True)
    assert index.asked_for_wheel.wait(60)
    second = subprocess.Popen([sys.executable, "-u", "-c", BUILD], stdout=subprocess.PIPE, text=True)
    assert second.stdout.readline() == "waiting\n"
    index.serving.set()
    assert "building" in first.communicate()[0]
    assert second.communicate()[0] == "detail\n"
    assert (first.returncode, second.returncode) == (0, 0)


def test_a_trainer_that_trl_lacks_moves_to_a_stack_that_has_it(history):
    history.publish("trl", "1.12.0", "2026-03-02")
    stack, note = StackProvider().for_trainer("ppo", StackChoice(("trl==0.2", "peft==0.3")))
    assert (stack.versions["trl"], stack.versions["peft"]) == ("1.12.0", "0.3")
    assert note.startswith("trl 0.2 has no ppo trainer; ran on the stack of")


def test_the_cache_lists_and_prunes_all_but_what_is_in_use(history, cli):
    subprocess.run([sys.executable, "-c", BUILD], check=True)
    in_use = build("trl==0.2")
    entries = cli("cache").report["entries"]
    assert sorted(entry["description"] for entry in entries) == ["the stack of trl==0.1", "the stack of trl==0.2"]
    assert all(entry["size"] > entry["own_size"] > 0 for entry in entries)
    assert cli("cache", "prune").out == "removed nothing\n"
    assert "kept 1 in use" in cli("cache", "prune", "--all").out
    assert [entry["path"] for entry in cli("cache").report["entries"]] == [str(in_use.bin.parent)]


def test_pips_settings_are_carried_over(index, tmp_path, monkeypatch):
    config = tmp_path / "pip.conf"
    config.write_text(f"[global]\nindex-url = http://127.0.0.1/old\nfind_links = {tmp_path}\n  /gone\ncert = /my.pem\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    sources = pip_sources()
    assert sources.uv_arguments() == [f"--default-index={os.environ['PIP_INDEX_URL']}", f"--find-links={tmp_path}"]
    assert sources.uv_environment() == {"SSL_CERT_FILE": "/my.pem"}


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("TRL == 0.16", "trl"),
        ("git+https://example.org/org/trl.git@release/v1", "trl"),
        ("peft @ git+https://example.org/fork", "peft"),
        ("./my fork", "accelerate"),
    ],
)
def test_any_kind_of_requirement_replaces_a_pin_of_the_same_package(tmp_path, typed, name):
    (tmp_path / "my fork").mkdir()
    (tmp_path / "my fork/setup.py").write_text('setup(\n    name="accelerate",\n)')
    requirement = normalize_requirement(typed, tmp_path)
    assert package_name(requirement) == name
    assert overlay([f"{name}==0.1", "other"], [requirement]) == (requirement, "other")


def test_no_dependency_of_the_controller_leaks_into_a_stack(default_stack):
    probe = "import samestep.records, importlib.util as u; print([u.find_spec(n) for n in ('uv', 'xdist')])"
    found = subprocess.check_output(
        [default_stack.python, "-c", probe], env=stack_environment(default_stack), text=True
    )
    assert found.strip() == "[None, None]"


def test_a_stack_is_built_from_a_file_with_its_index_and_constraints(history, tmp_path, monkeypatch):
    history.publish("trl", "0.3", "2026-03-10", requires=["fsspec"])
    for version in ("1.0", "2.0"):
        history.publish("fsspec", version, "2026-03-01")
    (tmp_path / "limits.txt").write_text("fsspec<2\n")
    lines = [f"-i {os.environ['PIP_INDEX_URL']}", "-c limits.txt", "trl==0.3", "torch==2.13.0+cu130", "xformers==1"]
    (tmp_path / "frozen.txt").write_text("\n".join(lines))
    monkeypatch.setenv("PIP_INDEX_URL", "http://127.0.0.1:9/simple/")
    stack = StackProvider().get(Options.parse([str(tmp_path / "frozen.txt")]).stack)
    assert stack.description == "the stack of frozen.txt"
    assert [stack.packages.get(name) for name in ("trl", "fsspec", "xformers")] == ["0.3", "1.0", None]


@pytest.mark.parametrize("own", ["3.10.13", "3.15.0rc1"])
def test_uv_chooses_the_python_where_samesteps_own_does_not_suit(index, monkeypatch, own):
    monkeypatch.setenv("PATH", os.pathsep.join([sysconfig.get_config_var("BINDIR"), os.environ["PATH"]]))
    monkeypatch.setenv("UV_PYTHON_DOWNLOADS", "never")
    monkeypatch.setattr(platform, "python_version", lambda: own)
    requests, run_uv = [], stack_building.run_uv
    monkeypatch.setattr(stack_building, "run_uv", lambda words, *rest: requests.append(words) or run_uv(words, *rest))
    assert build("trl==0.1").versions["python"] in SpecifierSet(">=3.11,<3.15")
    assert [words[2] for words in requests if words[0] == "venv"] == ["--python=>=3.11,<3.15"]


def test_without_a_suitable_python_the_run_says_once_what_is_needed(index, monkeypatch):
    index.publish("trl", "0.2", "2026-03-10")
    index.pages["trl"][-1]["requires-python"] = ">=3.99"
    monkeypatch.setattr(platform, "python_version", lambda: "3.10.13")
    monkeypatch.setattr(stack_building, "_OTHER_PYTHONS", [("--python=3.99", "--no-python-downloads")])
    assert build("trl==0.1").versions["trl"] == "0.1"  # a stack that installs on samestep's own Python still does
    done = CliRunner().invoke(main, ["run", "--with=trl==0.2", "-j1"])
    assert (done.exit_code, done.output.count("Python >=3.11,<3.15")) == (3, 1), done.output


@pytest.mark.parametrize(
    ("capability", "chosen", "backends"),
    [("9.0", "", ["auto", None]), ("7.0", "", ["cu126", None]), ("9.0", "cu128", ["cu128"])],
)
def test_the_build_of_torch_follows_the_machine(install_gpus, monkeypatch, tmp_path, capability, chosen, backends):
    def refuse(words, *rest):
        if words[0] == "venv":
            return ""
        backend = next((word.partition("=")[2] for word in words if word.startswith("--torch-backend")), None)
        asked.append((backend, next(word for word in words if word.startswith("torch="))))
        raise stack_building.BuildFailed("it is only asked")

    asked = []
    install_gpus(1, capability=capability)
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_TORCH_BACKEND", chosen)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(stack_building, "run_uv", refuse)
    monkeypatch.setattr(fitting, "run_uv", refuse)
    monkeypatch.setattr(stack_building, "pip_sources", Sources)
    with pytest.raises(stack_building.BuildFailed):
        stack_building.ensure_built(Recipe(("numpy",), cuda=True), "a stack", ignore)
    assert asked == [(backend, f"torch{'==' if backend else '==='}{DEFAULT_TORCH}") for backend in backends]


def test_another_driver_gets_another_stack(install_gpus):
    keys = set()
    for driver in ("550.54.15", "580.65.06", "580.82.07"):
        install_gpus(1, driver=driver)
        keys.add(Recipe(("trl",), cuda=True).key())
    assert len(keys) == 2


def test_an_old_stack_gets_the_cuda_libraries_that_its_newer_torch_needs(index):
    index.publish("nvidia_cublas", "13.1", "2026-06-01")
    index.pages["nvidia-cublas"] = index.pages["nvidia_cublas"]
    index.pages["torch"].clear()
    index.publish("torch", DEFAULT_TORCH, "2026-07-08", requires=["nvidia-cublas==13.1"])
    assert StackProvider().get(StackChoice(("trl==0.1",)), cuda=True).packages["nvidia-cublas"] == "13.1"


@pytest.mark.parametrize(("system", "status"), [("darwin", "skipped"), ("linux", "error")])
def test_a_case_is_skipped_where_a_package_has_no_build_for_a_mac(index, monkeypatch, system, status):
    index.publish("bitsandbytes", "0.1", "2026-03-01")
    entry = index.pages["bitsandbytes"][0]
    entry.update({key: entry[key].replace("any", "win_amd64") for key in ("filename", "url")})
    index.wheels[entry["filename"]] = index.wheels[entry["filename"].replace("win_amd64", "any")]
    monkeypatch.setattr(installer, "sys", types.SimpleNamespace(platform=system))
    result = samestep.run(quantization="nf4", stack={"packages": ["trl==0.1"]})
    assert (result.status, "bitsandbytes" in result.reason) == (status, True), result.reason
