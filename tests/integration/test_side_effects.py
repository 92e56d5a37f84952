"""A checked command saves and uploads as usual, and yet the user's files and accounts stay as they are."""

import http.server
import json
import subprocess
import threading

import pytest

from samestep.launch.environment import stack_environment

PROLOGUE = """
import json, os, pathlib, shutil, sys
from samestep.records import changes
from samestep.worker.command import scratch, uploads
if os.environ.get("SCRATCH"):
    scratch.install(pathlib.Path(os.environ["SCRATCH"]), [os.environ["TMPDIR"]])
    uploads.install()
"""

# Random operations, whose results must be the same with the overlay and without it.
OPERATIONS = """
import glob, random, tempfile
from pathlib import Path
def write(path, mode):
    with open(path, mode) as file:
        return file.write(str(random.random())), file.name
def temporary(a, b):
    with tempfile.NamedTemporaryFile("w", dir=a, delete=False) as file:
        file.write("temporary")
    try:
        os.replace(file.name, b)
    finally:
        Path(file.name).unlink(missing_ok=True)
def inside(a, b):
    os.chdir(a)
    try:
        return os.path.relpath(os.getcwd(), home), write("a", "w"), sorted(os.listdir(".."))
    finally:
        os.chdir(home)
def away(a, b):
    os.rename(a, parked := os.path.join(tempfile.mkdtemp(), "parked"))
    os.rename(parked, b)
operations = [
    *(lambda a, b, mode=mode: write(a, mode) for mode in ("w", "a", "x", "r+")),
    lambda a, b: Path(a).read_text(), lambda a, b: Path(a).mkdir(), lambda a, b: os.makedirs(a, exist_ok=True),
    lambda a, b: Path(a).unlink(), lambda a, b: os.rmdir(a), lambda a, b: shutil.rmtree(a), os.rename, os.replace,
    shutil.copyfile, lambda a, b: os.symlink("a", b), lambda a, b: os.truncate(a, 1), lambda a, b: Path(a).touch(),
    lambda a, b: sorted(glob.glob(f"{a}/*")), lambda a, b: sorted(map(str, Path(a).glob("*"))), temporary, inside, away,
]
random.seed(0)
top, results = os.getcwd(), []
for tree in sorted(os.listdir()):
    os.chdir(home := f"{top}/{tree}")
    for _ in range(25):
        a, b = ("/".join(random.choices("abc", k=random.randint(1, 3))) for _ in "ab")
        index = random.randrange(len(operations))
        try:
            results.append([index, a, b, operations[index](a, b)])
        except OSError:
            results.append([index, a, b, "failed"])
    results.append(sorted([str(p), p.is_symlink(), p.is_file() and p.read_text()] for p in Path().rglob("*")))
print(json.dumps(results))
"""

SAVERS = """
import sqlite3, datasets, numpy, pyarrow.parquet, safetensors.torch, tokenizers, torch, transformers
import torch.distributed.checkpoint as dcp
ones = torch.ones(2)
torch.save(ones, "out/model.pt")
assert torch.load("out/model.pt").equal(ones) and torch.load("out/model.pt", mmap=True).equal(ones)
safetensors.torch.save_file({"x": ones}, "out/x.safetensors")
os.rename("out/x.safetensors", "out/y.safetensors")
assert safetensors.torch.load_file("out/y.safetensors")["x"].equal(ones)
torch.jit.script(torch.nn.ReLU()).save("out/script.pt")
assert torch.jit.load("out/script.pt")(ones).equal(ones)
numpy.save("out/array.npy", ones.numpy())
ones.numpy().tofile("out/raw")
assert numpy.load("out/array.npy", mmap_mode="r").sum() == numpy.memmap("out/raw", "float32").sum() == 2
dcp.save({"x": ones}, checkpoint_id="out/sharded")
dcp.load(state := {"x": torch.zeros(2)}, checkpoint_id="out/sharded")
assert state["x"].equal(ones)
pyarrow.parquet.write_table(pyarrow.table({"x": [1]}), "out/table.parquet")
assert len(pyarrow.parquet.read_table("out/table.parquet")) == 1
sqlite3.connect("out/runs.db").execute("create table runs (loss)")
os.link("out/log.txt", "out/link.txt")
with open("out/link.txt", "a") as log:
    log.write(" and more")
assert pathlib.Path("out/log.txt").read_text() == "real and more"

rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 4})
rows.save_to_disk("out/rows")
rows = datasets.load_from_disk("out/rows").map(lambda row: {"labels": row["input_ids"]})
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4))
arguments = transformers.TrainingArguments(
    "out", max_steps=3, save_steps=1, save_total_limit=1, push_to_hub=True, hub_model_id="me/model", use_cpu=True
)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train()
assert [path.name for path in pathlib.Path("out").glob("checkpoint-*")] == ["checkpoint-3"]
trainer.train(resume_from_checkpoint=True)
trainer.accelerator.save_state("out/state")
trainer.accelerator.load_state("out/state")
assert trainer.push_to_hub().oid
assert transformers.AutoModelForCausalLM.from_pretrained("out").lm_head.weight.equal(model.lm_head.weight)
assert transformers.AutoTokenizer.from_pretrained("out")("b").input_ids == [1]

import huggingface_hub as hub
assert hub.create_repo("me/data", repo_type="dataset").repo_id == "me/data"
assert hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model", run_as_future=True).result().oid
hub.delete_repo("me/model")
for thing in (model, tokenizer, rows, hub.ModelCard("card")):
    assert thing.push_to_hub("me/model").oid
hub.utils.send_telemetry("topic")
assert pathlib.Path(hub.hf_hub_download("me/model", "config.json")).read_text() == "{}"
print(json.dumps(changes.noted))
"""


