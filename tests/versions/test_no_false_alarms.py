"""Healthy training raises no alarm on old stacks, or on other releases of torch."""

import pytest

from samestep.stacks.recipe import DEFAULT

pytestmark = pytest.mark.long

HEALTHY = """
matrix: {trainer: [sft, dpo], parallelism: [single, ddp, fsdp1], model: [llama, qwen2]}
steps: 2
"""


@pytest.mark.parametrize("day", ["2024-07-01", "2025-01-01", "2025-07-01", "2026-01-01", "2026-07-01"])
def test_stacks_of_every_half_year(cli, tmp_path, day):
    (tmp_path / "healthy.yaml").write_text(HEALTHY)
    done = cli("run", "healthy.yaml", "--as-of", day)
    print(done.out)
    assert [case["status"] for case in done.report["cases"]] == ["passed"] * 12


@pytest.mark.parametrize("torch", ["2.5.1", "2.16.0"])
def test_smoke_on_another_torch(cli, torch):
    done = cli("run", *(f"--with={requirement}" for requirement in (*DEFAULT.packages, f"torch=={torch}")))
    print(done.out)
    assert done.status == 0
