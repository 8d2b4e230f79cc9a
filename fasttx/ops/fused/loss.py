"""Cross entropy, alone or fused with the vocabulary projection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.dispatch import autocast, needs_grad
from fasttx.ops.fused.launchers import launchers, weight_gradient
from fasttx.ops.op import Gradients, Op, Tensors, Wanted
from fasttx.ops.rows import contiguous, rows_a_chunk
from fasttx.reference.loss import Labels
from fasttx.reference.loss import cross_entropy as reference_cross_entropy
from fasttx_kernels import interface

MIN_ROWS_TO_ALIGN = 256  # fewer do not repay copying the weight
# Logits are kept up to this size, or in fp32 up to an eighth of it. Recomputing them is a fourth large matmul.
KEPT_BYTES = 2**31


class LossArgs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    class_weight: Tensor | None
    smoothing: float
    ignore_index: int
    softcap: float | None
    whole: bool  # whether the logits are computed at once, and kept
    keeps_weight: bool  # whether the aligned or cast copy of the weight is kept too, if there is one
    train: bool


class CrossEntropyArgs(NamedTuple):
    logits: Tensor
    target: Tensor
    class_weight: Tensor | None
    smoothing: float
    ignore_index: int
    softcap: float | None
    train: bool


# Each row's loss, its statistics, and the logits or their gradient, which the backward reads.
CrossEntropyOutputs = tuple[Tensor, Tensor, Tensor | None]
LossOutputs = tuple[Tensor, Tensor, Tensor | None, Tensor | None]  # and the weight's copy


def _aligned_width(weight: Tensor) -> int:
    alignment = launchers(weight).class_alignment
    return (weight.shape[0] + alignment - 1) // alignment * alignment


def _room_to_align(x: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None if the product can read `x` as it is."""
    if x.shape[0] != _aligned_width(x):
        return x.new_empty((_aligned_width(x), *x.shape[1:]), dtype=dtype)
    return None if x.dtype == dtype else torch.empty_like(x, dtype=dtype)


