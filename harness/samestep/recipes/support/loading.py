"""Loading a tiny model the way that users load a real one."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from samestep.recipes.support import device_map
from samestep.records import changes
from samestep.records.script import Training
from samestep.worker.compat import bitsandbytes_api, loading_api, transformers_api

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def load_options(job: Training, skeleton: Any, quantization: str) -> dict[str, Any]:
    """Full-precision models stay on the CPU for the trainer to place. Quantized ones load onto the current GPU."""
    dtype = torch.float32 if quantization == "none" else DTYPES[job.precision]
    options = loading_api.dtype_argument(dtype) | transformers_api.attention_argument(skeleton, job.attention)
    if job.layout.mesh.tensor > 1 and job.layout.mode.zero_stage is None:  # DeepSpeed splits a model by itself
        options |= transformers_api.tensor_parallel_arguments(skeleton, job.layout.mesh)
    if quantization != "none":
        options["quantization_config"] = _quantization_config(job, quantization, dtype)
    if job.layout.mode.splits_layers:
        options["device_map"] = device_map.spread(skeleton, job.layout.used_indices)
    elif job.layout.used_indices[0]:
        options["device_map"] = {"": job.layout.used_indices[0]}
    return options


def _quantization_config(job: Training, quantization: str, dtype: Any) -> Any:
    bitsandbytes_api.require_support(job.layout.devices)
    if quantization == "int8":
        # Outlier columns are picked per micro-batch, which would make the result depend on how rows are split.
        changes.note("int8 keeps no outlier columns in 16 bits.")
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    is_sharded = job.layout.mode.fsdp_version or job.layout.mode.shards_parameters
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=quantization,
        bnb_4bit_compute_dtype=dtype,
        # Sharding needs the packed weights to pass for the model's floating type.
        bnb_4bit_quant_storage=dtype if is_sharded else torch.uint8,
    )
