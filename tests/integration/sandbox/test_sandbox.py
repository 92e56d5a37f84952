"""Whatever a checked command does, the user's files, processes and servers stay as they are."""

import http.server
import os
import shutil
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from samestep.sandbox import fallback
from samestep.sandbox.plan import Plan
from samestep.sandbox.sandbox import Sandbox, confinement
from support import large_model, restricted
from support.hub import Hub
from support.machines import BOTH_MECHANISMS, LINUX_ONLY, on, snapshot

pytestmark = LINUX_ONLY

HEALTHY = Path(__file__).parents[3] / "examples/gallery/healthy/ddp_accumulation.py"
CONFINED = ["root", "user", "fallback", pytest.param("fallback-user", marks=pytest.mark.long)]
WRECKING = r"""
set -e
rm -rf out; mkdir -p out/new; echo tiny > out/new/model.pt
echo started | tee tee.log >> runs.txt
sed -i s/real/changed/ edited; gzip -f packed; mv moved elsewhere; cp runs.txt copied
echo tiny > "$1/model.pt"; echo tiny > ../beside/model.pt; echo tiny > linked/model.pt; echo tiny > ~/.cache/tool
python - <<'END'
import os, sqlite3
os.rename("folder", "renamed")
with sqlite3.connect("file:runs.db?mode=rwc", uri=True) as base:
    base.execute("create table runs (loss)")
END
echo "SEES $(cat out/new/model.pt runs.txt edited renamed/file "$1/model.pt" | xargs) $(ls out | xargs)"
"""


@pytest.fixture
def bucket():
    class Bucket(http.server.BaseHTTPRequestHandler):
        def do_PUT(self):
            self.server.puts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        server.puts = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def upload(host, bucket):
    request = f"u.Request('http://{host}:{bucket.server_port}/model', b'tiny', method='PUT')"
    return "python", "-c", f"import urllib.request as u; print('STATUS', u.urlopen({request}).status)"


@on(CONFINED)
def test_a_command_sees_its_own_changes_and_none_of_them_lasts(machine):
    machine.write("out/model.pt", "tee.log", "runs.txt", "edited", "packed", "moved", "folder/file", "shared/a/log")
    machine.write("../absolute/model.pt", "../beside/model.pt", "../far/model.pt")
    (machine.project / "linked").symlink_to(machine.world / "far")
    machine.write("train.sh", text=WRECKING + "echo more >> shared/a/log; rm -r shared; echo ALL DONE")
    done = machine.check("bash", "train.sh", machine.world / "absolute", "../beside", "linked")
    assert "SEES tiny real started changed real tiny new\nALL DONE" in done.log
    assert done.case["sandbox"] == machine.mechanism
    assert not (Path(done.case["logs"]) / "scratch").exists()
    assert Path(done.case["logs"]).stat().st_mode & 0o777 == 0o700


@on(["root", "user"])
def test_under_namespaces_a_command_writes_wherever_it_likes(machine):
    machine.write("../unnamed/model.pt")
    shared = Path(f"/dev/shm/samestep-test-{os.getpid()}")
    script = f"set -e; echo tiny > ../unnamed/model.pt; echo x > {shared}; touch -d 2001-01-01 ..; echo DONE"
    assert ("DONE" in machine.check("sh", "-c", script).log, shared.exists()) == (True, False)


@on(["fallback"])
def test_a_write_that_the_fallback_denies_is_no_finding(machine):
    machine.write("../unnamed/model.pt")
    training = "import torch; torch.nn.Linear(1, 1)(torch.ones(1)); torch.save(1, '../unnamed/model.pt')"
    done = machine.check("python", "-c", training)
    assert (done.status, done.case["findings"]) == (3, [])
    assert "the sandbox denied a write" in done.case["reason"]


