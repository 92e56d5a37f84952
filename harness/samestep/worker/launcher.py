"""Runs a real launcher's module on the job's devices: `-m samestep.worker.launcher FOLDER MODULE ARGUMENT...`."""

from __future__ import annotations

import runpy
import sys
from pathlib import Path

from samestep.records import codec
from samestep.records.job import Job, RunFolder
from samestep.worker import devices
from samestep.worker.reporter import Reporter

if __name__ == "__main__":
    reporter = Reporter(RunFolder(Path(sys.argv[1])))
    reporter.report_children()
    devices.prepare(codec.read(Job, reporter.folder.job).layout)
    sys.argv = sys.argv[2:]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except Exception as error:
        reporter.failed(error)
        raise
