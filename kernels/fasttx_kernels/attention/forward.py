"""The portable forward: a tile of queries walks over its keys."""

import triton
import triton.language as tl

from fasttx_kernels.attention.memory import dot, load_rows, store_rows, store_stats, tile_indices
from fasttx_kernels.attention.rules import (
    Keys,
    Rule,
    Sequence,
    View,
    Walk,
    drop_weights,
    dropout_starts,
    key_exists,
    keys_in_range,
    scores,
    tile_at,
    walk_keys,
)
from fasttx_kernels.attention.schedule import locate
from fasttx_kernels.attention.softmax import advance, finish
from fasttx_kernels.chain import await_inputs
from fasttx_kernels.dropout import column_keys, hashed
from fasttx_kernels.interface import Operands


@triton.jit
def load_keys(
    x: Operands,
    rule: Rule,
    seq: Sequence,
    keys: Keys,
    kv_head: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    ki = start + tl.arange(0, S.block_k)
    exists = key_exists(rule, seq, keys, ki)
    k = load_rows(x.k, seq, kv_head, seq.k0 + start, exists, S.dim, S.block_dim, EDGE)
    v = load_rows(x.v, seq, kv_head, seq.k0 + start, exists, S.value_dim, S.block_value_dim, EDGE)
    return k, v, tile_indices(start, S.block_k), exists


@triton.jit
def attend(
    q: tl.tensor,
    x: Operands,
    rule: Rule,
    seq: Sequence,
    keys: Keys,
    walk: Walk,
    head: tl.tensor,
    kv_head: tl.tensor,
    qi: tl.tensor,
    S: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The sum of values under unnormalised weights, with each row's top score and total weight."""
    acc = tl.full([S.block_q, S.block_value_dim], 0, tl.float32)
    top = tl.full([S.block_q], -float("inf"), tl.float32)
    total = tl.full([S.block_q], 0, tl.float32)
    starts = dropout_starts(rule, seq, head, S)
    for EDGE in tl.static_range(1 - S.interior, 2):
        for step in range(walk.n_edge if EDGE else walk.n_interior):
            k, v, ki, _ = load_keys(x, rule, seq, keys, kv_head, tile_at(walk, step, EDGE) * S.block_k, S, EDGE)
            s = scores(dot(q, k.T, None), rule, seq, head, qi[:, None], ki[None, :], keys, EDGE)
            p, shrink, top, total = advance(s, top, total, rule)
            draws = hashed(starts[0], qi[:, None]) * column_keys(starts[1], ki, S.block_q)
            acc = dot(drop_weights(p, rule, draws), v, acc * shrink[:, None])
    return acc, top, total


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def forward(
    x: Operands,
    stats: View,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    await_inputs(S.chained)
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, S.block_q, False)
    if start < seq.n_q:
        qi = start + tl.arange(0, S.block_q)
        q = load_rows(x.q, seq, head, seq.q0 + start, qi < seq.n_q, S.dim, S.block_dim, True)
        keys = keys_in_range(rule, seq, head, qi, S)
        walk = walk_keys(seq, keys, start, tl.minimum(start + S.block_q, seq.n_q) - 1, S)
        acc, top, total = attend(q, x, rule, seq, keys, walk, head, head // S.group, qi, S)
        factor, top, log_total, lse = finish(top, total, rule, seq)
        store_rows(x.out, seq, head, seq.q0 + start, qi < seq.n_q, S.value_dim, acc * factor[:, None])
        store_stats(stats, x.lse, seq, head, qi, top, log_total, lse)
