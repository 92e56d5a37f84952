"""Starting a checked command in a sandbox, and telling what the sandbox did to it."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path

from samestep import hub
from samestep.credentials import reveal
from samestep.errors import CannotRun
from samestep.host import janitor
from samestep.host.cache import cache_folder
from samestep.launch import places
from samestep.launch.command import CommandLaunch, program_of
from samestep.launch.environment import steady_variables, worker_environment
from samestep.launch.launcher import LONGEST_TEMPORARY_FOLDER, Launch
from samestep.launch.supervisor import tail
from samestep.records.events import Event, Outcome
from samestep.records.job import RUN_FOLDER_VARIABLE, Command, Job, RunFolder
from samestep.sandbox.copies import inside, make_folder
from samestep.sandbox.network import Network, addresses_of
from samestep.sandbox.plan import Plan, Program
from samestep.sandbox.sandbox import Sandbox, confinement
from samestep.stacks.stack import Stack, add_startup_files

_THE_HUB = "https://huggingface.co"
#: Compilers keep their results under these names. They depend on no weight, and take minutes to make on real GPUs.
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
_SHOWN, _SEARCHED_LINES = 5, 2000
_DENIED = r"Permission denied|Operation not permitted"
_NOT_REDIRECTED = r"Value too large for defined data type|Device or resource busy|Invalid cross-device link"


class ConfinedLauncher:
    """Starts each run of a checked command in a sandbox of its own."""

    def __init__(self, is_confined: bool) -> None:
        self._is_confined = is_confined

    def start(self, stack: Stack, job: Job, folder: RunFolder, gpus: Sequence[str]) -> Launch:
        command = job.command
        mechanism = confinement().mechanism if self._is_confined else None
        if self._is_confined and not mechanism:
            raise CannotRun(f"{confinement().why_none}; --unconfined runs it all the same")
        if command.allowed_hosts and mechanism == "namespaces" and not confinement().sees_connections:
            raise CannotRun("no host can be allowed here, since this machine does not let samestep use seccomp")
        visible = {name: os.environ[name] for name in {"CUDA_VISIBLE_DEVICES"} & os.environ.keys()}
        program = program_of(stack, job, folder, gpus, worker_environment(stack, job.layout.devices) | visible)
        janitor.watch(folder.recording)
        folder.recording.mkdir()
        with contextlib.ExitStack() as cleanup:
            compiled, temporary = cache_folder("compiled"), _temporary_folder(folder, cleanup)
            ours = steady_variables(job.layout.devices) | {name: str(compiled / name) for name in _COMPILER_CACHES}
            ours |= {"TMPDIR": str(temporary), "SAMESTEP_BYTECODE": str(compiled / "bytecode")}
            recording = Path(job.source or folder.recording)
            writable = [os.path.realpath(path) for path in (folder.path, recording, compiled, temporary)]
            mapped = {str(Path(command.folder, path)): local for path, local in command.mapped.items()}
            if mechanism != "namespaces":
                program = places.with_local_paths(program, command.mapped)
            named = [*places.named_by(program, command.env), *mapped.values()]
            plan = Plan(mechanism, str(folder.scratch), writable, named, addresses_of(command.allowed_hosts), mapped)
            kept_datasets = recording / f"datasets-{stack.key}"
            _fill(plan, stack, kept_datasets)
            if resumption := job.rehearsal.resumption:
                places.restore_checkpoint(Path(resumption.files), plan.files, mapped)
            sandbox = Sandbox(plan, {RUN_FOLDER_VARIABLE: str(folder.path)})
            cleanup.callback(sandbox.stop)
            launch = _ConfinedLaunch(sandbox, plan, command, program, folder, cleanup)
            if not job.source:
                launch.after_stopping.callback(places.keep_datasets, plan.files, program, kept_datasets)
            ours |= launch.hub_variables
            folder.variables.write_text(json.dumps(ours), encoding="utf-8")
            if mechanism != "namespaces":
                program = places.moved(program, command.env, plan.files)
            sandbox.start(dataclasses.replace(program, environment=program.environment | ours))
            launch.after_stopping.enter_context(cleanup.pop_all())
        return launch


class _ConfinedLaunch(CommandLaunch):
    """A command in its sandbox, with the servers that the controller runs for it."""

    def __init__(
        self,
        sandbox: Sandbox,
        plan: Plan,
        command: Command,
        program: Program,
        folder: RunFolder,
        cleanup: contextlib.ExitStack,
    ) -> None:
        super().__init__(sandbox.process, folder)
        self.after_stopping = contextlib.ExitStack()
        self._sandbox, self._plan, self._folder = sandbox, plan, folder
        listener = socket.socket(fileno=sandbox.served["hub"])
        port, endpoint = listener.getsockname()[1], reveal(program.environment.get("HF_ENDPOINT") or _THE_HUB)
        self.hub_variables = hub.variables(port, program.environment)
        # Unconfined, a listing without the weights could end up in the user's own cache.
        self._gateway = hub.Gateway(listener, endpoint, passes_weights=command.full_size or not plan.mechanism)
        cleanup.callback(self._gateway.close)
        self._network = Network(plan, command.allowed_hosts, sandbox.served, port, sandbox.processes, folder.looked_up)
        cleanup.callback(self._network.close)

    def host_pid(self, pid: int) -> int | None:
        return self._sandbox.host_pid(pid)

    def stop(self) -> None:
        with self.after_stopping:
            super().stop()

    def concluded(self, outcome: Outcome, error: Event | None) -> Outcome:
        outcome = places.unmoved(outcome, self._plan.files)
        failure = outcome.failure
        if failure and (why := self._why_it_may_have_failed(outcome, error)):
            where = f" at {failure.location}" if failure.location else ""
            why += f". It ended with: {failure.message}{where}; see {self._folder.launcher_log}"
            outcome = dataclasses.replace(outcome, failure=None, findings=[], unsupported=why)
        changed = [*outcome.changed, *self._changes()]
        return dataclasses.replace(
            outcome, changed=changed, sandbox=self._plan.mechanism, blocked=self._network.blocked
        )

    def _why_it_may_have_failed(self, outcome: Outcome, error: Event | None) -> str | None:
        """A failure that the sandbox may have caused says nothing about the command."""
        assert outcome.failure
        if outcome.failure.check not in ("crash", "timeout") or outcome.failure.is_import_error:
            return None
        text, cause = (error.text, error.cause) if error else ("", "outside")
        for names, sentence in (
            (self._network.blocked, "the sandbox kept the command from {}; --allow-host HOST lets it reach one"),
            (self._gateway.withheld, "no weights are downloaded, and the command asked for {}; --full-size lets it"),
        ):
            is_named = any(name.rpartition("/")[2].partition(":")[0] in text for name in names)
            # A download that failed in silence leaves a file missing, but not in the middle of training.
            is_late_file = outcome.began_training and outcome.failure.error_type == "FileNotFoundError"
            if names and (is_named or (cause in ("outside", "denied") and not is_late_file)):
                return sentence.format(_listed(names))
        if self._plan.mechanism == "namespaces":
            is_foreign = cause == "denied" and os.geteuid() != 0
            if line := self._last_line_with(_NOT_REDIRECTED) or (is_foreign and text):
                return f"the sandbox may have been unable to redirect a write, as to another group's file ({line})"
        elif self._plan.mechanism and (line := self._last_line_with(_DENIED) or (cause == "denied" and text)):
            return (
                f"the sandbox denied a write, or a file is not yours to read ({line}). Without namespaces, a command "
                "can write only below its working directory and the paths in its arguments, and not into large files"
            )
        return None

    def _last_line_with(self, words: str) -> str | None:
        """A shell goes on after a write that failed, and the script then fails for what it lacks."""
        lines = tail(self._folder.launcher_log, _SEARCHED_LINES).splitlines()
        return next((line.strip()[:300] for line in reversed(lines) if re.search(words, line)), None)

    def _changes(self) -> list[str]:
        sentences = {
            "namespaces": "The command ran in a sandbox, and none of its changes to files has lasted.",
            None: "The command ran in copies of its folders, but nothing confined its other writes or its network.",
        }
        fallback = (
            "This machine allows no namespaces, so the command ran in copies of its folders, and the kernel denied "
            "its other writes. That cannot confine {}."
        )
        changes = [sentences.get(self._plan.mechanism) or fallback.format("; ".join(confinement().gaps))]
        if self._gateway.dropped:
            changes.append("Nothing was sent to the Hugging Face Hub, and the command went on as though it had been.")
        return changes


def _temporary_folder(folder: RunFolder, cleanup: contextlib.ExitStack) -> Path:
    if len(str(own := folder.scratch / "tmp")) > LONGEST_TEMPORARY_FOLDER:
        own = Path("/tmp", f"samestep-{uuid.uuid4().hex[:12]}")
    return cleanup.enter_context(janitor.temporary_folder(own))


def _fill(plan: Plan, stack: Stack, kept_datasets: Path) -> None:
    """Under namespaces, what lies in the tree of files from the start shows among the real ones."""
    plan.files.mkdir()
    if plan.mechanism == "namespaces":
        for site in (site.resolve() for site in stack.sites[:1]):
            make_folder(plan.files, site)
            add_startup_files(inside(plan.files, site))
        places.restore_datasets(kept_datasets, plan.files)


def _listed(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if names[_SHOWN:] else "")
