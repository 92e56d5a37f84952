"""The models of an unmodified command are shrunk as they load."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from samestep.worker.shrink.fields import shrunk_fields
from support import cluster

SUPPORT = Path(__file__).with_name("shrinking_support")
CASES = re.findall(r"^def case_(\w+)", (SUPPORT / "cases.py").read_text(), re.MULTILINE)
OLD_STACKS = [["transformers==4.46.2"], ["transformers==4.48.0", "trl==0.13.0"]]


def run(folder, *command, stack=()):
    options = [word for requirement in stack for word in ("--with", requirement)]
    offline = ["env", "HF_HUB_OFFLINE=1", f"HF_HOME={folder}", f"HF_HUB_CACHE={folder / 'hub'}", "OMP_NUM_THREADS=1"]
    samestep = [sys.executable, "-m", "samestep", "exec", "--devices", "virtual", "--gpus", "2", *options]
    done = subprocess.run([*samestep, "--", *offline, *command], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_big_model(folder):
    folders = runpy.run_path(SUPPORT / "folders.py")
    folders["write"](folder / "big", {"config.json": folders["LLAMA"], "model.safetensors": "never read"})


def run_cases(folder, stack=()):
    run(folder, "python", SUPPORT / "cases.py", *CASES, stack=stack)
    return json.loads((folder / "outcomes.json").read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return run_cases(tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("case", CASES)
def test_case(outcomes, case):
    assert outcomes[case] is None, outcomes[case]


@pytest.mark.long
@pytest.mark.parametrize("stack", OLD_STACKS, ids=lambda stack: stack[0])
def test_the_cases_hold_on_old_releases(tmp_path, stack):
    # The releases of bitsandbytes from those days have no CPU kernels.
    failures = [failure for failure in run_cases(tmp_path, [*stack, "bitsandbytes==0.48.2"]).values() if failure]
    assert not failures, "\n".join(failures)


@pytest.mark.long
def test_a_value_head_does_not_read_the_real_weights(tmp_path):
    write_big_model(tmp_path)
    script = (
        "import pathlib, samestep.worker.shrink.diversions as s; s.install(pathlib.Path('scratch')); import trl;"
        "print(trl.AutoModelForCausalLMWithValueHead.from_pretrained('big').v_head.summary.in_features)"
    )
    assert run(tmp_path, "python", "-c", script, stack=OLD_STACKS[1]).split()[-1] == "64"


@pytest.mark.long
@pytest.mark.parametrize(
    ("stack", "all_read"), [([], True), (["transformers==4.57.6", "deepspeed"], False)], ids=["default", "4.57.6"]
)
def test_ranks_share_checkpoints_and_shard_them_as_they_would_the_real_one(tmp_path, stack, all_read):
    write_big_model(tmp_path)
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    run(tmp_path, *torchrun, SUPPORT / "ranks.py", stack=stack)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    assert [seen["fsdp_loaded"] for seen in ranks] == [True, all_read]
    for seen in ranks:
        assert seen["zero3"] == {"held": 0, "shape": [128, 64], "sum": ranks[0]["plain"]}
        assert (seen["own_init"]["held"], seen["own_init"]["shape"]) == (0, [128, 64])
    assert len(list(tmp_path.glob("scratch/*/model.safetensors"))) == 3


@pytest.mark.long
def test_nine_in_ten_causal_architectures_shrink_and_train(tmp_path):
    run(tmp_path, "python", SUPPORT / "survey.py", tmp_path, "AutoModelForCausalLM")
    found = json.loads((tmp_path / "outcomes.json").read_text())
    failed = {name: outcome for name, outcome in found.items() if isinstance(outcome, str)}
    assert len(found) > 100
    assert len(failed) <= len(found) / 10, failed


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"num_key_value_heads": 32}, {"num_key_value_heads": 4}),
        ({"num_key_value_heads": 1, "intermediate_size": 48}, {"num_key_value_heads": 1, "intermediate_size": 48}),
        ({"rope_scaling": {"mrope_section": [16, 24, 24]}}, {"rope_scaling": {"mrope_section": [2, 3, 3]}}),
        ({"rope_scaling": {"long_factor": [1.0] * 64}}, {"rope_scaling": {"long_factor": [1.0] * 8}}),
        ({"attn_layer_indices": [9, 18]}, {"attn_layer_indices": [1]}),
        ({"hybrid_override_pattern": "M-M*" * 8}, {"hybrid_override_pattern": "M-*", "num_hidden_layers": 3}),
        ({"n_routed_experts": 256, "n_group": 8, "topk_group": 4}, {"n_routed_experts": 8, "topk_group": 1}),
        ({"mamba_expand": 2, "mamba_n_heads": 128, "mamba_d_head": 64}, {"mamba_n_heads": 4, "mamba_d_head": 32}),
        (
            {"layer_types": ["sliding", "full"] * 16, "num_kv_shared_layers": 20},
            {"layer_types": ["sliding", "full", "full"], "num_kv_shared_layers": 1},
        ),
    ],
)
def test_fields_keep_their_relations(fields, expected):
    small = shrunk_fields({"hidden_size": 4096, "num_attention_heads": 32, "num_hidden_layers": 32, **fields}, {})
    assert {name: small[name] for name in expected} == expected


@pytest.mark.long
def test_the_models_and_pipelines_of_diffusers_need_only_their_configs(tmp_path):
    cluster.write_diffusion(tmp_path / "sd")
    run(tmp_path, "python", SUPPORT / "diffusion.py", "sd", stack=["diffusers==0.44.0"])
    assert (tmp_path / "saved/unet/diffusion_pytorch_model.safetensors").stat().st_size < 20e6
