"""The block's attention: on padded or packed sequences, on a cache, or on an encoder's output."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.attention import split_heads
from fasttx.ops.backends import Backend
from fasttx.reference import attention as reference
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.runtime.cache import KVCache
from fasttx.runtime.packing import Layout
from fasttx.runtime.plan import PaddedQueries, Past
from fasttx.runtime.qkv import project_qkv, project_some_queries, project_to_heads, with_relative_positions
from fasttx.runtime.read_rows import ReadRows
from fasttx.runtime.stack import Attention, Rotary


class Context(NamedTuple):
    """What a layer knows of the call. Tokens are [batch, seq, width], or [rows, width] if packed or one a sequence."""

    backend: Backend
    visibility: Options  # who sees whom
    positions: Tensor | None = None
    layout: Layout = Layout()
    mask: Tensor | None = None  # the caller's, for a stack's `convolution`
    memory: Tensor | None = None  # what cross attention reads
    memory_visibility: Options | None = None
    cache: KVCache | None = None
    slots: Tensor | None = None  # each token's place in the cache
    reads_cache: bool = False  # its keys are those of `visibility`. Unless that packs them, a sequence has one query.
    past: Past | None = None  # for padded tokens, in place of a cache
    wants_keys: bool = False
    wants_qkv: bool = False  # in a recording, in place of `wants_keys`
    wants_weights: bool = False  # padded tokens only, as is the next
    padded_queries: PaddedQueries = "zeros"
    # These differ from layer to layer.
    layer: int = 0
    rotary: Rotary | None = None
    read: ReadRows | None = None  # in the last layer


class Observed(NamedTuple):
    """What a caller asked to see of one layer. The layer's output was computed from these very tensors."""

    keys: Tensor | None = None  # [batch, kv_heads, seq, dim]
    values: Tensor | None = None
    weights: Tensor | None = None  # [batch, heads, seq, seq]
    qkv: Tensor | None = None  # packed, after any rotation; it may have no query heads


def _joined(own: Options, visibility: Options) -> Options:
    """The layer's scale, window and score options, under the call's masks and sequence bounds."""
    bias = own.bias if visibility.bias is None else visibility.bias if own.bias is None else own.bias + visibility.bias
    return visibility._replace(
        scale=own.scale,
        left=min(own.left, visibility.left),
        right=min(own.right, visibility.right),
        softcap=own.softcap,
        slopes=own.slopes,
        bias=bias,
        dropout_p=own.dropout_p,
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, options: Options, backend: Backend) -> Tensor:
    return (
        backend.attend(q, k, v, options)[0] if options.cu_q is None else backend.attend_packed_apart(q, k, v, options)
    )


def _append_to_cache(qkv: Tensor, kv_heads: int, c: Context) -> None:
    if c.cache is not None and c.slots is not None:
        c.cache.append(c.layer, c.slots, qkv[..., -2 * kv_heads :, :], c.backend)


def self_attention(x: Tensor, attention: Attention, c: Context) -> tuple[Tensor, Observed]:
    """From the sublayer's input to its heads side by side. In the last layer, those of the rows that are read."""
    if c.read is not None and c.read.key_range is not None:
        return _attention_of_read_rows(x, attention, c.read, c)
    attended, observed = _attention_of_all(project_qkv(x, attention, c.rotary, c.positions, c.backend), attention, c)
    attended = attended.flatten(-2)
    return attended if c.read is None else c.backend.gather_rows(attended, c.read.rows), observed


def _attention_on_cache(q: Tensor, options: Options, c: Context) -> Tensor:
    assert c.cache is not None
    keys, values = c.cache.view(c.layer, packed=options.cu_q is not None)
    if options.cu_q is not None:
        return _attend(q, keys, values, options, c.backend)
    return c.backend.attend_cache(q[:, None], keys, values, c.cache.lengths, options)[0][:, 0]


def _attention_of_all(qkv: Tensor, attention: Attention, c: Context) -> tuple[Tensor, Observed]:
    """From [..., query heads + 2 * kv_heads, dim] to [..., query heads, dim]."""
    kv_heads = attention.kv_heads
    _append_to_cache(qkv, kv_heads, c)
    options = with_relative_positions(_joined(attention.options, c.visibility), qkv, attention, c.backend)
    if c.reads_cache:
        return _attention_on_cache(qkv[:, : -2 * kv_heads], options, c), Observed()
    if c.past is not None or c.wants_keys or c.wants_weights or c.padded_queries != "zeros":
        return _observed_attention(split_heads(qkv, kv_heads)[0], qkv, kv_heads, options, c)
    if options.cu_q is None:
        return c.backend.attend_fused(qkv, kv_heads, options), Observed()
    return c.backend.attend_packed(qkv, kv_heads, options), Observed(qkv=qkv if c.wants_qkv else None)


