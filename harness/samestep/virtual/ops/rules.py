"""CUDA's rules for an operator whose tensors are not all on one device.

A rule returns the device of the result or raises `Broken`. Most operators follow one of two general rules, chosen by
their declaration. The rest check devices in their own kernels, and are listed in `_OWN_RULES`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from samestep.virtual.core.known_devices import CPU, Device
from samestep.virtual.core.operators import Operand, Operator
from samestep.virtual.ops.declarations import declaration

_SAME_DEVICE = "Expected all tensors to be on the same device, but "


class Broken(Exception):
    """A rule raises this with CUDA's message and the tensors that are at fault."""

    def __init__(self, message: str, *operands: Operand) -> None:
        super().__init__(message)
        self.tensors = [operand.tensor for operand in operands]


Rule = Callable[[Operator, Sequence[Operand]], Device]


def leading_device(operands: Sequence[Operand]) -> Device:
    """The device that the dispatcher picks a kernel for."""
    return next((operand.device for operand in operands if operand.device is not CPU), CPU)


def _written_first(operands: Sequence[Operand]) -> list[Operand]:
    return sorted(operands, key=lambda operand: not (operand.parameter.written and operand.parameter.keyword_only))


def _named(operands: Sequence[Operand], *names: str) -> list[Operand]:
    return [operand for operand in operands if operand.name in names]


def _without(operands: Sequence[Operand], *names: str) -> list[Operand]:
    return [operand for operand in operands if operand.name not in names]


