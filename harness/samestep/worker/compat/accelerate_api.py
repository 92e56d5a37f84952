"""accelerate, across its releases."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import accelerate
from accelerate import utils
from accelerate.commands import launch
from torch.distributed import fsdp

from samestep.records import changes
from samestep.records.layout import Mesh, Mode
from samestep.records.script import LOSS_SCALE
from samestep.worker.refusals import Unsupported


def require_support(mode: Mode, mesh: Mesh) -> None:
    axes = getattr(getattr(accelerate, "ParallelismConfig", None), "__dataclass_fields__", ())
    needed = {
        "dp_replicate_size": mode.replicate,
        "sp_size" if mode.zero_stage is not None else "cp_size": mesh.context,
    }
    for axis, size in {**needed, "tp_size": mesh.tensor if mode.zero_stage is None else 1}.items():
        if size > 1 and axis not in axes:
            raise Unsupported(f"this release of accelerate has no mesh with a {axis}")
    if mode.fsdp_version == 2 and not hasattr(utils, "fsdp2_prepare_model"):
        raise Unsupported("this release of accelerate has no FSDP2")
    if mode.fsdp_version == 2 and not hasattr(fsdp, "fully_shard"):
        raise Unsupported("this release of torch has no public FSDP2")


def launch_environment(config_file: Path) -> dict[str, str]:
    """The variables that `accelerate launch` would set for this config, worked out by accelerate itself."""
    arguments = launch.launch_command_parser().parse_args(["--config_file", str(config_file), "unused.py"])
    arguments = launch._validate_launch_command(arguments)[0]
    arguments.main_process_port = 0  # or accelerate would look for a port, which the launcher has chosen already
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = "deepspeed_config_file"
        environment = launch.prepare_deepspeed_cmd_env(arguments)[1]
    elif arguments.use_fsdp or arguments.multi_gpu:
        environment = launch.prepare_multi_gpu_env(arguments)
    else:
        environment = launch.prepare_simple_launcher_cmd_env(arguments)[1]
    return {name: value for name, value in environment.items() if name not in os.environ}


def start_loss_scale_low(accelerator: Any) -> None:
    if getattr(accelerator, "scaler", None) is not None:
        accelerator.scaler._init_scale = LOSS_SCALE
        changes.note(f"The fp16 loss scale starts at {LOSS_SCALE:g}, so that no step is skipped.")
