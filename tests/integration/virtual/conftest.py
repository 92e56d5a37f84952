import json
import socket
import subprocess
import sys
import types

import pytest


@pytest.fixture(scope="session")
def run_exec(default_stack, tmp_path_factory):
    """Runs `samestep exec` in a folder of its own, with `files` written there. By default, on the default stack."""

    def run(*command, gpus=2, options=(), files=None, stack=None, **popen):
        folder = tmp_path_factory.mktemp("exec")
        for name, text in (files or {}).items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text)
        own = ["--gpus", gpus, "--devices", "virtual", "--json", "report.json", *options]
        words = [*own, *(stack or ["--python", default_stack.python]), "--", *command]
        done = subprocess.run(
            [sys.executable, "-m", "samestep", "exec", *map(str, words)],
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=3000,
            **popen,
        )
        written = folder / "report.json"
        report = json.loads(written.read_text()) if written.exists() else {}
        return types.SimpleNamespace(
            status=done.returncode,
            out=done.stdout,
            err=done.stderr,
            report=report,
            findings=report.get("findings"),
            folder=folder,
        )

    return run


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return find


@pytest.fixture(scope="session")
def torchrun(free_port):
    return lambda ranks: [
        "torchrun",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
