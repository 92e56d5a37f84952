"""Several nodes, as torchrun agents that meet on loopback."""

import pytest

from samestep.scenario.load import make_case


@pytest.mark.parametrize(
    ("trainer", "parallelism", "gpus"),
    [
        ("causal_lm", "ddp", 1),
        *(
            pytest.param(*row, marks=pytest.mark.long)
            for row in (("sft", "fsdp2", 2), ("ppo", "ddp", 1), ("ppo", "zero3", 2))
        ),
    ],
)
@pytest.mark.long
def test_two_nodes_pass_parity(samestep, trainer, parallelism, gpus):
    result = samestep.check(trainer=trainer, parallelism=parallelism, gpus=gpus, nodes=2, steps=2)
    homes = [device for rank in result.modules for device in set(rank["policy"].values())]
    assert homes == [f"cuda:{index}" for index in range(gpus)] * 2
    assert "parity" in result.checked


def test_nodes_count_towards_ranks_and_their_limit(tmp_path):
    assert make_case({"parallelism": "ddp", "nodes": 2}, tmp_path).id == "sft-ddp-nodes2"
    assert make_case({"parallelism": "single", "nodes": 2}, tmp_path).id == "sft-single"
    assert "limit of 16" in make_case({"parallelism": "ddp", "nodes": 9}, tmp_path).settings.why_impossible()
