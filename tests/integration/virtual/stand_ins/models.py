"""Stand-ins as transformers, DeepSpeed and bitsandbytes reach them, against torch's own layers and optimizers."""

import bitsandbytes
import deepspeed
import kernels
import torch
import transformers
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from runner import raises
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from samestep import virtual
from samestep.records import changes

GPU = "cuda:1"
ROWS = [[3, 4, 5], [6, 7, 8, 9]]


def load(**options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained("model")
    return AutoModelForCausalLM.from_pretrained("model", dtype=torch.float16, **options).to(GPU)


def was_noted(words):
    return any(words in sentence for sentence in changes.noted)


def check_packed_and_padded_rows_get_the_logits_of_each_row_alone():
    eager = load(attn_implementation="eager")
    expected = torch.cat([eager(torch.tensor([row], device=GPU)).logits[0] for row in ROWS])
    packed = torch.tensor([[*ROWS[0], *ROWS[1]], [0, 1, 2, 0, 1, 2, 3]], device=GPU)
    padded = torch.tensor([[*ROWS[0], 0], ROWS[1]], device=GPU)
    for name in ("flash_attention_2", "kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3"):
        changes.noted.clear()
        model = load(attn_implementation=name)
        logits = [model(packed[:1], position_ids=packed[1:]).logits[0], model(padded, padded > 0).logits[padded > 0]]
        torch.testing.assert_close(logits, [expected] * 2, atol=0.02, rtol=0)  # fp16, and logits of up to 4
        assert was_noted("Flash attention")
    assert torch.equal(*(each.generate(padded[1:], max_new_tokens=3) for each in (model, eager)))


def check_hub_kernels_are_not_downloaded():
    prompt = torch.tensor(ROWS[:1], device=GPU)
    assert torch.equal(load(use_kernels=True)(prompt).logits, load(use_kernels=False)(prompt).logits)
    assert was_noted("in place of kernels from the hub")
    assert not kernels.has_kernel("someone/activation", version=1)
    with raises(FileNotFoundError, "The hub kernel someone/activation cannot run"):
        kernels.get_kernel("someone/activation", version=1)


def check_liger_without_its_package():
    from liger_kernel.chunked_loss import LigerFusedLinearDPOLoss
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, _apply_liger_kernel_to_instance

    assert transformers.utils.is_liger_kernel_available()
    model, prompt = load(), torch.tensor(ROWS[:1], device=GPU)
    expected = model(prompt, labels=prompt).loss
    _apply_liger_kernel_to_instance(model=model)
    assert model(prompt, labels=prompt, skip_logits=True).loss == expected and was_noted("Liger")
    with raises(NotImplementedError, "Token scaling"):
        model(prompt, labels=prompt, use_token_scaling=True)
    with raises(NotImplementedError, "Add --with liger-kernel"):
        LigerFusedLinearDPOLoss()

    weight, hidden = torch.randn(5, 4, device=GPU), torch.randn(3, 4, device=GPU)
    loss = LigerFusedLinearCrossEntropyLoss(lse_square_scale=0.1, softcap=2.0)
    logits = 2 * (hidden @ weight.T / 2).tanh()
    sums = logits.exp().sum(1).log()
    expected = (sums[0] - logits[0, 4] + sums[2] - logits[2, 1] + 0.1 * (sums[0] ** 2 + sums[2] ** 2)) / 2
    torch.testing.assert_close(loss(weight, hidden, torch.tensor([4, -100, 1], device=GPU)), expected)
    assert loss(weight, hidden, torch.full((3,), -100, device=GPU)) == 0


def trained(make, device, size=12, dtype=torch.float32, steps=3):
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(size).to(device, dtype))
    optimizer = make([weight])
    for _ in range(steps):
        weight.grad = torch.randn(size).to(device, dtype)
        optimizer.step()
    return weight.detach().cpu()


def check_deepspeed_s_adam_and_adagrad_step_as_torch_s():
    common = {"lr": 0.1, "weight_decay": 0.3, "eps": 1e-3}
    adam = {**common, "betas": (0.8, 0.9)}
    for make, device, reference, options in (
        (lambda weights: FusedAdam(weights, **adam), GPU, torch.optim.AdamW, adam),
        (lambda weights: FusedAdam(weights, adam_w_mode=False, **adam), GPU, torch.optim.Adam, adam),
        (lambda weights: DeepSpeedCPUAdam(weights, **adam), "cpu", torch.optim.AdamW, adam),
        (lambda weights: DeepSpeedCPUAdam(weights, adamw_mode=False, **adam), "cpu", torch.optim.Adam, adam),
        (lambda weights: DeepSpeedCPUAdagrad(weights, **common), "cpu", torch.optim.Adagrad, common),
    ):
        expected = trained(lambda weights: reference(weights, **options), "cpu")  # noqa: B023 - it is called at once
        torch.testing.assert_close(trained(make, device), expected)
    assert all(was_noted(f"DeepSpeed's {name} ") for name in ("fused_adam", "cpu_adam", "cpu_adagrad"))
    # In 16 bits, the kernel computes in fp32 and rounds once.
    narrow = trained(lambda weights: FusedAdam(weights, **adam), GPU, dtype=torch.bfloat16, steps=1)
    wide = trained(lambda weights: torch.optim.AdamW(weights, **adam), "cpu", steps=1)
    torch.testing.assert_close(narrow, wide.bfloat16())


