"""Toy histories: a package index on loopback, from which whole stacks build in a moment, and git repositories."""

import http.server
import io
import json
import os
import subprocess
import threading
import types
import zipfile

import pytest

from samestep.stacks.recipe import BROUGHT_BY_VLLM, CORE, DEFAULT_TORCH, OWN_NEEDS
from samestep.stacks.releases import list_releases


def make_wheel(name, version, code, requires):
    content = io.BytesIO()
    metadata = "".join(
        [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n", *(f"Requires-Dist: {r}\n" for r in requires)]
    )
    with zipfile.ZipFile(content, "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", code)
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata)
        wheel.writestr(
            f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")
    return content.getvalue()


class Index(http.server.ThreadingHTTPServer):
    request_queue_size = 64  # uv asks for many pages at once, and a dropped connection waits a second

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.wheels = {}
        self.pages = {}
        #: The statuses with which the next requests for a page are answered.
        self.faults = []
        #: While it is clear, downloads wait.
        self.serving = threading.Event()
        self.serving.set()
        self.asked_for_wheel = threading.Event()

    def publish(self, name, version, day, code="", requires=()):
        file = f"{name.replace('-', '_')}-{version}-py3-none-any.whl"
        self.wheels[file] = make_wheel(name.replace("-", "_"), version, code, requires)
        entry = {"filename": file, "url": f"/files/{file}", "hashes": {}, "upload-time": f"{day}T12:00:00Z"}
        self.pages.setdefault(name, []).append(entry)

    def handle_error(self, request, client_address):
        """Tests cut connections on purpose."""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        folder, name = self.path.strip("/").split("/")
        if folder == "files":
            self.server.asked_for_wheel.set()
            self.server.serving.wait(60)
            return self.answer(200, "application/zip", self.server.wheels[name])
        if folder == "forbidden" or self.server.faults:
            return self.answer(403 if folder == "forbidden" else self.server.faults.pop(), "text/plain", b"")
        if name not in self.server.pages:
            return self.answer(404, "text/plain", b"")
        page = {"meta": {"api-version": "1.0"}, "name": name, "files": self.server.pages[name]}
        return self.answer(200, "application/vnd.pypi.simple.v1+json", json.dumps(page).encode())

    def do_HEAD(self):
        self.answer(405, "text/plain", b"")

    def answer(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    """Takes the place of every package source, with caches of its own."""
    server = Index()
    list_releases.cache_clear()  # an earlier test's index may have had the same port
    server.publish("torch", DEFAULT_TORCH, "2026-07-08")
    for name in (*CORE, *OWN_NEEDS, *BROUGHT_BY_VLLM):
        server.publish(name, "0.1", "2026-03-01")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{server.server_port}/simple/")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield server
    server.serving.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def make_repository(tmp_path):
    """A git repository in which `changing` has each of `contents` in turn."""
    path = tmp_path / "my repo"

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
        return subprocess.check_output(["git", *identity, *arguments], cwd=path, env=environment, text=True).strip()

    def make(files, changing, contents):
        path.mkdir()
        git("init", "--quiet")
        for name, text in files.items():
            (path / name).write_text(text)
        for number, content in enumerate(contents):
            (path / changing).write_text(f"{content}\n# {number}\n")
            git("add", *files, changing)
            git("commit", "--quiet", "-m", f"change {number}")
        return types.SimpleNamespace(path=path, git=git, commits=git("rev-list", "--reverse", "HEAD").split())

    return make
