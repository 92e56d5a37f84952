"""Users' own trainers and config files, and their trainer arguments."""

import json
from pathlib import Path

import pytest

from support.package_copy import PackageCopy

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(("function", "parallelism"), [("subclass", "fsdp2"), ("loop", "zero2")])
def test_the_documented_examples_pass_parity(samestep, function, parallelism):
    result = samestep.check(trainer=f"{EXAMPLES}/my_trainer.py:{function}", parallelism=parallelism, grad_accum=2)
    assert result.curves.loss == pytest.approx(result.reference_curves.loss, rel=1e-5)


@pytest.mark.parametrize(
    ("code", "words"),
    [("def other(run): ...", "has no function 'go' (it defines: other)"), ("def go(run): ...", "neither returned")],
)
def test_a_driver_that_is_not_one_is_an_error(samestep, tmp_path, code, words):
    (tmp_path / "driver.py").write_text(code)
    result = samestep.run(trainer=f"{tmp_path}/driver.py:go")
    assert result.status == "error"
    assert words in result.reason


def test_a_users_deepspeed_config_is_held_to_one_process(samestep, tmp_path):
    config = {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
    }
    (tmp_path / "ds.json").write_text(json.dumps(config))
    result = samestep.check(parallelism=str(tmp_path / "ds.json"), steps=2)
    assert result.case.id == "sft-ds-accum2"
    assert min(result.curves.gradient_norm) > 1
    assert json.loads((result.logs / "rank-0.json").read_text())["steps"][0]["clip_norm"] == 0.5


def test_a_users_accelerate_config_is_held_to_one_process(samestep, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\nmixed_precision: bf16\nnum_machines: 4\nnum_processes: 32\nfsdp_config:\n"
        "  fsdp_version: 1\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n  fsdp_reshard_after_forward: FULL_SHARD\n"
        "  fsdp_cpu_ram_efficient_loading: true\n  fsdp_sync_module_states: true\n  fsdp_use_orig_params: true\n"
    )
    assert samestep.check(parallelism=str(tmp_path / "fsdp.yaml"), steps=2).case.id == "sft-fsdp-bf16"


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "ranks"),
    [
        (
            {
                "distributed_type": "FSDP",
                "fsdp_config": {"fsdp_version": 2, "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP"},
                "parallelism_config": {
                    "parallelism_config_dp_replicate_size": 2,
                    "parallelism_config_dp_shard_size": 2,
                },
            },
            4,
        ),
        ({"zero_optimization": {"stage": 2, "reduce_bucket_size": 50000}, "tensor_parallel": {"autotp_size": 2}}, 2),
        ({"zero_optimization": {"stage": 2}, "sequence_parallel_size": 2}, 2),
    ],
    ids=["replicas", "tensor", "sequence"],
)
def test_the_mesh_of_a_users_config_is_trained_and_held_to_one_process(samestep, tmp_path, config, ranks):
    (tmp_path / "mesh.yaml").write_text(json.dumps(config))
    result = samestep.check(trainer="causal_lm", parallelism=str(tmp_path / "mesh.yaml"), steps=2)
    assert len(list(result.logs.glob("rank-*.json"))) == ranks
    assert result.curves.loss == pytest.approx(result.reference_curves.loss, rel=1e-5)


LONG_ROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "mixtral", "hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 32000},
        {"model_type": "gemma3", "text_config": {"hidden_size": 2560}},
        {"model_type": "phi3", "rope_scaling": LONG_ROPE, "max_position_embeddings": 131072},
    ],
    ids=lambda config: config["model_type"],
)
@pytest.mark.long
def test_a_models_own_config_is_shrunk(samestep, tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    samestep.check(model=str(tmp_path), parallelism="fsdp2", tie_embeddings=True, steps=1)


@pytest.mark.parametrize(
    "arguments",
    [
        {"optim": "adamw_torch"},
        {"optim": "adafactor"},
        {"packing": True},
        {"padding_free": True, "max_length": None},
        {"torch_compile": True, "max_grad_norm": 1.0, "eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=str,
)
@pytest.mark.long
def test_usual_trainer_arguments_raise_no_false_alarm(samestep, arguments):
    """qwen2 has biases whose true gradient is next to nothing."""
    result = samestep.check(parallelism="ddp", model="qwen2", trainer_args=arguments, steps=2)
    assert result.notes == []
    assert any("nothing was compiled" in sentence for sentence in result.changed) == ("torch_compile" in arguments)


@pytest.mark.long
def test_a_gradient_that_is_mostly_rounding_raises_no_false_alarm(samestep):
    samestep.check(trainer="causal_lm", model="diffllama", parallelism="ddp", steps=1, batch_size=4)


def test_a_case_is_skipped_if_none_of_its_checks_applies(samestep):
    result = samestep.run(trainer_args={"neftune_noise_alpha": 5}, checks=["oracle"], steps=1)
    assert result.status == "skipped"
    assert "oracle was not checked" in result.reason


def test_the_result_maps_each_module_to_its_device(samestep):
    (modules,) = samestep.check(trainer="causal_lm", parallelism="device_map", adapter="lora", steps=1).modules
    parts = ("model.embed_tokens", "model.layers.0", "model.layers.1", "lm_head")
    assert [modules["policy"][part] for part in parts] == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_a_gradient_is_compared_through_reentrant_checkpoints(samestep):
    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    result = samestep.run(trainer="kto", parallelism="ddp", trainer_args=reentrant, steps=1)
    assert (result.status, "parity" in result.checked) == ("passed", True)


def test_an_fsdp_config_for_another_model_is_a_wrong_call(samestep, tmp_path):
    (tmp_path / "f.yaml").write_text(
        "distributed_type: FSDP\nfsdp_config: {fsdp_transformer_layer_cls_to_wrap: GPT2Block}"
    )
    result = samestep.run(parallelism=str(tmp_path / "f.yaml"))
    assert (result.misconfigured, "set `model`" in result.reason) == (True, True)


@pytest.mark.long
def test_the_whole_example_scenario_passes(cli):
    done = cli("run", EXAMPLES / "my_trainer.yaml")
    assert (done.status, [case["status"] for case in done.report["cases"]]) == (0, ["passed"] * 6)


@pytest.mark.long
def test_a_trainer_module_without_its_function_stops_the_import(default_stack, tmp_path):
    copy = PackageCopy(tmp_path)
    (copy.path / "recipes/unwritten.py").touch()
    done = copy.run("import samestep.recipes.support.tasks", default_stack.python)
    assert "'samestep.recipes.unwritten' has no attribute 'build'" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"weight_decay": "0.01"}, "weight_decay takes no text"),
        ({"gradient_checkpointing": "false"}, "gradient_checkpointing takes no text"),
        ({"packing": True, "max_length": None}, "packing needs a max_length"),
    ],
)
def test_trainer_arguments_that_cannot_work_are_a_wrong_call(samestep, arguments, words):
    result = samestep.run(trainer_args=arguments, steps=1)
    assert (result.misconfigured, result.findings, words in result.reason) == (True, [], True)