def check_deepspeed_s_cpu_adam_scales_the_gradient_and_writes_a_16_bit_copy():
    options = {"lr": 0.1, "eps": 0.5, "weight_decay": 0.3}  # with a small epsilon, Adam would hide the scale
    for copies in (False, True):
        weight, gradient, copy = torch.nn.Parameter(torch.randn(12)), torch.randn(12), torch.zeros(12).bfloat16()
        expected = torch.nn.Parameter(weight.detach().clone())
        weight.grad, expected.grad = gradient.clone(), gradient / 4
        pieces = (5, lambda _, start, count, copy=copy: copy[start : start + count], lambda *args: None)
        DeepSpeedCPUAdam([weight], **options).step(grad_scale=0.25, bf16_copy=pieces if copies else None)
        torch.optim.AdamW([expected], **options).step()
        torch.testing.assert_close(weight, expected)
        assert torch.equal(weight.grad, gradient)
    assert torch.equal(copy, weight.bfloat16())


def check_deepspeed_s_lion_steps_as_that_of_bitsandbytes():
    options = {"lr": 0.1, "betas": (0.5, 0.9), "weight_decay": 0.3}
    expected = trained(lambda weights: bitsandbytes.optim.Lion(weights, **options), "cpu")
    torch.testing.assert_close(trained(lambda weights: FusedLion(weights, **options), GPU), expected)
    torch.testing.assert_close(trained(lambda weights: DeepSpeedCPULion(weights, **options), "cpu"), expected)


def check_deepspeed_s_lamb_moves_a_weight_by_the_rate_times_its_norm():
    start = trained(torch.optim.SGD, "cpu", steps=0)
    direction = trained(torch.optim.SGD, "cpu", steps=1).sub(start).sign() / len(start) ** 0.5
    moved = trained(lambda weights: FusedLamb(weights, lr=0.1, bias_correction=False), GPU, steps=1)
    torch.testing.assert_close(moved, start + 0.1 * start.norm() * direction)


def check_deepspeed_s_lamb_takes_the_direction_of_adam_and_bounds_its_trust():
    adam = {"betas": (0.8, 0.9), "eps": 1e-12}
    for most in (10.0, 0.5):
        weight, probe = (torch.nn.Parameter(torch.randn(12, device=GPU)) for _ in range(2))
        lamb = FusedLamb([weight], lr=0.1, weight_decay=0.3, max_coeff=most, **adam)
        reference = torch.optim.Adam([probe], **adam)
        for step in (1, 2, 3):
            weight.grad = probe.grad = torch.randn(12, device=GPU)
            reference.step()
            start, state = weight.detach().clone(), reference.state[probe]
            direction = state["exp_avg"] / state["exp_avg_sq"].sqrt() + 0.3 * start
            trust = (start.norm() / direction.norm()).clamp(max=most)
            lamb.step()
            torch.testing.assert_close(
                weight, start - 0.1 * (1 - 0.9**step) ** 0.5 / (1 - 0.8**step) * trust * direction
            )


def check_deepspeed_s_rules_and_refusals():
    with raises(RuntimeError, "multi_tensor_adam needs its tensors on one GPU") as caught:
        trained(FusedAdam, "cpu")
    assert virtual.finding_for(caught[0]).check == "placement"
    with raises(NotImplementedError, "DeepSpeed's CUDA extension quantizer cannot run"):
        deepspeed.ops.op_builder.QuantizerBuilder().load()


def check_paged_optimizers_step_as_plain_ones_and_keep_their_state_off_the_gpu():
    optimizers, size = bitsandbytes.optim, 100_000  # smaller tensors are not paged
    paged = trained(lambda weights: optimizers.PagedAdamW32bit(weights, lr=0.1), GPU, size)
    torch.testing.assert_close(paged, trained(lambda weights: torch.optim.AdamW(weights, lr=0.1), "cpu", size))
    assert torch.equal(trained(optimizers.PagedAdamW8bit, GPU, size), trained(optimizers.AdamW8bit, GPU, size))
    assert was_noted("paged optimizer")

    weight = torch.ones(size, device="cuda:2", requires_grad=True)
    weight.grad, optimizer = torch.ones_like(weight), optimizers.PagedAdamW32bit([weight])
    before = torch.cuda.memory_allocated(2)
    optimizer.step()
    assert optimizer.state[weight]["state1"].is_cpu and optimizer.state[weight]["state1"].all()
    assert torch.cuda.memory_allocated(2) == before
