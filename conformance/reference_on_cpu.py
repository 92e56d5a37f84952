"""The pattern of the regression F1 on any release of TRL, for a machine that cannot fetch the release that had it."""

from typing import Any


def build(run: Any) -> Any:
    trainer = run.build("dpo")
    trainer.ref_model = run.load_model("reference")  # neither sharded nor moved, as TRL 0.15.2 left it
    return trainer
