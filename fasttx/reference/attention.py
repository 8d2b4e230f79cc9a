"""Attention in plain PyTorch."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.reference.precision import disable_autocast

UNBOUNDED = 2**29


class Options(NamedTuple):
    """Tensors are [batch, query, head, key], with size 1 where they broadcast.

    With `cu_q` and `cu_k` the batch is 1, and its rows are sequences laid end to end. They take no
    `mask` or `bias`.
    """

    scale: float
    left: int = UNBOUNDED  # query i sees keys from i - left to i + right, counted from the last of each
    right: int = UNBOUNDED
    softcap: float | None = None
    slopes: Tensor | None = None
    key_mask: Tensor | None = None  # the keys that it drops may hold anything
    mask: Tensor | None = None
    bias: Tensor | None = None
    key_range: Tensor | None = None  # [sequences, 1, 1, 4]: first key, end, and 1 if key_mask has no holes between
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    longest_k: int = 0  # no packed sequence has more keys
    longest_q: int = 0  # nor more queries; 0 if that is not known
    dropout_p: float = 0.0
    # A relative-position bias, which packed sequences take too. It is added where `bias` is. For a key that lies d
    # places after the query, let b = buckets[clip(d, -n, n) + n]: the score gains query_bias[q, b] + key_bias[k, b].
    buckets: Tensor | None = None  # int32 [2 n + 1]
    query_bias: Tensor | None = None  # [batch, query, head, bucket]
    key_bias: Tensor | None = None  # [batch, key, head, bucket]

    @property
    def biases(self) -> tuple[Tensor | None, ...]:
        """The options that can have a gradient."""
        return self.bias, self.query_bias, self.key_bias


Attended = tuple[Tensor, Tensor]  # the output, [batch, q, heads, dim], and the log-sum-exp, [batch, q, heads, 1]
Dropout = Callable[[Tensor, int], Tensor]  # from weights, and the index of the first sequence among them


def key_range_as_mask(o: Options, k: Tensor) -> Options:
    if o.key_range is None:
        return o
    keys = torch.arange(k.shape[1], device=k.device)
    inside = (keys >= o.key_range[..., :1]) & (keys < o.key_range[..., 1:2])
    return o._replace(key_mask=inside if o.key_mask is None else inside & o.key_mask, key_range=None)


def zero_dropped_keys(x: Tensor, o: Options) -> Tensor:
    return x if o.key_mask is None else torch.where(o.key_mask.transpose(1, 3), x, 0)


def relative_bias(o: Options, ahead: Tensor, dtype: torch.dtype) -> Tensor | None:
    """[batch, head, query, key], for keys that lie `ahead` of their queries by [batch, 1, query, key]."""
    if o.buckets is None:
        return None
    farthest = o.buckets.shape[0] // 2
    bucket = o.buckets.long()[ahead.clamp(-farthest, farthest) + farthest]

    def look_up(bias: Tensor, index: Tensor) -> Tensor:
        bias, rows = bias.transpose(1, 2).to(dtype), index.shape[2]
        batch = index.shape[0] if bias.shape[0] == 1 else bias.shape[0]
        return bias.expand(batch, -1, rows, -1).gather(3, index.expand(batch, bias.shape[1], -1, -1))

    of_query = None if o.query_bias is None else look_up(o.query_bias, bucket)
    return add_terms(
        of_query, None if o.key_bias is None else look_up(o.key_bias, bucket.transpose(2, 3)).transpose(2, 3)
    )


def add_terms(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def score_terms(q: Tensor, k: Tensor, o: Options, first_query: int) -> Tensor | None:
    """A bool mask or floats to add, [batch, head, query, key]. Query 0 stands at the key `first_query`."""
    exact = torch.promote_types(q.dtype, torch.float32)
    masks = [x.transpose(1, 2) for x in (o.key_mask, o.mask) if x is not None]
    added = None if o.bias is None else o.bias.transpose(1, 2)
    banded = o.left < UNBOUNDED or o.right < UNBOUNDED
    if banded or o.slopes is not None or o.buckets is not None:
        queries = torch.arange(q.shape[1], device=q.device).view(1, 1, -1, 1) + first_query
        ahead = torch.arange(k.shape[1], device=q.device) - queries
        if banded:
            masks.append((ahead >= -o.left) & (ahead <= o.right))
        if o.slopes is not None:
            added = add_terms(added, -o.slopes.transpose(1, 2).to(exact) * ahead.abs())
        added = add_terms(added, relative_bias(o, ahead, exact))
    sees = None
    for mask in masks:
        sees = mask if sees is None else sees & mask
    if added is None:
        return sees
    added = added if added.dtype == q.dtype else added.to(exact)
    return added if sees is None else torch.where(sees, added, -torch.inf)


def softmax(q: Tensor, k: Tensor, terms: Tensor | None, o: Options) -> tuple[Tensor, Tensor]:
    """The weights, [batch, heads, q, k], and their log-sum-exp, both in at least fp32."""
    exact = torch.promote_types(q.dtype, torch.float32)
    k = k.to(exact).repeat_interleave(q.shape[2] // k.shape[2], 2)
    with disable_autocast(q):
        s = q.to(exact).transpose(1, 2) @ k.permute(0, 2, 3, 1) * o.scale
    if o.softcap is not None:
        s = torch.tanh(s / o.softcap) * o.softcap
    if terms is not None:
        s = torch.where(terms, s, -torch.inf) if terms.dtype == torch.bool else s + terms
    blind = (s == -torch.inf).all(3, keepdim=True)
    s = s.masked_fill(blind, 0)
    return s.softmax(3).masked_fill(blind, 0), s.logsumexp(3, keepdim=True).masked_fill(blind, -torch.inf)


def _weights_and_lse(q: Tensor, k: Tensor, o: Options) -> tuple[Tensor, Tensor]:
    o = key_range_as_mask(o, k)
    return softmax(q, zero_dropped_keys(k, o), score_terms(q, k, o, k.shape[1] - q.shape[1]), o)


def weights(q: Tensor, k: Tensor, o: Options) -> Tensor:
    """[batch, heads, q, k], after dropout."""
    return F.dropout(_weights_and_lse(q, k, o)[0].to(q.dtype), o.dropout_p)


def weigh(p: Tensor, v: Tensor, o: Options) -> Tensor:
    """The output, [batch, q, heads, dim], that goes with `weights`."""
    v = zero_dropped_keys(v, key_range_as_mask(o, v)).repeat_interleave(p.shape[1] // v.shape[2], 2)
    return (p @ v.transpose(1, 2)).transpose(1, 2)


def stretches(cu: Tensor, total: int, name: str) -> list[int]:
    """How many rows lie before the first sequence, in each sequence, and after the last."""
    lengths = [end - start for start, end in itertools.pairwise([0, *cu.tolist(), total])]
    if min(lengths) < 0:
        raise ValueError(f"{name} must never fall, and must lie between 0 and the {total} tokens given; got {cu}")
    return lengths


def split_bias(bias: Tensor | None, rows: list[int]) -> Sequence[Tensor | None]:
    """The part of a packed `query_bias` or `key_bias` for each stretch of rows."""
    return [bias] * len(rows) if bias is None or bias.shape[1] == 1 else bias.split(rows, 1)


def no_rows(key_bias: Tensor | None) -> Tensor | None:
    """For a call on no keys, which still gives the bias its gradient of zeros."""
    return None if key_bias is None else key_bias[:, :0]


def _padded(q: Tensor, k: Tensor, v: Tensor, o: Options, dropout: Dropout | None, index: int) -> Attended:
    p, lse = _weights_and_lse(q, k, o)
    p = F.dropout(p, o.dropout_p) if dropout is None else dropout(p, index)
    return weigh(p, v.to(p.dtype), o).to(q.dtype), lse.transpose(1, 2)


def attention(q: Tensor, k: Tensor, v: Tensor, o: Options, dropout: Dropout | None = None) -> Attended:
    """On [batch, row, head, dim]. `dropout` stands in for torch's."""
    if o.cu_q is None or o.cu_k is None:
        return _padded(q, k, v, o, dropout, 0)
    n_q, n_k = stretches(o.cu_q, q.shape[1], "cu_seqlens_q"), stretches(o.cu_k, k.shape[1], "cu_seqlens_k")
    queries, keys, values = q.split(n_q, 1), k.split(n_k, 1), v.split(n_k, 1)
    key_masks = [None] * len(n_k) if o.key_mask is None else o.key_mask.split(n_k, 3)
    query_biases, key_biases = split_bias(o.query_bias, n_q), split_bias(o.key_bias, n_k)
    results = []
    for i, sequence in enumerate(range(-1, len(n_q) - 1)):
        if i in (0, len(n_q) - 1):  # rows outside every sequence see no key
            blind = Options(o.scale, buckets=o.buckets, query_bias=query_biases[i], key_bias=no_rows(o.key_bias))
            results.append(_padded(queries[i], k[:, :0], v[:, :0], blind, None, 0))
            continue
        own = o._replace(
            slopes=o.slopes if o.slopes is None or len(o.slopes) == 1 else o.slopes[sequence, None],
            key_range=None if o.key_range is None else o.key_range[sequence, None],
            key_mask=key_masks[i],
            query_bias=query_biases[i],
            key_bias=key_biases[i],
        )
        results.append(_padded(queries[i], keys[i], values[i], own, dropout, sequence))
    outs, lses = zip(*results, strict=True)
    return torch.cat(outs, 1), torch.cat(lses, 1)
