"""One planted fault for each kind of mesh. None of them touches the one-process reference."""

import os

import torch


def scaling_gradients(run, factor):
    """Scales what flows back from the final norm, whatever wraps or shards the parameters."""
    trainer = run.build("causal_lm")

    def scale(layer, inputs, output):
        if output.requires_grad and run.job.gpus > 1:
            output.register_hook(lambda gradient: gradient * factor(output))

    trainer.model.model.norm.register_forward_hook(scale)
    return trainer


def second_gpu_left_out(run):
    """Under DataParallel, one replica's gradient never comes back."""
    return scaling_gradients(run, lambda output: float(output.device.index == 0))


def replicas_summed(run):
    """The gradient is divided by the shards alone, and not by their replicas."""
    return scaling_gradients(run, lambda output: run.job.layout.mesh.replicate)


def mesh_flattened(run):
    os.environ.pop("ACCELERATE_USE_PARALLELISM_CONFIG", None)
    return run.build("causal_lm")


def tensor_ranks_count_as_data(run):
    trainer = run.build("causal_lm")
    count = trainer._get_num_items_in_batch
    trainer._get_num_items_in_batch = lambda *args: count(*args) * run.job.layout.mesh.tensor
    return trainer


def positions_restart(run):
    """Each piece of a row counts its positions from zero."""
    trainer = run.build("causal_lm")

    def restart(layer, args, kwargs):
        if run.job.ranks > 1:
            return args, {**kwargs, "position_ids": torch.ones_like(kwargs["input_ids"]).cumsum(dim=1) - 1}
        return None

    trainer.model.model.register_forward_pre_hook(restart, with_kwargs=True)
    return trainer


def metric_of_one_rank(run):
    trainer = run.build("dpo")
    trainer.accelerator.gather = trainer.accelerator.gather_for_metrics = lambda tensor, **options: tensor
    return trainer


def padding_gathered(run):
    trainer = run.build("causal_lm")
    trainer.gather_function = trainer.accelerator.gather_for_metrics = trainer.accelerator.gather
    return trainer


def last_batch_dropped(run):
    trainer = run.build("causal_lm")
    trainer.args.dataloader_drop_last = True
    return trainer
