"""What the processes of one run are asked to do, and where they leave their answers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samestep.records.inspection import Purpose
from samestep.records.layout import Layout
from samestep.records.replay import Replay
from samestep.records.script import Script, Training
from samestep.records.timeline import Rehearsal

#: Tells every Python process of a command where its `RunFolder` is.
RUN_FOLDER_VARIABLE = "SAMESTEP_EXEC"
_STEPS_AT_FULL_SIZE = 2


@dataclass(frozen=True)
class Command:
    """A workload that is a program of the user's, which starts its own ranks."""

    words: tuple[str, ...]
    #: The working directory.
    folder: str
    env: dict[str, str] = field(default_factory=dict)
    #: A broken device rule is recorded instead of raised.
    keep_going: bool = False
    #: The command reads and writes the controller's own standard streams instead of a log.
    keeps_streams: bool = False
    #: The command also inherits the variables that steer a launch, such as `MASTER_PORT`.
    keeps_variables: bool = False
    #: Models are not shrunk as they load.
    full_size: bool = False
    #: The most memory that the parameters of one process may take.
    parameter_bytes: int = 0
    #: The hosts that a checked command may reach.
    allowed_hosts: tuple[str, ...] = ()
    #: By each path as the command knows it, the local file or folder that it finds there.
    mapped: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """A workload on a layout, and what the observer in each of its processes is to do."""

    workload: Command | Script
    layout: Layout
    #: The number of optimizer steps that are compared. With None there is no observer, and the workload is unaltered.
    steps: int | None = None
    replay: Replay | None = None
    rehearsal: Rehearsal = field(default_factory=Rehearsal)
    #: Set in a further run that is to explain a finding.
    inspection: Purpose | None = None
    #: The run is made for `memory` and `traffic`, and so records lines instead of weights.
    is_measuring: bool = False
    #: Models have their full size, and large tensors no values. Such a run only shows how much memory it needs.
    is_hollow: bool = False

    @property
    def is_observed(self) -> bool:
        return self.steps is not None

    @property
    def source(self) -> str | None:
        """The recording of the first run, in a further one."""
        earlier = self.replay or self.rehearsal.resumption
        return earlier.source if earlier else None

    @property
    def command(self) -> Command:
        assert isinstance(self.workload, Command)
        return self.workload

    @property
    def training(self) -> Training:
        """The config of a script. One process that replays several ranks gets the batch of those ranks."""
        training = Training(**vars(self.workload), layout=self.layout)
        if not self.replay or not self.replay.dealing:
            return training
        rows, accumulation = training.micro_batch_size * self.replay.batch_factor, self.replay.accumulation
        arguments = dict(training.trainer_args)
        if arguments.get("steps_per_generation") == training.grad_accum:
            arguments["steps_per_generation"] = accumulation
        sizes: dict[str, Any] = {
            "micro_batch_size": rows,
            "grad_accum": accumulation,
            "batch_size": rows * accumulation,
        }
        return replace(training, epochs=None, trainer_args=arguments, **sizes)

    def at_full_size(self) -> Job:
        """A command's job with hollow tensors. Its second step is the first with an optimizer's state."""
        layout = replace(self.layout, devices="virtual")
        return Job(replace(self.command, full_size=False), layout, _STEPS_AT_FULL_SIZE, is_hollow=True)

    def with_workload(self, **changes: Any) -> Job:
        return replace(self, workload=replace(self.workload, **changes))


@dataclass(frozen=True)
class RunFolder:
    """The files through which the controller and the processes of one run talk to each other."""

    path: Path

    @property
    def job(self) -> Path:
        return self.path / "job.json"

    @property
    def accelerate_config(self) -> Path:
        return self.path / "accelerate.yaml"

    @property
    def deepspeed_config(self) -> Path:
        return self.path / "deepspeed.json"

    @property
    def launcher_log(self) -> Path:
        """The output of the launcher, or of the whole of a command."""
        return self.path / "launcher.log"

    @property
    def events(self) -> Path:
        """Every process appends its `Event`s to this file, one a line."""
        return self.path / "events.jsonl"

    @property
    def journals(self) -> Path:
        return self.path / "collectives"

    @property
    def output(self) -> Path:
        """What a script saves, for another run to load."""
        return self.path / "output"

    @property
    def scratch(self) -> Path:
        """Holds models and temporary files, and is removed when the ranks have ended."""
        return self.path / "scratch"

    @property
    def recording(self) -> Path:
        """Holds the weights and rows for replays. That of a command is removed when the case has ended."""
        return self.path / "recording"

    @property
    def imports(self) -> Path:
        """A link to the folder from which a command's processes import samestep."""
        return self.scratch / "imports"

    @property
    def variables(self) -> Path:
        """The variables that samestep gave a checked command, for its processes that have lost them."""
        return self.scratch / "variables.json"

    @property
    def secrets(self) -> Path:
        """A pipe through which a command's processes name the secrets that its log must not show."""
        return self.scratch / "secrets"

    @property
    def looked_up(self) -> Path:
        """The host names that a checked command has looked up, each with an address."""
        return self.scratch / "looked-up"

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def recording_of(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"

    def tensors(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.safetensors"

    def stacks(self, pid: int) -> Path:
        """A process writes its Python stacks here on SIGURG and on a fatal signal."""
        return self.scratch / f"{pid}.stacks"
