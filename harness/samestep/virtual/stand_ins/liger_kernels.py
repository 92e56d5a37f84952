"""Plain implementations of the kernels of an installed Liger that run for every token.

Triton's interpreter takes about 60 ms a token for these. It still gets each call that has an option, a tensor
subclass or a device that is not provided for here, so a new release of Liger is slower at worst.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from samestep.records import changes
from samestep.virtual.core import hollow
from samestep.virtual.core.labels import ORDINARY, Tensor, TensorBase
from samestep.virtual.stand_ins import triton_interpreter
from samestep.virtual.stand_ins.launches import inside_kernel

_NOTE = (
    "Liger's norms, rotary embeddings, gated activations and cross-entropy were computed with plain torch operators."
)
#: These options choose among kernels that compute the same.
_TUNING = ("in_place", "row_mode")
_CROSS_ENTROPY_ARGUMENTS = frozenset(
    """X_ptr X_stride Y_ptr Y_stride weight_ptr loss_ptr z_loss_ptr loss_stride token_accuracy_ptr token_accuracy_stride
    predicted_tokens_ptr predicted_tokens_stride n_cols n_non_ignore sum_non_ignore_weight weight_sum ignore_index
    lse_square_scale label_smoothing reduction softcap RETURN_Z_LOSS RETURN_TOKEN_ACCURACY RETURN_PREDICTED_TOKENS
    BLOCK_SIZE HAS_WEIGHT HAS_SOFTCAPPING HAS_GRADIENTS""".split()  # noqa: SIM905 - a list would take 28 lines
)


def _rms_norm(X: Tensor, W: Tensor | None, eps: float, offset: float = 0.0, casting_mode: str = "llama") -> Any:
    if W is None or casting_mode not in ("llama", "gemma"):
        return None
    normed = X.float() * (X.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return ((normed.to(X.dtype) if casting_mode == "llama" else normed) * (offset + W.float())).to(X.dtype)


def _rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    if cos.dim() != 3 or cos.shape[1:] != q.shape[2:]:
        return None
    cos, sin = (table[:, :, None, : q.size(3) // 2] for table in (cos, sin))

    def rotate(heads: Tensor) -> Tensor:
        first, second = heads.transpose(1, 2).to(sin.dtype).chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(heads.dtype).transpose(1, 2)

    return rotate(q), rotate(k)


def _silu_product(a: Tensor, b: Tensor) -> Any:
    return (torch.nn.functional.silu(a.float()).to(b.dtype) * b).to(a.dtype)


def _gelu_product(a: Tensor, b: Tensor) -> Any:
    return (torch.nn.functional.gelu(a.float(), approximate="tanh").to(b.dtype) * b).to(a.dtype)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "LigerRMSNormFunction": _rms_norm,
    "LigerRopeFunction": _rope,
    "LigerSiLUMulFunction": _silu_product,
    "LigerGELUMulFunction": _gelu_product,
}


def _prefer(plain: Callable[..., Any], function: Any) -> None:
    """Let `plain` answer for an autograd function wherever it knows the arguments and returns a result."""
    apply, signature, known = function.apply, inspect.signature(function.forward), inspect.signature(plain).parameters

    def apply_plainly(*args: Any, **kwargs: Any) -> Any:
        _, *given = signature.bind(None, *args, **kwargs).arguments.items()
        chosen = {
            name: value
            for name, value in given
            if name not in _TUNING and (torch.is_tensor(value) or value != signature.parameters[name].default)
        }
        tensors = filter(torch.is_tensor, chosen.values())
        is_usual = chosen.keys() <= known.keys() and all(
            type(each) in ORDINARY and each.get_device() == torch.cuda.current_device() for each in tensors
        )
        # Liger's own code allocates what its kernels need, which is what a hollow run is about.
        if is_usual and not hollow.is_on and (result := plain(**chosen)) is not None:
            changes.note(_NOTE)
            return result
        return apply(*args, **kwargs)

    function.apply = staticmethod(apply_plainly)


def _cross_entropy(rows: int, arguments: dict[str, Any]) -> bool:
    """Do the work of the kernel that writes each row's loss and replaces its logits by their gradient.

    Liger's own code keeps cutting the logits into chunks around it. Returns False for a call that it leaves alone.
    """
    defaults = {"label_smoothing": 0.0, "lse_square_scale": 0.0, "reduction": "mean", "HAS_GRADIENTS": True}
    given = SimpleNamespace(**(dict.fromkeys(_CROSS_ENTROPY_ARGUMENTS) | defaults | arguments))
    if not arguments.keys() <= _CROSS_ENTROPY_ARGUMENTS or given.HAS_WEIGHT:
        return False
    changes.note(_NOTE)
    with inside_kernel():
        stored = given.X_ptr.data.as_strided((rows, given.n_cols), (given.X_stride, 1))
        targets = given.Y_ptr.as_strided((rows,), (given.Y_stride,))
        counted = targets != given.ignore_index
        places = TensorBase.to(targets * counted, torch.int64)[:, None]
        logits = (stored.float() / given.softcap).tanh() * given.softcap if given.HAS_SOFTCAPPING else stored.float()
        share = counted / max(float(given.n_non_ignore), 1) if given.reduction == "mean" else counted.float()
        sums, smoothing = logits.logsumexp(1), given.label_smoothing
        losses = sums - (1 - smoothing) * logits.gather(1, places)[:, 0]
        losses -= smoothing * logits.mean(1) if smoothing else 0
        penalties, predicted = given.lse_square_scale * sums.square(), logits.argmax(1)
        for is_wanted, target, stride, values in (
            (True, given.loss_ptr, given.loss_stride, (losses + penalties).where(counted, 0) * share),
            (given.RETURN_Z_LOSS, given.z_loss_ptr, given.loss_stride, penalties.where(counted, 0) * share),
            (given.RETURN_TOKEN_ACCURACY, given.token_accuracy_ptr, given.token_accuracy_stride, predicted == targets),
            (
                given.RETURN_PREDICTED_TOKENS,
                given.predicted_tokens_ptr,
                given.predicted_tokens_stride,
                predicted.where(counted, -1),
            ),
        ):
            if is_wanted:
                target.data.as_strided((rows,), (stride,)).copy_(values)
        if given.HAS_GRADIENTS:
            gradient = (logits - sums[:, None]).exp() * (1 + 2 * given.lse_square_scale * sums[:, None])
            gradient.sub_(smoothing / given.n_cols).scatter_(1, places, smoothing - 1, reduce="add")
            if given.HAS_SOFTCAPPING:
                gradient *= 1 - (logits / given.softcap).square()
            stored.copy_(gradient.where(counted[:, None], 0) * share[:, None])
    return True


def stand_in(operators: ModuleType) -> None:
    triton_interpreter.plain_kernels["liger_kernel.ops.cross_entropy.liger_cross_entropy_kernel"] = _cross_entropy
    for name in _FUNCTIONS.keys() & vars(operators).keys():
        _prefer(_FUNCTIONS[name], getattr(operators, name))
