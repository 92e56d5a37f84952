"""The trainer of the f3 scenario."""

from typing import Any

from samestep.recipes.support.run import Run


def moved_after_building(run: Run) -> Any:
    run.provide(policy=run.load_model(device_map=None), reference=run.load_model("reference", device_map=None))
    loop = run.build("ppo")
    for model in (loop.trainer.model, loop.trainer.ref_model):
        model.to(f"cuda:{run.job.first_gpu}")
    return loop
