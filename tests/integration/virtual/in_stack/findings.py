"""What a broken rule reports."""

import importlib
import json
from pathlib import Path

import torch
from runner import raises
from torch import nn

from samestep import virtual
from samestep.virtual.core import violations
from samestep.worker.failures import describe_failure


def line(start):
    lines = Path(__file__).read_text().splitlines()
    return next(f"{__file__}:{number}" for number, text in enumerate(lines, 1) if text.strip().startswith(start))


def check_operation_line_and_origins():
    count = torch.tensor(4).to("cuda:0")
    loss = torch.ones((), device="cuda:1")
    with raises(RuntimeError, "found at least two devices, cuda:1 and cuda:0!") as caught:
        loss / count
    finding = virtual.finding_for(caught[0])
    assert type(caught[0]) is RuntimeError
    assert (finding.check, finding.kind) == ("placement", "div")
    assert (finding.location, finding.source) == (line("loss / count"), "loss / count")
    assert finding.details == (("cuda:1", f"made at {line('loss =')}"), ("cuda:0", f"moved at {line('count =')}"))


def check_a_parameter_is_named_as_its_outermost_owner_knows_it():
    class Trainer:
        def __init__(self):
            self.model, self.ref_model = (
                nn.Sequential(nn.Linear(2, 2)).cuda(),
                nn.Sequential(nn.Linear(2, 2, bias=False)),
            )

        def step(self):
            return [self.score(model) for model in (self.model, self.ref_model)]

        def score(self, model):
            return model(torch.ones(1, 2).cuda())

    with raises(RuntimeError, "same device") as caught:
        Trainer().step()
    assert virtual.finding_for(caught[0]).message == "mm got tensors on cuda:0 and cpu; ref_model.0.weight is on cpu"


def check_a_composite_is_named_rather_than_its_part():
    with raises(RuntimeError, "index_select") as caught:
        nn.Embedding(2, 2)(torch.zeros(1, dtype=torch.long).cuda())
    assert virtual.finding_for(caught[0]).kind == "embedding"


def check_a_finding_survives_being_wrapped():
    with raises(ValueError, "bad batch") as caught:
        try:
            torch.ones(2).cuda() + torch.ones(2)
        except RuntimeError as error:
            raise ValueError("bad batch") from error
    assert virtual.finding_for(caught[0]).kind == "add"
    assert virtual.finding_for(ValueError("bad batch")) is None


def check_a_finding_survives_backward():
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.register_hook(lambda gradient: gradient * torch.ones(2))
    with raises(RuntimeError, "same device") as caught:
        weight.sum().backward()
    assert virtual.finding_for(caught[0]).location == line("weight.register_hook")


def check_a_custom_function_must_return_gradients_to_their_device():
    class Offload(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor.cpu()

        @staticmethod
        def backward(context, gradient):
            return gradient

    with raises(RuntimeError, "OffloadBackward returned an invalid gradient at index 0 - expected device cuda:0"):
        Offload.apply(torch.ones(2, device="cuda", requires_grad=True)).sum().backward()
    scalar = torch.ones((), device="cuda", requires_grad=True)
    Offload.apply(scalar).backward()
    assert scalar.grad.is_cuda


def check_keep_going_lists_each_line_once():
    virtual.install(2, keep_going=True)
    on_gpu, on_cpu = torch.ones(2, 2, device="cuda", requires_grad=True), torch.ones(2, 2, requires_grad=True)
    for _ in range(3):
        total = on_gpu + on_cpu
        total = torch.stack([total, on_cpu]).sum()
    total.backward()
    assert (total.item(), total.is_cuda, on_cpu.grad.is_cpu) == (12, True, True)
    assert [finding.kind for finding in virtual.recorded_findings()] == ["add", "stack"]


def check_cudas_error_alone_gives_the_same_signature_and_line():
    compared = 0
    for name in ("recorded", "unrecorded"):
        document = json.loads((Path(__file__).parents[4] / f"conformance/{name}.json").read_text())
        virtual.set_device_count(document["meta"]["device_count"])
        for case in (case for case in document["cases"] if case["outcome"] == "error"):
            exec(document["meta"]["prelude"], names := {})
            with raises(Exception, "") as caught:
                eval(case["expr"], names)
            if known := virtual.finding_for(caught[0]):
                del caught[0].samestep_finding
                caught[0].__context__ = None
                violations._recently_raised.clear()
                bare = describe_failure(caught[0])
                assert (bare.signature, bare.location) == (known.signature, known.location), (case["name"], bare, known)
                compared += 1
    assert compared > 120


def check_an_operator_in_python_follows_the_rules_of_its_parts():
    importlib.import_module("torch.distributed.fsdp")  # it defines the operator

    copy_in, gathered = torch.ops.fsdp.all_gather_copy_in.default, torch.zeros(4, device="cuda:1")
    if "all_gather_output" in str(copy_in._schema):
        own, _ = copy_in([torch.ones(2)], gathered, [2], 2, 1)
        assert gathered.tolist() == [0, 0, 1, 1]
    else:  # an older torch makes the output itself
        own, _ = copy_in([torch.ones(2)], [2], 2, 2, 1, torch.float32, gathered.device)
    assert (own.device, own.tolist()) == (gathered.device, [1, 1])
