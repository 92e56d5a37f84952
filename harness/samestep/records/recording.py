"""What one rank was seen to do. Its tensors lie beside this in a safetensors file, under the keys of `tensor_key`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from samestep.records.fit import RankFit
from samestep.records.inspection import InspectedStep
from samestep.records.intent import Intent
from samestep.records.usage import Defaults, RankUsage

#: What a replay can tell its batch, its accumulation and its sharding: a Trainer, an Accelerator, or a script's config.
Framework = Literal["trainer", "accelerator", "config"]

#: Sketches of this rank's parts: of the `weights` that the next step starts from, of the gradient before and after
#: clipping, and of the `update`. The `local_gradient` is that of this process's losses alone, before any reduction.
#: A replay also has the weights that it had `loaded` by itself, before it was given the recorded ones.
TensorKind = Literal["weights", "loaded", "local_gradient", "applied_gradient", "unclipped_gradient", "update"]


def tensor_key(kind: TensorKind, step: int, parameter: str = "") -> str:
    return f"{kind}/{step}/{parameter}"


@dataclass(frozen=True)
class Placement:
    """The tensors of one kind that one model had on one device."""

    #: The model's role, such as `policy` or `reference`, or `optimizer`.
    role: str
    #: The kind of tensor: parameter, buffer, gradient, state, batch or loss.
    kind: str
    device: str
    count: int
    example: str


@dataclass(frozen=True)
class Engagement:
    """How the trained model really ran, which the `engagement` check holds against the intent."""

    backend: str | None
    #: What wrapped the model: none, ddp, data_parallel, tp, fsdp1, fsdp2, or zero0 to zero3.
    wrapper: str
    #: The whole size of each parameter of which this rank holds anything, and the number of elements that it holds.
    sizes: dict[str, int]
    resident_elements: int
    #: The number of elements in each part that this rank's optimizer steps.
    stepped: dict[str, int]
    #: The number of layers of each quantization type.
    quantized_layers: dict[str, int] = field(default_factory=dict)
    adapter_layers: int = 0
    dora_layers: int = 0
    #: The output types of the linear layers during training.
    compute_dtypes: list[str] = field(default_factory=list)
    #: The attention that the model's config names.
    attention: str | None = None
    #: The most ways that tensor parallelism splits a parameter.
    tensor_shards: int = 1
    #: The number of devices on which this rank's batches entered the model.
    batch_devices: int = 1


@dataclass(frozen=True)
class MicroBatch:
    """One backward pass, and the forward pass that led to it."""

    #: None where the backward pass began at something other than one number, as in a pipeline's earlier stages.
    loss: float | None
    #: The product of all that the loss was divided by last, which includes the number of terms in a mean.
    denominator: float = 1.0
    #: The constants among those divisors.
    divisors: list[float] = field(default_factory=list)
    #: A fingerprint of each row of the model's input.
    rows: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Step:
    """What one rank did on the way to one optimizer step."""

    #: The number of batches that the loop took from its training loaders.
    batches: int
    micro_batches: list[MicroBatch]
    #: The distinct learning rates, and how often a scheduler had moved on since the step before.
    learning_rates: list[float]
    scheduler_steps: int = 0
    #: The norm that the gradient was clipped to, where one call clipped it by its Euclidean norm.
    clip_norm: float | None = None
    #: It was DeepSpeed's engine that clipped, as its config says.
    engine_clips: bool = False
    #: The optimizer reduces gradients itself, so the ranks may hand it different ones.
    reduces_in_step: bool = False
    #: The optimizer keeps its state in 8 bits or fewer, in blocks that depend on how it is sharded.
    rounds_state: bool = False
    #: The exact squared norm of each part of the gradient that the optimizer was handed, which a sketch only nears.
    applied_squares: dict[str, float] = field(default_factory=dict)
    placements: list[Placement] = field(default_factory=list)
    #: The token rows that were trained on, if the intent names rows to look for.
    tokens: list[list[int]] = field(default_factory=list)
    #: The term that balances a mixture of experts, with its coefficient: the mean over this rank's micro-batches.
    router_loss: float = 0.0
    #: The script's own word for the step's loss, which takes the place of the sum over the micro-batches.
    stated_loss: float | None = None
    #: The script's own word for the gradient's norm, before it clipped by means that cannot be seen.
    stated_norm: float | None = None

    @property
    def loss(self) -> float | None:
        """This rank's loss. The step's loss is the mean over the ranks."""
        seen = [each.loss for each in self.micro_batches if each.loss is not None]
        return sum(seen) if seen and self.stated_loss is None else self.stated_loss

    @property
    def rows(self) -> list[int]:
        return [row for micro_batch in self.micro_batches for row in micro_batch.rows]


@dataclass
class Samples:
    """The tokens or actions that one rank drew in one step."""

    #: Fingerprints of what the model was given first, and of all that was drawn.
    prompts: int | None
    drawn: int = 0
    #: The negative logarithm of the chance that a rank with a generator of its own draws the same.
    surprise: float = 0.0
    location: str | None = None
    source: str | None = None


@dataclass(frozen=True)
class LoaderPass:
    """One iteration over a data loader whose batches were trained on."""

    #: Its position among all the iterations that the process began.
    ordinal: int
    #: For each batch, the step in which the loop took it.
    steps: list[int]
    exhausted: bool
    #: The positions of the batches that equal the one before them, as a trainer that reuses its samples has them.
    repeats: list[int] = field(default_factory=list)


@dataclass
class Epoch:
    """The rows that one rank's training loader gives in its first epoch."""

    #: Equal in ranks whose datasets are equal. It is empty for a stream.
    dataset: str
    #: Indices into the dataset or, for a stream, fingerprints of the rows' contents.
    rows: list[int]
    #: False if the epoch was too long to be listed to its end.
    is_whole: bool
    batch_size: int
    workers: int = 0
    #: Where the loader deals one sampler's batches out to the ranks, the number of rows in that sampler.
    dealt_rows: int | None = None
    #: Where the sampler is meant to shuffle, the first rows of the next epoch.
    next_rows: list[int] | None = None
    #: Fingerprints of the contents of the first rows, which can be compared between different data sets.
    contents: list[int] = field(default_factory=list)
    #: The line that iterates over the loader.
    location: str | None = None
    source: str | None = None


