"""Loading a tiny model the way that users load a real one."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers

from samestep.records.job import Job
from samestep.worker.compat import transformers_api
from samestep.worker.models import device_map
from samestep.worker.refusals import Misconfigured, Unsupported

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_options(job: Job, skeleton: Any, quantization: str) -> dict[str, Any]:
    """Full-precision models stay on the CPU for the trainer to place. Quantized ones load onto the current GPU."""
    dtype = torch.float32 if quantization == "none" else DTYPES[job.precision]
    options = transformers_api.dtype_argument(dtype)
    if quantization != "none":
        options["quantization_config"] = _quantization_config(job, quantization, dtype)
    if job.parallelism == "device_map":
        options["device_map"] = device_map.spread(skeleton, job.used_indices)
    elif job.used_indices[0]:
        options["device_map"] = {"": job.used_indices[0]}
    return options


def _quantization_config(job: Job, quantization: str, dtype: Any) -> Any:
    package = importlib.util.find_spec("bitsandbytes")
    if package is None or package.origin is None:
        raise Misconfigured("this stack has no bitsandbytes; add it under `stack: {packages: [...]}`")
    if job.devices == "virtual" and not (Path(package.origin).parent / "backends" / "cpu").is_dir():
        raise Unsupported("this release of bitsandbytes has no CPU kernels, so it needs real GPUs")
    if quantization == "int8":
        # Outlier columns are picked per micro-batch, which would make the result depend on how rows are split.
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    is_sharded = job.parallelism.startswith(("fsdp", "zero3"))
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization,
        bnb_4bit_compute_dtype=dtype,
        # Sharding needs the packed weights to pass for the model's floating type.
        bnb_4bit_quant_storage=dtype if is_sharded else torch.uint8,
    )
