"""`samestep run`."""

from __future__ import annotations

from typing import Any

import click

from samestep.cli.running import Call, case_options, run_and_report
from samestep.engine.engine import Engine


@click.command("run")
@case_options
def command(**options: Any) -> None:
    """Run scenarios: files, folders, or shipped ones such as `full`. With none named, the smoke scenario."""
    run_and_report(Call(**options), Engine.run, ["run"])