@dataclass
class Recording:
    """What one rank was seen to do up to the end of the compared steps. The rest of its run is in the timeline."""

    rank: int = 0
    world_size: int = 1
    #: The number of the node, as its launcher counts them.
    node: int = 0
    intent: Intent = field(default_factory=Intent)
    steps: list[Step] = field(default_factory=list)
    engagement: Engagement | None = None
    #: By role, the device of each part of the model: after the first step, or when the rank failed before it.
    modules: dict[str, dict[str, str]] = field(default_factory=dict)
    #: For each weight that no optimizer here trains, the first step in which it changed all the same.
    moved: dict[str, int] = field(default_factory=dict)
    #: The role of each model that has one, by the prefix of its weights' names.
    roles: dict[str, str] = field(default_factory=dict)
    usage: RankUsage = field(default_factory=RankUsage)
    #: Only a run at full size has this.
    fit: RankFit | None = None
    #: Only an inspected run has these. The last holds what followed the last step.
    inspection: list[InspectedStep] = field(default_factory=list)
    #: Only a run that is asked for the defaults of config classes has them.
    defaults: Defaults = field(default_factory=dict)
    #: The files from outside the stack that a script looked for, each with its `source.file_state`.
    sources: dict[str, str] = field(default_factory=dict)
    #: The process trained while the observer waited for the script to announce that.
    trained_unannounced: bool = False
    #: A launcher gave this process its rank, so the script itself starts no others.
    is_launched: bool = False
    passes: list[LoaderPass] = field(default_factory=list)
    #: What `len` gave for each kind of loader.
    lengths: dict[str, int] = field(default_factory=dict)
    epoch: Epoch | None = None
    #: That is done as the process ends, so one that is killed never gets to it.
    has_listed_epoch: bool = False
    #: The GPUs that hold parameters, as the machine counts them.
    gpus: list[str] = field(default_factory=list)
    #: What drives the loop, with the micro-batches per step and the steps in all that it was told.
    framework: Framework | None = None
    accumulation: int = 1
    planned_steps: int | None = None
    is_sharded: bool = False
    #: A DeepSpeed config defines the optimizer or the schedule, so a run without DeepSpeed has others.
    config_sets_rate: bool = False
    uses_dropout: bool = False
    uses_16_bits: bool = False
    #: The share of its size by which a trained weight may be rounded when it is stored.
    weight_rounding: float = 2.0**-24
    scales_loss: bool = False
    #: Gradients lose precision on their way between ranks, through one of DDP's hooks.
    compresses: bool = False
    #: A row's loss depends on which other rows its GPU has, as under batch norm.
    mixes_rows: bool = False
    #: The steps whose weights and inputs were stored. Later ones are only compared between ranks.
    stored_steps: int = 0
    #: The ranks with which this one exchanges activations, as under tensor, context or pipeline parallelism.
    peers: list[int] = field(default_factory=list)
    #: Some peers are stages of a pipeline, or hold their shards as plain tensors, whose names say nothing.
    is_split_by_hand: bool = False
    #: Each peer reads batches of its own, and all of them then share each of those in turn.
    shares_batches_in_turn: bool = False
    #: A fingerprint of what the first step was given, by the loader or the line that gave it.
    given: dict[str, int] = field(default_factory=dict)
    #: The rows of every forward pass, in order, and the line at which the loop first made a batch by itself.
    stream: list[int] = field(default_factory=list)
    #: Those rows are random numbers that stand in for data.
    is_synthetic: bool = False
    batch_location: str | None = None
    batch_source: str | None = None
    samples: list[Samples] = field(default_factory=list)

    @property
    def start_rounding(self) -> float:
        """The share by which a weight may differ from its checkpoint, since some modes keep it in 16 bits."""
        return (2.0**-11 if self.intent.precision == "fp16" else 2.0**-8) if self.uses_16_bits else 0.0
