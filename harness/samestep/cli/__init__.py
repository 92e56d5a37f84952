"""The `samestep` command."""

from __future__ import annotations

import importlib
import signal
import sys
import traceback
from typing import Any

import click

from samestep.cli.outputs import remove_earlier_reports
from samestep.cli.streams import guarded_streams
from samestep.errors import CannotRun, SamestepError

#: Each is the `command` of the module of that name, imported only when it is called.
_COMMANDS = (
    *("check", "run", "list", "exec", "compare", "bisect", "scan", "probe", "explain", "explore"),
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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            remove_earlier_reports(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: click.Context) -> Any:
        stops = [
            signal.SIGTERM,
            *([signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []),
        ]  # nohup
        previous = {stop: signal.signal(stop, signal.default_int_handler) for stop in stops}
        try:
            return super().invoke(ctx)
        except SamestepError as error:
            click.echo(f"error: {error}", err=True)
            sys.exit(error.exit_status)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            sys.exit(_INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception:  # Python's own status would be 1, which stands for findings
            click.echo(f"{traceback.format_exc()}error: samestep itself failed, which is no finding", err=True)
            sys.exit(CannotRun.exit_status)
        finally:
            for stop, handler in previous.items():
                signal.signal(stop, handler)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="samestep")
def main() -> None:
    """Find the bugs that only show when training spreads over devices. No GPU is needed.

    Exit status: 0 all as expected, 1 findings, 2 a wrong call or scenario, 3 could not run or inconclusive.
    """
