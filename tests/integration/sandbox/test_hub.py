"""Through the gateway, real clients read a Hub on loopback. They get no weights, and their writes go nowhere."""

import concurrent.futures
import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
import tracemalloc

import pytest
import requests
import uv

from samestep.hub import Gateway, files, store, upstream, variables, weights
from support.hub import Hub

ROWS = b"".join(b'{"n": %d}\n' % n for n in range(1000))
MODEL = {
    "config.json": b'{"model_type": "gpt2"}',
    "tokenizer.model": b"pieces",
    "model.safetensors": b"weights",
    "onnx/notes.txt": b"notes",
    "onnx/pytorch_model.bin": b"weights",
    "shard.unknown": 10**10,
}
DATA = "/datasets/org/rows/resolve/main/data/train.jsonl"
WITH_TOKEN = {"Authorization": f"Bearer {Hub.token}"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "cache_folder", lambda name: tmp_path / name)  # the stacks stay where they are
    monkeypatch.setattr(upstream, "_paused", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "hub").mkdir()
    with Hub() as hub:
        hub.publish("org/model", MODEL)
        hub.publish("org/gated", MODEL, access="gated")
        hub.publish("org/rows", {"README.md": b"Rows", "data/train.jsonl": ROWS, "tokens.bin": b"data"}, "datasets")
        hub.renamed |= {"model": "org/model", "rows": "org/rows"}
        yield hub
        assert hub.writes == []


@pytest.fixture
def start(hub):
    """Starts the gateway of one run. Its `port` and `url` are added for the tests."""
    with contextlib.ExitStack() as stack:

        def start(passes_weights=False, endpoint=hub.endpoint):
            listener = socket.create_server(("127.0.0.1", 0))
            gateway = Gateway(listener, endpoint, passes_weights=passes_weights)
            gateway.port = listener.getsockname()[1]
            gateway.url = f"http://127.0.0.1:{gateway.port}"
            return stack.enter_context(contextlib.closing(gateway))

        yield start