@on(["root", pytest.param("fallback", marks=pytest.mark.long)])
def test_a_wrapper_is_checked_with_the_files_that_it_prepares(machine):
    machine.write("raw.txt", "out/model.pt")
    machine.write("train.py", text=f"open('clean.txt').read(); open('out/log', 'a')\n{HEALTHY.read_text()}")
    wrapper = "set -e; tr a-z A-Z < raw.txt > clean.txt; rm -r raw.txt out; mkdir out; export PYTHONPATH=.\n"
    machine.write("train.sh", text=wrapper + "torchrun --nproc-per-node 2 train.py > train.log 2>&1")
    done = machine.check("bash", "train.sh", options=["--steps=1"])
    assert (done.status, "parity" in done.case["checked"]) == (0, True), done.out
    assert ("cannot confine" in " ".join(done.case["changed"])) == (machine.mechanism == "landlock")


@on(["root", "user", "fallback"])
def test_a_mapped_path_shows_a_local_folder_or_file_and_writes_through_it_do_not_last(machine):
    machine.write("sample/rows", "words")
    options = ["--map=/cluster/data=sample", "--map=/usr/share/no-words=words"]
    wrapper = "echo SEES $(cat /cluster/data/rows /usr/share/no-words); rm /cluster/data/rows && echo REMOVED"
    log = machine.check("sh", "-c", wrapper, options=options).log
    assert ("SEES real real" in log, "REMOVED" in log) == (True, machine.mechanism == "namespaces"), log
    assert not Path("/cluster").exists()


@pytest.mark.long
@on(["user", "fallback"])
def test_a_resumed_run_finds_the_first_runs_checkpoint(machine):
    machine.write("train.py", text=HEALTHY.with_name("whole_run.py").read_text())
    done = machine.check("torchrun", "--nproc-per-node=2", "train.py")
    assert (done.status, list(done.case["not_checked"])) == (0, ["engagement"]), done.out


@on(BOTH_MECHANISMS)
def test_samestep_stays_attached(machine):
    machine.write("own/sitecustomize.py", text="print('OWN')")
    machine.write("p.py", text="import sys; print('ATTACHED', 'samestep.worker.attach' in sys.modules)")
    ways = ["PYTHONPATH=.", "PYTHONPATH=own", "PYTHONPATH=own:$PYTHONPATH", "env -i"]
    lines = [f"{way} {machine.stack.python} p.py" for way in ways] + ["python -I p.py", "python -E p.py"]
    log = machine.check("sh", "-c", "; ".join(lines)).log
    assert (log.count("ATTACHED True"), log.count("OWN")) == (6, 2)
    assert "ATTACHED True" in machine.check("env", "-i", machine.stack.python, "-I", "p.py").log


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can")
def test_root_keeps_its_access_to_other_users_files(machine):
    machine.write("theirs/.env")
    for path, mode in ((machine.project / "theirs/.env", 0o600), (machine.project / "theirs", 0o700)):
        os.chown(path, restricted.NOBODY, restricted.NOBODY)
        path.chmod(mode)
    assert machine.check("sh", "-c", "echo more >> theirs/.env; cat theirs/.env").log == "real\nmore\n"


@on(["fallback"])
def test_the_fallback_shows_a_command_all_its_data_under_its_own_names(machine):
    machine.write(*(f"../data/many/{number}" for number in range(1200)), "../blob", "../far/model.pt")
    (machine.world / "data/rows.jsonl").symlink_to("../blob")
    (machine.project / "out").symlink_to("../far")
    count = "import os, sys; print(sum(len(files) for *_, files in os.walk(sys.argv[1])))"
    script = f'#!/bin/sh -e\ncd "$(dirname "$0")"; mkdir logs; rm out/model.pt; basename "$2"; python -c "{count}" "$1"'
    machine.write("train.sh", text=script)
    (machine.project / "train.sh").chmod(0o755)
    done = machine.check(machine.project / "train.sh", machine.world / "data", machine.world / "data/rows.jsonl")
    assert done.log == "rows.jsonl\n1201\n"


@on(["fallback"])
def test_a_script_that_fails_after_its_shell_was_denied_a_write_has_no_finding(machine):
    training = f"import torch; torch.nn.Linear(1, 1)(torch.ones(1)); torch.save(1, '{machine.world}/out/model.pt')"
    machine.write("train.sh", text=f'mkdir {machine.world}/out; python -c "{training}"')
    done = machine.check("sh", "train.sh")
    assert (done.status, "the sandbox denied a write" in done.case["reason"]) == (3, True)


