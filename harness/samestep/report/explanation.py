"""An explained failure: as text for the terminal, as JSON, and as the draft of a bug report."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

from samestep.credentials import hide
from samestep.report.json_report import finding_entry, to_json
from samestep.report.markdown import code_block, code_span
from samestep.report.page_run import describe_versions, device_words
from samestep.report.text import finding_rows, labelled
from samestep.search.explain import Explanation


@dataclass
class Reproduction:
    """The script that was written for a finding, and what came of running it."""

    path: Path | None = None
    #: The command that runs it on virtual GPUs or, where it needs none, as it is.
    command: str | None = None
    shows_the_bug: bool = False
    output: list[str] = field(default_factory=list)
    #: Why there is no script, or why it cannot be trusted.
    problem: str | None = None


def _needs(explanation: Explanation) -> str:
    return ", ".join(f"{name}: {json.dumps(value)}" for name, value in explanation.needs.items())


def _since(known: Explanation) -> str:
    return f"{known.package} {known.first_bad}; {known.last_good} is good" if known.first_bad else ""


def explanation_text(known: Explanation, script: Reproduction, draft: Path) -> str:
    rows = [
        *finding_rows(known.finding),
        ("needs", _needs(known)),
        ("since", _since(known)),
        ("script", script.command or ""),
        *(("shows", line) for line in script.output if script.shows_the_bug),
        *(("note", note or "") for note in (script.problem, *known.notes)),
        ("draft", str(draft)),
    ]
    return hide("\n".join([f"{known.result.case.id}  {known.finding.headline}", *labelled([r for r in rows if r[1]])]))


def explanation_json(known: Explanation, script: Reproduction, draft: Path) -> str:
    return to_json(
        finding=finding_entry(known.finding),
        needs=known.needs,
        settings=known.settings,
        package=known.package,
        first_bad=known.first_bad,
        last_good=known.last_good,
        script=script.path and str(script.path.absolute()),
        script_command=script.command,
        script_shows_it=script.shows_the_bug,
        script_output=script.output,
        draft=str(draft.absolute()),
        versions=known.result.versions,
        devices=known.result.devices,
        notes=[*filter(None, [script.problem]), *known.notes],
    )


def bug_report(known: Explanation, script: Reproduction, scenario: str) -> str:
    finding, result = known.finding, known.result
    blocks = [
        f"# {code_span(finding.message.partition(';')[0])}",
        "## What happens",
        code_block("\n".join([finding.headline, *labelled([r for r in finding_rows(finding) if r[0] != "its log"])])),
        f"It shows only with {code_span(_needs(known))}." if known.needs else "",
        f"It began with {code_span(_since(known))}." if known.first_bad else "",
        "## To reproduce",
    ]
    if script.path and script.shows_the_bug:
        text = script.path.read_text(encoding="utf-8")
        blocks += [code_block(text, "python" if script.path.suffix == ".py" else "sh", len(text))]
        blocks += [code_block("\n".join(script.output))] if script.output else []
    else:
        blocks += ["Save this scenario, and give it to `samestep run`:", code_block(scenario, "yaml")]
    where = f"It was seen on {device_words(result.devices or '')} with samestep"
    blocks += ["## Versions", f"{where}, with {code_span(describe_versions(result.versions))}."]
    return hide("\n\n".join(filter(None, blocks))) + "\n"
