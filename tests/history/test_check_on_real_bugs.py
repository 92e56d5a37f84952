"""Silent bugs of real releases, found by `samestep check` through ordinary scripts."""

import json
from pathlib import Path

import pytest

from support import large_model

pytestmark = pytest.mark.long

SCRIPTS = Path(__file__).parents[2] / "examples" / "scripts"
OPTIONS = "--output_dir out --per_device_train_batch_size 2 --report_to none"
ACCUMULATED = "--gradient_accumulation_steps 4"
OFFLOAD = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero_force_ds_cpu_optimizer": False,
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
}
#: The script's arguments, the release with the bug, the release with the fix, and words of the finding.
BUGS = {
    "b01": ("sft.py model texts", "transformers==4.46.2", "transformers==4.46.3", "the ranks drift apart"),
    "b02": (f"sft.py model texts {ACCUMULATED}", "transformers==4.47.0", "transformers==4.47.1", "the accumulation"),
    "b02-again": (
        f"sft.py model texts {ACCUMULATED}",
        *("transformers==4.48.0", "transformers==4.48.1", "the accumulation"),
    ),
    "b03": (
        f"dpo.py model pairs {ACCUMULATED}",
        *("trl==0.13.0 transformers==4.48.1", "trl==0.14.0 transformers==4.48.1", "the accumulation"),
    ),
    "b04": (
        f"sft.py model texts {ACCUMULATED} --deepspeed offload.json",
        *("deepspeed==0.18.4", "deepspeed==0.19.0", "gradient"),
    ),
}


@pytest.fixture
def on_script(cli, tmp_path):
    large_model.write(tmp_path)
    (tmp_path / "offload.json").write_text(json.dumps(OFFLOAD))

    def run(call, arguments):
        script, *words = f"{arguments} {OPTIONS}".split()
        command = ["torchrun", "--nproc-per-node", "{gpus}", SCRIPTS / script, *words]
        done = cli(*call, "--gpus=2", "--", *command, env={**large_model.OFFLINE, "HF_HOME": str(tmp_path / "hf")})
        print(done.out, done.err)
        return done

    return run


@pytest.mark.parametrize(("arguments", "bad", "fixed", "words"), BUGS.values(), ids=BUGS)
def test_found_on_the_bad_release_and_clean_on_the_fix(on_script, arguments, bad, fixed, words):
    broken, mended = (
        on_script(["check", *(f"--with={pin}" for pin in pins.split())], arguments).report["cases"][0]
        for pins in (bad, fixed)
    )
    assert [(finding["check"], words in finding["message"]) for finding in broken["findings"]] == [("parity", True)]
    assert (mended["status"], "parity" in mended["checked"]) == ("passed", True)


@pytest.mark.parametrize(("optimizer", "signatures"), [("adafactor", ["parity:update"]), ("adamw_torch", [])])
def test_adafactor_under_zero2_is_found_by_its_update(on_script, tmp_path, optimizer, signatures):
    (tmp_path / "zero2.json").write_text(json.dumps({**OFFLOAD, "zero_optimization": {"stage": 2}}))
    done = on_script(["check", "--checks=parity"], f"sft.py model texts --deepspeed zero2.json --optim {optimizer}")
    assert (done.status, [each["signature"] for each in done.report["cases"][0]["findings"]]) == (
        len(signatures),
        signatures,
    )


@pytest.mark.parametrize(("accumulation", "status"), [(2, 1), (1, 0)])
def test_a_norm_for_each_head_under_tensor_parallelism_is_found_with_accumulation(
    on_script, tmp_path, accumulation, status
):
    config = {**large_model.CONFIG, "architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    done = on_script(
        ["check", "--checks=parity"],
        f"tensor_parallel.py model texts --save_strategy no --gradient_accumulation_steps {accumulation}",
    )
    assert (done.status, "_norm.weight" in done.out) == (status, bool(status))


def test_compare_names_the_wrong_side_of_a_command(on_script):
    call = ["compare", "--base=transformers==4.47.0", "--head=transformers==4.47.1", "--checks=parity"]
    findings = on_script(call, f"sft.py model texts {ACCUMULATED}").report["cases"][0]["findings"]
    assert {finding["side"] for finding in findings} == {"base"}


def test_compare_takes_a_command(on_script):
    done = on_script(["compare", "--base=transformers==4.46.3", "--head=transformers==4.46.2"], "sft.py model texts")
    assert (done.status, done.report["cases"][0]["findings"][0]["check"]) == (1, "parity")
    done = on_script(["compare", "--base=transformers==4.47.1", "--head=transformers==4.48.1"], "sft.py model texts")
    assert (done.status, done.report["cases"][0]["comparison"]["largest_gaps"]["gradient"] < 1e-4) == (0, True)


def test_bisect_follows_the_numbers_of_a_command(on_script):
    call = ["bisect", "--numbers", "--package=transformers", "--good=4.47.1", "--bad=4.48.0"]
    done = on_script(call, f"sft.py model texts {ACCUMULATED}")
    assert (done.status, done.report["last_good"], done.report["first_bad"]) == (0, "4.47.1", "4.48.0")


def test_scan_takes_a_command(on_script):
    done = on_script(
        ["scan", "--check", "--package=transformers", "--from=4.46.2", "--to=4.46.3"], "sft.py model texts"
    )
    assert (done.status, [probe["verdict"] for probe in done.report["probes"]]) == (1, ["bad", "good"])


def test_nightly_takes_a_command(on_script):
    call = ["nightly", "--base=transformers==4.47.1", "--head=transformers==4.48.0", "--budget=3000"]
    done = on_script(call, f"sft.py model texts {ACCUMULATED}")
    (culprit,) = done.report["culprits"]
    assert (done.status, "4.48.0" in json.dumps(culprit), culprit["obstacle"]) == (1, True, None)
