"""Runs are made once and reused, but never when they may be stale or damaged."""

import dataclasses
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from samestep.engine import store
from samestep.engine.options import Options
from samestep.engine.session import Session
from samestep.engine.store import RunStore
from samestep.host.cache import cache_root
from samestep.scenario.load import make_case


@pytest.fixture(scope="module")
def warm_session():
    with Session(Options()) as session:
        yield session


@pytest.fixture
def in_new_session(warm_session, tmp_path):
    """Runs a case as a later command would, but on a fork server that is there already."""

    def run(**settings):
        warm_session._store = RunStore(os.urandom(8).hex(), use_stored=True)
        return warm_session.run_case(make_case({"trainer": "causal_lm", "steps": 1, **settings}, tmp_path))

    return run


@pytest.fixture
def own_cache(default_stack, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    cache.mkdir()
    (cache / "stacks").symlink_to(cache_root() / "stacks")
    monkeypatch.setenv("SAMESTEP_CACHE", str(cache))
    return cache


def test_a_session_shares_a_run_until_a_file_that_it_read_changes(tmp_path):
    (tmp_path / "driver.py").write_text("import helper\ndef go(run):\n    return helper.build(run)\n")
    (tmp_path / "helper.py").write_text("def build(run):\n    return run.build('causal_lm')\n")
    (tmp_path / "native.bin").write_text("read by no Python")
    case = make_case({"trainer": "driver.py:go", "steps": 1, "params": {"f": str(tmp_path / "native.bin")}}, tmp_path)
    case = dataclasses.replace(case, file=tmp_path / "s.yaml")
    with Session(Options()) as first:
        made = first.run_case(case)
        assert (made.status, first.run_case(case).logs) == ("passed", made.logs)
        (tmp_path / "native.bin").write_text("changed")
        assert first.run_case(case).logs != made.logs
        (tmp_path / "helper.py").write_text("def build(run):\n    raise KeyError\n")
        assert first.run_case(case).status == "failed"


@pytest.mark.parametrize("damaged", ["rank-0.json", "rank-0.safetensors"])
def test_a_damaged_run_is_made_again(in_new_session, damaged):
    first = in_new_session(seed=41)
    assert in_new_session(seed=41).cached
    (first.logs / damaged).write_bytes((first.logs / damaged).read_bytes()[:40])
    again = in_new_session(seed=41)
    assert (again.status, again.cached, again.curves) == ("passed", False, first.curves)


def test_ranks_get_the_variables_of_the_moment(in_new_session, tmp_path, monkeypatch):
    (tmp_path / "driver.py").write_text("import os\ndef go(run):\n    raise KeyError(os.environ.get('MY_FLAG'))\n")
    assert "None" in in_new_session(trainer="driver.py:go").findings[0].message
    monkeypatch.setenv("MY_FLAG", "on")
    assert "'on'" in in_new_session(trainer="driver.py:go").findings[0].message


@pytest.mark.long
def test_xdist_workers_share_a_run(own_cache, tmp_path):
    cases = "include: [{checks: [placement]}, {checks: [engagement]}, {checks: [collectives]}]"
    (tmp_path / "s.yaml").write_text(f"trainer: causal_lm\nsteps: 1\nparallelism: ddp\n{cases}\n")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "s.yaml", "-n2"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "3 passed" in done.stdout
    assert len(list(own_cache.glob("runs/*/job.json"))) == 1


@pytest.mark.long
def test_two_commands_at_once_need_no_network_and_heed_no_default_config(own_cache, tmp_path):
    (tmp_path / "s.yaml").write_text("trainer: causal_lm\nparallelism: ddp\nsteps: 1\n")
    (tmp_path / "hf/accelerate").mkdir(parents=True)
    (tmp_path / "hf/accelerate/default_config.yaml").write_text("distributed_type: FSDP\nmixed_precision: bf16\n")
    (own_cache / "runs").mkdir()
    (own_cache / "runs/leftover.json").write_text("{")
    closed = "http://127.0.0.1:9"
    offline = dict.fromkeys(("PIP_INDEX_URL", "HF_ENDPOINT", "http_proxy", "https_proxy"), closed)
    environment = {**os.environ, **offline, "HF_HOME": str(tmp_path / "hf"), "ACCELERATE_MIXED_PRECISION": "fp16"}

    def run(_):
        command = [sys.executable, "-m", "samestep", "run", "s.yaml"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        for done in pool.map(run, range(2)):
            assert "1 passed" in done.stdout, done.stdout + done.stderr


def test_a_cache_that_cannot_be_written_is_named(own_cache, cli):
    (own_cache / "runs").write_text("a file in the folder's place, which stops root too")
    done = cli("run", "-k", "dpo-ddp")
    assert done.status == 3
    assert "Set SAMESTEP_CACHE" in done.out


@pytest.mark.parametrize("is_in_use", [False, True])
def test_recent_runs_beyond_the_limit_lose_their_tensors_unless_cases_are_running(own_cache, monkeypatch, is_in_use):
    monkeypatch.setattr(store, "_MAX_BYTES", 15)
    for name, hours in (("newest", 1), ("recent", 2)):
        (own_cache / "runs" / name).mkdir(parents=True)
        (own_cache / "runs" / name / "rank-0.log").write_text("log")
        (own_cache / "runs" / name / "rank-0.safetensors").write_text("ten bytes.")
        os.utime(own_cache / "runs" / name, (time.time() - 3600 * hours,) * 2)
    if is_in_use:
        store.keep_in_use(own_cache / "runs")
    store.prune_runs()
    assert (own_cache / "runs/newest/rank-0.safetensors").exists()
    assert (own_cache / "runs/recent/rank-0.log").exists()
    assert (own_cache / "runs/recent/rank-0.safetensors").exists() == is_in_use


def test_old_runs_are_pruned_beyond_the_limit_and_recent_ones_never(own_cache, monkeypatch):
    monkeypatch.setattr(store, "_MAX_BYTES", 15)
    for name, hours in (("recent", 1), ("also recent", 2), ("old", 30)):
        (own_cache / "runs" / name).mkdir(parents=True)
        (own_cache / "runs" / name / "log").write_text("ten bytes.")
        os.utime(own_cache / "runs" / name, (time.time() - 3600 * hours,) * 2)
    store.prune_runs()
    assert sorted(folder.name for folder in own_cache.glob("runs/*/") if folder.is_dir()) == ["also recent", "recent"]
