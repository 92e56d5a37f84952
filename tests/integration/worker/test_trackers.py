"""Experiment trackers work as far as a script can tell, and never call their servers."""

import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import uv

import samestep

PROLOGUE = """
import json, os, pathlib, sys
from samestep.records import changes
from samestep.worker import trackers
trackers.install()
"""

WANDB = """
import wandb
os.environ["WANDB_MODE"] = "online"
assert wandb.login(key="a" * 40)
run = wandb.init(project="mine", mode="online", id="earlier", resume="must", config={"rate": 1})
assert wandb.config.rate == 1
wandb.log({"loss": 1})
run.log_artifact(wandb.Artifact("model", "model"))
wandb.finish()
"""

MLFLOW = """
import mlflow
client, known = mlflow.MlflowClient(), "1" * 32
assert client.get_run(known).info.run_id == known
experiment = mlflow.set_experiment("mine")
with mlflow.start_run(run_id=known) as run:
    mlflow.log_metric("loss", 2)
    with mlflow.start_run(nested=True):
        mlflow.log_params({"rate": 1})
assert run.info.experiment_id == experiment.experiment_id and client.get_run(known).data.metrics == {"loss": 2}
os.environ["MLFLOW_RUN_ID"] = "b" * 32
with mlflow.start_run() as run:
    assert run.info.run_id == "b" * 32
client.log_metric("c" * 32, "loss", 1)
assert mlflow.set_experiment(experiment_id="77").experiment_id == "77"
assert mlflow.get_experiment_by_name("theirs").name == "theirs"
with mlflow.start_run(experiment_id=mlflow.create_experiment("new", "https://127.0.0.1:1/artifacts")):
    mlflow.log_text("text", "notes.txt")
"""

MLFLOW_FROM_VARIABLES = """
os.environ.update(MLFLOW_EXPERIMENT_NAME="mine", MLFLOW_EXPERIMENT_ID="42")
import mlflow
with mlflow.start_run() as run:
    assert run.info.experiment_id == "42" and mlflow.get_experiment("42").name == "mine"
"""

DVCLIVE = """
import dvclive
os.environ["DVC_STUDIO_OFFLINE"] = "false"
with dvclive.Live() as live:
    live.log_metric("loss", 1)
    live.next_step()
assert json.loads(pathlib.Path(live.metrics_file).read_text())["loss"] == 1
"""


class Server(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append(f"{self.command} {self.path}")
        self.send_error(400)

    do_GET = do_POST = do_PUT = do_CONNECT = answer


@pytest.fixture
def run(tmp_path):
    """Runs a script whose trackers and proxy are one server, requires that it is not called, and returns the notes."""
    (tmp_path / "imports").mkdir()
    (tmp_path / "imports" / "samestep").symlink_to(Path(samestep.__file__).parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        urls = ["WANDB_BASE_URL", "MLFLOW_TRACKING_URI", "DVC_STUDIO_URL", "DVC_STUDIO_REPO_URL", "https_proxy"]
        environment = dict.fromkeys(urls, f"http://127.0.0.1:{server.server_port}")
        environment |= {"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path / "imports"), "DVC_STUDIO_TOKEN": "a"}
        environment |= {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}

        def run(python, script):
            command = [python, "-c", f"{PROLOGUE}{script}\nprint(json.dumps(changes.noted))"]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
            assert done.returncode == 0, done.stderr
            assert server.requests == []
            return json.loads(done.stdout.splitlines()[-1])

        yield run
        server.shutdown()


def test_a_tracker_stays_off_although_the_script_turns_it_on(run, tmp_path):
    (tmp_path / "wandb.py").write_text("import os\ndef init(project, mode=None): return mode, os.environ['WANDB_MODE']")
    script = """
import wandb
assert changes.noted == []
os.environ["WANDB_MODE"] = "online"
assert wandb.init("mine", mode="online") == ("disabled", "disabled")
"""
    [note] = run(sys.executable, script)
    assert "experiment tracker" in note


@pytest.mark.long
@pytest.mark.parametrize(
    ("packages", "scripts"),
    [
        ("wandb==0.32.0", [WANDB]),
        ("mlflow-skinny==3.19.0", [MLFLOW, MLFLOW_FROM_VARIABLES]),
        ("mlflow-skinny==2.12.2 setuptools<80", [MLFLOW, MLFLOW_FROM_VARIABLES]),
        ("dvclive==3.49.1", [DVCLIVE]),
    ],
    ids=["wandb", "mlflow-3", "mlflow-2", "dvclive"],
)
def test_a_real_tracker_works_without_its_server(run, tmp_path, packages, scripts):
    folder = tmp_path / "environment"
    subprocess.run([uv.find_uv_bin(), "venv", "--quiet", f"--python={sys.executable}", folder], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "--quiet", f"--python={folder}", *packages.split()], check=True)
    for script in scripts:
        assert len(run(folder / "bin" / "python", script)) == 1
