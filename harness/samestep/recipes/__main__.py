"""The script that each rank of a scenario runs: `python -m samestep.recipes FOLDER [--configured]`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from samestep.recipes.support import tasks
from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.worker.compat import accelerate_api

if __name__ == "__main__":
    folder = RunFolder(Path(sys.argv[1]))
    training = codec.read(Job, folder.job).training
    accelerate_api.require_support(training.layout.mode, training.layout.mesh)
    if "--configured" not in sys.argv:
        os.environ.update(accelerate_api.launch_environment(folder.accelerate_config))
    tasks.perform(training, folder)
