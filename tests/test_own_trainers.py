"""Users' own trainers and config files, and the stored runs that depend on them."""

import json
from pathlib import Path

import pytest

from samestep.engine.engine import Engine
from samestep.engine.options import Options
from samestep.scenario.load import make_case

EXAMPLES = Path(__file__).parents[1] / "examples"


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
    assert result.curves.gradient_norm == pytest.approx([0.5, 0.5], rel=1e-4)


def test_a_users_accelerate_config_is_held_to_one_process(samestep, tmp_path):
    (tmp_path / "fsdp.yaml").write_text(
        "distributed_type: FSDP\nmixed_precision: bf16\nnum_machines: 4\nnum_processes: 32\nfsdp_config:\n"
        "  fsdp_version: 1\n  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP\n  fsdp_reshard_after_forward: FULL_SHARD\n"
        "  fsdp_cpu_ram_efficient_loading: true\n  fsdp_sync_module_states: true\n  fsdp_use_orig_params: true\n"
    )
    assert samestep.check(parallelism=str(tmp_path / "fsdp.yaml"), steps=2).case.id == "sft-fsdp-bf16"


def test_a_models_own_config_is_shrunk(samestep, tmp_path):
    config = {"model_type": "mistral", "hidden_size": 4096, "num_hidden_layers": 32, "vocab_size": 32000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    samestep.check(model=str(tmp_path), parallelism="fsdp2", tie_embeddings=True, steps=1)


def test_a_stored_run_is_reused_until_a_file_that_it_read_changes(tmp_path):
    (tmp_path / "driver.py").write_text("import helper\ndef go(run):\n    return helper.build(run)\n")
    (tmp_path / "helper.py").write_text("def build(run):\n    return run.build('causal_lm')\n")
    case = make_case({"trainer": "driver.py:go", "steps": 1}, tmp_path)

    def in_new_session():
        with Engine(Options()) as engine:
            return engine.run(case)

    first, second = in_new_session(), in_new_session()
    assert (first.status, first.cached, second.cached, second.curves) == ("passed", False, True, first.curves)
    (tmp_path / "helper.py").write_text("def build(run):\n    raise KeyError\n")
    assert in_new_session().status == "failed"
