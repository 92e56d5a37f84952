"""What the processes of one run are asked to do, and where they leave their answers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samestep.records.inspection import Purpose
from samestep.records.layout import MODES, Layout
from samestep.records.recording import Replay
from samestep.records.timeline import Rehearsal
from samestep.records.trace import Reference

#: GradScaler starts at 65,536 and skips steps until nothing overflows, which takes other steps in other modes.
LOSS_SCALE = 1024.0
#: A clipping threshold under which the clipping code runs, but never clips.
UNREACHED_NORM = 1e9
#: Tells every Python process of a command where its `RunFolder` is.
RUN_FOLDER_VARIABLE = "SAMESTEP_EXEC"
#: The names are those of the files that implement them, so neither can be there without the other.
BUILT_IN_TRAINERS = tuple(sorted(file.stem for file in Path(__file__).parents[1].glob("worker/trainers/[a-z]*.py")))


@dataclass(frozen=True)
class BuiltInTrainer:
    """A workload that is a module of `worker.trainers`."""

    trainer: str


@dataclass(frozen=True)
class UserFunction:
    """A workload that is a function in a file of the user's."""

    file: str
    function: str

    @property
    def trainer(self) -> str:
        return f"{self.file}:{self.function}"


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
    #: The hosts that a checked command may reach.
    allowed_hosts: tuple[str, ...] = ()
    replay: Replay | None = None
    rehearsal: Rehearsal = field(default_factory=Rehearsal)

    @property
    def source(self) -> str | None:
        """The recording of the first run, in a further one."""
        earlier = self.replay or self.rehearsal.resumption
        return earlier.source if earlier else None


Workload = BuiltInTrainer | UserFunction | Command


@dataclass(frozen=True)
class Job:
    """A workload on a layout.

    Every setting of the case is also an attribute, such as `job.steps` or `job.gpus`.
    """

    workload: Workload
    layout: Layout
    #: The case's settings, less those that the workload and the layout hold, and those that follow from them.
    settings: dict[str, Any] = field(default_factory=dict)
    #: For a trainer, a key of `worker.tasks`. A command has `check`, or `exec` if it runs unaltered.
    task: str = "train"
    task_input: dict[str, Any] = field(default_factory=dict)
    #: Set in a further run that is to explain a finding.
    inspection: Purpose | None = None

    def __getattr__(self, name: str) -> Any:
        own = vars(self)  # empty while a copy is being made
        if name in own.get("settings", ()):
            return own["settings"][name]
        for part in (own.get("layout"), own.get("workload")):
            if not name.startswith("_") and hasattr(part, name):
                return getattr(part, name)
        raise AttributeError(f"a job has no setting {name!r}")

    def with_settings(self, **settings: Any) -> Job:
        return replace(self, settings={**self.settings, **settings})

    def reference(self, kind: Reference) -> Job:
        """The job of the simpler run that this one should equal."""
        size = self.layout.data_parallel_size
        if kind != "same_ranks" or size == 1:
            return self.in_one_process(1 if kind == "full_batch" else self.grad_accum * size)
        return replace(self, layout=self._plain_layout(size))

    def in_one_process(self, grad_accum: int = 1) -> Job:
        # By default a trainer samples once for each step, however many micro-batches that has.
        by_default = ("steps_per_generation", self.grad_accum)
        arguments = dict(item for item in self.trainer_args.items() if item != by_default)
        return replace(self, layout=self._plain_layout(1)).with_settings(grad_accum=grad_accum, trainer_args=arguments)

    def _plain_layout(self, ranks: int) -> Layout:
        """One process or DDP. Only DeepSpeed can build the optimizer and the schedule of a DeepSpeed config."""
        name, config = "ddp" if ranks > 1 else "single", None
        if sections := self.deepspeed_optimization:
            name, config = "zero1", {"zero_optimization": {"stage": 1}, "gradient_clipping": "auto", **sections}
        plain = Layout(self.layout.devices, ranks, MODES[name].mesh(ranks), name, MODES[name], user_config=config)
        return replace(plain, choose_gpus_by=self.layout.choose_gpus_by, shares_gpu=self.shares_gpu and ranks > 1)

    @property
    def deepspeed_optimization(self) -> dict[str, Any]:
        """The `optimizer` and the `scheduler` of the user's DeepSpeed config, where it has them."""
        return {key: value for key, value in (self.user_config or {}).items() if key in ("optimizer", "scheduler")}

    @property
    def is_measuring(self) -> bool:
        """Whether the run is made for `memory` and `traffic`, and so records lines instead of weights."""
        return bool(self.task_input.get("measures"))

    @property
    def ranks(self) -> int:
        """The world size, under the name that users' functions know it by."""
        return self.layout.world_size

    @property
    def has_smooth_updates(self) -> bool:
        """False for an optimizer that takes signs or rounds its state, and so turns noise into a whole step."""
        if "optimizer" in self.deepspeed_optimization:
            return False
        optimizer = str(self.trainer_args.get("optim", "sgd"))
        is_plain_adam = optimizer in ("adamw_torch", "adamw_torch_fused", "adamw_hf")
        return optimizer == "sgd" or (is_plain_adam and "adam_epsilon" not in self.trainer_args)

    @property
    def micro_batch_size(self) -> int:
        return int(self.batch_size // (self.layout.data_parallel_size * self.grad_accum))

    @property
    def row_multiple(self) -> int | None:
        """What rows are padded to. To balance their work, ranks take one piece from each half of a row."""
        return 2 * self.layout.mesh.context * self.piece_length if self.layout.mesh.context > 1 else None

    @property
    def has_whole_micro_batches(self) -> bool:
        """Whether no micro-batch is short, so that a mean of their means is the mean over their rows."""
        return not self.padded_rows or not self.padded_rows % self.micro_batch_size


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
        """What the trainer saves, for another run to load."""
        return self.path / "output"

    @property
    def scratch(self) -> Path:
        """Holds models and temporary files, and is removed when the ranks have ended."""
        return self.path / "scratch"

    @property
    def recording(self) -> Path:
        """Holds a command's weights and rows for its replays, and is removed when the case has ended."""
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

    def trace(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"

    def tensors(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.safetensors"

    def stacks(self, pid: int) -> Path:
        """A process writes its Python stacks here on SIGURG and on a fatal signal."""
        return self.scratch / f"{pid}.stacks"
