"""The plugin, under a real pytest."""

import pytest

from samestep.engine.results import CaseResult
from samestep.engine.session import Session
from samestep.records.finding import Finding

SCENARIO = "matrix:\n  trainer: [sft, dpo]\n  parallelism: [ddp, fsdp2, zero2-offload]\n"
STATUSES = {
    "sft-ddp": "passed",
    "sft-fsdp2": "failed",
    "sft-zero2-offload": "xfailed",
    "dpo-ddp": "xpassed",
    "dpo-fsdp2": "skipped",
    "dpo-zero2-offload": "error",
}


@pytest.fixture
def session_calls(monkeypatch):
    """Stands in for training, which test_smoke.py does through the plugin for real."""
    calls = []

    def run(session, case):
        calls.append((case.id, session.options))
        findings = [Finding("parity", "the loss is off", "model.py:7")] * (STATUSES[case.id] == "failed")
        return CaseResult(case, status=STATUSES[case.id], findings=findings, reason="the reason", devices="virtual")

    monkeypatch.setattr(Session, "run_case", run)
    return calls


def test_each_status_has_its_pytest_outcome(pytester, session_calls):
    pytester.makefile(".yaml", sharded=SCENARIO)
    result = pytester.runpytest_inprocess("--strict-markers")
    result.assert_outcomes(passed=1, failed=2, xfailed=1, skipped=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "FAILED sft-fsdp2  parity: the loss is off",
            "  at      model.py:7",
            "  rerun   samestep run sharded.yaml -k sft-fsdp2",
        ]
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["-k", "dpo and not zero"], ["dpo-ddp", "dpo-fsdp2"]),
        (["-m", "sft and zero2_offload"], ["sft-zero2-offload"]),
        (["-m", "not samestep"], []),
        (["sharded.yaml::sft-ddp"], ["sft-ddp"]),
    ],
)
def test_selection(pytester, session_calls, arguments, expected):
    pytester.makefile(".yaml", sharded=SCENARIO)
    pytester.runpytest_inprocess(*arguments)
    assert [name for name, _ in session_calls] == expected


def test_last_failed(pytester, session_calls):
    pytester.makefile(".yaml", sharded=SCENARIO)
    pytester.runpytest_inprocess()
    session_calls.clear()
    pytester.runpytest_inprocess("--lf")
    assert {name for name, _ in session_calls} == {"sft-fsdp2", "dpo-ddp", "dpo-zero2-offload"}


def test_options_reach_the_session(pytester, session_calls):
    pytester.makefile(".yaml", sharded=SCENARIO)
    pytester.runpytest_inprocess("-k", "sft-ddp", "--samestep-with=TRL==0.16.0", "--samestep-launcher=torchrun")
    assert session_calls[0][1].as_arguments() == ["--with", "trl==0.16.0", "--launcher", "torchrun"]
    result = pytester.runpytest_inprocess("--samestep-as-of=soon")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--samestep-as-of: expected a date*"])


def test_other_yaml_is_left_alone_and_a_bad_scenario_is_reported(pytester):
    pytester.makefile(".yaml", config="trainer:\n  epochs: 3\nmodel: gpt2\n", broken="a: [")
    assert pytester.runpytest_inprocess().ret == pytest.ExitCode.NO_TESTS_COLLECTED
    pytester.makefile(".yml", typo=SCENARIO + "grad_acum: 2\n")
    result = pytester.runpytest_inprocess()
    result.assert_outcomes(errors=1)
    result.stdout.fnmatch_lines(["*typo.yml:4: unknown key 'grad_acum'; did you mean 'grad_accum'?*"])


def test_the_fixture_fails_a_test_unless_its_case_passes(pytester, session_calls):
    pytester.makepyfile(
        """
        def test_good(samestep):
            assert samestep.check(parallelism="ddp").devices == "virtual"

        def test_bad(samestep):
            samestep.check(parallelism="fsdp2")
        """
    )
    pytester.runpytest_inprocess().assert_outcomes(passed=1, failed=1)
