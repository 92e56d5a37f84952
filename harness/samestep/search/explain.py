"""Taking one failure to its smallest settings, and to the release that began it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from packaging.version import Version

from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.errors import SamestepError, UsageError
from samestep.progress import Progress
from samestep.records.finding import Finding
from samestep.records.layout import MODES
from samestep.scenario.case import Case
from samestep.scenario.load import make_case
from samestep.scenario.requirements import package_name
from samestep.scenario.settings import Settings
from samestep.scenario.vocabulary import CHECKS
from samestep.search.candidates import Line, pinned
from samestep.search.halving import find_boundary
from samestep.search.probe import Verdict, judge
from samestep.search.prober import Prober
from samestep.search.subjects import Cases
from samestep.stacks.index import pip_sources
from samestep.stacks.releases import list_releases
from samestep.stacks.stack import LIBRARIES

#: The plainest value of each setting. The plain Trainer needs the fewest libraries.
_PLAINEST = Settings(trainer="causal_lm").model_dump(mode="json")
#: These say how a case is tested, and not what it trains.
_NO_CAUSE = ("checks", "stack", "timeout", "resume_at", "steps")


class _OutOfTime(Exception):
    pass


@dataclass
class Explanation:
    """What is known of one failure. The search fills it in, so one that runs out of time leaves a part."""

    #: The smallest case that shows the finding, and its settings as a scenario would give them.
    result: CaseResult
    finding: Finding
    settings: dict[str, Any]
    #: The settings for which a plainer value was seen to make the finding go away.
    needs: dict[str, Any] = dataclasses.field(default_factory=dict)
    package: str | None = None
    first_bad: str | None = None
    last_good: str | None = None
    #: What the search could not settle, and why.
    notes: list[str] = dataclasses.field(default_factory=list)


class Explainer:
    """Searches for what one finding needs. It starts no run after its budget of seconds is spent."""

    def __init__(self, session: Session, result: CaseResult, budget: float) -> None:
        self._session, self._deadline = session, time.monotonic() + budget
        finding = next((finding for finding in result.findings if not finding.is_fixed), result.findings[0])
        self.explanation = Explanation(result, finding, written_settings(result.case.settings))

    def shrink(self) -> None:
        """Make one setting after another plainer, and keep each change that leaves the finding."""
        known = self.explanation
        if known.result.case.settings.command:
            return  # its settings are in the script
        try:
            for name in sorted(known.settings.keys() - set(_NO_CAUSE)):
                self._shrink(name)
            self._try({**known.settings, "checks": ([known.finding.check] if known.finding.check in CHECKS else [])})
        except _OutOfTime:
            known.notes.append("The time ran out before every setting had been tried without.")

    def _shrink(self, name: str) -> None:
        known = self.explanation
        if name in ("trainer_args", "params"):
            for key in list(known.settings[name]):
                fewer = {other: value for other, value in known.settings[name].items() if other != key}
                if self._try({**known.settings, name: fewer}) is False:
                    known.needs.setdefault(name, {})[key] = known.settings[name][key]
            return
        outcomes = []
        for value in _plainer(name, known.settings[name], known.result.case.settings):
            outcomes.append(self._try({**known.settings, name: value}))
            if outcomes[-1]:
                break
        if False in outcomes:
            known.needs[name] = known.settings[name]

    def _try(self, settings: dict[str, Any]) -> bool | None:
        """Whether these settings show the finding, in which case they are kept. None if they cannot run."""
        known, case = self.explanation, self.explanation.result.case
        settings = {name: value for name, value in settings.items() if value != _PLAINEST[name] or name == "trainer"}
        try:
            smaller = make_case(settings, case.folder)
        except UsageError:
            return None
        self._check_time()
        self._session.notify(Progress("searching", f"trying {smaller.id}"))
        result = self._session.run_case(smaller)
        same = next((finding for finding in result.findings if finding.signature == known.finding.signature), None)
        if same:
            known.result, known.finding, known.settings = result, same, settings
        return bool(same) if result.status in ("passed", "failed") else None

    def find_first_release(self) -> None:
        """Go back through one package's releases in growing strides until one is good, and then bisect."""
        known = self.explanation
        known.package = package = self._suspect()
        try:
            self._find_first_release(package, Version(known.result.packages[package]))
        except _OutOfTime:
            known.notes.append(f"The time ran out before the first bad release of {package} was found.")
        except (SamestepError, OSError) as error:
            known.notes.append(f"The releases of {package} could not be searched: {error}")

    def _find_first_release(self, package: str, bad: Version) -> None:
        known, choice = self.explanation, self._session.options.stack
        releases = [r for r in list_releases(package, pip_sources()) if r.version < bad and not r.version.is_prerelease]
        older = [pinned(str(r.version), [f"{package}=={r.version}"], r.day) for r in reversed(releases)]
        subject = Cases(self._session, [dataclasses.replace(known.result.case, file=None)])
        prober = Prober(subject, Line("release", older, True, package), choice, self._session.notify, resume=False)
        names, verdicts = [str(bad), *(candidate.name for candidate in older)], dict[int, Verdict]({0: "bad"})

        def test(age: int) -> Verdict:
            if age not in verdicts:
                self._check_time()
                verdicts[age] = judge(
                    names[age], prober.observe(older[age - 1]), known.finding.signature, whole=True
                ).verdict
            return verdicts[age]

        def oldest_bad() -> int:
            return max(age for age, verdict in verdicts.items() if verdict == "bad")

        try:
            ages = sorted({min(2**power, len(older)) for power in range(len(older).bit_length() + 1)} - {0})
            good = next((age for age in ages if test(age) == "good"), None)
            if good is None:
                known.notes.append(f"None of the older releases of {package} that were tried is good.")
                return
            low, high = find_boundary(good - oldest_bad() + 1, lambda index, _: test(good - index))
            if high - low > 1:
                known.notes.append(f"{package} {names[good - low]} is good, and the releases after it gave no verdict.")
            else:
                known.last_good, known.first_bad = names[good - low], names[good - high]
        finally:
            prober.finish()
            if not known.first_bad:
                known.notes.append(f"The oldest release that was seen to be bad is {package} {names[oldest_bad()]}.")

    def _suspect(self) -> str:
        """The library that the user pinned, or else the one with the line, or else the outermost that the case uses."""
        result, finding = self.explanation.result, self.explanation.finding
        settings = result.case.settings
        chosen = self._session.options.stack.over(settings.stack.packages, None).packages
        pins = [name for name in map(package_name, chosen) if name in LIBRARIES]
        at_fault = (finding.location or "").partition("/")[0]
        outermost = "trl" if settings.trainer != "causal_lm" and not settings.command else "transformers"
        by_mode = (
            ["deepspeed"] if "parallelism" in self.explanation.needs and settings.mode.zero_stage is not None else []
        )
        names = [*pins[:1] * (len(pins) == 1), at_fault, *by_mode, outermost, "torch"]
        return next(name for name in names if name in result.packages)

    def _check_time(self) -> None:
        if time.monotonic() >= self._deadline:
            raise _OutOfTime


def written_settings(settings: Settings) -> dict[str, Any]:
    """The settings that differ from the plainest, without those that follow from the others."""
    values = settings.model_dump(mode="json")
    written = {name: value for name, value in values.items() if value != _PLAINEST[name] or name == "trainer"}
    if settings.command:
        del written["trainer"]
    if "stack" in written:
        written["stack"] = {key: value for key, value in written["stack"].items() if value}
    implied = {"gpus"} if not settings.uses_several_gpus else set()
    implied |= {"steps", "steps_per_epoch"} if settings.rows else set()
    return {name: value for name, value in written.items() if name not in implied}


def _plainer(name: str, value: Any, settings: Settings) -> Iterator[Any]:
    """Plainer values of a setting, the plainest first."""
    if value != _PLAINEST[name]:
        yield _PLAINEST[name]
    if name == "parallelism" and settings.mode.distributed:
        modes = dict.fromkeys(("ddp", settings.mode.wrapper))
        yield from (mode for mode in modes if mode in MODES and mode != value)
    if name == "grad_accum" and value > 2:
        yield 2


def without_expectations(case: Case) -> Case:
    return dataclasses.replace(case, expectations=(), baseline=None)
