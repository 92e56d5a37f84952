"""`samestep check` catches each mistake of the gallery for its own reason, and compares each healthy script."""

from pathlib import Path

import pytest

from samestep.scenario.load import load_scenario

GALLERY = Path(__file__).parents[3] / "examples" / "gallery"
SIGNATURES = {
    "accumulation_divided_twice": "parity:gradient",
    "accumulation_of_one_gpu": "parity:gradient",
    "advantages_of_first_rank": "parity:gradient",
    "all_gather_drops_gradients": "parity:gradient",
    "all_ranks_on_one_gpu": "placement:shared GPU",
    "all_reduce_on_rank_zero": "collectives:kind mismatch",
    "clamp_before_all_reduce": "parity:gradient",
    "clip_before_all_reduce": "parity:clipped gradient",
    "context_without_gradient": "parity:gradient",
    "count_not_reduced": "metrics:error",
    "data_sharded_twice": "data:lost rows",
    "evaluation_on_rank_zero": "metrics:rows",
    "forward_bypasses_ddp": "parity:ranks",
    "fsdp_clips_local_shard": "parity:clipped gradient",
    "gradients_summed": "parity:gradient",
    "load_without_barrier": "files:reads and saves",
    "loss_divided_by_world_size": "parity:gradient",
    "no_distributed_sampler": "data:same rows",
    "no_set_epoch": "data:same order",
    "no_sync_inverted": "parity:ranks",
    "noise_loss_times_ranks": "parity:gradient",
    "only_first_rank_counts": "parity:gradient",
    "optimizer_before_fully_shard": "parity:no movement",
    "optimizer_norm_of_shard": "parity:update",
    "optimizer_not_resumed": "resume:update",
    "optimizer_sums": "parity:update",
    "parameter_outside_ddp": "parity:ranks",
    "pipeline_clips_each_stage": "parity:clipped gradient",
    "resumed_epoch_repeats": "resume:data",
    "same_completions": "rollouts:same samples",
    "same_stream_of_batches": "data:same rows",
    "sampler_seed_by_rank": "data:same rows",
    "scheduler_on_rank_zero": "parity:learning rate",
    "shard_saved_as_model": "export:shard",
    "split_without_seed": "data:same rows",
    "start_weights_differ": "parity:ranks",
    "stream_repeated_by_workers": "data:same rows",
    "tensor_parallel_other_rows": "parity:ranks",
    "uneven_batches": "collectives:",
    "unfrozen_after_wrapping": "parity:ranks",
}
#: One script for each framework, for each way to compare a step, and for what comes after the first steps.
QUICK = (
    *("transformers_trainer", "accelerate_accumulation", "deepspeed_engine"),
    *("accumulation_divided_twice", "tensor_parallel"),
    *("whole_run", "shard_saved_as_model"),
)


def commands(name):
    return [
        pytest.param(case, id=case.id, marks=[] if case.id in QUICK else pytest.mark.long)
        for case in load_scenario(GALLERY / f"{name}.yaml")
    ]


def check(cli, name, case):
    done = cli("run", GALLERY / f"{name}.yaml", "-k", case.id)
    print(done.out)
    return next(result for result in done.report["cases"] if result["id"] == case.id)


@pytest.mark.parametrize("case", commands("mistakes"))
def test_a_mistake_is_caught(cli, case):
    finding, *others = check(cli, "mistakes", case)["findings"]
    # A race that strikes also crashes the run.
    assert [each["check"] for each in others] in ([], ["crash"] if finding["check"] == "files" else [])
    assert finding["signature"].startswith(SIGNATURES[case.id])


@pytest.mark.parametrize("case", commands("healthy"))
def test_a_healthy_script_passes_every_check(cli, case):
    result = check(cli, "healthy", case)
    assert (result["status"], {"placement", "parity", "collectives", "data"} - set(result["checked"])) == (
        "passed",
        set(),
    )
    assert "exit" in result["reached"]
    assert [name for name in result["checked"] if not result["compared_with"][name]] == []
    assert result["compared_with"]["parity"][0]["steps"]
    assert {own[-1]["kind"] for own in result["timeline"][-1]["moments"]} == {"exit"}
    assert case.id != "whole_run" or (list(result["not_checked"]), len(result["reached"])) == (["engagement"], 6)


@pytest.mark.parametrize("name", ["healthy", "mistakes"])
def test_every_script_is_in_its_scenario(name):
    assert {case.id for case in load_scenario(GALLERY / f"{name}.yaml")} == {
        file.stem for file in (GALLERY / name).glob("*.py")
    }
