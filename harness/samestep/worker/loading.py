"""Loading a tiny model the way that users load a real one."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers

from samestep.records.job import Job
from samestep.worker import device_map
from samestep.worker.checkpoints import Checkpoints
from samestep.worker.compat import transformers_api
from samestep.worker.refusals import Unsupported

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_model(checkpoints: Checkpoints, role: str, job: Job, *, quantized: bool) -> Any:
    """Full-precision models stay on the CPU for the trainer to place. Quantized ones load onto the current GPU."""
    dtype = DTYPES[job.precision] if quantized else torch.float32
    options = transformers_api.dtype_argument(dtype)
    if quantized:
        options["quantization_config"] = _quantization_config(job, dtype)
    if job.parallelism == "device_map":
        options["device_map"] = device_map.spread(checkpoints.skeleton(role), list(range(job.gpus)))
    return checkpoints.model_class(role).from_pretrained(str(checkpoints.folder(role)), **options)


def _quantization_config(job: Job, dtype: Any) -> Any:
    if job.devices == "virtual" and not _has_cpu_kernels():
        raise Unsupported("this release of bitsandbytes has no CPU kernels, so it needs real GPUs")
    if job.quantization == "int8":
        # Outlier columns are picked per micro-batch, which would make the result depend on how rows are split.
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    is_sharded = job.parallelism.startswith(("fsdp", "zero3"))
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=job.quantization,
        bnb_4bit_compute_dtype=dtype,
        # Sharding needs the packed weights to pass for the model's floating type.
        bnb_4bit_quant_storage=dtype if is_sharded else torch.uint8,
    )


def _has_cpu_kernels() -> bool:
    package = importlib.util.find_spec("bitsandbytes")
    return bool(package and package.origin and (Path(package.origin).parent / "backends" / "cpu").is_dir())
