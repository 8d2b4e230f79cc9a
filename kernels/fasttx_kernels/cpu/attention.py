"""Attention on whole sequences and on a cache, with the interface of `fasttx_kernels.attention.launcher`.

The kernels check every shape and bound, in each replay too, and raise ValueError. A recorded tensor must keep its
first dimension, so a packed tensor may also be [tokens, heads, dim], and its key mask [tokens].
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx_kernels.cpu.launch import Fields, address, count, dropout_field, dtype_code, integers, launch, new_rows
from fasttx_kernels.cpu.program import current
from fasttx_kernels.interface import Problem


def _view(x: Tensor | None, dtype: torch.dtype | None = None) -> Fields | None:
    """A `View` field, of `dtype` or else of any floats."""
    if x is None:
        return None
    if dtype is not None and x.dtype != dtype:
        raise ValueError(f"expected a tensor of {dtype}; got {x.dtype} of shape {list(x.shape)}")
    shape = x.shape if current.recorder is None else (count(x), *x.shape[1:])
    strides, missing = x.stride(), 4 - len(shape)
    if missing in (1, 3):
        shape, strides = (1,) * missing + shape, (0,) * missing + strides
    elif missing:
        raise ValueError(f"expected [batch, row, head, col] or packed [row, head, col]; got shape {list(x.shape)}")
    return address(x), 0 if dtype else dtype_code(x), shape, strides


def _problem(p: Problem) -> Fields:
    return (
        _view(p.q),
        _view(p.k),
        _view(p.v),
        p.scale,
        p.left,
        p.right,
        p.softcap,
        _view(p.slopes),
        _view(p.key_mask, torch.bool),
        _view(p.mask, torch.bool),
        _view(p.bias),
        _view(p.key_range, torch.int32),
        integers(p.cu_q),
        integers(p.cu_k),
        dropout_field(p.drop),
        _view(p.buckets, torch.int32),
        _view(p.query_bias),
        _view(p.key_bias),
    )


def _work(p: Problem) -> int:
    """A tile multiplies 16 queries at once, so a product counts as less than an element."""
    return p.q.numel() * (1 + p.k.shape[-3] // 4) + p.k.numel()


def new_output(p: Problem) -> Tensor:
    """An `out` for `forward` or `decode`. In a recording it lies in the workspace, unless it is returned."""
    return new_rows(p.q, *p.q.shape[1:-1], p.v.shape[-1], dtype=p.q.dtype)


def forward(p: Problem, out: Tensor, stats: Tensor | None = None, lse: Tensor | None = None) -> None:
    """`stats`, which the backward needs, is fp32 [batch, q, heads, 2], and `lse` fp32 [batch, q, heads, 1]."""
    if p.q.dim() == 4 and p.q.shape[1] == 1 and stats is None and p.cu_q is None and p.drop is None:
        return decode(p, None, out, lse)
    fields = (_problem(p), _view(out), _view(stats, torch.float32), _view(lse, torch.float32))
    launch("attention_forward", fields, work=_work(p))


def backward(
    p: Problem,
    out: Tensor,
    stats: Tensor,
    grads: Sequence[Tensor | None],
    dbias: Tensor | None,
    dquery_bias: Tensor | None = None,
    dkey_bias: Tensor | None = None,
) -> None:
    """`grads` holds the tensors to fill for q, k and v, then those given for out and lse. Only out's is needed."""
    dq, dk, dv, dout, dlse = grads[:5]
    given = (_view(out), _view(stats, torch.float32), _view(dout), _view(dlse, torch.float32))
    wanted = map(_view, (dq, dk, dv, dbias, dquery_bias, dkey_bias))
    launch("attention_backward", (_problem(p), *given, *wanted), work=3 * _work(p))


def decode(p: Problem, lengths: Tensor | None, out: Tensor, lse: Tensor | None = None) -> None:
    """`p.q`, `out` and `lse` have one row; `p.k` and `p.v` are the caches, of which `lengths` slots are in use.

    It takes every option but packing and dropout. A length that does not fit the cache gives NaN in its row.
    """
    fields = (_problem(p), integers(lengths), _view(out), _view(lse, torch.float32))
    launch("attention_decode", fields, work=_work(p))
