"""`samestep run`."""

from __future__ import annotations

import sys
from typing import Any

import click

from samestep.cli.running import ReportedRun, RunArguments, case_options


@click.command("run")
@case_options
def command(**options: Any) -> None:
    """Run scenarios: files, folders, or shipped ones such as `full`. With none named, the smoke scenario."""
    sys.exit(ReportedRun(RunArguments(**options), ["run"]).run())
