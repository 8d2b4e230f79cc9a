"""The attention functions of flash-attn 2, under its names and signatures, on fasttx's kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.attention_checks import (
    checked_operands,
    checked_options,
    checked_sequences,
    with_bounds,
)
from fasttx.ops.backends import choose_backend
from fasttx.ops.checks import ArgumentError
from fasttx.ops.dispatch import autocast
from fasttx.reference.attention import UNBOUNDED, Options

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
]

Result = Any  # a tensor, or three with `return_attn_probs`; a union would fail the callers of the untyped original
_PADDED, _PACKED = ("batch", "seq", "heads", "dim"), ("tokens", "heads", "dim")


class _Keywords(NamedTuple):
    """What all six functions take, but for `deterministic`: the backward always is."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    return_attn_probs: bool


def _unbound(name: str, x: Tensor, count: int, layout: tuple[str, ...]) -> tuple[Tensor, ...]:
    if x.dim() != len(layout) + 1 or x.shape[-3] != count:
        expected = ", ".join((*layout[:-2], str(count), *layout[-2:]))
        raise ArgumentError(f"{name} must be [{expected}]; got {list(x.shape)}")
    return x.unbind(-3)


def _shift_causal_alibi_lse(lse: Tensor, o: Options, key_count: int) -> Tensor:
    """Return flash-attn's log-sum-exp from fasttx's, both [batch, q, heads, 1].

    Its causal kernel adds slope * key_index to a score, where fasttx subtracts slope * distance. The two differ by
    slope * the query's position among the keys. It runs that kernel whenever the window is (unbounded, 0), and
    treats a left side of at least the longest key length as unbounded.
    """
    max_key_count = key_count if o.cu_k is None else o.longest_k
    if o.slopes is None or o.right != 0 or o.left < min(max_key_count, UNBOUNDED):
        return lse
    slopes, queries = o.slopes.to(lse.dtype), torch.arange(lse.shape[1], device=lse.device)
    if o.cu_q is None or o.cu_k is None:
        return lse + slopes * (queries + key_count - lse.shape[1])[:, None, None]
    if (sequence_count := o.cu_q.shape[0] - 1) == 0:
        return lse
    sequences = torch.bucketize(queries, o.cu_q[1:-1], right=True)
    positions = queries + (o.cu_k.diff() - o.cu_q[1:])[sequences]
    return lse + slopes.expand(sequence_count, -1, -1, -1)[sequences, 0] * positions[:, None, None]


def _attend(
    operands: Sequence[Tensor],
    keywords: _Keywords,
    bounds: tuple[Tensor, Tensor, int, int] | None = None,
    joined: Tensor | None = None,
) -> Result:
    """`joined` is the one tensor that holds all three `operands`, and then gets its gradient in one piece."""
    if keywords.return_attn_probs and keywords.dropout_p:
        raise ArgumentError(
            "fasttx cannot honour return_attn_probs=True with dropout: its kernels never store the dropout mask. "
            "Pass dropout_p=0.0 for the log-sum-exp, or call fasttx.attention_weights for the probabilities"
        )
    if not isinstance(keywords.window_size, tuple | list) or len(keywords.window_size) != 2:
        raise ArgumentError(f"window_size must be (left, right), with -1 for unbounded; got {keywords.window_size}")
    left, right = (None if side < 0 else side for side in keywords.window_size)
    q, k, v = checked_operands(operands[0], operands[1], operands[2], _PADDED if bounds is None else _PACKED)
    o = checked_options(
        q,
        q.shape[0] if bounds is None else checked_sequences(q, bounds[0], bounds[1]),
        causal=keywords.causal,
        window=(left, right),
        alibi_slopes=None if keywords.alibi_slopes is None else keywords.alibi_slopes.detach(),
        softcap=None if keywords.softcap <= 0 else keywords.softcap,
        dropout_p=keywords.dropout_p,
        scale=keywords.softmax_scale,
    )
    o, backend = o if bounds is None else with_bounds(o, *bounds), choose_backend(q)
    if joined is not None and not keywords.return_attn_probs:
        attend = backend.attend_fused if bounds is None else backend.attend_packed
        return attend(joined.flatten(-3, -2), k.shape[2], o).contiguous()
    out, lse = backend.attend(q, k, v, o, lse=keywords.return_attn_probs)
    out = (out if bounds is None else out.squeeze(0)).contiguous()
    if lse is None:
        return out
    lse = _shift_causal_alibi_lse(lse, o, k.shape[1])[..., 0].transpose(1, 2)
    lse = lse.masked_fill(lse.isneginf(), torch.inf)  # flash-attn's mark of a query that sees no key
    return out, (lse if bounds is None else lse[0]).contiguous(), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`fasttx.attention` on [batch, seq, heads, dim]. A negative side of the window, or a softcap of 0, is off."""
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _attend((q, k, v), keywords)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with kv as [batch, seq, 2, kv_heads, dim]."""
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _attend((q, *_unbound("kv", kv, 2, _PADDED)), keywords)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` on [batch, seq, 3, heads, dim]."""
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    qkv = autocast(qkv)
    return _attend(_unbound("qkv", qkv, 3, _PADDED), keywords, joined=qkv)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`fasttx.varlen_attention` on [tokens, heads, dim]."""
    if block_table is not None:
        raise ArgumentError(
            "fasttx cannot honour block_table: it has no paged cache. Gather each sequence's pages into k and v"
        )
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    return _attend((q, k, v), keywords, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with kv as [tokens, 2, kv_heads, dim]."""
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    bounds = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend((q, *_unbound("kv", kv, 2, _PACKED)), keywords, bounds)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` on [tokens, 3, heads, dim]."""
    keywords = _Keywords(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    qkv, bounds = autocast(qkv), (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(_unbound("qkv", qkv, 3, _PACKED), keywords, bounds, joined=qkv)
