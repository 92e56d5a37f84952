"""Flash attention, against attention written out one query at a time in float64."""

import importlib.metadata
import itertools

import flash_attn
import torch
from flash_attn import flash_attn_func, flash_attn_interface, flash_attn_varlen_func
from flash_attn.bert_padding import pad_input, unpad_input
from flash_attn.layers.rotary import apply_rotary_emb
from runner import raises
from torch.utils.checkpoint import checkpoint

from samestep import virtual
from samestep.records import changes
from samestep.virtual.stand_ins import flash_kernel, flash_packages

GPU = "cuda:1"
#: Sums of about ten rounded products of size 1. bfloat16 keeps 8 bits, and float32 keeps 24.
TOLERANCES = {torch.bfloat16: {"atol": 2**-4, "rtol": 2**-6}, torch.float32: {"atol": 1e-5, "rtol": 1e-5}}


def inputs(*query_shape, keys=None, dtype=torch.bfloat16):
    """Four heads of queries, and two of keys and values."""
    torch.manual_seed(0)
    key_shape = (*query_shape[:-1], keys or query_shape[-1])
    shapes = [(*query_shape, 4, 8), (*key_shape, 2, 8), (*key_shape, 2, 8)]
    return [torch.randn(shape).to(GPU, dtype).requires_grad_() for shape in shapes]


def starts(*places):
    return torch.tensor(places, dtype=torch.int32, device=GPU)


def one_row(
    q, k, v, causal=False, window_size=(-1, -1), softcap=0, softmax_scale=8**-0.5, alibi_slopes=None, s_aux=None
):
    q, k, v = q.double(), k.double().repeat_interleave(2, 1), v.double().repeat_interleave(2, 1)
    (left, right), outputs = window_size, []
    for place, query in enumerate(q, start=len(k) - len(q)):
        seen = [j for j in range(len(k)) if not (causal and j > place) and not 0 <= left < place - j]
        seen = [j for j in seen if not 0 <= right < j - place]
        scores = (k[seen] * query).sum(-1) * softmax_scale
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        if alibi_slopes is not None:
            scores = scores - alibi_slopes * scores.new_tensor([abs(place - j) for j in seen])[:, None]
        weights = scores.softmax(0) if s_aux is None else torch.cat([scores, s_aux.double()[None]]).softmax(0)[:-1]
        outputs.append((weights[..., None] * v[seen]).sum(0))
    return torch.stack(outputs)


def assert_same_with_gradients(actual, expected, leaves):
    weights = torch.linspace(-1, 1, actual.numel(), device=GPU).view(actual.shape).bfloat16()
    results = [[each, *torch.autograd.grad((each * weights).sum(), leaves)] for each in (actual, expected)]
    assert {(str(each.device), each.dtype) for each in results[0]} == {(GPU, actual.dtype)}
    torch.testing.assert_close(*results, check_dtype=False, **TOLERANCES[actual.dtype])


def check_masks_caps_and_slopes_in_16_and_32_bits():
    flash_kernel.dtypes.add(torch.float32)  # as in a replay, where a small mistake is not lost in rounding
    settings = [
        {},
        {"causal": True},
        {"causal": True, "window_size": (2, 2), "softmax_scale": 0.2},
        {"window_size": (1, 3)},
        {"causal": True, "softcap": 0.7},
        {"alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0], device=GPU)},
    ]
    for dtype, options, (queries, keys) in itertools.product(TOLERANCES, settings, [(5, 5), (2, 6), (5, 3)]):
        parts = inputs(2, queries, keys=keys, dtype=dtype)
        expected = torch.stack([one_row(*row, **options) for row in zip(*parts, strict=True)])
        assert_same_with_gradients(flash_attn_func(*parts, **options), expected, parts)
    assert changes.noted == ["Flash attention was computed with plain torch operators."]


def check_packed_rows_stay_apart():
    q, k, v = parts = inputs(9, keys=11)
    output = flash_attn_varlen_func(*parts, starts(0, 3, 3, 4, 9), starts(0, 3, 3, 6, 11), 5, 5, causal=True)
    spans = [(slice(0, 3), slice(0, 3)), (slice(3, 4), slice(3, 6)), (slice(4, 9), slice(6, 11))]
    expected = torch.cat([one_row(q[own], k[seen], v[seen], causal=True) for own, seen in spans])
    assert_same_with_gradients(output, expected, parts)


def check_padding_is_removed_and_restored():
    q, k, v = parts = inputs(2, 4)
    mask = torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]], device=GPU)
    tokens, places, row_starts, longest, _ = unpad_input(q, mask)
    pairs = unpad_input(torch.stack([k, v], 2), mask)[0]
    output = flash_attn.flash_attn_varlen_kvpacked_func(tokens, pairs, row_starts, row_starts, longest, longest)
    expected = q.new_zeros(q.shape, dtype=torch.float64)
    for kept in ((0, slice(1, 4)), (1, slice(0, 2))):
        expected[kept] = one_row(q[kept], k[kept], v[kept])
    assert_same_with_gradients(pad_input(output, places, 2, 4), expected, parts)


