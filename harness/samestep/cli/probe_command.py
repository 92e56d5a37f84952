"""`samestep probe`."""

from __future__ import annotations

import sys
from typing import Any

import click

from samestep.cli.options import TakesCommand
from samestep.cli.outputs import write_report
from samestep.cli.searching import SearchArguments, ShownSearch, subject_options
from samestep.errors import UsageError
from samestep.report.json_report import to_json
from samestep.report.search import probe_entry
from samestep.search.probe import judge
from samestep.search.subjects import UNKNOWN_STATUS

#: `git bisect run` takes any status up to 127 for a verdict, and stops at a higher one.
_ABORT_STATUS = 128


class _ProbeCommand(TakesCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            error.show()
            sys.exit(_ABORT_STATUS)
        except UsageError as error:
            error.exit_status = _ABORT_STATUS
            raise


@click.command("probe", cls=_ProbeCommand)
@subject_options
def command(**options: Any) -> None:
    """One verdict, for `git bisect run samestep probe FILE --with .`

    Exit status: 0 good, 1 bad, 125 unknown, 128 a wrong call.
    """
    try:
        search = ShownSearch(arguments := SearchArguments(**options))
        with search.session:
            if search.needs_base and arguments.signature:
                raise UsageError(f"{arguments.signature} shows only between two stacks; use `samestep bisect --repo`")
            probe = judge("", search.subject.observe(search.session.options.stack), arguments.signature)
    except UsageError as error:
        error.exit_status = _ABORT_STATUS
        raise
    search.conclude(f"{probe.verdict}  {probe.story}".rstrip())
    if arguments.json_file:
        write_report(arguments.json_file, to_json(probes=[probe_entry(probe)]))
    sys.exit({"good": 0, "bad": 1, "unknown": UNKNOWN_STATUS}[probe.verdict])