def send(gateway, path, method="GET", headers=None, body=None):
    """Send a path exactly as it is spelt."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=20)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        response.content = response.read()
        return response


def stored(tmp_path):
    return [path for path in (tmp_path / "hub").rglob("*") if path.is_file()]


def test_redirects_are_followed_and_the_token_stays_with_the_hub(hub, start, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login name password word")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    gateway = start(endpoint=hub.endpoint.replace("//", "//name:word@"))
    response = send(gateway, "/model/resolve/main/tokenizer.model", headers=WITH_TOKEN)
    assert (response.status, response.content) == (200, b"pieces")
    assert response.headers["X-Repo-Commit"] == hub.repos["models", "org/model"].commit
    assert not {"location", "link", "x-xet-hash", "set-cookie"} & {name.lower() for name in response.headers}
    sent = {(seen.host, seen.headers.get("authorization")) for seen in hub.requests}
    assert sent == {("hub", WITH_TOKEN["Authorization"]), ("cdn", None)}
    hub.requests.clear()
    assert send(gateway, "/org/model/resolve/main/config.json").status == 200
    assert not {"authorization", "cookie"} & {name.lower() for seen in hub.requests for name in seen.headers}
    assert not [path for path in stored(tmp_path) if Hub.token in f"{path} {path.read_bytes()}"]
    assert (tmp_path / "hub").stat().st_mode & 0o777 == 0o700


def test_listings_lead_back_to_the_gateway_and_lack_weights_and_xet(start):
    def listed(gateway):
        entries, url = [], f"{gateway.url}/api/models/model/tree/main?recursive=true"
        while url:
            assert url.startswith(gateway.url)
            entries += (page := requests.get(url)).json()
            url = page.links.get("next", {}).get("url")
        assert not [entry for entry in entries if "xetHash" in entry]
        return {entry["path"] for entry in entries}

    assert listed(start()) == {"config.json", "tokenizer.model", "onnx", "onnx/notes.txt"}
    assert listed(start(passes_weights=True)) == {*MODEL, "onnx"}


@pytest.mark.parametrize(
    "path",
    [
        "/org/model/resolve/main/model.safetensors?download=true",
        "/org/model/raw/main/model.safetensors",
        "/org/model/resolve/main/shard.unknown",
        "/org/model/resolve/main/onnx%2Fpytorch_model%2e%62in",
        "/org//model/%72esolve/main/model.safetensors/",
        "/model/resolve/main/model.safetensors",
        "/api/resolve-cache/models/org/model/main/model.safetensors",
    ],
)
def test_weights_are_withheld_however_they_are_asked_for(hub, start, path):
    gateway = start()
    assert [send(gateway, path, headers=headers).status for headers in ({}, {"Range": "bytes=0-3"})] == [403, 403]
    assert len(gateway.withheld) == 1
    assert hub.downloads == []


def test_weights_that_a_full_size_check_stored_are_withheld_from_the_next(start):
    path, gateway = "/org/model/resolve/main/model.safetensors", start()
    assert send(start(passes_weights=True), path).content == b"weights"
    assert send(gateway, path).status == 403
    assert gateway.withheld == ["org/model/model.safetensors"]
    assert send(gateway, "/datasets/org/rows/resolve/main/tokens.bin").content == b"data"


def test_a_mirror_that_announces_no_sizes_is_read_up_to_the_size_of_weights(hub, start, monkeypatch, tmp_path):
    hub.is_plain, gateway = True, start()
    monkeypatch.setattr(weights, "LARGEST_OTHER_FILE", 2**20)
    assert [send(gateway, DATA).content for _ in range(2)] == [ROWS, ROWS]
    assert hub.downloads == ["data/train.jsonl"]
    with pytest.raises(http.client.IncompleteRead):
        send(gateway, "/org/model/resolve/main/shard.unknown")
    assert gateway.withheld == ["org/model/shard.unknown"]
    assert max(path.stat().st_size for path in stored(tmp_path)) == len(ROWS)


def test_what_is_not_known_to_be_a_read_is_not_sent(hub, start):
    gateway = start()
    refused = [
        "GET /api/models/org/model/xet-write-token/main",
        "GET /api/models/org/tree/xet-write-token/main",
        "GET /api/models/org/model/xet-read-token/main",
        "GET /api/spaces/org/app/jwt",
        "HEAD /api/telemetry/topic",
        "GET /org/model.git/info/refs?service=git-upload-pack",
        "GET /org/model.git/info/lfs/objects/0123",
        "POST /org/model.git/info/lfs/objects/batch",
        "POST /models/org/model/v1/chat/completions",
    ]
    for line in refused:
        assert send(gateway, line.split()[1], line.split()[0], body=b'{"operation": "download"}').status == 403, line
    for path in (f"{hub.cdn}/models/x", "/datasets/a/b/resolve/main/..%2f..%2f..%2f..%2f..%2forg/model/raw/main/a.bin"):
        assert send(gateway, path).status == 400
    assert send(gateway, "/api/models/org/model/preupload/main", "POST", body=b"not JSON").status == 400
    assert send(gateway, "/api/spaces/org/paths-info/restart", "POST").status == 200
    assert send(gateway, "/api/of/tomorrow?key=1", "PUT", body=iter([b"in ", b"chunks"])).status == 200
    assert gateway.dropped[-1] == "PUT /api/of/tomorrow"
    assert hub.requests == []


@pytest.mark.parametrize("is_stored", [False, True])
def test_ranges_are_served_and_fetched_once(hub, start, is_stored):
    if is_stored:
        send(start(), DATA)
    parts = {"5-9": ROWS[5:10], "9000-": ROWS[9000:], "-7": ROWS[-7:], "10000-99999": ROWS[10000:]}
    for gateway in (start(), start()):
        for asked, expected in parts.items():
            response = send(gateway, DATA, headers={"Range": f"bytes={asked}"})
            assert (response.status, response.content) == (206, expected)
        assert response.headers["Content-Range"] == f"bytes 10000-{len(ROWS) - 1}/{len(ROWS)}"
        assert send(gateway, DATA, headers={"Range": "bytes=99999-"}).status == 416
    assert len(hub.downloads) == (1 if is_stored else len(parts))


def test_ranks_share_one_download_and_the_next_run_asks_nothing(hub, start):
    hub.publish("org/large", {"a.jsonl": (content := os.urandom(2**20))}, "datasets")
    path, gateway = "/datasets/org/large/resolve/main/a.jsonl", start()
    hub.serving.clear()
    with concurrent.futures.ThreadPoolExecutor(8) as ranks:
        begun = list(ranks.map(lambda _: requests.get(gateway.url + path, stream=True, timeout=20), range(8)))
    hub.serving.set()
    assert [response.content == content for response in reversed(begun)] == [True] * 8
    assert [(seen.host, seen.method) for seen in hub.requests] == [("hub", "HEAD"), ("hub", "GET"), ("cdn", "GET")]
    gateway.close()
    assert send(start(), path).content == content
    assert len(hub.requests) == 3


def test_a_later_check_fetches_only_what_has_changed(hub, start, monkeypatch):
    monkeypatch.setattr(store, "_FRESH_SECONDS", 0)
    paths = [f"/org/model/resolve/main/{name}" for name in ("config.json", "tokenizer.model")]
    assert [send(start(), path).content for path in paths] == [MODEL["config.json"], b"pieces"]
    hub.publish("org/model", MODEL | {"config.json": b"{}"})
    assert [send(start(), path).content for path in paths] == [b"{}", b"pieces"]
    assert hub.downloads == ["config.json", "tokenizer.model", "config.json"]


def test_a_stored_file_goes_only_to_the_credentials_that_may_read_it(hub, start, monkeypatch):
    def statuses():
        tokens = (WITH_TOKEN, {}, {"Authorization": "Bearer another"})
        return [send(start(), "/org/gated/resolve/main/config.json", headers=token).status for token in tokens]

    assert statuses() == [200, 401, 401]
    monkeypatch.setattr(store, "_FRESH_SECONDS", 0)
    hub.is_down = True
    assert statuses() == [200, 523, 523]
    hub.is_down, hub.token = False, "renewed"
    assert statuses() == [401, 401, 401]
    hub.is_down = True
    assert statuses() == [523, 523, 523]


def test_a_hub_that_never_answers_is_waited_for_once(start, monkeypatch):
    monkeypatch.delenv("HF_HUB_DOWNLOAD_TIMEOUT", raising=False)
    monkeypatch.setattr(upstream, "_READ_SECONDS", 0.3)
    monkeypatch.setattr(upstream, "_SLOW_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert [send(start(endpoint=endpoint), DATA).status for _ in range(3)] == [523] * 3
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()


def test_memory_does_not_grow_with_the_file(hub, start):
    hub.publish("org/large", {"a.jsonl": 2**26}, "datasets")
    url = f"{start().url}/datasets/org/large/resolve/main/a.jsonl"
    tracemalloc.start()
    sizes = [sum(map(len, requests.get(url, stream=True).iter_content(2**18))) for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sizes == [2**26] * 2
    assert peak < 2**23


def test_closing_ends_a_transfer_at_once_and_leaves_no_part_of_it(hub, start, tmp_path):
    hub.publish("org/large", {"a.jsonl": 2**18}, "datasets")
    hub.serving.clear()
    gateway = start()
    response = requests.get(f"{gateway.url}/datasets/org/large/resolve/main/a.jsonl", stream=True, timeout=20)
    began = time.monotonic()
    gateway.close()
    assert time.monotonic() - began < 0.25
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        _ = response.content
    assert [path.stat().st_size < 1000 for path in stored(tmp_path)] == [True]


def test_a_cache_that_cannot_be_written_is_named(start, monkeypatch):
    def refuse(*key):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files, "stored_path", refuse)
    response = send(start(), DATA)
    assert response.status == 507
    assert "SAMESTEP_CACHE" in response.headers["X-Error-Message"]


PROLOGUE = """
import json, os, pathlib, sys
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
hosts = set()
sys.addaudithook(lambda event, args: event == "socket.getaddrinfo" and look_up(args[0]))
def look_up(host):
    hosts.add(host)
    if host != "127.0.0.1":
        raise OSError("there is no network")