def _aligned(x: Tensor, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    classes = x.shape[0]
    if classes == _aligned_width(x):
        return x.to(dtype) if out is None else out.copy_(x)
    out = _room_to_align(x, dtype) if out is None else out
    assert out is not None
    out[:classes] = x
    out[classes:] = 0
    return out


def _aligned_bias(x: Tensor, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else _aligned(bias, x.dtype)


def _aligned_projection(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return _aligned(weight, x.dtype), _aligned_bias(x, bias)


def _chunks(a: LossArgs) -> list[slice]:
    rows = a.x.shape[0]
    step = rows if a.whole else max(rows_a_chunk(a.weight.shape[0] * a.x.element_size()) // 16, 1) * 16
    return [slice(start, start + step) for start in range(0, rows, step)]


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    out = x.new_empty((x.shape[0], weight.shape[0])) if out is None else out
    return launchers(x).product(x, weight, bias, out)


def _labels(a: LossArgs | CrossEntropyArgs, rows: slice) -> interface.Labels:
    return interface.Labels(
        target=a.target[rows],
        weight=a.class_weight,
        smoothing=a.smoothing or None,
        ignore_index=a.ignore_index,
        softcap=a.softcap,
    )


def _reference(logits: Tensor, a: LossArgs | CrossEntropyArgs) -> Tensor:
    labels = Labels(
        target=a.target, weight=a.class_weight, smoothing=a.smoothing, ignore_index=a.ignore_index, softcap=a.softcap
    )
    return reference_cross_entropy(logits, labels)


def _loss_and_stats(rows: Tensor) -> tuple[Tensor, Tensor]:
    return rows.new_empty(rows.shape[0], dtype=torch.float32), rows.new_empty((rows.shape[0], 4), dtype=torch.float32)


def _forward_with_gradient(a: LossArgs) -> Callable[..., None] | None:
    """The launcher that leaves the logits' gradient in their place, and saves the backward its pass over them.

    In fp16 that gradient would underflow, since the loss's scale comes only with the backward.
    """
    return launchers(a.x).loss_with_gradient if a.whole and a.x.dtype != torch.float16 else None


def _scaled_gradients(a: LossArgs, weight: Tensor, dlogits: Tensor, dloss: Tensor, want: Wanted) -> Gradients:
    """From the gradient of each row's own loss. `dloss` multiplies the narrow side of each product."""
    classes, gradients = a.weight.shape[0], {"x": (dx := want.new("x"))}
    scale = torch.where(a.target != a.ignore_index, dloss, 0)[:, None]  # a mean over no labels gives an infinite one
    if dx is not None:
        launchers(dx).product(dlogits, weight.T, None, dx).mul_(scale)
    if "weight" in want:
        scaled = torch.mul(a.x, scale, out=torch.empty_like(a.x))
        gradients["weight"] = weight_gradient(dlogits, scaled, weight)[:classes]
    if "bias" in want:
        sums = launchers(dlogits).product(scale.T.to(dlogits.dtype), dlogits.T, None, torch.empty_like(dlogits[:1]))
        gradients["bias"] = sums[0, :classes]
    return gradients


class LossOp(Op[LossArgs, LossOutputs]):
    Args = LossArgs
    n_outputs = 4

    def allocate(self, a: LossArgs) -> LossOutputs:
        logits = a.x.new_empty((a.x.shape[0], _aligned_width(a.weight))) if a.whole else None
        return *_loss_and_stats(a.x), logits, _room_to_align(a.weight, a.x.dtype) if a.keeps_weight else None

    def forward(self, a: LossArgs, outputs: LossOutputs) -> None:
        loss, stats, logits, weight_copy = outputs
        weight, bias = _aligned(a.weight, a.x.dtype, out=weight_copy), _aligned_bias(a.x, a.bias)
        forward = _forward_with_gradient(a) or launchers(a.x).loss.forward
        for rows in _chunks(a):
            chunk = _logits(a.x[rows], weight, bias, out=logits)
            forward(chunk, a.weight.shape[0], _labels(a, rows), loss[rows], stats[rows])

    def keep(self, a: LossArgs, outputs: LossOutputs) -> Tensors:
        return outputs[1:]

    def backward(self, a: LossArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (stats, logits, weight_copy), dloss = kept, grads[0]
        assert stats is not None
        weight = _aligned(a.weight, a.x.dtype) if weight_copy is None else weight_copy
        dloss = stats.new_zeros(stats.shape[0]) if dloss is None else dloss.contiguous()
        if logits is not None and _forward_with_gradient(a):
            return _scaled_gradients(a, weight, logits, dloss, want)
        classes, bias = a.weight.shape[0], _aligned_bias(a.x, a.bias) if logits is None else None
        dx, kernels = want.new("x"), launchers(a.x)
        sums: dict[str, Tensor] = {}
        for rows in _chunks(a):
            chunk = _logits(a.x[rows], weight, bias) if logits is None else logits
            dlogits = chunk if logits is None or want.may_consume else torch.empty_like(chunk)
            kernels.loss.backward(chunk, classes, _labels(a, rows), stats[rows], dloss[rows], dlogits)
            if dx is not None:
                kernels.product(dlogits, weight.T, None, dx[rows])
            if "weight" in want:
                part = weight_gradient(dlogits, a.x[rows], weight)[:classes]
                sums["weight"] = sums["weight"].float().add_(part) if "weight" in sums else part
            if "bias" in want:
                sums["bias"] = sums.get("bias", 0) + dlogits.sum(0, dtype=torch.float32)[:classes]
        return {"x": dx, **sums}

    def reference(self, a: LossArgs, kept: Tensors) -> Tensors:
        return (
            _reference(F.linear(a.x, *_aligned_projection(a.x, a.weight, a.bias))[:, : a.weight.shape[0]], a),
            None,
            None,
            None,
        )


class CrossEntropyOp(Op[CrossEntropyArgs, CrossEntropyOutputs]):
    """On logits that the caller holds, and may edit before the backward.

    The forward copies them as it reads them, and the backward turns that copy into their gradient.
    """

    Args = CrossEntropyArgs
    n_outputs = 3
    unsaved = ("logits",)

    def allocate(self, a: CrossEntropyArgs) -> CrossEntropyOutputs:
        return *_loss_and_stats(a.logits), a.logits.new_empty(a.logits.shape) if a.train else None

    def forward(self, a: CrossEntropyArgs, outputs: CrossEntropyOutputs) -> None:
        launchers(a.logits).loss.forward(a.logits, a.logits.shape[1], _labels(a, slice(None)), *outputs)

    def keep(self, a: CrossEntropyArgs, outputs: CrossEntropyOutputs) -> Tensors:
        return outputs[1:]

    def backward(self, a: CrossEntropyArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (stats, copy), (dloss, _, dcopy) = kept, grads
        assert stats is not None and copy is not None
        if dloss is None:  # in a double backward, where only the copy was read
            return {"logits": dcopy}
        dlogits = copy.detach() if want.may_consume else want.new("logits")
        assert dlogits is not None
        launchers(copy).loss.backward(copy, copy.shape[1], _labels(a, slice(None)), stats, dloss.contiguous(), dlogits)
        return {"logits": dlogits if dcopy is None else dlogits.add_(dcopy)}

    def reference(self, a: CrossEntropyArgs, kept: Tensors) -> Tensors:
        _, copy = kept
        assert copy is not None
        logits = torch.where((a.target != a.ignore_index)[:, None], copy + a.logits, 0)  # ignored rows were not copied
        return _reference(logits, a), None, logits


loss_op, cross_entropy_op = LossOp("linear_cross_entropy"), CrossEntropyOp("cross_entropy")


def _label_fields(labels: Labels) -> dict[str, Any]:
    return {
        "target": labels.target.contiguous(),
        "class_weight": contiguous(labels.weight),
        "smoothing": float(labels.smoothing),
        "ignore_index": int(labels.ignore_index),
        "softcap": None if labels.softcap is None else float(labels.softcap),
    }


def row_losses(x: Tensor, weight: Tensor, bias: Tensor | None, labels: Labels) -> Tensor:
    x, classes, train = autocast(x), weight.shape[0], needs_grad(x, weight, bias)
    room = KEPT_BYTES // 8 if x.dtype == torch.float32 else KEPT_BYTES
    whole = bool(train and x.element_size() * x.shape[0] * classes <= room)
    keeps_weight = bool(whole and x.shape[0] >= x.shape[1])  # the copy is then no larger than the logits
    args = LossArgs(x, weight, bias, whole=whole, keeps_weight=keeps_weight, train=train, **_label_fields(labels))
    return loss_op(args)[0]


def cross_entropy(logits: Tensor, labels: Labels) -> Tensor:
    return cross_entropy_op(CrossEntropyArgs(logits.contiguous(), train=needs_grad(logits), **_label_fields(labels)))[0]


def aligned_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, as a view of a product whose width is aligned."""
    x = autocast(x)
    return F.linear(x, *_aligned_projection(x, weight, bias))[:, : weight.shape[0]]
