"""Who sees whom, and with what score. Every attention kernel, Triton or Gluon, asks here.

Causality, windows, padding and packing give each query a range of keys. Masks and a bias come on
top. Query and key indices `qi` and `ki` count from the start of their sequence and broadcast
against each other, so the same rule serves a tile held either way round.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fasttx_kernels.attention.lanes import between, look_up
from fasttx_kernels.dropout import kept, stream_starts
from fasttx_kernels.elementary import LOG2E, tanh
from fasttx_kernels.interface import Dropout, Seal
from fasttx_kernels.launch import Pointer

LN2 = tl.constexpr(0.6931471805599453)


class View(NamedTuple):
    """[batch, row, head, col] with its strides. Packed tensors have a batch stride of 0."""

    ptr: Pointer
    batch: int
    row: int
    head: int
    col: int


class Rule(NamedTuple):
    """None switches a part off. Masks and bias have a query for a row and a key for a column."""

    key_mask: View | None  # bool; the keys that it drops are never read
    mask: View | None  # bool
    bias: View | None
    key_range: View | None  # int32 (first key, end, no holes between) for each sequence, or for each query
    slopes: View | None  # ALiBi
    drop: Dropout | None
    scale: float
    softcap: float | None
    buckets: View | None = None  # int32, with a column for each distance from -farthest to farthest
    query_bias: View | None = None  # these two have a token for a row and a bucket for a column
    key_bias: View | None = None
    farthest: int | None = None
    n_buckets: int | None = None
    seal: Seal = None


class Shape(NamedTuple):
    """What a kernel is compiled for."""

    heads: int
    group: int  # query heads to a key head
    dim: int
    value_dim: int
    block_dim: int
    block_value_dim: int
    block_q: int
    block_k: int
    stages: int
    interior: bool  # whether tiles that need no mask get a loop of their own
    range_by_query: bool
    single_pass: bool = False  # whether one tile holds all of a sequence's keys
    persistent: bool = False  # whether a block takes many tiles of queries, with a warp that only fetches
    chained: bool = False  # whether the launch depends on the kernel before it, as chain.py describes


class Sequence(NamedTuple):
    index: tl.tensor  # int64
    q0: tl.tensor  # first row, when packed
    n_q: tl.tensor
    k0: tl.tensor
    n_k: tl.tensor
    before: tl.tensor  # query i sees keys [i + before, i + after)
    after: tl.tensor
    n_live: tl.tensor  # n_k, or 0 for rows that belong to no sequence
    fill: tl.tensor  # 0, or NaN when the sequence bounds make no sense


class Keys(NamedTuple):
    """The keys that a tile of queries may see, before the window is applied."""

    first: tl.tensor
    end: tl.tensor
    clear_first: tl.tensor  # between these, no mask hides anything from any query of the tile
    clear_end: tl.tensor


class Walk(NamedTuple):
    """A run of tiles, with a stretch inside it that needs no masking."""

    first: tl.tensor
    interior: tl.tensor
    n_interior: tl.tensor
    n_edge: tl.tensor


@triton.jit
def element(x: View, seq: Sequence, head: tl.tensor, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    start = x.ptr + seq.index * x.batch + tl.cast(head, tl.int64) * x.head
    return start + tl.cast(row, tl.int64) * x.row + tl.cast(col, tl.int64) * x.col


@triton.jit
def keys_in_range(rule: Rule, seq: Sequence, head: tl.tensor, qi: tl.tensor, S: tl.constexpr) -> Keys:
    """`qi` is the tile's vector of queries. It is read only when each query has a key range of its own."""
    first, end = seq.n_live * 0, seq.n_live
    clear_first, clear_end = first, end
    if rule.key_range is None:
        if rule.key_mask is not None or rule.mask is not None:
            clear_end = first
    elif S.range_by_query:
        at = element(rule.key_range, seq, head, tl.minimum(qi, seq.n_q - 1), 0)
        firsts, ends = tl.load(at), tl.load(at + 1)
        first, end = tl.min(firsts), tl.max(ends)
        clear_first, clear_end = tl.max(firsts), tl.min(ends * tl.load(at + 2))
    else:
        at = element(rule.key_range, seq, head, 0, 0)
        first, end = tl.load(at), tl.minimum(tl.load(at + 1), end)
        clear_first, clear_end = first, end * tl.load(at + 2)
    return Keys(first, end, clear_first, clear_end)


