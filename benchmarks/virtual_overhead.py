"""CPU time of a training step on a virtual GPU, against plain torch. Run it with a stack's Python.

PYTHONPATH=harness python benchmarks/virtual_overhead.py
"""

import statistics
import subprocess
import sys
import time

from samestep import virtual

#: Hidden size, rows and tokens a row. The first is the size of the scenarios' models.
SIZES = [(64, 8, 16), (64, 8, 64), (256, 8, 64)]
ROUNDS = 30


def serve(device: str) -> None:
    """Times one step for each line of input."""
    if device == "cuda":
        virtual.install(1)
    import torch
    import transformers

    torch.set_num_threads(1)
    for hidden, rows, tokens in SIZES:
        sizes = {"hidden_size": hidden, "intermediate_size": 2 * hidden, "num_attention_heads": 4, "vocab_size": 128}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        batch = torch.randint(128, (rows, tokens))
        for _ in range(ROUNDS):
            input()
            started = time.process_time()
            model(batch.to(device), labels=batch.to(device)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(time.process_time() - started, flush=True)


def step(server: "subprocess.Popen[str]") -> float:
    assert server.stdout
    print(file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main() -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        subprocess.Popen([sys.executable, __file__, "cpu"], **pipes) as plain,
        subprocess.Popen([sys.executable, __file__, "cuda"], **pipes) as emulated,
    ):
        for hidden, rows, tokens in SIZES:
            # In turns, so that a busy machine slows both alike.
            pairs = [(step(plain), step(emulated)) for _ in range(ROUNDS)]
            base, cost = (statistics.median(times) * 1000 for times in zip(*pairs, strict=True))
            print(
                f"hidden {hidden}, {rows} x {tokens} tokens: {base:.1f} ms, {cost:.1f} ms virtual, {cost / base:.2f}x"
            )


if __name__ == "__main__":
    serve(sys.argv[1]) if len(sys.argv) > 1 else main()