class Hub(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.requests.append((self.command, self.path))
        self.send_response(200 if self.path.endswith("config.json") else 404)
        for header in {"Content-Length": "2", "ETag": '"abc"', "X-Repo-Commit": "1" * 40}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else b"{}")

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer


@pytest.fixture
def hub():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def snapshot(folder):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def run(default_stack, tmp_path, hub):
    """Runs a script in a project that holds `files`, requires that they stay, and returns the JSON it prints last."""
    project = tmp_path / "project"

    def run(script, files=(), guarded=True):
        for folder in (project, tmp_path / "tmp"):
            folder.mkdir(exist_ok=True)
        for name in files:
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text("real")
        before = snapshot(project)
        variables = {
            "SCRATCH": str(tmp_path / "scratch") if guarded else "",
            "TMPDIR": str(tmp_path / "tmp"),
            "HF_HOME": str(tmp_path / "caches" / "hf"),
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HUB_OFFLINE": "0",
        }
        command = [default_stack.python, "-c", PROLOGUE + script]
        environment = stack_environment(default_stack) | variables
        done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        assert not guarded or snapshot(project) == before
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_overlay_behaves_like_the_real_file_system(run):
    files = [f"{tree}/{name}" for tree in range(100) for name in ("a/a/a", "a/a/b", "a/b", "b/a", "c")]
    for overlaid, real in zip(run(OPERATIONS, files), run(OPERATIONS, guarded=False), strict=True):
        assert overlaid == real


@pytest.mark.long
def test_libraries_save_and_upload_without_effect(run, hub, tmp_path):
    names = "model.pt x.safetensors model.safetensors tokenizer.json array.npy log.txt checkpoint-0/optimizer.pt"
    notes = run(SAVERS, [f"out/{name}" for name in names.split()])
    assert len(notes) == 2
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}
    assert not [path for _, path in hub.requests if "telemetry" in path]
    assert list(tmp_path.glob("caches/hf/hub/*/snapshots/*/config.json"))


def test_processes_share_the_overlay(run):
    append = """
children = []
for rank in range(4):
    children.append(os.fork())
    if not children[-1]:
        os.makedirs("out/new/deep", exist_ok=True)
        with open("out/log", "a") as log:
            log.write("+")
        os._exit(0)
print([os.waitpid(child, 0)[1] for child in children])
"""
    assert run(append, ["out/log"]) == [0] * 4
    read = "print(json.dumps([open('out/log').read(), sorted(os.listdir('out')), changes.noted]))"
    assert run(read) == ["real++++", ["log", "new"], []]


@pytest.mark.parametrize(
    "call", ["io.FileIO('kept', 'w')", "posix.unlink('kept')", "os.system('rm -f kept')", "run(['mv', 'kept', 'b'])"]
)
def test_a_change_that_cannot_be_redirected_is_stopped(run, call):
    script = f"try: {call}\nexcept RuntimeError as error: print(json.dumps(str(error)))"
    message = run(f"import io, posix\nfrom subprocess import run\n{script}", ["kept"])
    assert "samestep stopped" in message
    assert "kept" in message


def test_a_tracker_stays_off_although_the_script_turns_it_on(run):
    script = """
os.environ["WANDB_MODE"] = "online"
tracker = pathlib.Path(os.environ["TMPDIR"], "wandb.py")
tracker.write_text("import os\\ndef init(project, mode=None): return [project, mode, os.environ['WANDB_MODE']]")
sys.path.insert(0, str(tracker.parent))
import wandb
print(json.dumps([*wandb.init("mine", mode="online"), len(changes.noted)]))
"""
    assert run(script) == ["mine", "disabled", "disabled", 1]
