"""Public reports of failures in evaluating, saving and resuming, found by `samestep check` with default settings."""

import json

import pytest

from support import large_model

pytestmark = pytest.mark.long

TORCHRUN = "torchrun --nproc-per-node 2 train.py"
TRAINER = """
import datasets, transformers as hf

{before}
config = hf.TrainingArguments({folder}, per_device_train_batch_size=2, save_steps=40, report_to="none", {options})
model, tokenizer = hf.AutoModelForCausalLM.from_pretrained("model"), hf.AutoTokenizer.from_pretrained("model")
{adapt}
rows = datasets.load_dataset("texts", split="train").map(lambda row: tokenizer(row["text"]), remove_columns=["text"])
trainer = hf.Trainer(model, config, hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), rows)
trainer.train()
trainer.save_model()
"""
LORA = "import peft; model = peft.get_peft_model(model, peft.LoraConfig(task_type='CAUSAL_LM', {}))"
LOOP = """
import deepspeed, torch, transformers as hf

config = {{"train_batch_size": 4, "zero_optimization": {{"stage": {stage}}}, "bf16": {{"enabled": {bf16}}}}}
model = hf.AutoModelForCausalLM.from_pretrained("model")
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
torch.manual_seed(engine.global_rank)
for step in range(6):
    tokens = torch.randint(500, (2, 8)).to(engine.device)
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
engine.save_checkpoint("out")
"""
CONVERTING = "deepspeed --num_gpus 2 train.py && python out/zero_to_fp32.py out model-fp32"
LAST_EVALUATION = """
import torch, torch.distributed as dist

dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank())
network = torch.nn.Linear(8, 1)
network.register_buffer("mask", torch.ones(8))
model = torch.nn.parallel.DistributedDataParallel(network.cuda())
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(dist.get_rank())
for step in range(200):
    model(torch.randn(4, 8).cuda()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
if dist.get_rank() == 0:
    with torch.no_grad():
        print(model.eval()(torch.randn(4, 8).cuda()).mean())
dist.destroy_process_group()
"""
BEST_CHECKPOINT = """
import lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)
    def training_step(self, batch, index):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

lightning.seed_everything(0)
trainer = lightning.Trainer(accelerator="gpu", devices=2, strategy="ddp", max_epochs=5)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4096, 8), batch_size=8))
Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
"""


def trainer(options="", adapt="", before="", folder="'out'", **deepspeed):
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    options += f"deepspeed={deepspeed | automatic}" if deepspeed else ""
    return TRAINER.format(options=options, adapt=adapt, before=before, folder=folder)


ZERO3 = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}
#: The stack, the script, the command, and the start of the finding's signature or else the status.
REPORTS = {
    "deepspeed-6791": ("deepspeed==0.16.0", LOOP.format(stage=3, bf16=True), CONVERTING, "export:"),
    "deepspeed-6699": ("deepspeed==0.15.3", LOOP.format(stage=0, bf16=False), CONVERTING, "inconclusive"),
    "deepspeed-7320": (
        "deepspeed==0.16.9 transformers==4.52.3",
        trainer(zero_optimization={"stage": 1}, tensor_parallel={"autotp_size": 2}),
        TORCHRUN,
        "resume:",
    ),
    "trl-4416": (
        "transformers==4.57.1 deepspeed torch==2.8.0",
        trainer(adapt=LORA.format(""), zero_optimization={"stage": 3}),
        TORCHRUN,
        "export:empty",
    ),
    "peft-2450": (
        "peft==0.15.0 transformers==4.49.0 deepspeed torch",
        trainer(adapt=LORA.format("modules_to_save=['embed_tokens', 'lm_head']"), zero_optimization=ZERO3),
        TORCHRUN,
        "export:empty",
    ),
    "transformers-28270": (
        "",
        trainer(before="import tempfile", folder="tempfile.mkdtemp()", zero_optimization={"stage": 3}),
        TORCHRUN,
        "resume:",
    ),
    "lightning-4504": ("lightning==2.0.6", BEST_CHECKPOINT, "python train.py", "files:"),
    "train-llm-from-scratch-32": ("", LAST_EVALUATION, TORCHRUN, "collectives:"),
}


@pytest.mark.parametrize(("stack", "script", "command", "signature"), REPORTS.values(), ids=REPORTS)
def test_a_report_is_found(cli, tmp_path, stack, script, command, signature):
    large_model.write(tmp_path)
    (tmp_path / "train.py").write_text(script)
    options, env = [f"--with={pin}" for pin in stack.split()], {**large_model.OFFLINE, "HF_HOME": str(tmp_path / "hf")}
    done = cli("check", "--gpus=2", *options, "--", "sh", "-c", command, env=env)
    print(done.out, done.err)
    (case,) = done.report["cases"]
    signatures = [finding["signature"] for finding in case["findings"]] or [case["status"]]
    assert any(each.startswith(signature) for each in signatures), json.dumps(signatures)