def failure(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error).__name__.removeprefix("Remote")
import huggingface_hub as hub
"""

READS = """
folder = pathlib.Path(hub.snapshot_download("model"))
names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.*"))
assert names == ["config.json", "onnx/notes.txt", "tokenizer.model"], names
assert failure(hub.hf_hub_download, "org/model", "model.safetensors") == "HfHubHTTPError"
assert failure(hub.HfFileSystem().read_bytes, "org/model/onnx/pytorch_model.bin")
assert hub.HfFileSystem().cat_file("datasets/org/rows/data/train.jsonl", 1, 4) == b'"n"'
assert [entry.size for entry in hub.get_paths_info("rows", ["tokens.bin"], repo_type="dataset")] == [4]
assert failure(hub.hf_hub_download, "org/model", "absent.json") == "EntryNotFoundError"
assert failure(hub.hf_hub_download, "org/absent", "config.json") == "RepositoryNotFoundError"
assert failure(hub.hf_hub_download, "org/model", "config.json", revision="absent") == "RevisionNotFoundError"
assert failure(hub.hf_hub_download, "org/gated", "config.json") == "GatedRepoError"
assert pathlib.Path(hub.hf_hub_download("org/gated", "tokenizer.model", token=sys.argv[1])).read_text() == "pieces"

