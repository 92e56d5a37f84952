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

#: By task, what the help says of each command. That is the `command` of its module, imported only when it is called.
_TASKS = {
    "Check my training": {
        "check": "Rehearse a training command, and compare it with one GPU.",
        "explain": "Narrow a finding down to a script and a bug report.",
        "exec": "Run any command on N GPUs, virtual where real ones are missing.",
        "doctor": "Say what this machine can run, and why not the rest.",
    },
    "Test library versions": {
        "compare": "Compare the numbers of two sets of versions.",
        "bisect": "Find the release, commit or day at which something changed.",
        "scan": "Try every release in a range.",
        "probe": "Give one verdict, for `git bisect run`.",
        "explore": "Draw random configurations, and shrink those that fail.",
    },
    "Run in CI": {
        "run": "Run scenario files, or shipped scenarios such as `full`.",
        "list": "Print the id of each case.",
        "nightly": "Run scenarios, and trace each new failure to its cause.",
        "submit": "Run scenarios as Slurm jobs.",
        "report": "Render a stored report, or merge those of several shards.",
        "schema": "Print the JSON Schema of scenario files.",
        "cache": "List, size and prune stacks and stored results.",
    },
}
_COMMANDS = [name for commands in _TASKS.values() for name in commands]
_INTERRUPTED = 130


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with guarded_streams():
            return super().main(*args, **kwargs)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*_COMMANDS]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for task, commands in _TASKS.items():
            with formatter.section(task):
                formatter.write_dl(list(commands.items()))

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

    \b
      samestep check --gpus 2 -- torchrun --nproc-per-node 2 train.py

    Exit status: 0 all as expected, 1 findings, 2 a wrong call or scenario, 3 could not run or inconclusive.
    """