@triton.jit
def plan_walk(
    first: tl.tensor,
    end: tl.tensor,
    clear_first: tl.tensor,
    clear_end: tl.tensor,
    BLOCK: tl.constexpr,
    INTERIOR: tl.constexpr,
) -> Walk:
    """The tiles that touch [first, end). Those inside [clear_first, clear_end) are the interior."""
    first = tl.maximum(first, 0)
    first_tile = first // BLOCK
    end_tile = tl.where(end > first, (end + BLOCK - 1) // BLOCK, first_tile)
    interior = (tl.maximum(clear_first, first) + BLOCK - 1) // BLOCK
    n_interior = tl.maximum(tl.minimum(tl.maximum(clear_end, 0) // BLOCK, end_tile) - interior, 0) * INTERIOR
    return Walk(first_tile, interior, n_interior, end_tile - first_tile - n_interior)


@triton.jit
def walk_keys(seq: Sequence, keys: Keys, first_query: tl.tensor, last_query: tl.tensor, S: tl.constexpr) -> Walk:
    return plan_walk(
        tl.maximum(first_query + seq.before, keys.first),
        tl.minimum(last_query + seq.after, keys.end),
        tl.maximum(last_query + seq.before, keys.clear_first),
        tl.minimum(first_query + seq.after, keys.clear_end),
        S.block_k,
        S.interior,
    )


@triton.jit
def walk_queries(
    rule: Rule, seq: Sequence, start: tl.tensor, first: tl.tensor, end: tl.tensor, S: tl.constexpr
) -> Walk:
    """The queries among [first, end) that may see the tile of keys at `start`.

    Keys that nobody sees need no mask here: their gradients are rows of their own, zeroed afterwards.
    But an interior tile reads the bias of all its keys, so they must lie inside the sequence.
    """
    last = tl.minimum(start + S.block_k, seq.n_k) - 1
    clear_end = tl.minimum(start - seq.before + 1, end)
    if rule.mask is not None:
        clear_end = first
    elif rule.bias is not None:
        clear_end = tl.where(start + S.block_k <= seq.n_k, clear_end, first)
    first, end = tl.maximum(start - seq.after + 1, first), tl.minimum(last - seq.before + 1, end)
    return plan_walk(first, end, last - seq.after + 1, clear_end, S.block_q, S.interior)


@triton.jit
def tile_at(walk: Walk, step: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """The edge steps go over both ends of the walk and jump the interior."""
    if EDGE:
        tile = walk.first + step
        tile += tl.where(tile >= walk.interior, walk.n_interior, 0)
    else:
        tile = walk.interior + step
    return tile


@triton.jit
def key_exists(rule: Rule, seq: Sequence, keys: Keys, ki: tl.tensor) -> tl.tensor:
    """False for keys whose memory may hold anything."""
    exists = (ki >= keys.first) & (ki < keys.end)
    if rule.key_mask is not None:
        exists &= tl.load(element(rule.key_mask, seq, 0, 0, seq.k0 + ki), exists, 0) != 0
    return exists


@triton.jit
def _pair(x: View, seq: Sequence, head: tl.tensor, qi: tl.tensor, ki: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """A mask that varies along the keys would make each element a load of its own."""
    inside = (qi < seq.n_q) & (ki < seq.n_k) if EDGE else qi < seq.n_q
    return tl.load(element(x, seq, head, qi, ki), inside, 0)


@triton.jit
def bucket_of(buckets: View, farthest: tl.tensor, ahead: tl.tensor) -> tl.tensor:
    """For keys that lie so far `ahead` of their queries."""
    entry = tl.minimum(tl.maximum(ahead + farthest, 0), 2 * farthest)
    return look_up(buckets.ptr + entry.to(tl.int64) * buckets.col, True)


@triton.jit
def _relative_bias(
    rule: Rule, seq: Sequence, head: tl.tensor, qi: tl.tensor, ki: tl.tensor, EDGE: tl.constexpr
) -> tl.tensor:
    """NaN where a bucket lies outside the biases. Zero for queries past the end, whose weights must stay finite."""
    bucket = bucket_of(rule.buckets, rule.farthest, ki - (qi + (seq.n_k - seq.n_q))).to(tl.uint32)
    last = tl.cast(rule.n_buckets, tl.uint32) - 1
    bias, bucket = tl.where(bucket > last, float("nan"), -0.0), tl.minimum(bucket, last)
    if rule.query_bias is not None:
        bias += look_up(element(rule.query_bias, seq, head, seq.q0 + qi, bucket), qi < seq.n_q).to(tl.float32)
    if rule.key_bias is not None:
        bias += look_up(element(rule.key_bias, seq, head, seq.k0 + ki, bucket), ki < seq.n_k).to(tl.float32)
    return tl.where(qi < seq.n_q, bias, 0.0) if EDGE else bias


@triton.jit
def to_log2(rule: Rule) -> tl.tensor:
    """What turns a difference of `scores` into a power of two.

    Subtracting before scaling costs one more instruction than a fused multiply-add, whose rounding
    error overflows the exponential once scores reach 2**31.
    """
    factor = tl.cast(rule.scale, tl.float32)
    if rule.softcap is not None or rule.slopes is not None or rule.bias is not None or rule.buckets is not None:
        factor = tl.cast(1.0, tl.float32)
    return factor * LOG2E


@triton.jit
def scores(
    qk: tl.tensor,
    rule: Rule,
    seq: Sequence,
    head: tl.tensor,
    qi: tl.tensor,
    ki: tl.tensor,
    keys: Keys,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """Scores from raw products; -inf where the query does not see the key.

    Plain attention leaves the scale to `to_log2`.
    """
    s = qk
    if rule.softcap is not None:
        s = tanh(s * (rule.scale / rule.softcap)) * rule.softcap
    elif rule.slopes is not None or rule.bias is not None or rule.buckets is not None:
        s *= rule.scale
    if rule.slopes is not None:
        slope = tl.load(element(rule.slopes, seq, head, 0, 0)).to(tl.float32)
        s -= slope * tl.abs(qi + (seq.n_k - seq.n_q) - ki).to(tl.float32)
    if rule.bias is not None:
        s += _pair(rule.bias, seq, head, qi, ki, EDGE).to(tl.float32)
    if rule.buckets is not None:
        s += _relative_bias(rule, seq, head, qi, ki, EDGE)
    if EDGE:
        # A thread holds few rows and many columns, so the bounds are worked out for the rows.
        if ki.shape[1] == 1:
            columns, first = qi, ki - seq.after + 1
            end = tl.where((ki >= keys.first) & (ki < keys.end), ki - seq.before + 1, 0)
        else:
            columns, first, end = ki, tl.maximum(qi + seq.before, keys.first), tl.minimum(qi + seq.after, keys.end)
        sees = between(columns, first, end, rule.bias is None and rule.mask is None)  # their loads impose a layout
        if rule.key_mask is not None:
            sees &= key_exists(rule, seq, keys, ki)
        if rule.mask is not None:
            sees &= _pair(rule.mask, seq, head, qi, ki, EDGE) != 0
        s = tl.where(sees, s, -float("inf"))
    return s


@triton.jit
def dropout_starts(rule: Rule, seq: Sequence, head: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """What a head's queries, and its keys, are `hashed` from. Without dropout nothing reads the hashes."""
    starts = tl.cast(0, tl.uint32), tl.cast(0, tl.uint32)
    if rule.drop is not None:
        starts = stream_starts(rule.drop, seq.index * S.heads + head)
    return starts


@triton.jit
def drop_weights(p: tl.tensor, rule: Rule, draws: tl.tensor) -> tl.tensor:
    """Zero the dropped weights. The rest are scaled once, at the end, by `keep_scale`.

    Given a constant zero, LLVM would select after rounding to half precision, and unpack and repack every pair.
    """
    if rule.drop is not None:
        p = tl.where(kept(rule.drop, draws), p, rule.drop.scale * 0.0)
    return p


@triton.jit
def keep_scale(rule: Rule) -> tl.tensor:
    scale = tl.cast(1.0, tl.float32)
    if rule.drop is not None:
        scale *= rule.drop.scale
    return scale
