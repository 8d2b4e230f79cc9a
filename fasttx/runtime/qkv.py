"""From a layer's input to the heads that attend, and to the terms that relative positions add to their scores."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.attention import split_heads
from fasttx.ops.backends import Backend
from fasttx.ops.linear import Weights
from fasttx.reference.attention import Options
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime.stack import (
    Attention,
    Disentangled,
    Linear,
    NormPart,
    RelativeBias,
    Rotary,
    WeightsView,
    as_projection,
)


def project_to_heads(x: Tensor, linears: tuple[Linear, ...], head_dim: int, backend: Backend) -> Tensor:
    return torch.unflatten(backend.project(x, [as_projection(linear) for linear in linears]), -1, (-1, head_dim))


def apply_norm(x: Tensor, norm: NormPart, backend: Backend) -> Tensor:
    if not isinstance(norm, Norm):
        return norm(x)
    return x if norm.kind == "none" else backend.add_norm(x, None, norm).y


def _rotate(
    x: Tensor,
    norms: list[tuple[int, NormPart]],
    rotary: Rotary | None,
    positions: Tensor | None,
    backend: Backend,
    by_head: bool = False,
) -> Tensor:
    """Only a layer that rotates its heads has norms for them, or holds them `by_head`."""
    if rotary is None or positions is None:
        return x
    fused = [(heads, norm) for heads, norm in norms if isinstance(norm, Norm)]
    if len(fused) < len(norms):
        *parts, rest = x.tensor_split(list(itertools.accumulate(heads for heads, _ in norms)), -2)
        normed = [apply_norm(part, norm, backend).to(x.dtype) for part, (_, norm) in zip(parts, norms, strict=True)]
        x, fused = torch.cat([*normed, rest], -2), [(heads, NO_NORM) for heads, _ in norms]
    return backend.rotate_heads(x, fused, positions, rotary.inv_freq, scale=rotary.scale, by_head=by_head)


def project_qkv(x: Tensor, a: Attention, rotary: Rotary | None, positions: Tensor | None, backend: Backend) -> Tensor:
    """[..., query heads + 2 * kv_heads, dim], after any norm and rotation."""
    qkv = project_to_heads(x, a.qkv, a.head_dim, backend)
    norms = [(qkv.shape[-2] - 2 * a.kv_heads, a.q_norm), (a.kv_heads, a.k_norm)]
    return _rotate(qkv, norms, rotary, positions, backend, a.by_head)


def _apart(a: Attention) -> tuple[tuple[Linear, ...], tuple[Linear, ...]] | None:
    """The projections that give q, and those that give k and v, unless one that cannot be split gives all three."""
    if len(a.qkv) > 1:
        return a.qkv[:1], a.qkv[1:]
    if a.by_head or not isinstance(a.qkv[0], Weights | WeightsView):
        return None
    view = WeightsView(*a.qkv[0])
    first, end = view.rows or (0, view.weight.shape[view.transposed])
    middle = end - 2 * a.kv_heads * a.head_dim
    return (view._replace(rows=(first, middle)),), (view._replace(rows=(middle, end)),)


def project_some_queries(
    x: Tensor,
    a: Attention,
    rotary: Rotary | None,
    positions: Tensor | None,
    backend: Backend,
    rows: Tensor,
    row_positions: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The queries of `rows` alone, [rows, heads, dim], and the keys and values of all, [..., 2 * kv_heads, dim]."""
    if (linears := _apart(a)) is None:
        q, kv = project_qkv(x, a, rotary, positions, backend).tensor_split([-2 * a.kv_heads], -2)
        return backend.gather_rows(q.flatten(-2), rows).unflatten(-1, (-1, a.head_dim)), kv
    q = project_to_heads(backend.gather_rows(x, rows), linears[0], a.head_dim, backend)
    kv = project_to_heads(x, linears[1], a.head_dim, backend)
    return (
        _rotate(q, [(q.shape[-2], a.q_norm)], rotary, row_positions, backend),
        _rotate(kv, [(a.kv_heads, a.k_norm)], rotary, positions, backend),
    )


def _with_disentangled(o: Options, q: Tensor, k: Tensor, d: Disentangled, longest: int, backend: Backend) -> Options:
    embeddings, buckets, reach = d.embeddings, d.buckets, longest - 1
    if 2 * reach < len(d.near_buckets):  # most of the embeddings stand for distances that do not occur
        middle = len(embeddings) // 2
        embeddings, buckets = embeddings[middle - reach : middle + reach + 1], d.near_buckets[-2 * reach - 1 :]
    embeddings = apply_norm(embeddings, d.norm, backend)
    embeddings = F.dropout(embeddings, d.dropout_p) if d.dropout_p else embeddings

    def bias(x: Tensor, linear: Linear | None) -> Tensor | None:
        if linear is None:
            return None
        return backend.project_heads(x, project_to_heads(embeddings, (linear,), x.shape[-1], backend), o.scale)

    return o._replace(buckets=buckets, query_bias=bias(q, d.keys), key_bias=bias(k, d.queries))


def with_relative_positions(o: Options, qkv: Tensor, a: Attention, backend: Backend) -> Options:
    if a.relative is None:
        return o
    if isinstance(a.relative, RelativeBias):
        return o._replace(buckets=a.relative.buckets, query_bias=a.relative.table.T[None, None])
    q, k, _ = split_heads(qkv, a.kv_heads)
    return _with_disentangled(o, q, k, a.relative, qkv.shape[1] if o.cu_q is None else o.longest_k, backend)
