"""Evaluates sequences of operations, one JSON line each, on a device: `interpreter.py cpu|cuda:N`."""

import json
import sys

from samestep import virtual

DEVICE = sys.argv[1]
if DEVICE != "cpu":
    virtual.install(2)

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402


def put(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


def evaluate(steps):
    values = torch.linspace(-2, 2, 32).sin().view(2, 4, 4)
    leaves = [matrix.to(DEVICE, copy=True).requires_grad_() for matrix in values]
    host_scalar = torch.tensor(0.5, requires_grad=True)
    names = {
        "torch": torch,
        "F": F,
        "put": put,
        "D": DEVICE,
        "s": host_scalar,
        "host_index": torch.tensor([3, 1, 0, 2]),
    }
    pool = list(leaves)
    for expression, first, second in steps:
        pool.append(eval(expression, {**names, "a": pool[first % len(pool)], "b": pool[second % len(pool)]}))
    sum(tensor.sum() for tensor in (*pool, host_scalar)).backward()
    gradients = [leaf.grad for leaf in leaves]
    return {
        "values": [repr(tensor.tolist()) for tensor in pool],  # as text, so that NaN equals NaN
        "gradients": [repr(each.tolist()) for each in gradients],
        "devices": sorted({str(tensor.device) for tensor in (*pool, *gradients)}),
        "scalar_gradient": host_scalar.grad.item(),
        "scalar_gradient_device": str(host_scalar.grad.device),
    }


for line in sys.stdin:
    try:
        answer = evaluate(json.loads(line))
    except Exception as error:
        answer = {"error": repr(error), "is_finding": virtual.finding_for(error) is not None}
    print(json.dumps(answer), flush=True)
