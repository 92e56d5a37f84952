"""What the plain Trainer and SFT share: the forms of data that a loss on the next token can take."""

from __future__ import annotations

from typing import Any

from samestep.recipes.support.run import Run


def data_arguments(run: Run) -> dict[str, Any]:
    """The training arguments that the case's `data` needs."""
    if run.job.data == "stream" and run.job.ragged_rows and run.job.ranks > 1:
        # By default the first rank reads for all and joins their batches, which must then be of one length.
        return {"accelerator_config": {"dispatch_batches": False}}
    return {"remove_unused_columns": False} if run.job.data.endswith("images") else {}
