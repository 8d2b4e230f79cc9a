"""Rotary positions, as `fasttx_kernels.positions` has them, and each head's products with position vectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx_kernels.cpu.launch import (
    Fields,
    address,
    count,
    dtype_code,
    fixed_length,
    integers,
    launch,
    matrix,
    new_rows,
    on_huge_pages,
    vector,
)
from fasttx_kernels.interface import Rotation


def _rotation(r: Rotation, heads: int, dim: int) -> Fields:
    pairs = r.inv_freq.numel()
    if 2 * pairs > dim:
        raise ValueError(f"{pairs} frequencies turn {2 * pairs} features, but a head has {dim}")
    if r.by_head and heads % 3:
        raise ValueError(f"by_head needs a query, a key and a value for each head; got {heads} in all")
    groups = tuple([(g.heads, vector(g.weight, dim), g.eps, g.offset) for g in r.groups])
    angles = (integers(r.positions), vector(r.inv_freq, pairs))
    return *angles, groups, heads, dim, pairs, r.scale, r.interleaved, r.by_head


def _joined_heads(x: Tensor, width: int) -> Fields:
    return matrix(x.view(x.shape[0], width), width)


def rotary(x: Tensor, r: Rotation, out: Tensor | None = None) -> Tensor:
    """`x` is [rows, heads, dim], with each row's heads adjacent. The positions are integers, [rows]."""
    _, heads, dim = x.shape
    out, width = new_rows(x, heads, dim, dtype=x.dtype) if out is None else out, heads * dim
    fields = (_rotation(r, heads, dim), _joined_heads(x, width), _joined_heads(out, width), count(x, r.positions))
    launch("rotary", fields, work=out.numel())
    return out


def _by_row(r: Rotation, x: Tensor) -> Rotation:
    return r._replace(positions=r.positions.expand(x.shape[:2]).contiguous().flatten())


def forward(x: Tensor, r: Rotation, out: Tensor) -> None:
    rotary(x.contiguous().flatten(0, 1), _by_row(r, x), out.flatten(0, 1))


def backward(x: Tensor | None, r: Rotation, dout: Tensor, dx: Tensor, dweights: Sequence[Tensor | None]) -> None:
    if x is None and any(g.weight is not None for g in r.groups):
        raise ValueError("the backward of a norm needs the forward's input")
    (heads, dim), r = dx.shape[2:], _by_row(r, dx)
    rows = [None if tensor is None else tensor.contiguous().flatten(0, 1) for tensor in (x, dout, dx)]
    matrices = [None if tensor is None else _joined_heads(tensor, heads * dim) for tensor in rows]
    sums = tuple([vector(dweight, dim) for dweight in dweights])
    launch("rotary_backward", (_rotation(r, heads, dim), *matrices, sums, count(r.positions, *rows)), work=dx.numel())


def _heads(x: Tensor) -> Fields:
    """A `Heads` field."""
    row_stride, head_stride, column_stride = x.stride()
    return (address(x), dtype_code(x), row_stride, column_stride), head_stride


def project_heads(
    x: Tensor, table: Tensor, scale: float, out: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """[rows, heads, n] from [rows, heads, depth] and [n, heads, depth]. Both may have any strides and dtype.

    Without `out`, the result has `dtype`, or that of `x`.
    """
    if x.dim() != 3 or table.shape[1:] != x.shape[1:]:
        raise ValueError(f"expected [rows, heads, depth] and [n, heads, depth]; got {[*x.shape]} and {[*table.shape]}")
    (_, heads, depth), features = x.shape, fixed_length(table)
    out = new_rows(x, heads, features, dtype=dtype or x.dtype) if out is None else out
    operands = (_heads(x), _heads(table), _joined_heads(on_huge_pages(out), heads * features))
    fields = (*operands, count(x, out), heads, features, depth, scale)
    launch("project_heads", fields, work=table.numel() * (1 + x.shape[0] // 16))
    return out
