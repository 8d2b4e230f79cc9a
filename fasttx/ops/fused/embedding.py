"""The sum of embeddings with its norm and dropout, in the norm's kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.dispatch import needs_grad
from fasttx.ops.fused.dropout import draw_seed, replay_dropout
from fasttx.ops.fused.launchers import launchers
from fasttx.ops.fused.norm import new_stats
from fasttx.ops.norm import autocast_norm_dtype
from fasttx.ops.op import Gradients, Op, Tensors, Wanted, zeros_like
from fasttx.ops.rows import contiguous
from fasttx.reference import norm as reference
from fasttx.reference.norm import NO_NORM, Lookup, Norm
from fasttx_kernels import interface
from fasttx_kernels.interface import Addend, Formula, Outputs, dropout

MAX_LOOKUPS = 3
NO_PADDING = -1


class EmbedArgs(NamedTuple):
    table0: Tensor
    table1: Tensor | None
    table2: Tensor | None
    index0: Tensor | None
    index1: Tensor | None
    index2: Tensor | None
    padding0: int
    padding1: int
    padding2: int
    scale0: Tensor | None  # in its table's dtype, if that takes a gradient
    scale1: Tensor | None
    scale2: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    seed: Tensor | None
    dropout_p: float
    kind: str
    eps: float
    offset: float
    dtype: torch.dtype
    train: bool


EmbedOutputs = tuple[Tensor, Tensor | None, Tensor | None]  # y, and for the backward the sum and the statistics


def _lookups(a: EmbedArgs) -> dict[str, tuple[Tensor | None, Tensor | None, int, Tensor | None]]:
    """Each table, its index, its padding row and its scale, by the table's name."""
    return {
        "table0": (a.table0, a.index0, a.padding0, a.scale0),
        "table1": (a.table1, a.index1, a.padding1, a.scale1),
        "table2": (a.table2, a.index2, a.padding2, a.scale2),
    }


def _formula(a: EmbedArgs) -> Formula:
    drop = dropout(a.seed, a.dropout_p)
    return Formula(
        shift=None, drop_term=None, weight=a.weight, bias=a.bias, drop_output=drop, eps=a.eps, offset=a.offset or None
    )


class EmbedOp(Op[EmbedArgs, EmbedOutputs]):
    Args = EmbedArgs
    n_outputs = 3
    unsaved = ("table0", "table1", "table2", "bias")

    def allocate(self, a: EmbedArgs) -> EmbedOutputs:
        rows = (a.table0 if a.index0 is None else a.index0).shape[0]
        y = a.table0.new_empty((rows, a.table0.shape[1]), dtype=a.dtype)
        stats = new_stats(y, rows, a.kind, a.train)
        return y, None if stats is None else torch.empty_like(y), stats

    def forward(self, a: EmbedArgs, outputs: EmbedOutputs) -> None:
        y, total, stats = outputs
        terms = [Addend(table, index, scale) for table, index, _, scale in _lookups(a).values() if table is not None]
        launchers(y).norm.forward(terms, _formula(a), Outputs(y=y, y_cast=None, total=total), stats, a.kind)

    def keep(self, a: EmbedArgs, outputs: EmbedOutputs) -> Tensors:
        _, total, stats = outputs
        return total, stats

    def backward(self, a: EmbedArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (total, stats), (dy, dtotal, _) = kept, grads
        if total is None:
            dtotal = None
        if dy is None:  # in a double backward, where only the sum was read
            assert dtotal is not None
            dy = zeros_like(dtotal)
        drows = dy.new_empty(dy.shape)
        into = interface.Gradients(term=None, total=drows, shift=None, weight=want.new("weight"), bias=want.new("bias"))
        launchers(dy).norm.backward(total, stats, _formula(a), Outputs(y=dy, y_cast=None, total=dtotal), into, a.kind)
        gradients = {"weight": into.weight, "bias": into.bias}
        for name, (_, index, padding, scale) in _lookups(a).items():
            if name in want:
                scaled, size = drows if scale is None else drows * scale, want.shape(name)[0]
                gradients[name] = (
                    scaled if index is None else launchers(dy).table_gradient(scaled, index, size, padding)
                )
        return gradients

    def reference(self, a: EmbedArgs, kept: Tensors) -> Tensors:
        kept_total, _ = kept
        lookups = [
            Lookup(table=table, rows=index, padding_idx=None if padding == NO_PADDING else padding, scale=scale)
            for table, index, padding, scale in _lookups(a).values()
            if table is not None
        ]
        change = reference.embed(lookups, NO_NORM, dropout_p=0.0).float()
        total = change if kept_total is None else kept_total + change
        y = reference.normalize(total, Norm(kind=a.kind, weight=a.weight, bias=a.bias, eps=a.eps, offset=a.offset))
        return replay_dropout(y, a.seed, a.dropout_p), None if kept_total is None else total, None


embed_op = EmbedOp("embed")


def _fields(lookups: Sequence[Lookup], i: int) -> tuple[Tensor | None, Tensor | None, int, Tensor | None]:
    if i >= len(lookups):
        return None, None, NO_PADDING, None
    x = lookups[i]
    padding = NO_PADDING if x.padding_idx is None else x.padding_idx % x.table.shape[0]
    scale = x.scale.to(x.table.dtype) if x.scale is not None and needs_grad(x.table) else x.scale
    return x.table, contiguous(x.rows), padding, scale


def embed(lookups: Sequence[Lookup], norm: Norm, dropout_p: float) -> Tensor:
    table0 = lookups[0].table
    dtype = autocast_norm_dtype(table0, norm) or table0.dtype
    for lookup in lookups[1:]:
        dtype = torch.promote_types(dtype, lookup.table.dtype)
    _, index0, padding0, scale0 = _fields(lookups, 0)
    table1, index1, padding1, scale1 = _fields(lookups, 1)
    table2, index2, padding2, scale2 = _fields(lookups, 2)
    args = EmbedArgs(
        table0=table0,
        table1=table1,
        table2=table2,
        index0=index0,
        index1=index1,
        index2=index2,
        padding0=padding0,
        padding1=padding1,
        padding2=padding2,
        scale0=scale0,
        scale1=scale1,
        scale2=scale2,
        weight=contiguous(norm.weight),
        bias=contiguous(norm.bias),
        seed=draw_seed(table0, dropout_p),
        dropout_p=dropout_p,
        kind=norm.kind,
        eps=float(norm.eps),
        offset=float(norm.offset),
        dtype=dtype,
        train=needs_grad(table0, table1, table2, norm.weight, norm.bias),
    )
    return embed_op(args)[0]
