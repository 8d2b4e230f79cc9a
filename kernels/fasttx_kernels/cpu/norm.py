"""The sum of residuals or of embeddings, with its norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx_kernels.cpu.launch import (
    Fields,
    address,
    adjacent,
    choice,
    count,
    dropout_field,
    dtype_code,
    indexed_rows,
    launch,
    new_rows,
    on_huge_pages,
    optional_matrix,
    vector,
)
from fasttx_kernels.extension import NORMS, Norm
from fasttx_kernels.interface import Addend, Formula, Gradients, Outputs

MAX_TERMS = 3


class Normed(NamedTuple):
    y: Tensor
    cast: Tensor | None  # y again, in `cast_dtype`
    total: Tensor | None  # the sum, in `total_dtype`


def _scale(x: Tensor | None) -> Fields | None:
    if x is not None and x.numel() != 1:
        raise ValueError(f"a scale is one number; got shape {list(x.shape)}")
    return None if x is None else (address(x), dtype_code(x), 0, 1)


def forward(addends: Sequence[Addend], f: Formula, outputs: Outputs, stats: Tensor | None, kind: str) -> None:
    """As `fasttx_kernels.norm.forward`, but it leaves `stats` alone: the backward measures each row again."""
    sources = [(x if x.stride(1) == 1 else x.contiguous(), index) for x, index, _ in addends]
    y, width = on_huge_pages(outputs.y), outputs.y.shape[1]
    terms = tuple([indexed_rows(x, width, index) for x, index in sources]), tuple([_scale(x.scale) for x in addends])
    formula = (choice(NORMS, kind), vector(f.weight, width), vector(f.bias, width), f.eps, f.offset)
    drops = (dropout_field(f.drop_term), dropout_field(f.drop_output))
    targets = [optional_matrix(x, width) for x in outputs[:3]]
    rows = count(*[x if index is None else index for x, index in sources], *outputs[:3])
    launch("add_norm", (*terms, vector(f.shift, width), *formula, *drops, *targets, rows, width), work=y.numel())


def backward(
    total: Tensor | None, stats: Tensor | None, f: Formula, grads: Outputs, into: Gradients, kind: str
) -> None:
    """`total` is the forward's sum, which only a `kind` of "none" can do without."""
    if total is None and kind != "none":
        raise ValueError(f"the backward of a {kind} norm needs the forward's sum")
    total, width = adjacent(total), grads.y.shape[1]
    matrices = [*map(adjacent, grads[:3]), into.term, into.total]
    formula = (optional_matrix(total, width), choice(NORMS, kind), vector(f.weight, width), f.eps, f.offset)
    drops = (dropout_field(f.drop_term), dropout_field(f.drop_output))
    gradients = (*[optional_matrix(x, width) for x in matrices], *[vector(x, width) for x in into[2:5]])
    rows = count(grads.y, total, *matrices)
    launch("add_norm_backward", (*formula, *drops, *gradients, rows, width), work=2 * grads.y.numel())


def _sum_norm(
    addends: Sequence[Addend], shift: Tensor | None, norm: Norm, dtypes: tuple[torch.dtype | None, ...]
) -> Normed:
    (kind, weight, bias, eps, offset), (first, index, _) = norm, addends[0]
    like, width = first if index is None else index, first.shape[-1]
    y, cast, total = [None if dtype is None else new_rows(like, width, dtype=dtype) for dtype in dtypes]
    assert y is not None
    formula = Formula(shift=shift, drop_term=None, weight=weight, bias=bias, drop_output=None, eps=eps, offset=offset)
    forward(addends, formula, Outputs(y=y, y_cast=cast, total=total), None, kind)
    return Normed(y, cast, total)


def add_norm(
    x: Tensor,
    residual: Tensor | None,
    norm: Norm,
    *,
    shift: Tensor | None = None,
    dtype: torch.dtype | None = None,
    cast_dtype: torch.dtype | None = None,
    total_dtype: torch.dtype | None = None,
) -> Normed:
    """norm(x + shift + residual) for [rows, width], in `dtype` or that of `x`. The sum is not rounded on the way."""
    terms = [Addend(x)] if residual is None else [Addend(x), Addend(residual)]
    return _sum_norm(terms, shift, norm, (dtype or x.dtype, cast_dtype, total_dtype))


def embed(lookups: Sequence[Addend], norm: Norm, *, dtype: torch.dtype | None = None) -> Tensor:
    """norm(sum of one to three lookups), in `dtype` or the first table's. An index past a table raises IndexError."""
    if not 1 <= len(lookups) <= MAX_TERMS:
        raise ValueError(f"an embedding takes 1 to {MAX_TERMS} tables; got {len(lookups)}")
    return _sum_norm(lookups, None, norm, (dtype or lookups[0].source.dtype, None, None)).y