def _attention_of_read_rows(x: Tensor, attention: Attention, read: ReadRows, c: Context) -> tuple[Tensor, Observed]:
    q, kv = project_some_queries(x, attention, c.rotary, c.positions, c.backend, read.rows, read.positions)
    _append_to_cache(kv, attention.kv_heads, c)
    options = read.options(_joined(attention.options, c.visibility))
    attended, observed = _observed_attention(
        q[:, None] if options.cu_q is None else q, kv, attention.kv_heads, options, c
    )
    return attended.flatten(1), observed._replace(qkv=kv if c.wants_qkv else None)


def cache_entries(qkv: Tensor, kv_heads: int, layout: Layout) -> tuple[Tensor, Tensor]:
    """Keys and values as transformers keeps them."""
    keys, values = (layout.unpack(x).transpose(1, 2).contiguous() for x in split_heads(qkv, kv_heads)[1:])
    return keys, values


def _spreading(q: Tensor, o: Options, kind: PaddedQueries) -> tuple[Tensor, Options]:
    """Which queries attend to all positions alike, as bool [batch, seq], and the options under which they do."""
    assert o.key_mask is not None
    attended = o.key_mask[:, 0, 0]
    if kind == "blank":  # their scores are overwritten, and get no gradient
        return ~attended, Options(0.0, dropout_p=o.dropout_p)
    n_k = attended.shape[1]
    before, at = F.pad(attended.cumsum(1), (1, 0)), torch.arange(n_k - q.shape[1], n_k, device=q.device)
    blind = before[:, (at + o.right + 1).clamp(max=n_k)] == before[:, (at - o.left).clamp(min=0)]
    exact = torch.promote_types(q.dtype, torch.float32)
    lowest = q.new_full((1, 1, 1, 1), torch.finfo(exact).min, dtype=exact)  # it absorbs the scores, not their gradient
    return blind, o._replace(left=UNBOUNDED, right=UNBOUNDED, key_mask=None, bias=lowest)


def _after_past(past: Past, layer: int, k: Tensor, v: Tensor, o: Options) -> tuple[Tensor, Tensor, Options]:
    """The keys and values that the caller's cache holds once it has taken these, and the options for them."""
    end, entry = past.length + k.shape[1], past.extend(layer, k.transpose(1, 2), v.transpose(1, 2))
    k, v = (x[:, :, :end].transpose(1, 2).to(k.dtype) for x in entry)
    return k, v, o if o.key_mask is None else o._replace(key_mask=o.key_mask[..., -k.shape[1] :])


def _observed_attention(q: Tensor, qkv: Tensor, kv_heads: int, options: Options, c: Context) -> tuple[Tensor, Observed]:
    _, k, v = split_heads(qkv, kv_heads)
    keys = values = None
    if c.past is not None:
        k, v, options = _after_past(c.past, c.layer, k, v, options)
    elif c.wants_keys:
        keys, values = cache_entries(qkv, kv_heads, c.layout)
        if qkv.requires_grad:
            k, v = (c.layout.pack(x.transpose(1, 2)) for x in (keys, values))
    spread = None if c.padded_queries == "zeros" else _spreading(q, options, c.padded_queries)
    if not c.wants_weights:
        attended = _attend(q, k, v, options, c.backend)
        if spread is not None:
            attended = torch.where(spread[0][..., None, None], _attend(q, k, v, spread[1], c.backend), attended)
        return attended, Observed(keys, values)
    weights = reference.weights(q, k, options)
    if spread is not None:
        weights = torch.where(spread[0][:, None, :, None], reference.weights(q, k, spread[1]), weights)
    if c.layout.shown is not None:
        weights = torch.where(c.layout.shown[:, None, :, None], weights, 0)
    return reference.weigh(weights, v, options._replace(key_mask=None)), Observed(keys, values, weights)


def cross_attention(x: Tensor, attention: Attention, c: Context) -> Tensor:
    assert c.memory is not None and c.memory_visibility is not None
    q = project_to_heads(x, attention.qkv[:1], attention.head_dim, c.backend)
    k, v = project_to_heads(c.memory, attention.qkv[1:], attention.head_dim, c.backend).chunk(2, -2)
    return _attend(q, k, v, _joined(attention.options, c.memory_visibility), c.backend).flatten(-2)