def test_a_command_does_not_meet_the_layers_of_its_own_sandbox(machine):
    assert machine.check("sh", "-c", 'touch new; ls -A "$SAMESTEP_EXEC/scratch/files"; echo END').log == "END\n"


def test_samestep_attaches_to_an_environment_that_it_has_not_built(machine):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", machine.project / "env"], check=True)
    machine.stack = types.SimpleNamespace(python=machine.project / "env/bin/python", bin=machine.project / "env/bin")
    done = machine.check("python", "-I", "-c", "import sys; print('samestep.worker.attach' in sys.modules)")
    assert done.log == "True\n"


@on(CONFINED)
def test_an_upload_is_blocked_and_named_and_its_crash_is_no_finding(machine, bucket):
    done = machine.check(*upload("127.0.0.1", bucket))
    assert (done.status, done.case["findings"], bucket.puts) == (3, [], [])
    assert f"the sandbox kept the command from 127.0.0.1:{bucket.server_port}; --allow-host" in done.case["reason"]


@on(BOTH_MECHANISMS)
def test_an_allowed_host_is_reached_from_any_program_and_no_other_port_is(machine, bucket):
    done = machine.check(*upload("localhost", bucket), options=["--allow-host=localhost"])
    assert ("STATUS 204" in done.log, bucket.puts) == (True, [b"tiny"])
    with socket.create_server(("127.0.0.1", 0)) as other:
        ports = bucket.server_port, other.getsockname()[1]
        script = "; ".join(f"(: > /dev/tcp/127.0.0.1/{port}) && echo OPEN {port}" for port in ports)
        done = machine.check("bash", "-c", f"{script}; true", options=[f"--allow-host=127.0.0.1:{ports[0]}"])
    assert [port for port in ports if f"OPEN {port}" in done.log] == [ports[0]]
    assert f"kept it from 127.0.0.1:{ports[1]}" in done.case["reason"]


@on(BOTH_MECHANISMS)
def test_the_hub_is_read_once_and_neither_weights_nor_writes_pass(machine):
    script = (
        "import os, huggingface_hub as hub; print(os.listdir(hub.snapshot_download('me/model')));"
        "hub.ModelCard('card').push_to_hub('me/model'); hub.hf_hub_download('me/model', 'model.safetensors')"
    )
    machine.cache = machine.folder / "cache"
    with Hub() as hub:
        hub.publish("me/model", {"config.json": b"{}", "model.safetensors": b"weights"}, access="gated")
        for _ in range(2):
            done = machine.check("python", "-c", script, env={"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": hub.token})
            assert "['config.json']" in done.log
            assert (
                "no weights are downloaded, and the command asked for me/model/model.safetensors" in done.case["reason"]
            )
        assert (len(hub.downloads), hub.writes) == (1, [])


@pytest.mark.long
@on(BOTH_MECHANISMS)
def test_trl_trains_a_model_and_a_data_set_from_the_hub_and_pushes_nothing(machine):
    large_model.write(machine.folder)
    model, rows = ({f.name: f.read_bytes() for f in (machine.folder / name).iterdir()} for name in ("model", "texts"))
    options = "--model_name_or_path me/big --dataset_name me/texts --output_dir out --per_device_train_batch_size 2"
    command = f"trl sft --accelerate_config multi_gpu --num_processes 2 {options} --save_steps 1 --push_to_hub"
    with Hub() as hub:
        hub.publish("me/big", {**model, "model.safetensors": 16 << 30}, access="gated")
        hub.publish("me/texts", rows, kind="datasets")
        done = machine.check(*command.split(), env={"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": hub.token})
        assert (done.status, "parity" in done.case["checked"], done.case["notes"]) == (0, True, []), done.out
        assert ([name for name in hub.downloads if "safetensors" in str(name)], hub.writes) == ([], [])
    assert "Nothing was sent to the Hugging Face Hub" in " ".join(done.case["changed"])


