"""Healthy training raises no alarm on old stacks, or on other releases of torch."""

import pytest

from samestep.stacks.recipe import DEFAULT

pytestmark = pytest.mark.long

HEALTHY = """
matrix: {trainer: [sft, dpo], parallelism: [single, ddp, fsdp1], model: [llama, qwen2]}
steps: 2
expect:
  - when: {trainer: dpo, parallelism: fsdp1}
    versions: [trl<0.16]
    check: placement
    match: in the reference model
    reason: the real bug of regressions/f1-reference-on-cpu
  - when: {trainer: dpo, parallelism: ddp}
    versions: [trl<0.14]
    check: metrics
    reason: DPO logs the rewards and log-probabilities of the first rank alone
"""


@pytest.mark.parametrize("day", ["2024-07-01", "2025-01-01", "2025-07-15", "2026-01-01", "2026-07-01"])
def test_stacks_of_every_half_year(cli, tmp_path, day):
    (tmp_path / "healthy.yaml").write_text(HEALTHY)
    done = cli("run", "healthy.yaml", "--as-of", day)
    print(done.out)
    assert done.status == 0
    assert [case["status"] for case in done.report["cases"]].count("passed") >= (8 if day < "2025-02" else 10)
    assert day != "2026-01-01" or done.report["cases"][0]["versions"]["transformers"].startswith("4.57.")


def test_smoke_on_the_newest_torch(cli):
    done = cli("run", *(f"--with={requirement}" for requirement in (*DEFAULT.packages, "torch==2.16.0")))
    assert {case["status"] for case in done.report["cases"]} == {"passed"}, done.out


def test_smoke_on_an_old_torch(cli):
    """Later releases of TRL need torch 2.6 for any FSDP, and earlier ones of accelerate cannot start PPO under ZeRO."""
    packages = ("torch==2.5.1", "trl==0.19.1", "bitsandbytes", "deepspeed")
    done = cli("run", "--as-of=2025-12-01", *(f"--with={package}" for package in packages))
    others = {case["id"]: case["status"] for case in done.report["cases"] if case["status"] != "passed"}
    assert others == {"sft-fsdp2": "skipped"}, done.out


@pytest.mark.long
def test_old_libraries_that_clash_with_the_default_torch_give_no_finding(cli, tmp_path):
    (tmp_path / "s.yaml").write_text(
        "trainer: causal_lm\nstack: {packages: [transformers==4.38.2]}\n"
        "include: [{checks: [resume]}, {parallelism: zero2}]\n"
    )
    resumed, with_deepspeed = cli("run", "s.yaml", "-j1").report["cases"]
    assert (resumed["status"], resumed["checked"]) == ("passed", ["resume"]), resumed
    assert (with_deepspeed["status"], with_deepspeed["findings"]) == ("error", []), with_deepspeed
    assert "cannot be imported" in with_deepspeed["reason"]
