"""Machines with each kind of sandbox, on which samestep runs among a user's files."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest

from samestep.host.cache import cache_root
from samestep.sandbox.sandbox import confinement
from support import restricted

LINUX_ONLY = pytest.mark.skipif(sys.platform != "linux", reason="the other machines are simulated with seccomp")

#: How each machine differs from this one, and the mechanism that it gets.
MACHINES = {
    "root": ((), "namespaces"),
    "user": (("user",), "namespaces"),
    "fallback": (("no-namespaces",), "landlock"),
    "fallback-user": (("user", "no-namespaces"), "landlock"),
    "bare": (("no-namespaces", "no-landlock"), None),
}
BOTH_MECHANISMS = ["root", "fallback"]


def snapshot(folder):
    return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


class Machine:
    """A user's files, in `world`, and a way to run samestep among them."""

    def __init__(self, name, folder, stack):
        self.hows, self.mechanism = MACHINES[name]
        if self.mechanism == "namespaces" and confinement().mechanism != "namespaces":
            pytest.skip(confinement().description)
        self.folder, self.world, self.project, self.stack = folder, folder / "world", folder / "world/project", stack
        self.project.mkdir(parents=True)
        (self.world / "home/.cache").mkdir(parents=True)
        # Only root's own cache has the libraries' compiled modules.
        self.cache = folder / "cache" if "user" in self.hows else cache_root()

    def write(self, *names, text="real\n"):
        for name in names:
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(text)

    def start(self, *arguments, env=None):
        if "user" in self.hows and os.geteuid() == 0:
            for path in (self.folder, *self.folder.rglob("*")):
                group = restricted.SECOND_GROUP if "shared" in path.parts else restricted.NOBODY
                os.lchown(path, restricted.NOBODY, group)
        needs = os.pathsep.join(map(str, (self.folder, self.stack.bin.parent)))
        own = {"RESTRICTED_NEEDS": needs, "SAMESTEP_CACHE": str(self.cache), "HOME": str(self.world / "home")}
        options = [f"--python={self.stack.python}", f"--json={self.folder}/report.json"]
        call = [*restricted.prefix(*self.hows), sys.executable, "-m", "samestep", arguments[0], *options]
        return subprocess.Popen(
            [*call, *map(str, arguments[1:])],
            cwd=self.project,
            env={**os.environ, "XDG_CACHE_HOME": "", **own, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, *arguments, env=None):
        before = snapshot(self.world)
        out = (process := self.start(*arguments, env=env)).communicate(timeout=600)[0]
        assert snapshot(self.world) == before, out
        report = json.loads((self.folder / "report.json").read_text())
        case = report.get("cases", [{}])[0]
        log = Path(case["logs"], "launcher.log").read_text() if case.get("logs") else ""
        return types.SimpleNamespace(status=process.returncode, out=out, report=report, case=case, log=log)

    def check(self, *words, options=(), env=None):
        return self.run("check", "--gpus=2", *options, "--", *words, env=env)


def on(machines):
    return pytest.mark.parametrize("machine", machines, indirect=True)
