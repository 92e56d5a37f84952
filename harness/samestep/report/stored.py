"""JSON reports, read back and validated. Keys that are not named here are ignored, so newer reports still load."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from samestep.checks.defaults import ChangedDefault, RemovedArgument
from samestep.engine.results import Result
from samestep.errors import UsageError
from samestep.records.finding import Finding
from samestep.report.json_report import SCHEMA
from samestep.report.text import printable
from samestep.search.probe import Verdict
from samestep.stacks.stack import PackageChanges

MAX_SHARDS = 1_000_000


def _without_numbers(entry: Any) -> Any:
    """Drop a finding's numbers. They may be null, which `Finding` does not allow, and its message repeats them."""
    return {key: value for key, value in entry.items() if key != "numbers"} if isinstance(entry, dict) else entry


StoredFinding = Annotated[Finding, BeforeValidator(_without_numbers)]
ShardNumber = Annotated[int, Field(ge=1, le=MAX_SHARDS)]
#: A shard's index, counted from 1, and the number of shards.
Shard = tuple[ShardNumber, ShardNumber]


@dataclass(frozen=True, kw_only=True)
class StoredCase(Result):
    """A result in a report, which has the case's id and settings in the place of the case."""

    id: str
    findings: list[StoredFinding] = field()
    scenario: str = ""
    file: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rerun: str | None = None
    changed_defaults: list[ChangedDefault] = field(default_factory=list)
    removed_arguments: list[RemovedArgument] = field(default_factory=list)


class StoredCulprit(BaseModel):
    """What `nightly` learnt about the cause of one failure."""

    conclusion: str
    finding: StoredFinding
    cases: list[str] = []
    obstacle: str | None = None


class RunReport(BaseModel):
    """The report of `run`, `compare` or `nightly`, or several of them merged."""

    cases: list[StoredCase]
    shard: Shard | None = None
    merged_shards: list[Shard] = []
    selection: str | None = None
    selected: int = Field(default=0, ge=0)
    culprits: list[StoredCulprit] = []

    @model_validator(mode="after")
    def _shards_exist(self) -> RunReport:
        for index, count in self.shards:
            if index > count:
                raise ValueError(f"there is no shard {index} of {count}")
        return self

    @property
    def shards(self) -> list[Shard]:
        return [self.shard] if self.shard else self.merged_shards

    @property
    def missing_shards(self) -> list[int]:
        """The indices of the shards that a merge lacks. The report of a single shard lacks none."""
        count = max((count for _, count in self.merged_shards), default=0)
        return sorted(set(range(1, count + 1)) - {index for index, _ in self.merged_shards})

    @property
    def unfinished(self) -> int:
        return max(self.selected - len(self.cases), 0)


class StoredDiscovery(BaseModel):
    """A failure that `explore` found, with the scenario file that it wrote."""

    file: str
    finding: StoredFinding
    shrunk: bool = True


class ExploreReport(RunReport):
    """The report of `explore`."""

    failures: list[StoredDiscovery]


class StoredProbe(BaseModel):
    """The verdict of a search on one candidate, as a report holds it."""

    version: str
    verdict: Verdict
    reason: str | None = None
    case: str | None = None
    finding: StoredFinding | None = None
    other_findings: list[StoredFinding] = []
    devices: str | None = None
    versions: dict[str, str] = {}


class ProbeReport(BaseModel):
    """The report of `probe`, and the part that all searches share."""

    probes: list[StoredProbe] = Field(min_length=1)
    package: str | None = None
    devices: str | None = None


class ScanReport(ProbeReport):
    """The report of `scan`."""

    requirement: str | None
    makes_no_difference: bool = False


class BisectReport(ProbeReport):
    """The report of `bisect`."""

    last_good: str
    first_bad: str
    unit: str = "release"
    is_fix: bool = False
    #: The versions without a verdict, from the good end to the bad one.
    unknown_between: list[str] = []
    blamed: list[str] = []
    changed: PackageChanges = {}
    finding: StoredFinding | None = None


Report = RunReport | ProbeReport

#: Each kind of report, under a key that the later kinds lack.
_KINDS: dict[str, type[Report]] = {
    "failures": ExploreReport,
    "cases": RunReport,
    "first_bad": BisectReport,
    "requirement": ScanReport,
    "probes": ProbeReport,
}


def parse_report(report: Any) -> Report:
    """Validate a report of any kind. Every text in the result is printable."""
    if not isinstance(report, dict) or "schema" not in report:
        raise UsageError('not a samestep report: it has no "schema" key')
    if report["schema"] != SCHEMA:
        raise UsageError(f"it has schema {report['schema']!r}, and this samestep reads schema {SCHEMA}")
    kind = next((kind for key, kind in _KINDS.items() if key in report), None)
    if kind is None:
        raise UsageError("not a report of run, compare, explore, bisect, scan or probe")
    try:
        return kind.model_validate(_cleaned(report))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        raise UsageError(": ".join(filter(None, [place, first["msg"].removeprefix("Value error, ")]))) from None


def read_report(file: Path) -> dict[str, Any]:
    """Validate a report's file, and return its contents as they were written."""
    try:
        report: dict[str, Any] = json.loads(file.read_bytes())
        parse_report(report)
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except json.JSONDecodeError as error:
        cause = error.msg if error.doc.strip() else "the file is empty"
        raise UsageError(f"{file}:{error.lineno}:{error.colno}: not JSON: {cause}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: not JSON: {error}") from None
    except UsageError as error:
        raise UsageError(f"{file}: {error}") from None
    return report


def _cleaned(value: Any) -> Any:
    if isinstance(value, dict):
        return {_cleaned(key): _cleaned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_cleaned(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # other tools write NaN where samestep writes null
    return printable(value.replace("\r\n", "\n"), "\ufffd") if isinstance(value, str) else value
