"""Describes the public interfaces of the samestep that runs this file.

`released/interfaces.json` is its output under release 0.1.0, which is commit 2509abd.
"""

import json
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

from samestep.cli import main

RELEASED = Path(__file__).with_name("released")
SCENARIOS = ("smoke", "full", "variants", "trainers", "regressions", "upstream")


def flags():
    """For each command, every spelling of every option, and each value of an option that has choices."""
    context = click.Context(main)
    for name in main.list_commands(context):
        options = [each for each in main.get_command(context, name).params if isinstance(each, click.Option)]
        values = (f"{option.opts[-1]}={value}" for option in options for value in getattr(option.type, "choices", ()))
        yield f"flags of {name}", [*(spelling for option in options for spelling in option.opts), *values]


def required_flags():
    context = click.Context(main)
    for name in main.list_commands(context):
        yield from (f"{name} {each.opts[-1]}" for each in main.get_command(context, name).params if each.required)


def listed(scenario):
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "list.json")
        CliRunner().invoke(main, ["list", str(scenario), "--json", str(report)], catch_exceptions=False)
        return json.loads(report.read_text())["cases"]


def describe():
    own = listed(RELEASED / "every_setting.yaml")
    return {
        **dict(flags()),
        "required flags": list(required_flags()),
        "scenario keys": list(json.loads(CliRunner().invoke(main, ["schema"]).stdout)["properties"]),
        "ids of every_setting.yaml": [case["id"] for case in own],
        "default settings": [f"{key}={json.dumps(value)}" for key, value in own[0]["settings"].items()],
        **{f"ids of {name}": [case["id"] for case in listed(name)] for name in SCENARIOS},
    }


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(names)}" for key, names in describe().items()) + "\n}")