import datasets
assert datasets.load_dataset("org/rows", split="train")["n"][-1] == 999
assert sum(row["n"] for row in datasets.load_dataset("org/rows", split="train", streaming=True)) == 499_500
"""

WRITES = """
release = int(hub.__version__.partition(".")[0])
if release < 2:
    hub.RepoCard.validate = lambda *args, **kwargs: None  # there it ignores HF_ENDPOINT
api = hub.HfApi()
assert not api.repo_exists("me/new")
assert api.create_repo("me/new", private=True).repo_id == "me/new" and api.repo_exists("me/new")
assert api.list_repo_files("me/new") == [] and not api.file_exists("me/new", "README.md")
own = api.create_repo("bare", repo_type="dataset")
assert own.repo_type == "dataset" and own.repo_id == sys.argv[1], own
os.makedirs("out/deep")
for name, size in {"out/README.md": 10, "out/empty": 0, "out/deep/model.safetensors": 2**25}.items():
    pathlib.Path(name).write_bytes(b"a" * size)
for repo in ("me/new", "org/model"):
    assert api.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=repo, run_as_future=True).result().oid
    api.create_branch(repo, branch="next")
    api.create_tag(repo, tag="v1")
    assert api.upload_folder(folder_path="out", repo_id=repo, revision="next", delete_patterns="*").oid
    commit = api.create_commit(repo, [hub.CommitOperationAdd("x", b"x")], commit_message="x", create_pr=True)
    assert api.get_discussion_details(repo, commit.pr_num).git_reference == commit.pr_revision
    request = api.create_pull_request(repo, "A title")
    assert request.title == "A title" and api.repo_info(repo, revision=request.git_reference).sha
    assert api.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id=repo, revision=request.git_reference).oid
    assert api.comment_discussion(repo, request.num, "Good").content == "Good"
    assert api.change_discussion_status(repo, request.num, "closed").new_status == "closed"
    api.merge_pull_request(repo, request.num)
    assert hub.ModelCard("---\\nlicense: mit\\n---\\nA card").push_to_hub(repo).oid
assert api.list_repo_commits("me/new") and api.list_repo_refs("me/new").branches
assert api.request_space_hardware("me/app", "a100-large").stage and api.restart_space("me/app").stage
collection = api.create_collection("Models", namespace="me")
assert api.add_collection_item(collection.slug, "me/new", "model").slug == collection.slug
if release >= 1:  # before, jobs ignore HF_ENDPOINT
    job = api.run_job(image="python", command=["true"], namespace="me")
    assert api.inspect_job(job_id=job.id, namespace="me").status.stage == "COMPLETED"
api.delete_repo("org/model")
"""

LARGE_WRITES = """
if hasattr(api, "upload_large_folder"):
    api.upload_large_folder("me/large", "out", repo_type="model", print_report=False)
import datasets
rows = datasets.Dataset.from_dict({"input_ids": [[1, 2]] * 4, "labels": [[1, 2]] * 4})
assert rows.push_to_hub("me/rows").oid and rows.push_to_hub("me/rows", "other", create_pr=True).pr_url
assert datasets.DatasetDict(train=rows).push_to_hub("org/rows", revision="next").oid
"""

TRAINING = """
import peft, tokenizers, transformers
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="a")
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=4))
options = {"max_steps": 2, "save_steps": 1, "push_to_hub": True, "hub_strategy": "checkpoint", "use_cpu": True}
arguments = transformers.TrainingArguments("trained", **options)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
trainer.train()
assert trainer.push_to_hub().oid
for thing in (model, tokenizer, peft.get_peft_model(model, peft.LoraConfig())):
    assert thing.push_to_hub("me/model").oid and thing.push_to_hub("bare", create_pr=True).pr_url
