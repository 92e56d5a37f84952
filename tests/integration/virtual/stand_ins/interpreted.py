"""Triton's kernels in its interpreter, Liger's among them, against torch's own operators."""

import importlib.util
import itertools
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from liger_kernel import ops
from liger_kernel import transformers as liger
from runner import raises
from transformers import LlamaConfig, LlamaForCausalLM
from triton.language.extra import libdevice

from samestep import virtual
from samestep.records import changes
from samestep.virtual.stand_ins import liger_losses, triton_interpreter

GPU = "cuda:0"


@triton.autotune([triton.Config({"BLOCK": 4}), triton.Config({"BLOCK": 8})], key=["size"])
@triton.jit
def multiply_and_add(first, second, results, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    a, b = tl.load(first + places, places < size, other=0), tl.load(second + places, places < size)
    tl.store(results + places, tl.abs(a * b - a), places < size)


@triton.jit
def reduce_product(first, second, total, largest, factor):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    product = tl.dot(tl.load(first + places), tl.load(second + places)) * factor.to(tl.float32)
    tl.store(largest, libdevice.tanh(tl.max(product)))
    tl.atomic_add(total + tl.arange(0, 2) * 0, tl.full((2,), 1.5, tl.float32).to(tl.bfloat16))


@triton.jit
def unusual(values):
    tl.store(values, libdevice.cyl_bessel_i0(tl.load(values)))


def check_arithmetic_rounds_as_torch_s():
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        a, b, results = torch.randn(3, 30, device=GPU).to(dtype)
        multiply_and_add[lambda given: (triton.cdiv(given["size"], given["BLOCK"]),)](a, b, results, 30)
        assert torch.equal(results, (a * b - a).abs())
    assert any("Triton's interpreter" in sentence for sentence in changes.noted)


def check_products_reductions_and_atomics_of_bfloat16():
    a, b = torch.randn(2, 16, 16, device=GPU).bfloat16()
    total, largest = torch.ones(1, device=GPU).bfloat16(), torch.zeros(1, device=GPU)
    reduce_product[(3,)](a, b, total, largest, 0.05)
    torch.testing.assert_close(largest[0], (a.float() @ b.float() * 0.05).max().tanh())
    assert total == 1 + 3 * 2 * 1.5


def check_a_cpu_pointer_is_a_finding_and_a_gap_of_the_interpreter_a_refusal():
    with raises(ValueError, "cannot be accessed from Triton (cpu tensor?)") as caught:
        unusual[(1,)](torch.ones(1))
    assert virtual.finding_for(caught[0]).message == "the Triton kernel unusual got values on the CPU"
    assert virtual.finding_for(caught[0]).source == "unusual[(1,)](torch.ones(1))"
    with raises(NotImplementedError, "unusual, on which Triton's interpreter fails"):
        unusual[(1,)](torch.ones(1, device=GPU))
    assert importlib.util.find_spec("triton") is None


def check_a_model_with_liger_s_layers_has_the_loss_and_the_gradients_of_one_without():
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    prompt, results = torch.randint(50, (2, 5), device=GPU), {}
    for has_liger, dtype in itertools.product((False, True), (torch.float32, torch.bfloat16)):
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(num_attention_heads=4, num_key_value_heads=2, **sizes)).to(GPU, dtype)
        if has_liger:
            liger._apply_liger_kernel_to_instance(model=model)
        output = model(prompt, labels=prompt)
        assert (output.logits is None) == has_liger
        results[has_liger, dtype] = [output.loss, *torch.autograd.grad(output.loss, list(model.parameters()))]
    # bfloat16 keeps 8 bits, and a gradient has passed through a dozen roundings.
    for dtype, bound in ((torch.float32, 1e-5), (torch.bfloat16, 2**-5)):
        for actual, expected in zip(results[True, dtype], results[False, torch.float32], strict=True):
            assert (actual.float() - expected).norm() < bound * expected.norm()


