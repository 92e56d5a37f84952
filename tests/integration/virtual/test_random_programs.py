"""Any sequence of operations on one virtual device gives the values and gradients of plain CPU, and no finding."""

import contextlib
import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from samestep.launch.environment import worker_environment

#: Each makes a 4x4 matrix from two such, `a` and `b`. `s` is a 0-dim tensor on the CPU, and `D` the device.
OPERATIONS = [
    "a + b",
    "a * s",
    "s - a",
    "a / (b.abs() + 1)",
    "a.tanh() @ b.tanh()",
    "a.t()",
    "a.flip(0).roll(1, 1)",
    "a.clone().add_(b, alpha=2).clamp_(-3, 3)",
    "a.softmax(-1)",
    "a.cumsum(0)",
    "a.sort(1).values",
    "a.max(0, keepdim=True).values.expand(4, 4)",
    "a.bfloat16().float()",
    "a.to('cpu', copy=True).to(D, copy=True)",  # copies on the CPU too, so that gradients add up in one order
    "a.detach() * b",
    "a[host_index]",
    "a[[1, 1, 0, 2]][:, b.argsort(1)[0]]",
    "a.gather(1, b.argsort(1))",
    "a.scatter_add(0, b.argsort(0), b)",
    "a.masked_fill(b > 0, s)",
    "a.unbind()[1].repeat(4, 1)",
    "put(a, b > 0, 0.25)",
    "put(a, host_index > 1, -1.0)",
    "put(a, 2, b[0].to('cpu', copy=True))",
    "put(a, host_index, b)",
    "torch.where(a > b, a, s)",
    "torch.where(a > 0, 1.0, -1.0) * b",
    "torch.maximum(a, s)",
    "torch.lerp(a, b, s)",
    "torch.cat([a, b], 1)[:, ::2]",
    "torch.stack([a, b]).mean(0)",
    "torch.einsum('ij,kj->ik', a.sin(), b.cos())",
    "torch.eye(4, device=a.device) + a.new_ones(4) * torch.tensor([1, 2, 3, 4], device=D)",
    "torch.full_like(a, 2).tril() * b",
    "torch.diag(a.diagonal())",
    "torch.vmap(lambda row: row * b[0])(a)",
    "torch._foreach_mul([a, b], 2)[1]",
    "torch.nn.utils.rnn.pad_sequence([a[0], a[1, :2], b[0, :3], b[1, :1]])",
    "F.pad(a[1:], (0, 0, 0, 1))",
    "F.one_hot(a.argmax(1), 4) * b",
    "F.embedding(a.argmin(1), b)",
    "F.layer_norm(a, (4,), b[0], b[1])",
    "F.gelu(F.linear(a.tanh(), b.tanh()))",
    "F.conv1d(a[None], b.tanh()[..., None])[0]",
    "F.cross_entropy(a, b.argmax(1), label_smoothing=0.1) + a",
    "F.scaled_dot_product_attention(a[None], b[None], b[None], is_causal=True)[0]",
]
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 15), st.integers(0, 15)), min_size=1, max_size=12
)


@pytest.fixture(scope="module")
def evaluate(default_stack):
    """Asks one interpreter that has virtual devices, or one that has never heard of them."""
    with contextlib.ExitStack() as stack:
        interpreters = {
            device: stack.enter_context(
                subprocess.Popen(
                    [default_stack.python, Path(__file__).parent / "in_stack/interpreter.py", device],
                    env=worker_environment(default_stack, "virtual"),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for device in ("cpu", "cuda:1")
        }

        def ask(device, program):
            print(json.dumps(program), file=interpreters[device].stdin, flush=True)
            return json.loads(interpreters[device].stdout.readline())

        yield ask


@seed(0)
@settings(max_examples=300, deadline=None, database=None)
@given(program=PROGRAMS)
def test_a_virtual_device_computes_what_the_cpu_does(evaluate, program):
    expected = evaluate("cpu", program)
    assert "error" not in expected
    # All else is equal to the bit. Under any dispatch mode, torch adds up the 16 terms of a fill value's gradient in
    # another order, which moves the last bits of a float32.
    scalar_gradient = pytest.approx(expected["scalar_gradient"], rel=1e-5, abs=1e-5, nan_ok=True)
    assert evaluate("cuda:1", program) == {**expected, "devices": ["cuda:1"], "scalar_gradient": scalar_gradient}


def test_a_misplaced_tensor_would_be_noticed(evaluate):
    program = [("a + b.cpu()", 0, 1)]
    assert "error" not in evaluate("cpu", program)
    assert evaluate("cuda:1", program)["is_finding"]
