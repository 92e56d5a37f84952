"""The `samestep` command."""

from __future__ import annotations

import importlib
import signal
import sys
from typing import Any

import click

from samestep.cli.streams import guarded_streams
from samestep.errors import SamestepError

#: Each is the `command` of the module of that name, imported only when it is called.
_COMMANDS = (
    *("check", "run", "list", "exec", "compare", "bisect", "scan", "probe", "explore"),
    *("nightly", "submit", "report", "doctor", "schema", "cache"),
)
_INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with guarded_streams():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}_command").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except SamestepError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            sys.exit(_INTERRUPTED)
        finally:
            signal.signal(signal.SIGTERM, previous)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="samestep")
def main() -> None:
    """Find the bugs that only show when training spreads over devices. No GPU is needed.

    Exit status: 0 all as expected, 1 findings, 2 a wrong call or scenario, 3 could not run.
    """
