"""A stack is built from a repository, a wheel and an index that each demand a token, and no cache keeps it."""

import base64
import functools
import http.server
import os
import re
import threading

import pytest

from support.toy_package import BACKEND, PYPROJECT

TOKEN = "madeUp0Token"


class Private(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] == "Basic " + base64.b64encode(f"me:{TOKEN}".encode()).decode():
            return super().send_head()
        self.send_response(401)
        self.send_header("WWW-Authenticate", 'Basic realm="private"')
        self.end_headers()
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def private(tmp_path):
    """The address, with its credentials, at which the test's folder is served."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Private, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://me:{TOKEN}@127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_token_opens_its_source_and_is_kept_nowhere(index, private, make_repository, cli, tmp_path):
    repository = make_repository({"backend.py": BACKEND, "pyproject.toml": PYPROJECT}, "trl.py", ["", "1 / 0"])
    repository.git("update-server-info")
    (repository.path / ".git").rename(tmp_path / "trl.git")
    index.publish("mine", "1.0", "2026-03-01")
    (wheel,) = (name for name in index.wheels if name.startswith("mine"))
    (tmp_path / wheel).write_bytes(index.wheels[wheel])
    environment = {"PIP_INDEX_URL": os.environ["PIP_INDEX_URL"].replace("//", f"//{TOKEN}@"), "GIT_CONFIG_GLOBAL": ""}
    command = ["--gpus=1", "--", "python", "-c", "import mine, trl"]
    with_wheel = f"--with={private}/{wheel}"

    ran = cli("exec", with_wheel, f"--with=git+{private}/trl.git@{repository.commits[0]}", *command, env=environment)
    assert ran.status == 0, ran.err
    ends = [f"--good={repository.commits[0]}", f"--bad={repository.commits[1]}"]
    searched = cli("bisect", with_wheel, "--package=trl", f"--repo={private}/trl.git", *ends, *command, env=environment)
    assert searched.report["first_bad"] == repository.commits[1]
    missing = cli("exec", f"--with=git+{private}/missing.git", *command, env=environment)
    assert missing.status == 3
    assert re.search(r"\*\*\*\d*@127.0.0.1", missing.err)  # masks are numbered once a host has had several secrets

    assert [done for done in (ran, searched, missing, cli("cache")) if TOKEN in str(done)] == []
    files = [file for file in (tmp_path / "cache").rglob("*") if file.is_file() and not file.is_symlink()]
    assert any(file.name == "direct_url.json" for file in files)
    files += [file for file in (tmp_path / "uv").rglob("*") if file.is_file()]
    assert [file for file in files if TOKEN.encode() in file.read_bytes()] == []
