"""Higher-order operators, fake tensors and other dispatch modes."""

import functools

import torch
import torch._dynamo
import torch.nn.functional as F
from runner import raises
from torch import nn
from torch._higher_order_ops.while_loop import while_loop
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)

    def forward(self, rows):
        rows = self.project(rows) + torch.arange(8, device=rows.device) * torch.tensor(0.5, device=rows.device)
        return F.scaled_dot_product_attention(rows, rows, rows).to(rows.device).to("cuda:2")


def rows():
    return torch.linspace(-1, 1, 32, device="cuda:1").view(1, 1, 4, 8)


def check_dtensor_draws_differ_between_shards_and_agree_between_replicas(rank):
    mesh = init_device_mesh("cuda", (2,))
    torch.manual_seed(0)
    on_cpu = torch.get_rng_state()
    for draw in (torch.rand_like, nn.init.uniform_, nn.init.trunc_normal_, F.dropout):
        for placement in (Shard(0), Replicate()):
            mine = draw(distribute_tensor(torch.ones(4, 32, device="cuda"), mesh, [placement])).to_local()
            both = [torch.empty_like(mine), torch.empty_like(mine)]
            torch.distributed.all_gather(both, mine)
            assert torch.equal(*both) == placement.is_replicate(), (draw, placement)
    assert torch.equal(on_cpu, torch.get_rng_state())


def check_a_saved_random_state_is_that_of_the_gpu():
    ones = torch.ones(8, device="cuda")
    state, first = run_and_save_rng_state(aten.rand_like.default, ones)
    again = run_with_rng_state(state, aten.rand_like.default, ones)
    assert again.is_cuda and torch.equal(first, again) and not torch.equal(first, torch.rand_like(ones))


def check_control_flow_keeps_devices_rules_and_captured_gradients():
    values, weight = rows(), torch.tensor(3.0, device="cuda:1", requires_grad=True)
    chosen = torch.cond(values.sum() < 1, lambda x: x * weight, lambda x: x - weight, (values.abs(),))
    chosen.sum().backward()
    torch.testing.assert_close(weight.grad, values.abs().sum())
    _, doubled = while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, 2 * x), (torch.tensor(0), values))
    torch.testing.assert_close(doubled, 8 * values)
    with raises(RuntimeError, "same device"):
        torch.cond(values.sum() < 1, lambda x: x + torch.ones(8), lambda x: x.clone(), (values,))


def check_other_modes_see_the_gpu_that_was_asked_for():
    asked = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            asked.extend([kwargs["device"]] if kwargs and "device" in kwargs else [])
            return operator(*args, **(kwargs or {}))

    with Listener():
        made = torch.zeros(2, device="cuda:1")
        results = [made, made.to(2), torch.ones_like(made, device=3), made.cpu()]
    assert [str(result.device) for result in results] == ["cuda:1", "cuda:2", "cuda:3", "cpu"]
    assert [str(device) for device in asked[:3]] == ["cuda:1", "cuda:2", "cuda:3"] and asked[3].type == "cpu"


def check_flops_are_counted_for_attention():
    with FlopCounterMode(display=False) as counter:
        F.scaled_dot_product_attention(rows(), rows(), rows())
    assert counter.get_total_flops() == 2 * (2 * 4 * 4 * 8)


def check_selective_checkpointing_saves_attention():
    model, saved = Block().cuda(1), [aten._scaled_dot_product_efficient_attention.default]
    expected = torch.autograd.grad(model(rows()).sum(), model.project.weight)
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    output = checkpoint(model, rows(), use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), model.project.weight), expected)


def check_fake_tensors_train_on_their_gpus_and_take_no_memory():
    with FakeTensorMode():
        with torch.device("cuda:1"):
            model = Block()
        with torch.autocast("cuda", torch.bfloat16):
            output = model(rows())
        output.sum().backward()
        torch.optim.AdamW(model.parameters()).step()
        assert (str(output.device), output.dtype, output.is_cuda) == ("cuda:2", torch.bfloat16, True)
        assert (str(model.project.weight.grad.device), str(output.cpu().device)) == ("cuda:1", "cpu")
        assert output.to(output.device) is output
        with raises(RuntimeError, "cuda:1"):
            output + rows()
    assert torch.cuda.max_memory_allocated(1) == 0


def check_an_exported_program_names_and_keeps_its_devices():
    model = Block().cuda(1)
    length = {"rows": {2: torch.export.Dim("length", min=2, max=64)}}
    program = torch.export.export(model, (rows(),), dynamic_shapes=length, strict=False)
    longer = rows().repeat(1, 1, 2, 1).requires_grad_()
    for graph in (program.run_decompositions(), program):
        code = graph.graph_module.code
        assert "type='cuda', index=2" in code and "type='cpu', index" not in code, code
        output = graph.module()(longer)
        torch.testing.assert_close(output, model(longer))
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), longer) for each in (output, model(longer))))


def check_a_traced_graph_keeps_its_devices():
    def shifted(values):
        return (values + torch.ones(8, device=values.device)).cuda(2), values.cpu()

    for mode in ("fake", "symbolic", "real"):
        torch.testing.assert_close(make_fx(shifted, tracing_mode=mode)(rows())(rows()), shifted(rows()))


def check_the_body_of_a_custom_operator_runs_on_its_gpu():
    def shift(values: torch.Tensor, where: str) -> torch.Tensor:
        doubled = values * 2
        assert doubled.device == values.device
        return doubled + torch.ones(2, device=where)

    def clear(values: torch.Tensor) -> None:
        assert (values + 1).is_cuda
        values.zero_()

    for name, kinds in (("anywhere", None), ("only_cuda", "cuda")):
        shifted = torch.library.custom_op(f"own::shift_{name}", shift, mutates_args=(), device_types=kinds)
        shifted.register_autograd(lambda context, gradient: (gradient * 2, None))
        values = torch.ones(2, device="cuda:1", requires_grad=True)
        result = shifted(values, "cuda:1")
        result.sum().backward()
        assert (result.tolist(), str(result.device), values.grad.tolist()) == ([3, 3], "cuda:1", [2, 2])
        with raises(RuntimeError, "found at least two devices, cuda:1 and cuda:0"):
            shifted(values, "cuda:0")
        torch.library.custom_op(f"own::clear_{name}", clear, mutates_args=["values"], device_types=kinds)(values.grad)
        assert not values.grad.any()
    with raises(NotImplementedError, "'CPU' backend"):
        shifted(torch.ones(2), "cpu")