def check_each_plain_kernel_equals_liger_s_own_in_the_interpreter():
    def compare(call, *leaves):
        results = []
        for is_plain in (True, False):
            changes.noted.clear()
            with mock.patch.dict(triton_interpreter.plain_kernels, clear=not is_plain):
                # Liger overwrites its inputs and their gradients.
                outputs = call(is_plain, *(leaf.clone() for leaf in leaves))
            outputs = [each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if each is not None]
            total = sum(each.sin().sum() for each in outputs if each.requires_grad)
            results.append([outputs, torch.autograd.grad(total, leaves)])
            assert any("plain torch" in sentence for sentence in changes.noted) == is_plain
        torch.testing.assert_close(*results)

    def applying(function, *options):
        own = torch.autograd.Function.apply.__func__
        return lambda is_plain, *tensors: (
            function.apply(*tensors, *options) if is_plain else own(function, *tensors, *options)
        )

    a, b, weight = (torch.randn(shape, device=GPU, requires_grad=True) for shape in ((2, 2, 3, 8), (2, 2, 3, 8), (8,)))
    angles = torch.rand(2, 3, 4, device=GPU).repeat(1, 1, 2)
    compare(applying(ops.LigerRMSNormFunction, 1e-3), a, weight)
    compare(applying(ops.LigerRMSNormFunction, 1e-3, 1.0, "gemma", False), a, weight)
    compare(applying(ops.LigerRopeFunction, angles.cos(), angles.sin()), a, b)
    compare(applying(ops.LigerSiLUMulFunction), a, b)
    compare(applying(ops.LigerGELUMulFunction), a, b)

    logits, target = torch.randn(4, 6, device=GPU, requires_grad=True), torch.tensor([1, -100, 5, 0], device=GPU)
    metrics = dict.fromkeys(("return_z_loss", "return_token_accuracy", "return_predicted_tokens"), True)
    for options in ({}, {"reduction": "none"}, {"softcap": 2.0, "lse_square_scale": 0.1, "label_smoothing": 0.2}):
        loss = liger.LigerCrossEntropyLoss(**metrics, **options)
        compare(lambda _, values: tuple(vars(loss(values, target)).values()), logits)  # noqa: B023 - it is called at once


def check_the_losses_for_stacks_without_liger_equal_liger_s():
    hidden, weight = (torch.randn(size, 8, device=GPU, requires_grad=True) for size in (4, 6))
    target, by_class = torch.tensor([1, -100, 5, 0], device=GPU), torch.rand(6, device=GPU)
    for classes, options in (
        (None, {}),
        (None, {"softcap": 2.0, "lse_square_scale": 0.1, "reduction": "sum"}),
        (by_class, {"label_smoothing": 0.2, "lse_square_scale": 0.1}),
    ):
        results = []
        for module in (liger_losses, liger):
            fused = module.LigerFusedLinearCrossEntropyLoss(classes, **options)(weight, hidden, target)
            plain = module.LigerCrossEntropyLoss(classes, **options)(F.linear(hidden, weight), target)
            results.append([[loss, torch.autograd.grad(loss, [hidden, weight])] for loss in (fused, plain)])
        torch.testing.assert_close(*results)


def check_a_kernel_runs_on_the_current_gpu_whatever_its_pointers_are():
    parts = [torch.ones(4, device="cuda:1") for _ in range(3)]
    with raises(RuntimeError, "ran on cuda:0, and got first on cuda:1"):
        multiply_and_add[(1,)](*parts, 4)
    with torch.cuda.device(1):
        multiply_and_add[(1,)](*parts, 4)
    assert not parts[2].any()
    # This release of Liger selects the input's GPU for its RMS norm, and not for its layer norm.
    assert liger.LigerRMSNorm(4).to("cuda:1")(parts[0][None]).device == parts[0].device
    with raises(RuntimeError, "ran on cuda:0"):
        liger.LigerLayerNorm(4).to("cuda:1")(parts[0][None])