def check_sinks_take_their_share():
    flash_kernel.dtypes.add(torch.float32)
    kernel = flash_packages.hub_kernel("kernels-community/vllm-flash-attn3")
    parts, sinks = inputs(6, dtype=torch.float32), torch.linspace(-1, 2, 4, device=GPU, requires_grad=True)
    for output in (
        kernel.flash_attn_varlen_func(*parts, starts(0, 3, 6), starts(0, 3, 6), 3, 3, causal=True, s_aux=sinks),
        kernel.flash_attn_func(*(part.unflatten(0, (2, 3)) for part in parts), causal=True, s_aux=sinks).flatten(0, 1),
    ):
        rows = zip(*(part.split(3) for part in parts), strict=True)
        expected = torch.cat([one_row(*row, causal=True, s_aux=sinks) for row in rows])
        assert_same_with_gradients(output, expected, [*parts, sinks])


def check_blocks_of_keys_add_up_as_in_ring_attention():
    q, k, v = parts = inputs(1, 6)
    options = (0.0, 8**-0.5, False, -1, -1, 0.0, None, False)
    blocks = list(zip(k.detach().split(3, 1), v.detach().split(3, 1), strict=True))
    halves = [flash_attn_interface._flash_attn_forward(q.detach(), *block, *options) for block in blocks]
    sums = halves[0][1].logaddexp(halves[1][1])
    output = sum(half[0] * (half[1] - sums).exp().mT[..., None] for half in halves).bfloat16()
    gradients = [[torch.empty_like(part) for part in (q, *block)] for block in blocks]
    for block, targets in zip(blocks, gradients, strict=True):
        flash_attn_interface._flash_attn_backward(torch.ones_like(q), q, *block, output, sums, *targets, *options)
    of_query, of_keys, of_values = zip(*gradients, strict=True)
    expected = one_row(q[0], k[0], v[0])[None]
    torch.testing.assert_close(
        [output, sum(of_query), torch.cat(of_keys, 1), torch.cat(of_values, 1)],
        [expected.bfloat16(), *torch.autograd.grad(expected.sum(), parts)],
        **TOLERANCES[torch.bfloat16],
    )


def check_dropout_is_the_same_in_backward_and_under_checkpointing():
    q, k, _ = inputs(1, 8)
    # With these values, the output holds the weights themselves.
    v = torch.eye(8, device=GPU).bfloat16()[None, :, None].repeat(1, 1, 2, 1).requires_grad_()
    weights = checkpoint(flash_attn_func, q, k, v, 0.5, use_reentrant=False)
    kept = weights != 0
    assert 0.3 < kept.float().mean() < 0.7
    torch.testing.assert_close(weights, flash_attn_func(q, k, v) * kept * 2, **TOLERANCES[torch.bfloat16])
    received = weights[0].float().sum(0).view(2, 2, 8).sum(1).T
    (of_values,) = torch.autograd.grad(weights.sum(), v)
    torch.testing.assert_close(of_values[0, :, :, 0].float(), received, **TOLERANCES[torch.bfloat16])


