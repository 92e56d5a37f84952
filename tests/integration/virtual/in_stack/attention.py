"""CUDA's attention operators and flex attention, against attention written out in float64."""

import torch
import torch._dynamo
import torch.distributed as dist
import torch.nn.functional as F
from runner import raises
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental._attention import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
#: A sum of up to 16 rounded products of size 1 or so. bfloat16 keeps 8 bits, and float32 keeps 24.
TOLERANCES = {torch.float32: {"atol": 1e-5, "rtol": 1e-5}, torch.bfloat16: {"atol": 2**-4, "rtol": 2**-6}}


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "dot_product" in operator.__name__:
            self.names.append(operator.__name__.removeprefix("_scaled_dot_product_").removesuffix(".default"))
        return operator(*args, **(kwargs or {}))


def inputs(dtype=torch.float32, heads=(2, 2), lengths=(16, 16), widths=(8, 8), device="cuda:1"):
    torch.manual_seed(0)
    shapes = [(heads[0], lengths[0], widths[0]), (heads[1], lengths[1], widths[0]), (heads[1], lengths[1], widths[1])]
    return [torch.randn(2, *shape).to(device, dtype).requires_grad_() for shape in shapes]


def plain(query, key, value, bias=0):
    query, key, value = (
        part.double().repeat_interleave(query.size(1) // part.size(1), 1) for part in (query, key, value)
    )
    return (query @ key.mT / query.size(-1) ** 0.5 + bias).softmax(-1) @ value


def causal(query, key, diagonal=0):
    return query.new_full((query.size(2), key.size(2)), -torch.inf).triu(diagonal + 1)


def with_gradients(output, leaves):
    weights = torch.linspace(-1, 1, output.size(-1), device=output.device).to(torch.bfloat16).to(output.dtype)
    return [output, *torch.autograd.grad((output * weights).sum(), leaves)]


def assert_same(actual, expected, leaves):
    expected = with_gradients(expected.to(actual.dtype), leaves)
    torch.testing.assert_close(with_gradients(actual, leaves), expected, **TOLERANCES[actual.dtype])


def check_other_modes_see_the_kernel_that_cuda_would_choose():
    half, mask = torch.bfloat16, torch.ones(16, 16, dtype=torch.bool, device="cuda:1").tril()
    for kernel, parts, options in [
        ("flash", inputs(half), {"is_causal": True}),
        ("flash", inputs(half, heads=(4, 2), widths=(6, 6)), {"enable_gqa": True}),
        ("efficient", inputs(), {"is_causal": True}),
        ("efficient", inputs(half), {"attn_mask": mask}),
        ("efficient", inputs(half, lengths=(4, 16)), {"is_causal": True}),
        ("efficient", inputs(widths=(8, 4)), {"is_causal": True}),
        (None, inputs(widths=(6, 6)), {"attn_mask": mask}),
    ]:
        with Kernels() as seen:
            output = F.scaled_dot_product_attention(*parts, **options)
            assert_same(output, plain(*parts, 0 if "enable_gqa" in options else causal(*parts[:2])), parts)
        assert seen.names == ([f"{kernel}_attention", f"{kernel}_attention_backward"] if kernel else []), options


def check_the_program_can_choose_the_kernel():
    for backend, names in [
        (SDPBackend.EFFICIENT_ATTENTION, ["efficient_attention"]),
        (SDPBackend.MATH, []),
        (SDPBackend.CUDNN_ATTENTION, ["flash_attention"]),
    ]:
        with sdpa_kernel(backend), Kernels() as seen:
            F.scaled_dot_product_attention(*inputs(torch.float16))
        assert seen.names == names


def check_attention_on_the_cpu_is_left_alone():
    with Kernels() as seen:
        F.scaled_dot_product_attention(*inputs(device="cpu"))
    assert seen.names == ["flash_attention_for_cpu"]


def check_a_learned_bias_gets_its_gradient():
    parts, bias = inputs(), torch.randn(2, 1, 16, device="cuda:1", requires_grad=True)
    assert_same(F.scaled_dot_product_attention(*parts, bias), plain(*parts, bias), [*parts, bias])
    with raises(RuntimeError, "same device"):
        F.scaled_dot_product_attention(*parts, bias.cpu())


def check_a_query_that_sees_no_key_gives_zeros():
    mask = torch.ones(16, 16, dtype=torch.bool, device="cuda:1").tril(-1)
    for parts in (inputs(), inputs(widths=(8, 4))):
        results = with_gradients(F.scaled_dot_product_attention(*parts, mask), parts)
        assert not results[0][:, :, 0].any() and all(result.isfinite().all() for result in results)


def check_backward_drops_the_weights_that_forward_dropped():
    query, key, _ = inputs()
    value = torch.eye(16, device="cuda:1").expand(2, 2, 16, 16).clone().requires_grad_()  # the output is the weights
    on_cpu = torch.get_rng_state()
    output = F.scaled_dot_product_attention(query, key, value, dropout_p=0.25)
    after_forward, kept = torch.cuda.get_rng_state(1), output != 0
    assert 0.7 < kept.float().mean() < 0.8
    assert_same(output, (plain(query, key, value.detach()) * kept / 0.75) @ value.double(), [query, key, value])
    assert torch.equal(after_forward, torch.cuda.get_rng_state(1)) and torch.equal(on_cpu, torch.get_rng_state())


def check_the_flash_operator_aligns_its_mask_with_the_last_key():
    parts = inputs(torch.bfloat16, lengths=(4, 16))
    output = aten._scaled_dot_product_flash_attention(*parts, is_causal=True)[0]
    assert_same(output, plain(*parts, causal(*parts[:2], 12)), parts)


def check_attention_with_sharded_heads(rank):
    mesh, parts = init_device_mesh("cuda", (2,)), inputs(device="cuda")
    sharded = [distribute_tensor(part.detach(), mesh, [Shard(1)]).requires_grad_() for part in parts]
    output = F.scaled_dot_product_attention(*sharded, is_causal=True)
    assert output.placements == (Shard(1),)
    output.full_tensor().square().sum().backward()
    expected = torch.autograd.grad(plain(*parts, causal(*parts[:2])).square().sum(), parts)
    torch.testing.assert_close([part.grad.full_tensor() for part in sharded], expected, **TOLERANCES[torch.float32])


def check_context_parallelism_gives_the_gradients_of_the_whole_sequence(rank):
    mesh = init_device_mesh("cuda", (2,))
    for dtype in (torch.float32, torch.bfloat16):
        parts = inputs(dtype, lengths=(128, 128), device="cuda")
        expected = with_gradients(plain(*parts, causal(*parts[:2])).to(dtype), parts)
        *mine, positions = buffers = [*(part.detach().clone() for part in parts), torch.arange(128, device="cuda")]
        with context_parallel(mesh, buffers=buffers, buffer_seq_dims=[2, 2, 2, 0]):
            leaves = [part.detach().clone().requires_grad_() for part in mine]
            actual = with_gradients(F.scaled_dot_product_attention(*leaves, is_causal=True), leaves)
            assert len(positions) == 128 // dist.get_world_size()
            torch.testing.assert_close(actual, [whole[:, :, positions] for whole in expected], **TOLERANCES[dtype])


def check_flex_attention_with_documents_and_a_learned_bias():
    parts = inputs(heads=(4, 2), lengths=(128, 128), widths=(16, 16))
    positions, slopes = torch.arange(128, device="cuda:1"), torch.rand(4, device="cuda:1", requires_grad=True)
    documents = positions // 50
    mask = create_block_mask(
        lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), None, None, 128, 128, "cuda:1"
    )
    output = torch.compile(flex_attention)(
        *parts, lambda score, b, h, q, k: score + slopes[h] * (k - q), mask, enable_gqa=True
    )
    bias = slopes[:, None, None] * (positions - positions[:, None]) + causal(*parts[:2])
    expected = plain(*parts, bias.masked_fill(documents != documents[:, None], -torch.inf))
    assert_same(output, expected, [*parts, slopes])


def check_flex_attention_under_autocast():
    parts = inputs(lengths=(128, 128), widths=(16, 16))
    with torch.autocast("cuda", torch.bfloat16):
        output = flex_attention(*parts)
    assert output.device == parts[0].device
    assert_same(output.bfloat16(), plain(*parts), parts)


def check_flex_attention_finds_a_captured_tensor_on_the_cpu():
    bias = torch.ones(128, 128)
    with raises(RuntimeError, "same device"):
        flex_attention(*inputs(lengths=(128, 128), widths=(16, 16)), lambda score, b, h, q, k: score + bias[q, k])


def check_backward_through_an_output_without_a_gradient():
    class Unused(torch.autograd.Function):
        @staticmethod
        def forward(context, values):
            return values.clone()

        @staticmethod
        def backward(context, gradient):
            return None

    query, key, value = (torch.randn(1, 2, 4, 8, device="cuda", requires_grad=True) for _ in range(3))
    (Unused.apply(F.scaled_dot_product_attention(query, key, value)).sum() + query.sum()).backward()
    assert torch.equal(query.grad, torch.ones_like(query))
    assert key.grad is None
