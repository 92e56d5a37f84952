"""`fit` on real commands: its verdicts, its phases, and that hollow tensors take exactly what real ones do."""

import json
import re

import pytest

from support import large_model

GIB = 1 << 30
#: Its weights take 4 GiB. One row is a hundred times as long as the others, and comes last.
LOOP = """
import os, torch

model = torch.nn.Sequential(torch.nn.Embedding(1 << 16, 1 << 13), torch.nn.Linear(1 << 13, 1 << 16, bias=False)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
rows = [torch.ones(40, dtype=torch.long)] * 20 + [torch.ones(4096, dtype=torch.long)]
pad = lambda batch: torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
for batch in list(zip(range(3), torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=pad))):
    logits = model(batch[1].cuda())
    logits.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    del logits
copies = [each.detach().clone() for each in model.parameters() for _ in range(int(os.environ.get("COPIES", 0)))]
torch.save(model.state_dict(), "model.pt")
assert torch.load("model.pt", map_location="cpu")["1.weight"].shape == model[1].weight.shape
assert os.path.getsize("model.pt") < 1 << 20
"""
MODES = """
import functools, os, sys, torch, transformers
from torch.distributed import fsdp

mode, rank = sys.argv[1], int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 2, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=2000, use_cache=False, **sizes))
if mode == "qlora":
    import bitsandbytes.functional as bnb, peft
    bnb.dequantize_4bit(*bnb.quantize_nf4(torch.ones(64).cuda()))  # its CPU kernels keep a table from their first call
    model.save_pretrained(f"saved-{rank}", is_main_process=True)
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = type(model).from_pretrained(f"saved-{rank}", quantization_config=four_bits, device_map={"": rank})
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
torch.distributed.init_process_group("nccl")
if mode == "fsdp1":
    policy = fsdp.wrap.ModuleWrapPolicy([type(model.model.layers[0])])
    model = fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=rank)
elif mode == "fsdp2":
    for part in (*model.model.layers, model):
        fsdp.fully_shard(part, mp_policy=fsdp.MixedPrecisionPolicy(torch.bfloat16))
elif mode != "zero3":
    model = torch.nn.parallel.DistributedDataParallel(model.cuda())
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
if mode == "zero3":
    import deepspeed
    zero = {"stage": 3, "reduce_bucket_size": 200_000, "stage3_param_persistence_threshold": 1000}
    config = {"train_batch_size": 4, "bf16": {"enabled": True}, "gradient_clipping": 1, "zero_optimization": zero}
    model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
for step in range(3):
    tokens = torch.randint(2000, (2, 128)).cuda()
    loss = model(tokens, labels=tokens).loss
    model.backward(loss) if mode == "zero3" else loss.backward()
    model.step() if mode == "zero3" else (optimizer.step(), optimizer.zero_grad())
sys.stdout.write(f"PEAK {rank} {torch.cuda.max_memory_allocated()}\\n")
"""
TRL = "trl {} --num_processes 2 --model_name_or_path model --output_dir out --accelerate_config {}"


def fit(cli, memory, *words, gpus=1, options=("--checks=fit",), env=None):
    done = cli("check", f"--gpus={gpus}", f"--gpu-memory={memory}", *options, "--", *words, env=env)
    return done, done.report["cases"][0]


def test_a_job_that_runs_out_of_memory_as_it_saves(cli, tmp_path):
    (tmp_path / "train.py").write_text(LOOP)
    options = "--checks=fit", "--html=page.html"
    done, case = fit(cli, "16GiB", "python", "train.py", env={"COPIES": "4"}, options=options)
    (finding,) = case["findings"]
    assert (done.status, finding["signature"], finding["source"][:6]) == (1, "fit:saving", "copies"), done.out
    peaks = {phase["name"]: phase["allocated_bytes"][0] / GIB for phase in case["fit"]["phases"]}
    # Training holds the weights, their gradients, and the logits of the longest row and its neighbour.
    assert peaks == pytest.approx({"loading": 4, "training": 10.25, "saving": 20}, rel=0.01)
    assert (case["fit"]["phase"], case["fit"]["host_bytes"][0] / GIB) == ("saving", pytest.approx(4, rel=0.01))
    page = (tmp_path / "page.html").read_text()
    assert "Memory at full size" in page
    assert not case["curves"] and "not finite" not in page


@pytest.mark.long
@pytest.mark.parametrize(("memory", "status"), [("24GiB", "passed"), ("11GiB", "inconclusive"), ("8GiB", "failed")])
def test_a_job_near_the_limit_is_inconclusive(cli, tmp_path, memory, status):
    (tmp_path / "train.py").write_text(LOOP)
    done, case = fit(cli, memory, "python", "train.py")
    assert case["status"] == status, done.out


