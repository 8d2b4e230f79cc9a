"""The stand-in for torch's scaled_dot_product_attention."""

import math

import torch
from torch import Tensor

from fasttx.ops.attention_api import by_query, with_bool_mask
from fasttx.ops.attention_checks import checked_operands, default_scale
from fasttx.ops.backends import choose_backend
from fasttx.ops.break_even import attention_pays
from fasttx.ops.checks import (
    ArgumentError,
    check_broadcast,
    check_device,
    check_probability,
)
from fasttx.ops.dispatch import autocast, uses_kernels
from fasttx.ops.repeat import repeated, suits
from fasttx.reference.attention import UNBOUNDED, Options


def _four_dimensions(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """[batch, head, row, col], with the leading dimensions broadcast and merged."""
    return x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A stand-in for `torch.nn.functional.scaled_dot_product_attention`, top-left causal rule included."""
    if attn_mask is None and not dropout_p and suits(query, key, value):
        return repeated(_stand_in, (query, key, value), (None, 0.0, is_causal, scale, enable_gqa))
    return _stand_in(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


def is_left_to_torch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, dropout_p: float) -> bool:
    return min(query.dim(), key.dim(), value.dim()) < 2 or not (
        uses_kernels(query, key, value, attn_mask) or attention_pays(query, key, value, attn_mask, dropout_p)
    )


def _stand_in(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if is_left_to_torch(query, key, value, attn_mask, dropout_p):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    check_probability("dropout_p", dropout_p)
    rank = max(query.dim(), key.dim(), value.dim())
    q, k, v = query, key, value
    if not q.dim() == k.dim() == v.dim() == 4 or q.shape[:2] != k.shape[:2] or k.shape[:2] != v.shape[:2]:
        q, k, v, batch = _broadcast_operands(q, k, v, enable_gqa)
    else:
        batch = q.shape[:1]
    heads_first = q.is_contiguous() or q.stride(1) > q.stride(2)  # torch's output follows the query's order in memory
    q, k, v = checked_operands(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), ("batch", "seq", "heads", "dim")
    )
    o = Options(
        default_scale(scale, q.shape[3]),
        right=q.shape[1] - k.shape[1] if is_causal else UNBOUNDED,
        dropout_p=float(dropout_p),
    )
    if attn_mask is not None:
        attn_mask = autocast(attn_mask)
        check_device("query", q, attn_mask=attn_mask)
        if attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
            raise ArgumentError(f"attn_mask must be bool, float32 or the query's {q.dtype}; got {attn_mask.dtype}")
        check_broadcast("attn_mask", attn_mask, (*batch, q.shape[2], q.shape[1], k.shape[1])[-rank:])
        mask = by_query(
            _four_dimensions(attn_mask[(None,) * max(3 - attn_mask.dim(), 0)], batch) if len(batch) > 1 else attn_mask
        )
        o = with_bool_mask(o, mask) if mask.dtype == torch.bool else o._replace(bias=mask)
    out = choose_backend(q).attend(q, k, v, o, heads_first=heads_first)[0].transpose(1, 2)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _broadcast_operands(
    q: Tensor, k: Tensor, v: Tensor, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """torch's rule: every dimension before the last two broadcasts, and grouped heads repeat."""
    q, k, v = (x[(None,) * max(4 - x.dim(), 0)] for x in (q, k, v))
    batches = [list(x.shape[:-3]) for x in (q, k, v)]
    try:
        batch = tuple(torch.broadcast_shapes(*batches))
    except RuntimeError:
        raise ArgumentError(f"the batches of query, key and value must broadcast; got {batches}") from None
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if grouped else max(counts)
    if any(count == 0 or heads % count if grouped else count not in (1, heads) for count in counts):
        advice = "divide the query's" if grouped else "equal the query's or be 1, unless enable_gqa=True"
        raise ArgumentError(f"the heads of key and value must {advice}; got {counts[0]}, {counts[1]} and {counts[2]}")
    kv_heads = math.lcm(counts[1], counts[2])
    q, k, v = (
        x.expand(*x.shape[:-3], wanted, -1, -1) if count in (1, wanted) else x.repeat_interleave(wanted // count, -3)
        for x, count, wanted in zip((q, k, v), counts, (heads, kv_heads, kv_heads), strict=True)
    )
    return _four_dimensions(q, batch), _four_dimensions(k, batch), _four_dimensions(v, batch), batch
