"""CPU time of a Trainer's step on a virtual GPU, against plain torch: `python benchmarks/virtual_overhead.py`.

The floor is a dispatch mode that only passes each operator on, which no emulation in Python can beat.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

#: Hidden size, rows and tokens a row. The first is a rank's share of a scenario's step.
SIZES = [(64, 8, 20), (64, 16, 64), (256, 16, 64)]
ROUNDS = 40
KINDS = ("plain", "floor", "virtual")


def serve(kind: str) -> None:
    """Runs in the stack. Takes and times one step for each line of input."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # libraries print too
    from samestep import virtual

    if kind == "virtual":
        virtual.install(1)
    import torch
    import transformers
    from torch.utils._python_dispatch import TorchDispatchMode

    class Floor(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return operator._op(*args, **(kwargs or {}))

    class Clock(transformers.TrainerCallback):
        started = 0.0

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            print(time.process_time() - self.started, file=answers, flush=True)
            input()
            self.started = time.process_time()

    for hidden, rows, tokens in SIZES:
        sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_attention_heads": 4, "vocab_size": 128}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes))
        data = [{"input_ids": row, "labels": row} for row in torch.randint(128, (rows * ROUNDS, tokens)).tolist()]
        with tempfile.TemporaryDirectory() as folder, Floor() if kind == "floor" else contextlib.nullcontext():
            quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "use_cpu": kind != "virtual"}
            arguments = transformers.TrainingArguments(
                folder, per_device_train_batch_size=rows, max_steps=ROUNDS, optim="sgd", **quiet
            )
            trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Clock()])
            trainer.train()


def step(server: "subprocess.Popen[str]") -> float:
    assert server.stdout
    seconds = float(server.stdout.readline())
    print(file=server.stdin, flush=True)
    return seconds


def main() -> None:
    from samestep.launch.environment import worker_environment
    from samestep.stacks.provider import StackChoice, StackProvider

    stack = StackProvider().get(StackChoice())
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": worker_environment(stack, "virtual")}
    with contextlib.ExitStack() as running:
        servers = [
            running.enter_context(subprocess.Popen([stack.python, __file__, kind], text=True, **options))
            for kind in KINDS
        ]
        for hidden, rows, tokens in SIZES:
            # Side by side, so that a busy machine slows all alike.
            rounds = [[step(server) for server in servers] for _ in range(ROUNDS)]
            plain, floor, emulated = (statistics.median(times) for times in zip(*rounds, strict=True))
            ratios = f"floor {floor / plain:.2f}x, virtual {emulated / plain:.2f}x"
            print(f"hidden {hidden}, {rows} x {tokens} tokens: plain {plain * 1000:.1f} ms, {ratios}")


if __name__ == "__main__":
    serve(sys.argv[1]) if len(sys.argv) > 1 else main()
