"""Trainers with a fault planted in them. Faults in the arithmetic spare the one-process reference."""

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


doubled_gradient_behind_clipping = doubled_gradient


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


def scaled_gradient(factor, only=""):
    def plant(run):
        trainer = run.build("sft")
        for name, parameter in trainer.model.named_parameters():
            if run.job.ranks > 1 and only in name:
                parameter.register_hook(lambda gradient: gradient * factor)
        return trainer

    return plant


halved_gradient = scaled_gradient(0.5)
gradient_off_by_a_hundredth = scaled_gradient(1.01)
gradient_off_by_a_thousandth = scaled_gradient(1.001)
one_layer_off_by_a_thousandth = scaled_gradient(1.001, only="layers.1.mlp.down_proj")
one_norm_never_trains = scaled_gradient(0.0, only="model.norm")


def reduced_in_bfloat16(run):
    return reducing_with(run, "sft", lambda gradients: summed(gradients.bfloat16().float() / run.job.ranks))


def loss_not_divided_by_accumulation(run):
    trainer = run.build("dpo")
    backward = trainer.accelerator.backward
    trainer.accelerator.backward = lambda loss, **options: backward(loss * run.job.grad_accum, **options)
    return trainer


def tokens_counted_per_rank(run):
    trainer = run.build("sft")
    trainer.args.average_tokens_across_devices = False
    return trainer


def every_rank_reads_the_same_rows(run):
    trainer = run.build("sft")
    trainer.accelerator.prepare_data_loader = lambda loader, *args, **kwargs: loader
    return trainer


def reference_drifts(run):
    trainer = run.build("dpo")

    def drift(layer, inputs):
        layer.weight.data.mul_(1.0001 if run.job.ranks > 1 else 1.0)

    trainer.ref_model.model.norm.register_forward_pre_hook(drift)
    return trainer


def step_skipped(run):
    trainer = run.build("sft")
    trainer.args.max_steps -= run.job.ranks > 1
    return trainer


def resume_forgets_the_optimizer(run):
    trainer = run.build("causal_lm")
    trainer._load_optimizer_and_scheduler = lambda checkpoint: None
    return trainer


def saves_untrained_weights(run):
    trainer = run.build("causal_lm")
    untrained = {name: tensor.clone() for name, tensor in trainer.model.state_dict().items()}
    trainer.save_model = lambda folder: trainer._save(folder, untrained) if trainer.args.should_save else None
    return trainer


def crashes_as_it_saves(run):
    trainer = run.build("causal_lm")
    trainer._save = lambda *_, **__: 1 / 0
    return trainer


def saves_nothing(run):
    trainer = run.build("causal_lm")
    trainer.save_model = lambda folder: None
    return trainer