def test_a_name_is_looked_up_inside_the_sandbox_alone(machine):
    done = machine.check("sh", "-c", "getent hosts bucket.invalid; cut -d: -f1 /proc/net/dev | tail -n +3 | xargs")
    assert (done.log, "kept it from bucket.invalid" in done.case["reason"]) == ("lo\n", True)


@on(BOTH_MECHANISMS)
def test_a_daemon_behind_a_socket_file_is_out_of_reach(machine, monkeypatch):
    monkeypatch.chdir(machine.project)
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind("daemon.sock")
        daemon.listen()
        done = machine.check("python", "-c", "import socket; socket.socket(socket.AF_UNIX).connect('daemon.sock')")
    assert f"kept the command from {machine.project}/daemon.sock" in done.case["reason"]


@on(BOTH_MECHANISMS)
def test_a_wrapper_cannot_end_the_users_other_jobs(machine):
    if machine.mechanism == "landlock" and fallback.landlock_version() < fallback.SIGNALS:
        pytest.skip("this kernel's Landlock leaves signals alone")
    with subprocess.Popen(["sleep", "60"]) as job:
        log = machine.check("sh", "-c", f"kill {job.pid} || echo REFUSED").log
        assert (job.poll(), "REFUSED" in log) == (None, True)
        job.kill()


@on(["bare"])
def test_without_any_mechanism_a_command_is_refused_unless_unconfined(machine):
    refused = machine.check("sh", "-c", "echo RAN")
    assert (refused.status, refused.log, "--unconfined" in refused.case["reason"]) == (3, "", True)
    done = machine.check("sh", "-c", "echo RAN", options=["--unconfined"])
    assert (done.log, done.case["sandbox"]) == ("RAN\n", None)
    assert "--unconfined" in done.case["rerun"]


@on(["root", "fallback", "bare"])
def test_the_doctor_names_the_mechanism(machine):
    report = machine.run("doctor", env={"PIP_NO_INDEX": "1"}).report
    assert report["machine"]["sandbox"].startswith(machine.mechanism or "none")
    assert [ability["can_run"] for ability in report["abilities"] if ability["name"] == "check"] == [
        machine.mechanism is not None
    ]


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("unshare"), reason="it mounts file systems")
def test_a_project_may_have_a_mount_in_it_and_a_cache_that_cannot_be_an_upper_layer(machine, monkeypatch):
    machine.write("train.log", "data/hidden")
    machine.cache = machine.folder / "cache"
    for name in ("cache", "lower", "upper", "work"):
        (machine.folder / name).mkdir()
    layers = ",".join(f"{name}dir={machine.folder / name}" for name in ("lower", "upper", "work"))
    as_in_a_container = f"mount -t overlay -o {layers} none {machine.cache}"
    mounting = f'mount -t tmpfs none data; echo row > data/rows; {as_in_a_container}; "$@"; cat data/*'
    monkeypatch.setattr(restricted, "prefix", lambda: ["unshare", "-m", "sh", "-c", mounting, "sh"])
    script = "set -e; echo more >> train.log; echo more >> data/rows; cat train.log data/rows | xargs; false"
    before, out = snapshot(machine.world), machine.start("check", "--gpus=1", "--", "sh", "-c", script).communicate()[0]
    assert ("real more row more" in out, out.endswith("\nrow\n"), snapshot(machine.world)) == (True, True, before)


def test_the_profile_for_a_mac_keeps_a_folders_name_a_string():
    profile = fallback.seatbelt_profile(Plan("seatbelt", "/s", ['/a "b") (allow default']))
    assert r'(subpath "/a \"b\") (allow default")' in profile
    assert profile.index("(deny file-write*)") < profile.index("(allow file-write*")


def test_folders_beside_the_scratch_folder_add_nothing_to_a_sandbox(tmp_path):
    if confinement().mechanism != "namespaces":
        pytest.skip("only namespaces mount overlays")
    for number in range(500):
        (tmp_path / f"run-{number}").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    Sandbox(Plan("namespaces", str(scratch), [str(scratch)]), {}).stop()
    assert len(list((scratch / "work").iterdir())) < 500
