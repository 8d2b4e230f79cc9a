"""The norm, with the bias, dropout and residual add before it."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.dispatch import needs_grad
from fasttx.ops.fused.dropout import draw_seed, replay_dropout
from fasttx.ops.fused.launchers import launchers
from fasttx.ops.norm import Normed, has_partial_sums, total_dtype
from fasttx.ops.op import Gradients, Op, Tensors, Wanted, zeros_like
from fasttx.ops.rows import as_rows, contiguous
from fasttx.reference import norm as reference
from fasttx.reference.norm import Norm
from fasttx_kernels import extension, interface
from fasttx_kernels.interface import Addend, Formula, Outputs, dropout


class AddNormArgs(NamedTuple):
    x: Tensor  # [rows, width], or without a gradient [parts, rows, width] to be summed
    residual: Tensor | None
    shift: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    dropout_p: float
    kind: str
    eps: float
    offset: float
    dtype: torch.dtype
    cast_dtype: torch.dtype | None
    total_dtype: torch.dtype | None
    train: bool


AddNormOutputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # y, y_cast, the sum, the statistics


def new_stats(like: Tensor, rows: int, kind: str, train: bool) -> Tensor | None:
    return like.new_empty((rows, 2), dtype=torch.float32) if train and kind != "none" else None


def _formula(a: AddNormArgs) -> Formula:
    drop = dropout(a.seed, a.dropout_p)
    return Formula(
        shift=a.shift,
        drop_term=drop,
        weight=a.weight,
        bias=a.bias,
        drop_output=None,
        eps=a.eps,
        offset=a.offset or None,
    )


class AddNormOp(Op[AddNormArgs, AddNormOutputs]):
    """The backward reads only the sum, so its terms are not saved."""

    Args = AddNormArgs
    n_outputs = 4
    unsaved = ("x", "residual", "shift", "bias")

    def allocate(self, a: AddNormArgs) -> AddNormOutputs:
        shape = a.x.shape[-2:]
        return (
            a.x.new_empty(shape, dtype=a.dtype),
            None if a.cast_dtype is None else a.x.new_empty(shape, dtype=a.cast_dtype),
            None if a.total_dtype is None else a.x.new_empty(shape, dtype=a.total_dtype),
            new_stats(a.x, shape[0], a.kind, a.train),
        )

    def forward(self, a: AddNormArgs, outputs: AddNormOutputs) -> None:
        y, y_cast, total, stats = outputs
        addends = (*((a.x,) if a.x.dim() == 2 else a.x.unbind()), a.residual)
        terms = [Addend(x) for x in addends if x is not None]
        launchers(y).norm.forward(terms, _formula(a), Outputs(y=y, y_cast=y_cast, total=total), stats, a.kind)

    def keep(self, a: AddNormArgs, outputs: AddNormOutputs) -> Tensors:
        _, _, total, stats = outputs
        return None if a.kind == "none" else a.x if total is None else total, stats

    def backward(self, a: AddNormArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (total, stats), (dy, dy_cast, dtotal, _) = kept, grads
        if dy is None:
            dy, dy_cast = dy_cast, None
        if dy is None:
            assert dtotal is not None
            dy = zeros_like(dtotal)
        dx, dresidual = want.new("x"), want.new("residual")
        shared = a.seed is None and dx is not None and dresidual is not None and dx.dtype == dresidual.dtype
        into = interface.Gradients(
            term=dx,
            total=None if shared else dresidual,
            shift=want.new("shift"),
            weight=want.new("weight"),
            bias=want.new("bias"),
        )
        launchers(dy).norm.backward(
            total, stats, _formula(a), Outputs(y=dy, y_cast=dy_cast, total=dtotal), into, a.kind
        )
        dresidual = dx if shared else dresidual
        return {"x": dx, "residual": dresidual, "shift": into.shift, "weight": into.weight, "bias": into.bias}

    def reference(self, a: AddNormArgs, kept: Tensors) -> Tensors:
        kept_total, _ = kept
        x = a.x.float() if a.x.dim() == 2 else a.x.sum(0)
        change = replay_dropout(reference.add(x, a.shift, 0.0, None), a.seed, a.dropout_p)
        total = sum((term for term in (a.residual, kept_total) if term is not None), change)
        y = reference.normalize(total, Norm(kind=a.kind, weight=a.weight, bias=a.bias, eps=a.eps, offset=a.offset))
        return y, None if a.cast_dtype is None else y, None if a.total_dtype is None else total, None


add_norm_op = AddNormOp("add_norm")


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    *,
    shift: Tensor | None = None,
    dropout_p: float = 0.0,
    dtype: torch.dtype | None = None,
    cast_dtype: torch.dtype | None = None,
    keep_total: bool = False,
) -> Normed:
    parts, summed_dtype = has_partial_sums(x, residual), total_dtype(x, residual)
    dtype = dtype or summed_dtype
    train = needs_grad(x, residual, shift, norm.weight, norm.bias)
    simple = not (train or dropout_p or parts or shift is not None or cast_dtype) and dtype == x.dtype
    if simple and not torch.compiler.is_compiling() and extension.serves(x):
        y_and_total = extension.norm(x, residual, norm, keep_total)
        if y_and_total:
            return Normed(y=y_and_total[0], y_cast=None, total=y_and_total[1])
    backward_reads_sum = train and norm.kind != "none" and bool(residual is not None or shift is not None or dropout_p)
    args = AddNormArgs(
        x=x.flatten(1, -2) if parts else as_rows(x),
        residual=None if residual is None else as_rows(residual),
        shift=contiguous(shift),
        weight=contiguous(norm.weight),
        bias=contiguous(norm.bias),
        seed=draw_seed(x, dropout_p),
        dropout_p=dropout_p,
        kind=norm.kind,
        eps=float(norm.eps),
        offset=float(norm.offset),
        dtype=dtype,
        cast_dtype=cast_dtype,
        total_dtype=summed_dtype if keep_total or backward_reads_sum else None,
        train=train,
    )
    y, y_cast, total, _ = add_norm_op(args)
    shape = (x if residual is None else residual).shape
    if len(shape) == 2:
        return Normed(y, y_cast, total)
    return Normed(
        y.view(shape), None if y_cast is None else y_cast.view(shape), None if total is None else total.view(shape)
    )
