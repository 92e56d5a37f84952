"""The functions that `samestep` exports. Each opens a session of its own; keep a `Session` to run many cases."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.engine.options import Options as Options
from samestep.engine.options import sides_to_compare
from samestep.engine.results import CaseResult as CaseResult
from samestep.engine.session import Session as Session
from samestep.errors import CannotRun as CannotRun
from samestep.errors import SamestepError as SamestepError
from samestep.errors import UsageError as UsageError
from samestep.progress import Progress as Progress
from samestep.records.finding import Finding as Finding
from samestep.scenario.load import make_case
from samestep.search.bisect import Bisection as Bisection
from samestep.search.bisect import Bisector
from samestep.search.candidates import line_between
from samestep.search.prober import Prober
from samestep.search.subjects import Cases


def run(*, options: Options | None = None, **settings: Any) -> CaseResult:
    """Run the case that a scenario's settings describe, such as `trainer="dpo", parallelism="fsdp2"`.

    Wrong settings raise `UsageError`. All that goes wrong later is told by the result's `status`.
    """
    with Session(options) as session:
        return session.run(**settings)


def compare(
    *, base: str | Sequence[str] = (), head: str | Sequence[str] = (), options: Options | None = None, **settings: Any
) -> CaseResult:
    """Run a case on the `head` stack, and hold its numbers against the same case on the `base` stack.

    Each side is a requirement, such as `"trl==0.17.0"`, or several. A side that is left out is the stack of `run`.
    """
    with Session(options) as session:
        base_stack, head_stack = sides_to_compare(session.options, base, head)
        return session.run_case(make_case(settings, Path.cwd()), head_stack, base_stack)


def bisect(
    *,
    good: str,
    bad: str,
    package: str | None = None,
    repo: str | None = None,
    numbers: bool = False,
    signature: str | None = None,
    options: Options | None = None,
    **settings: Any,
) -> Bisection:
    """Find the release, commit or day at which a case changed. The arguments are those of `samestep bisect`."""
    with Session(options) as session:
        subject = Cases(session, [make_case(settings, Path.cwd())])
        prober = Prober(
            subject,
            line_between(package, good, bad, repo),
            session.options.stack,
            session.notify,
            resume=session.options.use_stored,
        )
        return Bisector(prober, lambda *_: None, signature=signature, numbers=numbers).run()
