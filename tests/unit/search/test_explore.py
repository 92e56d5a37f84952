"""Drawing and shrinking configurations."""

import pytest

from samestep.engine.results import CaseResult
from samestep.records.finding import Finding
from samestep.records.layout import MODES
from samestep.scenario.vocabulary import DEFAULT_CHECKS
from samestep.search.explore import Explorer, Space

SPACE = Space(["causal_lm", "sft", "dpo"], list(MODES), DEFAULT_CHECKS)


def two_bugs(case):
    settings = case.settings
    assert settings.why_impossible() is None
    findings = [Finding("parity", "", kind="loss")] * (settings.grad_accum > 1 and settings.trainer != "causal_lm")
    findings += [Finding("crash", "", kind="KeyError")] * (
        settings.mode.shards_parameters and settings.adapter == "lora"
    )
    return CaseResult(case, status="failed" if findings else "passed", findings=findings)


@pytest.mark.parametrize("seed", range(3))
def test_each_bug_is_shrunk_to_what_it_needs(seed):
    discoveries = Explorer(SPACE, two_bugs, budget=600, seed=seed).discoveries()
    found = {d.finding.check: d.result.case.settings for d in (next(discoveries), next(discoveries))}
    assert [getattr(found["parity"], name) for name in ("trainer", "parallelism", "grad_accum")] == ["sft", "single", 2]
    assert [getattr(found["crash"], name) for name in ("parallelism", "adapter", "grad_accum")] == ["fsdp1", "lora", 1]


def test_exploring_ends_with_its_budget():
    explorer = Explorer(SPACE, lambda case: CaseResult(case, status="passed"), budget=0.3, seed=0)
    assert list(explorer.discoveries()) == []
    assert explorer.results
