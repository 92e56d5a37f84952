"""Trainers with a fault planted in them. Each leaves one-process runs alone, so that their reference stays sound."""

import os

import torch
import torch.distributed as dist


def on_train_begin(trainer, action):
    import transformers

    class Plant(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            action(getattr(trainer, "model_wrapped", trainer.model))

    trainer.add_callback(Plant())
    return trainer


def reducing_with(run, name, reduce):
    """Replaces DDP's averaging of each gradient bucket."""

    def hook(state, bucket):
        future = torch.futures.Future()
        future.set_result(reduce(bucket.buffer()))
        return future

    def plant(model):
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model.register_comm_hook(None, hook)

    return on_train_begin(run.build(name), plant)


def summed(gradients):
    dist.all_reduce(gradients)
    return gradients


def doubled_gradient(run):
    return reducing_with(run, "sft", summed)


def unsynchronised(run):
    return reducing_with(run, "sft", lambda gradients: gradients)


def ppo_doubled_gradient(run):
    return reducing_with(run, "ppo", summed)


def ppo_unsynchronised(run):
    return reducing_with(run, "ppo", lambda gradients: gradients)


def ppo_doubled_backward(run):
    """Wrong in every mode, its DDP reference included."""
    trainer = run.build("ppo")
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss, **options: backward(2 * loss, **options)
    return trainer


def cpu_buffer(run):
    """Added after the trainer has placed the model, and never used."""
    trainer = run.build("dpo")
    trainer.ref_model.register_buffer("forgotten", torch.ones(3))
    return trainer


def cpu_buffer_under_ddp(run):
    trainer = run.build("sft")
    trainer.model.register_buffer("forgotten", torch.ones(3))
    trainer.model.to = lambda *args, **kwargs: trainer.model
    return trainer


def cpu_operand(run):
    trainer = run.build("sft")
    trainer.model.model.norm.register_forward_hook(lambda layer, inputs, output: output * torch.ones(64))
    return trainer


def nan_in_second_step(run):
    trainer = run.build("sft")

    def poison(layer, inputs, output):
        return output * float("nan") if run.rank == 1 and run.probe.step == 2 else output

    trainer.model.model.norm.register_forward_hook(poison)
    return trainer


def fsdp_falls_back(run):
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    return run.build("sft")


def caught_error(run):
    try:
        torch.ones(3, device="cuda") + torch.ones(3)
    except RuntimeError:
        return run.build("sft")
    raise AssertionError("the devices should have clashed")
