"""`engagement`: the mode that was asked for really ran. Modes fall back silently, and the fallback passes parity."""

from __future__ import annotations

import collections
from collections.abc import Iterator

from samestep.checks.run import Evidence, FinishedRun, NothingToCompare
from samestep.records.finding import Finding, Kind
from samestep.records.intent import Intent
from samestep.records.layout import Layout
from samestep.records.recording import Engagement, Recording

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
#: A shard may exceed an even share by this factor, for padding and for rows that do not divide.
_SHARD_SLACK = 1.25
#: The kind of a finding, and its message.
_Problems = Iterator[tuple[str, str]]


def check(evidence: Evidence) -> Iterator[Finding]:
    run, reported = evidence.run, set()
    if not run.intent.wrapper and not run.intent.precision:
        raise NothingToCompare("neither a launcher's config nor a Trainer asked for sharding or for 16 bits")
    for recording in run.recordings:
        for kind, message in _problems(run, recording):
            if kind in reported:
                continue
            reported.add(kind)
            if kind == "precision" and not run.intent.is_exact:  # a script may have turned autocast off on purpose
                evidence.notes.append(message)
            else:
                yield Finding("engagement", message, kind=kind, rank=recording.rank)


def _problems(run: FinishedRun, recording: Recording) -> list[tuple[str, str]]:
    seen, layout = recording.engagement, recording.intent.layout
    if seen is None:
        return [(Kind.STEPS, "no training step was taken")]
    problems = list(_wrong_launch(recording, seen))[:1]
    problems += _wrong_spread(run, recording, seen, layout) if layout and not problems else ()
    problems += _wrong_model(recording.intent, seen)
    return problems or list(_wrong_mesh(run, recording, seen, layout) if layout else ())


def _wrong_launch(recording: Recording, seen: Engagement) -> _Problems:
    layout, wrapper = recording.intent.layout, recording.intent.wrapper
    if layout and recording.world_size != layout.world_size:
        yield "world size", f"{layout.world_size} ranks were started, but the process group has {recording.world_size}"
    if wrapper and not seen.wrapper.startswith(wrapper):
        found = "without a wrapper" if seen.wrapper == "none" else f"under {seen.wrapper}"
        yield "wrapper", f"{layout.parallelism if layout else wrapper} was asked for, but the model ran {found}"
    if layout and layout.mode.distributed and "nccl" not in (seen.backend or ""):
        yield "backend", f"the ranks communicate over {seen.backend}, not over nccl"


def _wrong_spread(run: FinishedRun, recording: Recording, seen: Engagement, layout: Layout) -> _Problems:
    mode, every = layout.mode, [each.engagement for each in run.recordings if each.engagement]
    shards = layout.mesh.shard * layout.mesh.context  # FSDP and ZeRO shard along the sequence's axis too
    sizes = {name: size for each in every for name, size in each.sizes.items()}
    stepped = {key.rpartition("@")[0] for each in every for key in each.stepped}
    for is_sharded, what, held, whole in (
        (mode.shards_parameters, "parameters", seen.resident_elements, sum(sizes.values())),
        (mode.shards_optimizer, "optimizer", sum(seen.stepped.values()), sum(sizes.get(name, 0) for name in stepped)),
    ):
        # FSDP1 cuts frozen and trained parameters as one, so a rank may get more than its share of the trained.
        is_uneven = what == "optimizer" and seen.wrapper == "fsdp1" and held < whole
        if is_sharded and shards > 1 and held > _SHARD_SLACK * whole / shards and not is_uneven:
            message = f"the {what} should be split {shards} ways, but a rank holds {held:,} of {whole:,} elements"
            yield f"{what} shards", message

    def devices(role: str, kind: str) -> set[str]:
        return {found.device for found in recording.steps[0].placements if (found.role, found.kind) == (role, kind)}

    for is_offloaded, role, kind in (
        (mode.offloads_optimizer, "optimizer", "gradient"),
        (mode.offloads_parameters, "policy", "parameter"),
    ):
        if is_offloaded and (elsewhere := devices(role, kind) - {"cpu"}):
            yield "offload", f"the {role}'s {kind}s should be offloaded, but some are on {min(elsewhere)}"
    if mode.splits_layers and len(used := devices("policy", "parameter")) < 2:
        yield "device map", f"the model should be spread over {layout.gpus} GPUs, but all of it is on {', '.join(used)}"


def _wrong_mesh(run: FinishedRun, recording: Recording, seen: Engagement, layout: Layout) -> _Problems:
    mesh, tokens = layout.mesh, recording.steps[0].tokens
    if mesh.tensor > 1 and seen.tensor_shards != mesh.tensor:
        yield "tensor shards", f"layers should be split {mesh.tensor} ways, but are split {seen.tensor_shards}"
    holders = collections.Counter(key for each in run.recordings if each.engagement for key in each.engagement.stepped)
    copies = min((holders[key] for key in seen.stepped), default=mesh.replicate)
    if layout.mode.shards_parameters and mesh.replicate > 1 and copies != mesh.replicate:
        yield "replicas", f"each shard should have {mesh.replicate} replicas, but has {copies}"
    if mesh.context > 1 and recording.rank == mesh.tensor and tokens and tokens == run.recording.steps[0].tokens:
        yield "sequence shards", f"rows should be split {mesh.context} ways, but two ranks have the same tokens"
    if layout.mode.wrapper == "data_parallel" and 0 < seen.batch_devices < layout.gpus:
        yield "scatter", f"a batch should be spread over {layout.gpus} GPUs, but reached {seen.batch_devices}"


def _wrong_model(intent: Intent, seen: Engagement) -> _Problems:
    if intent.quantization and set(seen.quantized_layers) != {intent.quantization} - {"none"}:
        found = ", ".join(f"{count} {kind}" for kind, count in seen.quantized_layers.items()) or "no quantized"
        yield "quantization", f"quantization is {intent.quantization}, but the model has {found} layers"
    if intent.adapter == "lora" and not seen.adapter_layers:
        yield "adapter", "adapter is lora, but the model has no LoRA layer"
    if intent.adapter == "dora" and not seen.dora_layers:
        yield "adapter", "adapter is dora, but the model has no DoRA layer"
    if intent.attention and seen.attention not in (None, intent.attention):
        yield "attention", f"attention is {intent.attention}, but the model ran with {seen.attention}"
    if intent.precision and seen.compute_dtypes:
        wanted, found = _DTYPES[intent.precision], " and ".join(seen.compute_dtypes)
        # Mixed precision leaves some layers in float32, but fp32 means all of them.
        if not (seen.compute_dtypes == [wanted] if intent.precision == "fp32" else wanted in seen.compute_dtypes):
            yield "precision", f"precision is {intent.precision}, but linear layers gave {found}"
