"""`samestep schema`."""

from __future__ import annotations

import json

import click

from samestep.scenario.json_schema import scenario_schema


@click.command("schema")
def command() -> None:
    """Print the JSON Schema of scenario files, which gives editors completion."""
    click.echo(json.dumps(scenario_schema(), indent=2))
