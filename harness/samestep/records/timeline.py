"""What a process does over its whole run. Each process appends its entries to a file of its own, one a line."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import time
from typing import Literal

TIMELINE_SUFFIX = ".timeline"
#: The events that a run can reach, in the order in which a result lists them.
Milestone = Literal["step", "epoch_end", "evaluation", "save", "resume", "exit"]
#: By `Part.key`, a few sums over each tensor with random signs. They are linear, so those of parts add up.
Digests = dict[str, list[float]]
#: The steps after a checkpoint in which a resumed run is held to the uninterrupted one.
RESUMED_STEPS = 2
_NO_PART_OF_A_NAME = {
    "module",
    "_orig_mod",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "default",
    "modules_to_save",
}


@dataclass(frozen=True)
class Resumption:
    """Starts a command again, among the files that its first run had at one checkpoint."""

    #: The recording of the first run, and the folder that repeats the real paths of those files.
    source: str
    files: str
    #: What a Trainer is told to resume from, if the command is not told by other means.
    checkpoint: str


@dataclass(frozen=True)
class EvaluationReplay:
    """Has one process evaluate the weights that the ranks first evaluated, on batches of these indices."""

    loader: str
    #: With none, the process's own sampler decides.
    batches: list[list[int]]
    #: These two show whether a number depends on the weights, and whether on chance or the training.
    changes_weights: bool = False
    reseeds: bool = False


@dataclass(frozen=True)
class Rehearsal:
    """How much of a workload runs after the steps that are compared."""

    goes_on: bool = True
    #: The run is short as it is, so its schedule is left alone and it gets all the time that it takes.
    is_short: bool = False
    #: Data sets, evaluations and the epochs of a script's own loop are cut, which a script may notice.
    cuts: bool = True
    resumption: Resumption | None = None
    evaluation: EvaluationReplay | None = None
    #: A replay goes on to the end of the run, to show what one process saves.
    to_its_end: bool = False

    @property
    def has_errand(self) -> bool:
        """Whether a replay is to go on beyond its steps, for an evaluation or for a save."""
        return bool(self.evaluation or self.to_its_end)


@dataclass(frozen=True)
class Update:
    """One optimizer step of one rank."""

    #: A fingerprint of the model's input in each micro-batch.
    rows: list[int]
    losses: list[float]
    learning_rates: list[float]
    #: The weights that take no gradient. They are kept only for the first step after a save or a resume.
    frozen: Digests = field(default_factory=dict)


@dataclass(frozen=True)
class Access:
    """One use of a path that the run has written, or has looked for in vain."""

    action: Literal["reads", "writes", "saves", "renames", "removes"]
    path: str
    #: The number of collectives over all ranks so far, and of other waits since the last of them.
    barriers: int
    waits: int
    #: The new path of what is renamed.
    target: str | None = None
    #: Since that collective, the program had asked whether the path exists.
    was_looked_for: bool = False


@dataclass(frozen=True)
class SavedTensor:
    """A saved tensor that bears the name of one of the process's weights."""

    key: str
    weight: str
    shape: list[int]
    whole_size: int
    #: The share of its size by which its type may round it.
    rounding: float
    #: It has the whole size, and equals what this rank holds of the weight.
    has_own_part: bool
    digest: list[float]
    is_trained: bool = True


@dataclass(frozen=True)
class Save:
    """One call that writes tensors to a file or, for a distributed checkpoint, to a folder."""

    path: str
    #: The number of all its tensors, and those among them that are weights.
    count: int
    tensors: list[SavedTensor]
    has_optimizer: bool = False
    #: This rank's weights are still those that the last step left.
    follows_step: bool = True
    #: The shape of each of its floating tensors.
    shapes: dict[str, list[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Reported:
    """A number that was printed or logged."""

    #: The same in any run of the command.
    key: str
    name: str
    value: float
    #: The worth of its last printed digit.
    rounding: float
    location: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Evaluation:
    """One rank's first pass without gradients over a loader that it does not train on."""

    #: The line that led to it, with the size of its data set.
    loader: str
    size: int
    #: The indices of all its rows, if they could be listed, and of the batches that were not left out.
    rows: list[int] | None
    batches: list[list[int]]
    #: Its sampler gives each rank a share, and pads those, as torch's DistributedSampler does.
    is_dealt_out: bool
    numbers: list[Reported]
    location: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class Entry:
    """One thing that a process did after its optimizer step of that number."""

    kind: Literal[
        "epoch_end",
        "evaluation",
        "evaluated",
        "logged",  # a Trainer has logged `numbers` about its training
        "update",
        "weights",
        "access",
        "save",
        "checkpoint",  # a framework has saved all that it resumes from at the path in `text`, or is told to load it
        "snapshot",  # the run's files as they were after this step lie in the folder in `text`
        "cut",  # rows were left out in a way that the script may notice
        "hurried",  # an epoch was cut although the loop did not know, so its step counts are not those of its schedule
        "stopped",  # the time was up, and `text` names the settings that may bring the end nearer
    ]
    rank: int
    step: int
    #: The process belongs to the command's first training, which is the one that is compared.
    is_first_stage: bool = True
    text: str = ""
    location: str | None = None
    source: str | None = None
    update: Update | None = None
    weights: Digests = field(default_factory=dict)
    access: Access | None = None
    save: Save | None = None
    evaluation: Evaluation | None = None
    numbers: dict[str, float] = field(default_factory=dict)
    #: Seconds since the epoch, which place the entry among its rank's collectives.
    time: float = field(default_factory=time, compare=False)


def name_words(name: str) -> list[str]:
    """The parts of a tensor's name, less those that wrappers and adapters add to it or take from it."""
    return [word for word in name.split(".") if word not in _NO_PART_OF_A_NAME] or [name]


def is_same_name(key: str, weight: str) -> bool:
    """Whether a saved tensor's key may stand for a weight. Either may have further modules in front."""
    pairs = zip(reversed(name_words(key)), reversed(name_words(weight.partition(":")[2])), strict=False)
    return all(one == other for one, other in pairs)
