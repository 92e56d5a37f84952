"""Runs a real launcher's module on the job's devices: `-m samestep.worker.launcher FOLDER MODULE ARGUMENT...`."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.worker import devices

if __name__ == "__main__":
    job = codec.read(Job, RunFolder(Path(sys.argv[1])).job)
    devices.prepare(job.devices, job.machine_gpus)
    sys.argv = sys.argv[2:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
