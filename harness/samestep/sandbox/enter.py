"""The program that confines itself and then starts the command. It imports nothing but Python's own library.

Its standard input is a socket to the controller, so that no word and no variable of the command lies on disk. It reads
a `Plan`, answers with the sockets that the controller is to serve inside the sandbox, and then reads a `Program`.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys

from samestep.sandbox import fallback, linux, namespaces, seccomp
from samestep.sandbox.plan import Plan, Program


def main() -> int:
    controller = socket.socket(fileno=0)
    with controller, controller.makefile("rb") as lines:
        plan = Plan(**json.loads(lines.readline()))
        try:
            served = _confine(plan)
        except OSError as error:
            controller.sendall(json.dumps(str(error)).encode())
            return 1
        socket.send_fds(controller, [json.dumps(list(served)).encode()], list(served.values()))
        for descriptor in served.values():
            os.close(descriptor)
        if not (line := lines.readline()):
            return 0  # the controller only asked whether the mechanism works
    return _run(Program(**json.loads(line)), plan)


def _confine(plan: Plan) -> dict[str, int]:
    served = {}
    if plan.mechanism == "namespaces":
        namespaces.enter(plan)
        names = socket.socket(type=socket.SOCK_DGRAM)
        names.bind(("127.0.0.1", 53))
        served["names"] = names.detach()
    else:
        fallback.copy_places(plan)
    served["hub"] = socket.create_server(("127.0.0.1", 0), backlog=128).detach()
    if plan.mechanism == "landlock":
        fallback.apply_landlock(plan)
    if plan.mechanism == "seatbelt":
        fallback.apply_seatbelt(plan)
    elif plan.mechanism:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        with contextlib.suppress(OSError):  # a process has one listener at most, and some containers take it
            served["connections"] = seccomp.install()
    return served


def _run(program: Program, plan: Plan) -> int:
    try:
        command = subprocess.Popen(program.words, cwd=program.folder, env=program.environment, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot start {program.words[0]}: {error.strerror}", file=sys.stderr)
        return 127
    if plan.mechanism == "namespaces":
        linux.drop_capabilities()  # so that the command may read this process's variables, in which it finds its run
    while (ended := os.wait())[0] != command.pid:
        continue  # the first process of a namespace inherits its orphans
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status
