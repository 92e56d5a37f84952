"""`engagement`: the mode that was asked for really ran. Modes fall back silently, and the fallback passes parity."""

from __future__ import annotations

from collections.abc import Iterator

from samestep.checks.run import Evidence, FinishedRun
from samestep.records.finding import Finding
from samestep.records.job import Job
from samestep.records.layout import Mode
from samestep.records.trace import Engagement, Trace

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
#: A shard may exceed an even share by this factor, for padding and for rows that do not divide.
_SHARD_SLACK = 1.25


def check(evidence: Evidence) -> Iterator[Finding]:
    job, mode, reported = evidence.run.job, evidence.run.job.layout.mode, set()
    for trace in evidence.run.traces:
        seen = trace.engagement
        if seen is None:
            problems = [("steps", "no training step was taken")]
        else:
            problems = list(_wrong_launch(job, mode, seen) or _wrong_spread(job, mode, seen, trace))
            problems += _wrong_model(job, seen)
            problems += [] if problems else _wrong_mesh(evidence.run, trace, seen)
        for kind, message in problems:
            if kind not in reported:
                reported.add(kind)
                yield Finding("engagement", message, kind=kind, rank=trace.rank)


def _wrong_launch(job: Job, mode: Mode, seen: Engagement) -> list[tuple[str, str]]:
    if seen.world_size != job.ranks:
        return [("world size", f"{job.ranks} ranks were started, but the process group has {seen.world_size}")]
    if seen.wrapper != mode.wrapper:
        found = "without a wrapper" if seen.wrapper == "none" else f"under {seen.wrapper}"
        return [("wrapper", f"{job.parallelism} was asked for, but the model ran {found}")]
    if mode.distributed and "nccl" not in (seen.backend or ""):
        return [("backend", f"the ranks communicate over {seen.backend}, not over nccl")]
    return []


def _wrong_spread(job: Job, mode: Mode, seen: Engagement, trace: Trace) -> Iterator[tuple[str, str]]:
    shards = job.layout.mesh.shard * job.layout.mesh.context  # FSDP and ZeRO shard along the sequence's axis too
    for is_sharded, what, held, whole in (
        (mode.shards_parameters, "parameters", seen.resident_elements, seen.elements),
        (mode.shards_optimizer, "optimizer", seen.stepped_elements, seen.trainable_elements),
    ):
        if is_sharded and shards > 1 and held > _SHARD_SLACK * whole / shards:
            yield (
                f"{what} shards",
                f"the {what} should be split {shards} ways, but a rank holds {held:,} of {whole:,} elements",
            )

    def devices(role: str, kind: str) -> set[str]:
        return {found.device for found in trace.steps[0].placements if (found.role, found.kind) == (role, kind)}

    for is_offloaded, role, kind in (
        (mode.offloads_optimizer, "optimizer", "gradient"),
        (mode.offloads_parameters, "policy", "parameter"),
    ):
        if is_offloaded and (elsewhere := devices(role, kind) - {"cpu"}):
            yield "offload", f"the {role}'s {kind}s should be offloaded, but some are on {min(elsewhere)}"
    if mode.splits_layers and len(used := devices("policy", "parameter")) < 2:
        yield "device map", f"the model should be spread over {job.gpus} GPUs, but all of it is on {', '.join(used)}"


def _wrong_mesh(run: FinishedRun, trace: Trace, seen: Engagement) -> Iterator[tuple[str, str]]:
    layout, mesh = run.job.layout, run.job.layout.mesh
    if mesh.tensor > 1 and seen.tensor_shards != mesh.tensor:
        yield "tensor shards", f"layers should be split {mesh.tensor} ways, but are split {seen.tensor_shards}"
    if layout.mode.shards_parameters and mesh.replicate > 1 and seen.least_copies != mesh.replicate:
        yield "replicas", f"each shard should have {mesh.replicate} replicas, but has {seen.least_copies}"
    if mesh.context > 1 and trace.rank == mesh.tensor and trace.steps[0].rows == run.traces[0].steps[0].rows != []:
        yield "sequence shards", f"rows should be split {mesh.context} ways, but two ranks have the same tokens"
    if layout.mode.wrapper == "data_parallel" and 0 < seen.batch_devices < layout.gpus:
        yield "scatter", f"a batch should be spread over {layout.gpus} GPUs, but reached {seen.batch_devices}"


def _wrong_model(job: Job, seen: Engagement) -> Iterator[tuple[str, str]]:
    if set(seen.quantized_layers) != {job.quantization} - {"none"}:
        found = ", ".join(f"{count} {kind}" for kind, count in seen.quantized_layers.items()) or "no quantized"
        yield "quantization", f"quantization is {job.quantization}, but the model has {found} layers"
    if job.adapter == "lora" and not seen.adapter_layers:
        yield "adapter", "adapter is lora, but the model has no LoRA layer"
    if job.adapter == "dora" and not seen.dora_layers:
        yield "adapter", "adapter is dora, but the model has no DoRA layer"
    if job.attention != "auto" and seen.attention not in (None, job.attention):
        yield "attention", f"attention is {job.attention}, but the model ran with {seen.attention}"
    wanted = _DTYPES[job.precision]
    # Mixed precision leaves some layers in float32, but fp32 means all of them.
    is_met = seen.compute_dtypes == [wanted] if job.precision == "fp32" else wanted in seen.compute_dtypes
    if seen.compute_dtypes and not is_met:
        yield "precision", f"precision is {job.precision}, but linear layers gave {' and '.join(seen.compute_dtypes)}"
