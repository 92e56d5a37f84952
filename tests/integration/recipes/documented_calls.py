"""Trainers that make every call which docs/trainers.md of release 0.1.0 offered on `run` and `run.job`."""

import accelerate
import torch
import transformers

JOB = {
    "parallelism": "ddp",
    "quantization": "none",
    "adapter": "lora",
    "precision": "fp32",
    "model": "llama",
    "layers": 2,
    "tie_embeddings": None,
    "load_by": "instance",
    "ref_model": "auto",
    "devices": "virtual",
    "gpus": 2,
    "nodes": 1,
    "first_gpu": 0,
    "choose_gpus_by": "visible_devices",
    "ranks": 2,
    "batch_size": 16,
    "grad_accum": 1,
    "micro_batch_size": 8,
    "steps": 1,
    "steps_per_epoch": None,
    "seed": 0,
    "ragged_rows": True,
    "trainer_args": {},
    "params": {"own": 1},
}


def loop(run):
    assert {name: getattr(run.job, name) for name in JOB} == JOB
    assert run.job.trainer.endswith("documented_calls.py:loop")
    accelerator = accelerate.Accelerator()
    assert (run.rank, run.output_dir.name) == (accelerator.process_index, "output")
    for kind in ("tokens", "text", "prompts", "pairs", "preference", "labelled"):
        assert len(run.dataset(kind)) == 16
    folder, options = run.model_folder("reference"), run.load_options("reference")
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(accelerator.device)
    for role in ("reward", "value"):
        assert run.load_model(role).to(accelerator.device).config.num_labels == 1
    assert run.peft_config().r == 4
    run.equals("same_ranks")
    run.use_keyed_sampling()
    model = run.with_adapter(run.load_model("policy"))
    collate = transformers.DataCollatorForLanguageModeling(run.tokenizer, mlm=False)
    batches = torch.utils.data.DataLoader(run.dataset("tokens"), run.job.micro_batch_size, collate_fn=collate)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(trained, lr=0.1), batches)
    run.probe.begin(model, reference=reference)
    for batch in batches:
        loss = model(**batch).loss
        run.probe.add_loss(loss)
        run.probe.add_local_gradient(loss)
        accelerator.backward(loss)
        run.probe.add_unclipped_norm(accelerator.clip_grad_norm_(trained, 1e9))
        optimizer.step()
        run.probe.end_step()


def built_in(run):
    assert run.arguments(transformers.TrainingArguments, run_name="own").run_name == "own"
    run.provide(policy=(policy := run.load_model()))
    trainer = run.build("causal_lm")
    assert trainer.model is policy
    return trainer