@pytest.mark.long
@pytest.mark.parametrize("mode", ["ddp", "fsdp1", "fsdp2", "zero3", "qlora"])
def test_hollow_tensors_take_what_real_ones_do(cli, tmp_path, mode):
    (tmp_path / "train.py").write_text(MODES)
    words = "torchrun", "--standalone", "--nproc-per-node=2", "train.py", mode
    real = cli("exec", "--gpus=2", "--", *words)
    peaks = [int(size) for _, size in sorted(re.findall(r"PEAK (\d) (\d+)", real.out))]
    done, case = fit(cli, "80GiB", *words, gpus=2)
    assert (case["fit"] or {}).get("allocated_bytes") == peaks, done.out + real.err


@pytest.mark.long
def test_a_trainer_goes_through_every_phase_beside_the_other_checks(cli, tmp_path):
    large_model.write(tmp_path)
    (tmp_path / "texts/test.jsonl").write_text((tmp_path / "texts/train.jsonl").read_text())
    words = TRL.format("sft --dataset_name texts --save_steps 20 --eval_strategy steps --eval_steps 20", "fsdp2")
    done, case = fit(cli, "140GiB", *words.split(), gpus=2, options=(), env=large_model.OFFLINE)
    assert (case["status"], {"parity", "fit"} <= {*case["checked"]}) == ("passed", True), done.out
    assert [each["name"] for each in case["fit"]["phases"]] == [
        "loading",
        "training",
        "evaluation",
        "saving",
        "resuming",
    ]


@pytest.mark.long
@pytest.mark.parametrize("engine", ["", "--use_vllm --vllm_mode colocate --vllm_gpu_memory_utilization 0.3"])
def test_completions_count_up_to_their_limit(cli, tmp_path, engine):
    large_model.write(tmp_path)
    (tmp_path / "rewards.py").write_text("def nothing(completions, **_):\n    return [0.0] * len(completions)\n")
    words = "grpo --dataset_name prompts --reward_funcs rewards.nothing --use_peft --max_completion_length 2048"
    words = TRL.format(f"{words} --dtype bfloat16 --save_strategy no {engine}", "multi_gpu").split()
    done, case = fit(cli, "140GiB", *words, gpus=2, env=large_model.OFFLINE)
    assert (case["status"], "limit of tokens" in done.out) == ("passed", True), done.out
    peaks = {phase["name"]: phase["allocated_bytes"][0] / GIB for phase in case["fit"]["phases"]}
    weights, cache = 13.5, 2  # for 8 rows of 2,048 tokens, with 128 KiB each
    assert peaks["training"] > weights + 42 if engine else weights + cache < peaks["generation"] < weights + 2 * cache


@pytest.mark.long
def test_experts_get_equal_shares_and_the_result_says_so(cli, tmp_path):
    large_model.write(tmp_path)
    mixture = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_hidden_layers": 4}
    (tmp_path / "model/config.json").write_text(json.dumps(large_model.CONFIG | mixture))
    words = TRL.format("sft --dataset_name texts --save_strategy no", "multi_gpu").split()
    done, case = fit(cli, "200GiB", *words, gpus=2, env=large_model.OFFLINE)
    assert (case["status"], "spread evenly" in " ".join(case["fit"]["assumptions"])) == ("passed", True), done.out


@pytest.mark.long
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("assert model[1].weight.std() > 0", "inconclusive"),
        ("try: torch.empty(1 << 40, device='cuda')\nexcept torch.OutOfMemoryError: raise", "failed"),
    ],
    ids=["values", "memory"],
)
def test_a_crash_without_values_is_a_finding_only_if_it_is_about_memory(cli, tmp_path, ending, status):
    (tmp_path / "train.py").write_text(LOOP.replace("    logits.sum()", f"    exec({ending!r})\n    logits.sum()"))
    done, case = fit(cli, "24GiB", "python", "train.py")
    assert case["status"] == status, done.out


@pytest.mark.long
@pytest.mark.parametrize(
    ("keeping", "signatures"), [("kept = logits", []), ("kept.append(logits)", ["fit:evaluation"])]
)
def test_what_an_evaluation_keeps_counts_for_all_its_batches(cli, tmp_path, keeping, signatures):
    evaluation = f"""
kept = []
with torch.no_grad():
    for batch in torch.utils.data.DataLoader(rows[:20] * 200, batch_size=2):
        logits = model(batch.cuda())
        {keeping}
"""
    (tmp_path / "train.py").write_text(LOOP + evaluation)
    done, case = fit(cli, "24GiB", "python", "train.py")
    assert ([each["signature"] for each in case["findings"]], done.status) == (signatures, len(signatures)), done.out