def _wrapper_check(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Require one device, even for a 0-dim or empty tensor. Keyword-only inputs are not checked."""
    checked = [item for item in _written_first(operands) if item.parameter.written or not item.parameter.keyword_only]
    for operand in checked:
        if operand.device is not checked[0].device:
            raise Broken(
                f"{_SAME_DEVICE}got {operand.name} is on {operand.device}, different from other tensors on "
                f"{checked[0].device} (when checking argument in method "
                f"{declaration(operator.name, operator.variant).wrapper})",
                checked[0],
                operand,
            )
    return leading_device(checked)


def _one_device(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Require one device for all tensors, with no exception for CPU scalars."""
    common = next((operand for operand in _written_first(operands) if operand.device is not CPU), None)
    if common is None:
        return CPU
    for operand in operands:
        if operand.device is not common.device:
            message = f"{_SAME_DEVICE}found at least two devices, {common.device} and {operand.device}!"
            raise Broken(message, common, operand)
    return common.device


def scalars_pass(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Require one device, but allow any number of 0-dim CPU inputs."""
    return _one_device(operator, [item for item in operands if item.parameter.written or not item.is_cpu_scalar])


def _elementwise(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Require one device, but allow a single 0-dim CPU input, which the kernel takes by value."""
    device = scalars_pass(operator, operands)
    scalars = [operand for operand in operands if operand.is_cpu_scalar]
    if device is not CPU and len(scalars) > 1:
        gpu = next(operand for operand in operands if operand.device is device)
        raise Broken("Trying to pass too many CPU scalars to non-CPU kernel!", gpu, *scalars)
    return device


def _scalar_only_as(*names: str) -> Rule:
    def rule(operator: Operator, operands: Sequence[Operand]) -> Device:
        return _one_device(operator, [item for item in operands if not (item.name in names and item.is_cpu_scalar)])

    return rule


def _first_decides(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Allow any devices. The first tensor decides, and the others are only copied or measured."""
    return _written_first(operands)[0].device


def _addcmul(operator: Operator, operands: Sequence[Operand]) -> Device:
    device = _elementwise(operator, operands)
    for operand in _named(operands, "self", "tensor1"):
        if operand.device is not device:
            message = (
                f"CPU Scalar support for {operand.name} argument is not supported when calling addcmul on CUDA tensors."
            )
            raise Broken(message, operand, *(other for other in operands if other.device is device))
    return device


def _masked_fill(operator: Operator, operands: Sequence[Operand]) -> Device:
    target, *masks = _without(operands, "value", "out") or operands
    for value in _named(operands, "value"):
        if target.name == "self" and target.device is CPU and value.device is not CPU:
            raise Broken("masked_fill_: Expected inputs to be on same device", target, value)
    for mask in masks:
        if mask.device is not target.device:
            found = f"mask on {mask.device} and self on {target.device}"
            raise Broken(f"expected self and mask to be on the same device, but got {found}", target, mask)
    return target.device


def _index(operator: Operator, operands: Sequence[Operand]) -> Device:
    indexed = _without(operands, "indices")
    device = _one_device(operator, indexed) if indexed else leading_device(operands)
    for index in _named(operands, "indices"):
        if index.device is not CPU and index.device is not device:
            message = f"indices should be either on cpu or on the same device as the indexed tensor ({device})"
            raise Broken(message, *indexed, index)
    return device


def _index_put(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Indices are moved to the target from anywhere, and so is a 0-dim value."""
    fixed = [item for item in _without(operands, "indices") if item.name != "values" or item.tensor.dim() > 0]
    indices, values = _named(operands, "indices"), _named(fixed, "values")
    # One mask on the target's device, with one value from the CPU, becomes `masked_fill_`.
    if len(indices) == len(values) == 1 and values[0].device is CPU and values[0].tensor.numel() == 1:
        mask = indices[0]
        if mask.tensor.dtype in (torch.bool, torch.uint8) and mask.device is fixed[0].device:
            return mask.device
    return _one_device(operator, fixed) if fixed else leading_device(operands)


def _searchsorted(operator: Operator, operands: Sequence[Operand]) -> Device:
    device = _wrapper_check(operator, operands)
    for sorter in _named(operands, "sorter"):
        if sorter.device is not operands[0].device:
            message = (
                "torch.searchsorted(): sorter and boundary tensors should have same device type, but got sorter tensor "
                f"device type {sorter.device} and input value tensor device type {operands[0].device}"
            )
            raise Broken(message, operands[0], sorter)
    return device


def _block_diag(operator: Operator, operands: Sequence[Operand]) -> Device:
    first = operands[0]
    other = next(operand for operand in operands if operand.device is not first.device)
    found = f"Input {first.item} is on device {first.device} and input {other.item} is on device {other.device}"
    raise Broken(f"torch.block_diag: input tensors must all be on the same device. {found}", first, other)


def _ignoring(*names: str) -> Rule:
    def rule(operator: Operator, operands: Sequence[Operand]) -> Device:
        return _one_device(operator, _without(operands, *names))

    return rule


def _convolution(operator: Operator, operands: Sequence[Operand]) -> Device:
    first = operands[0]
    for operand in operands[1:]:
        if first.name == "input" and (operand.device is CPU) != (first.device is CPU):
            types = f"Input type ({first.tensor.type()}) and {operand.name} type ({operand.tensor.type()})"
            raise Broken(f"{types} should be the same", first, operand)
    return _one_device(operator, operands)


def storage_mismatch(tensor: Device, storage: Device) -> str:
    return (
        f'Attempted to set the storage of a tensor on device "{tensor}" to a storage on different device "{storage}".  '
        "This is no longer allowed; the devices must match."
    )


def _foreach(operator: Operator, operands: Sequence[Operand]) -> Device:
    """Lists on several devices fall back to one call per position."""
    shared = [operand for operand in operands if operand.item is None and operand.name != "scalars"]
    rows: dict[int, list[Operand]] = {}
    for operand in operands:
        if operand.item is not None:
            rows.setdefault(operand.item, []).append(operand)
    row_rule = _OWN_RULES.get(operator.family.removeprefix("foreach_"), _elementwise)
    # Unlike those of `mul` and `div`, the fused kernel of `add` has no path for a scalar on the CPU.
    listed = [row[0] for row in rows.values()]
    takes_no_cpu_scalar = operator.family == "foreach_add" and all(
        item.device is listed[0].device and item.tensor.dtype is scalar.tensor.dtype and item.tensor.is_contiguous()
        for item in listed
        for scalar in shared
    )
    for row in rows.values():
        for scalar in shared:
            if scalar.device is not row[0].device and (scalar.device is not CPU or takes_no_cpu_scalar):
                message = f"scalar tensor expected to be on {row[0].device} but is on {scalar.device}"
                raise Broken(message, row[0], scalar)
        row_rule(operator, row)
    return leading_device(operands)


def _fused_optimizer(operator: Operator, operands: Sequence[Operand]) -> Device:
    return _one_device(operator, [item for item in operands if not (item.name == "lr" and item.device is CPU)])


_RULE_FAMILIES: dict[Rule, str] = {
    _first_decides: (
        "copy fill slice_scatter select_scatter diagonal_scatter as_strided_scatter resize_as is_same_size is_set_to "
        "has_same_storage_numel has_compatible_shallow_copy_type new_zeros_with_same_feature_meta type_as to "
        "pack_padded_sequence pad_packed_sequence pack_padded_sequence_backward"
    ),
    _one_device: "mse_loss smooth_l1_loss huber_loss addcdiv complex polar",
    scalars_pass: "where isclose allclose",
    _scalar_only_as("weight"): "lerp",
    _addcmul: "addcmul",
    _masked_fill: "masked_fill",
    _searchsorted: "searchsorted",
    _block_diag: "block_diag",
    _index: "index unsafe_index",
    _index_put: "index_put index_put_impl unsafe_index_put",
    _ignoring("value"): "index_fill",
    _ignoring("start", "end"): "linspace logspace",
    _ignoring("targets", "input_lengths", "target_lengths"): "ctc_loss ctc_loss_backward",
    _ignoring("batch_sizes"): "lstm gru rnn_tanh rnn_relu",
    _ignoring("p"): "bernoulli",
    _convolution: "convolution",
    _fused_optimizer: "fused_adam fused_adamw fused_sgd fused_adagrad",
}
_OWN_RULES: dict[str, Rule] = {family: rule for rule, families in _RULE_FAMILIES.items() for family in families.split()}


def rule_for(operator: Operator) -> Rule | None:
    """Return the operator's rule, or None if it has no CUDA kernel and so leaves the checks to its parts."""
    if operator.namespace != "aten":
        return None
    if operator.family in _OWN_RULES:
        return _OWN_RULES[operator.family]
    if operator.name.startswith("_foreach_"):
        return _foreach
    declared = declaration(operator.name, operator.variant)
    if declared.wrapper_checks:
        return _wrapper_check
    return _elementwise if declared.has_cuda_kernel else None
