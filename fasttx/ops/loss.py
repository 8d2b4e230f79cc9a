"""The vocabulary projection fused with cross entropy."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.backends import choose_backend
from fasttx.ops.break_even import is_too_small
from fasttx.ops.checks import ArgumentError, check_device, check_floating, check_probability, check_shape
from fasttx.ops.dispatch import autocast_dtype, is_eager, is_traced, needs_grad
from fasttx.reference.loss import Labels

if TYPE_CHECKING:  # older versions of torch lack it
    from torch.nn import LinearCrossEntropyOptions


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: "LinearCrossEntropyOptions | None" = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)` without the fp32 logits.

    Rows whose label is `ignore_index` (-100 for None) are not projected if `target` is on the CPU,
    where they can be counted without waiting for the device. It may be there with a CUDA `input`.
    `options` sets the chunk size and precision of torch's own implementation, so a call with them runs that.
    """
    if options is not None:
        if not hasattr(F, "linear_cross_entropy"):
            raise ArgumentError(f"options must be None on torch {torch.__version__}, which has no linear_cross_entropy")
        return F.linear_cross_entropy(
            input,
            linear_weight,
            target.to(input.device),
            linear_bias=linear_bias,
            weight=weight,
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            options=options,
        )
    check_floating("input", input)
    check_probability("label_smoothing", label_smoothing)
    check_device(
        "input",
        input,
        linear_weight=linear_weight,
        linear_bias=linear_bias,
        weight=weight,
        target=None if target.is_cpu else target,
    )
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction must be 'mean', 'sum' or 'none'; got {reduction!r}")
    if input.dim() not in (1, 2) or linear_weight.dim() < 2 or input.shape[-1] != linear_weight.shape[-1]:
        raise ArgumentError(
            "input must be [rows, features] or [features], and linear_weight [classes, features]; "
            f"got {list(input.shape)} and {list(linear_weight.shape)}"
        )
    autocasts = autocast_dtype(input) is not None
    if not autocasts and any(p is not None and p.dtype != input.dtype for p in (linear_weight, linear_bias)):
        raise ArgumentError(f"linear_weight and linear_bias must have the input's dtype, {input.dtype}")
    check_shape("linear_bias", linear_bias, linear_weight.shape[:-1])
    check_shape("weight", weight, linear_weight.shape[:1])
    if target.is_floating_point() and ignore_index is not None:
        raise ArgumentError("ignore_index cannot be given when target holds probabilities")
    ignore_index = -100 if ignore_index is None else ignore_index
    target = target.long() if target.dtype == torch.uint8 else target  # in uint8, ignore_index -100 would equal 156
    needs_whole_logits = target.is_floating_point() or linear_weight.dim() > 2 or needs_grad(weight)
    if not (is_torchs := needs_whole_logits or is_traced()):  # an export gets torch's own graph
        check_shape("target", target, input.shape[:-1], *([(1,)] if input.dim() == 1 else []))
        if target.dtype != torch.int64:
            raise ArgumentError(f"target must hold int64 or uint8 class indices, or probabilities; got {target.dtype}")
    case = "half_loss" if autocasts or input.element_size() == 2 else "loss"
    if is_torchs or is_too_small(case, input.numel() * linear_weight.shape[0], input):
        logits = F.linear(input, linear_weight.flatten(0, -2), None if linear_bias is None else linear_bias.flatten())
        logits = logits.unflatten(-1, linear_weight.shape[:-1])
        target = target.to(input.device)
        return F.cross_entropy(
            logits, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )

    x, target, rows = input if input.dim() == 2 else input[None], target.reshape(-1), None
    classes = linear_weight.shape[0]
    if target.is_cpu and is_eager():
        labelled = target != ignore_index
        if (unknown := labelled & ((target < 0) | (target >= classes))).any():
            raise IndexError(f"Target {int(target[unknown][0])} is out of bounds for {classes} classes")
        if not labelled.all():
            rows = labelled.nonzero()[:, 0].to(x.device, non_blocking=True)
            x, target = x.index_select(0, rows), target[labelled]
    target = target.to(x.device, non_blocking=not target.is_pinned() if target.is_cpu and x.is_cuda else False)
    labels = Labels(target=target, weight=weight, smoothing=label_smoothing, ignore_index=ignore_index)
    losses = choose_backend(x).row_losses(x, linear_weight, linear_bias, labels)

    if reduction == "none":
        loss = losses if rows is None else losses.new_zeros(input.shape[:-1].numel()).index_copy(0, rows, losses)
        loss = loss.view(input.shape[:-1])
    elif reduction == "sum":
        loss = losses.sum()
    else:
        counts = target != ignore_index
        loss = (
            losses.sum()
            / (counts if weight is None else counts * weight.to(losses.dtype)[target.clamp(0, classes - 1)]).sum()
        )
    return loss if autocasts else loss.to(input.dtype)