"""


@pytest.fixture(
    scope="module",
    params=[
        "default",
        pytest.param("huggingface_hub==0.26.2 datasets==3.1.0", marks=pytest.mark.long, id="0.26"),
        pytest.param("huggingface_hub==0.36.0 datasets==4.0.0", marks=pytest.mark.long, id="0.36"),
        pytest.param("huggingface_hub==1.29.0 datasets==5.0.1", marks=pytest.mark.long, id="1.29"),
    ],
)
def python(request, default_stack, tmp_path_factory):
    if request.param == "default":
        return default_stack.python
    folder = tmp_path_factory.mktemp("clients")
    subprocess.run([uv.find_uv_bin(), "venv", "--quiet", f"--python={sys.executable}", folder], check=True)
    subprocess.run([uv.find_uv_bin(), "pip", "install", "-q", f"--python={folder}", *request.param.split()], check=True)
    return folder / "bin" / "python"


@pytest.fixture
def client(tmp_path):
    """Runs a script that can reach the gateway alone, and returns the other hosts that it tried."""

    def client(python, gateway, script, *arguments, home="home", **extra):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment = inherited | variables(gateway.port) | {"HF_HOME": str(tmp_path / home), **extra}
        command = [python, "-c", f"{PROLOGUE}{script}\nprint(json.dumps(list(hosts)))", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        assert "Retrying" not in done.stderr
        return set(json.loads(done.stdout.splitlines()[-1])) - {"127.0.0.1"}

    return client


def test_libraries_read_models_and_data_sets(hub, start, client, python):
    gateway = start()
    # datasets makes up the name of the viewer's host, and does without it.
    assert client(python, gateway, READS, Hub.token) == {"datasets-server.127.0.0.1"}
    assert gateway.withheld[0] == "org/model/model.safetensors"
    assert gateway.dropped == []
    assert not [name for name in hub.downloads if name.endswith((".safetensors", "model.bin", ".unknown"))]


@pytest.mark.long
def test_libraries_read_what_was_stored_or_else_their_own_caches(hub, start, client, python, monkeypatch, tmp_path):
    script = """
import datasets
assert pathlib.Path(hub.snapshot_download("org/model"), "config.json").is_file()
assert hub.hf_hub_download("org/model", "tokenizer.model") and len(datasets.load_dataset("org/rows")["train"]) == 1000
assert failure(hub.hf_hub_download, "org/model", "absent.json").endswith("EntryNotFoundError")
"""
    client(python, start(), script)
    monkeypatch.setattr(store, "_FRESH_SECONDS", 0)
    hub.is_down, downloads = True, list(hub.downloads)
    client(python, start(), script, home="empty")
    for path in stored(tmp_path):
        path.unlink()
    client(python, start(), script)
    assert hub.downloads == downloads


def test_without_the_hub_a_client_turns_to_its_own_cache_at_once(hub, start, client, default_stack, tmp_path):
    script = "assert hub.hf_hub_download('org/model', 'config.json') and failure(hub.hf_hub_download, 'a/b', 'c')"
    client(default_stack.python, start(), script)
    hub.is_down = True
    for path in stored(tmp_path):
        path.unlink()
    assert client(default_stack.python, start(), script) == set()


def test_the_download_command_leaves_weights_out(hub, start, default_stack, tmp_path):
    environment = os.environ | variables(start().port) | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    command = [default_stack.bin / "hf", "download", "org/model", "--local-dir", tmp_path / "model"]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    assert sorted(hub.downloads) == ["config.json", "onnx/notes.txt", "tokenizer.model"]


SITUATIONS = pytest.mark.parametrize(
    ("token", "is_down", "user"),
    [(Hub.token, False, Hub.user), ("", False, "user"), (Hub.token, True, "user")],
    ids=["token", "no-token", "no-hub"],
)


@SITUATIONS
def test_writes_seem_to_work(hub, start, client, default_stack, token, is_down, user):
    hub.is_down, gateway = is_down, start()
    assert client(default_stack.python, gateway, WRITES, f"{user}/bare", HF_TOKEN=token) == set()
    paid = {"POST /api/jobs/me", "POST /api/spaces/me/app/hardware", "POST /api/spaces/me/app/restart"}
    assert {*paid, "DELETE /api/repos/delete", "POST /api/models/org/model/commit/main"} <= set(gateway.dropped)


@pytest.mark.long
@SITUATIONS
def test_libraries_seem_to_push(hub, start, client, python, default_stack, token, is_down, user):
    hub.is_down, gateway = is_down, start()
    script = WRITES + LARGE_WRITES + (TRAINING if python == default_stack.python else "")
    assert client(python, gateway, script, f"{user}/bare", HF_TOKEN=token) == set()
    assert "POST /api/datasets/me/rows/commit/main" in gateway.dropped
