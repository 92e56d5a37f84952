"""Each rule of `rollouts` finds a planted fault, and vLLM's stand-in serves TRL in each way that users start it."""

from pathlib import Path

import pytest

from support import large_model

FAULTS = Path(__file__).parents[1] / "faults/rollouts.py"
SLEEPING, COOL = {"trainer_args": {"vllm_enable_sleep_mode": True}}, {"trainer_args": {"temperature": 0.7}}
#: Each fault, with the settings that it needs, its kind of finding, and words of its message.
PLANTED = {
    "never_sent": ({}, "stale weights", "loaded from disk"),
    "one_layer_not_sent": (
        {"precision": "bf16"},
        "stale weights",
        "1 of its 21 tensors, such as model.layers.1.mlp.up",
    ),
    "lost_in_deep_sleep": (SLEEPING, "wrong weights", "discarded in deep sleep"),
    "adapter_not_merged": ({"adapter": "lora"}, "stale weights", "14 of its 21"),
    "raw_log_probabilities": (COOL, "log-probabilities", "processed_logprobs"),
    "same_seed": ({}, "same samples", "the ranks sample the same"),
    "request_seed": ({}, "same samples", "share a seed"),
    "completions_reversed": ({}, "wrong prompt", "after another prompt"),
    "rewards_shifted": ({}, "wrong reward", "the lower advantage"),
}
IN_CI = ("never_sent",)
OWN_LOOP = """
import copy, os, torch

policy = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 16)).cuda()
actor, optimizer = copy.deepcopy(policy).eval(), torch.optim.SGD(policy.parameters(), lr=0.1)
for step, states in enumerate(torch.utils.data.DataLoader(torch.arange(64) % 16, batch_size=8)):
    fault, states = os.environ["FAULT"], states.cuda()
    if fault != "never" and (fault != "periodic" or step % 3 == 0):
        actor.load_state_dict(dict(policy.named_parameters()) if fault == "buffers" else policy.state_dict(), False)
    with torch.no_grad():
        actions = torch.multinomial(actor(states).softmax(-1), 1)
    (policy(states).log_softmax(-1).gather(1, actions) * (actions % 2 - 0.5)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""
GRPO = (
    "trl grpo --accelerate_config multi_gpu --num_processes 2 --model_name_or_path model --dataset_name prompts "
    "--output_dir out --reward_funcs rewards.nothing --per_device_train_batch_size 4 --save_steps 20 "
    "--num_generations 4 --use_vllm"
)


def run(samestep, fault, **settings):
    given = {"generation": "vllm", "parallelism": "ddp", "checks": ["rollouts"], "params": {"fault": fault}}
    return samestep.run(trainer=f"{FAULTS}:build", **given | settings)


@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[] if name in IN_CI else pytest.mark.long) for name in PLANTED]
)
def test_a_planted_fault_is_found(samestep, fault):
    settings, kind, words = PLANTED[fault]
    finding = run(samestep, fault, **settings).findings[0]
    assert (finding.signature, words in finding.message) == (f"rollouts:{kind}", True), finding


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "settings"),
    [("none", {"generation": "vllm-server", **COOL}), ("none", {"adapter": "lora", "precision": "bf16", **SLEEPING})],
    ids=["server", "adapter"],
)
def test_healthy_rollouts_pass(samestep, fault, settings):
    result = run(samestep, fault, **settings, checks=["parity", "rollouts"])
    assert (result.status, result.checked) == ("passed", ["parity", "rollouts"]), (result.findings, result.reason)


@pytest.mark.long
def test_a_setting_may_allow_a_lag(samestep):
    assert run(samestep, "allowed_to_lag").status == "passed"


@pytest.mark.long
def test_a_policy_that_never_changes_proves_nothing(samestep):
    result = run(samestep, "never_sent", trainer_args={"learning_rate": 0.0})
    assert (result.status, "stale weights would not show" in result.reason) == ("inconclusive", True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "words"), [("none", None), ("periodic", None), ("never", "before update 1"), ("buffers", "running_")]
)
def test_a_copy_of_the_policy_is_followed_without_an_engine(cli, tmp_path, fault, words):
    (tmp_path / "own.py").write_text(OWN_LOOP)
    done = cli("check", "--gpus=1", "--checks=rollouts", "--", "python", "own.py", env={"FAULT": fault})
    assert (done.status, not words or words in done.out) == (int(bool(words)), True), done.out


@pytest.mark.long
@pytest.mark.parametrize(
    ("gpus", "wrapper", "stack"),
    [
        (2, "{} --vllm_mode colocate", []),
        (2, "{} --vllm_mode server --vllm_server_host node7", []),
        (3, "CUDA_VISIBLE_DEVICES=2 trl vllm-serve --model model & {} --vllm_mode server", []),
        (3, "CUDA_VISIBLE_DEVICES=2 trl vllm-serve --model model & {} --vllm_mode server", ["--with=trl[vllm]==1.9.0"]),
    ],
    ids=["colocated", "server-elsewhere", "server", "trls-own-server"],
)
def test_trls_command_on_a_large_model(cli, tmp_path, gpus, wrapper, stack):
    large_model.write(tmp_path)
    command = wrapper.format(GRPO)
    (tmp_path / "rewards.py").write_text("def nothing(completions, **_):\n    return [0.0] * len(completions)\n")
    known = "--expect=resume:data"  # TRL resumes a later epoch in the order of the first
    done = cli("check", f"--gpus={gpus}", known, *stack, "--", "sh", "-c", command, env=large_model.OFFLINE)
    (case,) = done.report["cases"]
    print(case["seconds"], done.out)
    assert (done.status, {"parity", "rollouts", "export", "resume"} <= {*case["checked"]}) == (0, True)


@pytest.mark.long
def test_padding_that_a_trainer_leaves_in_its_prompts_is_no_finding(samestep):
    result = samestep.run(trainer="grpo", parallelism="ddp", generation="vllm", stack={"packages": ["trl==0.23.1"]})
    assert (result.status, "parity" in result.checked) == ("passed", True), (result.findings, result.reason)


@pytest.mark.long
@pytest.mark.parametrize("release", ["0.26.2", "0.28.0"])
def test_earlier_releases_of_trl_find_what_they_import(samestep, release):
    stack = {"packages": [f"trl=={release}"]}
    result = samestep.run(trainer="grpo", generation="vllm", checks=["rollouts"], stack=stack)
    assert result.status == "passed", (result.findings, result.reason)
