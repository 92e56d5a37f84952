"""Runs one kernel on a real GPU, and fails with one line if this torch cannot: `-m samestep.worker.gpu_trial`.

Libraries that find no usable GPU train on the CPU without a word.
"""

from __future__ import annotations

import sys

from samestep.records.layout import Layout
from samestep.worker import devices


def _main() -> None:
    try:
        devices.prepare(Layout("cuda"))
        import torch

        torch.ones(1, device="cuda").add(1).item()
    except Exception as error:
        # A GPU that takes one process at a time may be leased to another run. The ranks wait for their own lease.
        if "busy or unavailable" not in str(error):
            sys.exit(f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}")


if __name__ == "__main__":
    _main()