def check_the_rules_of_the_real_kernel():
    q, k, v = inputs(6)
    rows = starts(0, 2, 6)
    for arguments, message in (
        ((q.float(), k.float(), v.float(), rows, rows), "only support fp16 and bf16"),
        ((q, k.half(), v, rows, rows), "query and key must have the same dtype"),
        ((q, k, v, rows.long(), rows), "cu_seqlens_q must have dtype int32"),
        ((q, k, v, rows, starts(0, 2, 7)), "cu_seqlens_k ends beyond"),
        ((q[:, :3], k, v, rows, rows), "must divide number of heads"),
    ):
        with raises(RuntimeError, message):
            flash_attn_varlen_func(*arguments, 4, 4)
    for misplaced in (rows.cpu(), rows.cuda(0)):
        with raises(RuntimeError, "needs its tensors on one GPU") as caught:
            flash_attn_varlen_func(q, k, v, misplaced, rows, 4, 4)
        assert virtual.finding_for(caught[0]).check == "placement"
    with raises(NotImplementedError, "Generate with an ordinary cache"):
        flash_attn.flash_attn_with_kvcache(q, k, v)


def check_the_scores_take_no_memory_of_the_gpu():
    parts = inputs(1, 512)
    before = torch.cuda.max_memory_allocated(GPU)
    flash_attn_func(*parts, softcap=5.0, window_size=(9, 0)).sum().backward()
    assert torch.cuda.max_memory_allocated(GPU) - before < 512 * 512


def check_rotary_embeddings_are_a_complex_product():
    x = inputs(2, 3, dtype=torch.float32)[0].detach()
    angles = torch.rand(5, 3, device=GPU)
    turns = torch.polar(torch.ones_like(angles), angles)[1:4, None]
    for interleaved, real, imaginary in ((False, [0, 1, 2], [3, 4, 5]), (True, [0, 2, 4], [1, 3, 5])):
        expected, turned = x.clone(), torch.complex(x[..., real], x[..., imaginary]) * turns
        expected[..., real], expected[..., imaginary] = turned.real, turned.imag
        options = (angles.cos(), angles.sin(), interleaved, False, 1)
        torch.testing.assert_close(apply_rotary_emb(x, *options), expected)
        torch.testing.assert_close(apply_rotary_emb(x.flatten(0, 1), *options, starts(0, 3, 6)), expected.flatten(0, 1))


def check_the_package_looks_installed():
    assert importlib.metadata.version("flash-attn") == flash_attn.__version__
    with raises(ModuleNotFoundError, "flash_attn.cute"):
        importlib.import_module("flash_attn.cute")


def check_the_third_generation_takes_its_own_arguments():
    kernel = flash_packages.hub_kernel("kernels-community/flash-attn3")
    q, k, v = parts = inputs(6)
    rows, options = starts(0, 3, 6), {"seqused_k": starts(2, 3), "num_splits": 1, "pack_gqa": None}
    output = kernel.flash_attn_varlen_func(q, k, v[..., :4], rows, rows, 3, 3, **options)
    expected = torch.cat([one_row(q[:3], k[:2], v[:2]), one_row(q[3:], k[3:], v[3:])])[..., :4]
    assert_same_with_gradients(output, expected, parts)
    with raises(TypeError, "s_aux"):
        kernel.flash_attn_func(*inputs(1, 4), s_aux=torch.ones(4, device=GPU))
    with raises(RuntimeError, "head dimensions of q and v"):
        flash_attn_varlen_func(q, k, v[..., :4], rows, rows, 3, 3)
    with raises(RuntimeError, "cu_seqlens_q must be contiguous"):
        flash_attn_varlen_func(q, k, v, starts(0, 9, 6)[::2], starts(0, 6), 6, 6)


def check_the_cross_entropy_is_torchs():
    logits, labels = torch.randn(3, 5, device=GPU), torch.tensor([1, -100, 4], device=GPU)
    loss = importlib.import_module("flash_attn.losses.cross_entropy").CrossEntropyLoss(label_smoothing=0.1)
    torch.testing.assert_close(
        loss(logits, labels), torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    )
    assert importlib.import_module("flash_attn.bert_padding").rearrange(logits, "a b -> b a").shape == (5, 3)
