"""The portable backward. Each gradient element has one writer, so results repeat bit for bit.

`query_pass` gives dq, and `key_pass` dk and dv. When one tile holds all of a sequence's keys,
`key_pass` gives dq as well: five products a tile and one launch, against seven and two.
"""

import triton
import triton.language as tl

from fasttx_kernels.attention.forward import load_keys
from fasttx_kernels.attention.memory import (
    dot,
    finish_delta,
    load_rows,
    load_stats,
    record_at,
    store_records,
    store_rows,
    tile_indices,
)
from fasttx_kernels.attention.rules import (
    Keys,
    Rule,
    Sequence,
    View,
    dropout_starts,
    element,
    keep_scale,
    keys_in_range,
    plan_walk,
    tile_at,
    walk_keys,
    walk_queries,
)
from fasttx_kernels.attention.schedule import locate, sequence
from fasttx_kernels.attention.softmax import gradients
from fasttx_kernels.dropout import column_keys, hashed
from fasttx_kernels.interface import Operands


@triton.jit
def _load_queries(
    x: Operands,
    dx: Operands,
    stats: View,
    records: View,
    seq: Sequence,
    head: tl.tensor,
    start: tl.tensor,
    hash_start: tl.tensor,
    S: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile of q and dout with its records, which are computed unless they are stored."""
    qi = start + tl.arange(0, S.block_q)
    q = load_rows(x.q, seq, head, seq.q0 + start, qi < seq.n_q, S.dim, S.block_dim, EDGE)
    dout = load_rows(dx.out, seq, head, seq.q0 + start, qi < seq.n_q, S.value_dim, S.block_value_dim, EDGE)
    if records is None:
        top, log_total = load_stats(stats, seq, head, qi)
        products = tl.full([S.block_q], 0, tl.float32)
        if not S.single_pass:
            out = load_rows(x.out, seq, head, seq.q0 + start, qi < seq.n_q, S.value_dim, S.block_value_dim, EDGE)
            products = tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1)
        delta, hashes = finish_delta(products, dx.lse, seq, head, qi), hashed(hash_start, qi)
    else:
        at = record_at(records, seq, head, qi)[:, None] + tl.arange(0, 4)[None, :]
        even, odd = tl.split(tl.reshape(tl.load(at, qi[:, None] < seq.n_q, 0.0), S.block_q, 2, 2))
        top, delta = tl.split(even)
        log_total, hashes = tl.split(odd)
    return q, dout, tile_indices(start, S.block_q), (top, log_total, delta, hashes.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def query_pass(
    x: Operands,
    dx: Operands,
    stats: View,
    records: View,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, S.block_q, False)
    if start < seq.n_q:
        starts = dropout_starts(rule, seq, head, S)
        q, dout, qi, record = _load_queries(x, dx, stats, None, seq, head, start, starts[0], S, True)
        store_records(records, seq, head, qi, record)
        top, log_total, delta, hashes = record
        row = (top[:, None], log_total[:, None], delta[:, None])
        keys = keys_in_range(rule, seq, head, qi, S)
        walk = walk_keys(seq, keys, start, tl.minimum(start + S.block_q, seq.n_q) - 1, S)
        dq = tl.full([S.block_q, S.block_dim], 0, tl.float32)
        for EDGE in tl.static_range(1 - S.interior, 2):
            for step in range(walk.n_edge if EDGE else walk.n_interior):
                at = tile_at(walk, step, EDGE) * S.block_k
                k, v, ki, _ = load_keys(x, rule, seq, keys, head // S.group, at, S, EDGE)
                qk, dp = dot(q, k.T, None), dot(dout, v.T, None)
                draws = hashes[:, None] * column_keys(starts[1], ki, S.block_q)
                dqk = gradients(qk, dp, row, draws, rule, seq, head, qi[:, None], ki[None, :], keys, S, EDGE)[2]
                dq = dot(dqk, k, dq)
        store_rows(dx.q, seq, head, seq.q0 + start, qi < seq.n_q, S.dim, dq * (rule.scale + seq.fill))


@triton.jit
def queries_in_range(
    rule: Rule, seq: Sequence, head: tl.tensor, start: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first query whose key range touches the tile of keys at `start`, and the end of them."""
    first, end = seq.n_q * 0, tl.where(seq.n_live > 0, seq.n_q, 0)
    if S.range_by_query:
        first, end = seq.n_q, first
        for chunk in range(0, seq.n_q, 256):
            qi = tl.minimum(chunk + tl.arange(0, 256), seq.n_q - 1)
            at = element(rule.key_range, seq, head, qi, 0)
            touches = (tl.load(at) < start + S.block_k) & (tl.load(at + 1) > start)
            first = tl.minimum(first, tl.min(tl.where(touches, qi, seq.n_q)))
            end = tl.maximum(end, tl.max(tl.where(touches, qi + 1, 0)))
    elif rule.key_range is not None:
        keys = keys_in_range(rule, seq, head, first, S)
        end = tl.where((keys.first < start + S.block_k) & (keys.end > start), end, 0)
    return first, end


@triton.jit
def shared_keys(rule: Rule, seq: Sequence, S: tl.constexpr) -> Keys:
    """The keys that exist for all heads and queries: a key range of theirs is only a summary of masks."""
    zero = seq.n_live * 0
    keys = Keys(zero, seq.n_live, zero, zero)
    if rule.key_range is not None and rule.mask is None and rule.bias is None:
        keys = keys_in_range(rule, seq, 0, zero, S)
    return keys


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def key_pass(
    x: Operands,
    dx: Operands,
    stats: View,
    records: View,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Scores are held with keys for rows."""
    seq, kv_head, start = locate(work, n_q, n_k, left, right, S.heads // S.group, S.block_k, True)
    if (start < seq.n_k) | (start == 0):
        keys = shared_keys(rule, seq, S)
        k, v, ki, exists = load_keys(x, rule, seq, keys, kv_head, start, S, True)
        dk = tl.full([S.block_k, S.block_dim], 0, tl.float32)
        dv = tl.full([S.block_k, S.block_value_dim], 0, tl.float32)
        for member in range(S.group):
            head = kv_head * S.group + member
            starts = dropout_starts(rule, seq, head, S)
            if S.single_pass:  # every dq is written, also where a query sees nothing
                walk = plan_walk(start, tl.where(start == 0, seq.n_q, 0), start, start, S.block_q, False)
            else:
                first, end = queries_in_range(rule, seq, head, start, S)
                walk = walk_queries(rule, seq, start, first, end, S)
            # An empty walk must bypass the wait after the loop too: ptxas serialises every wgmma if it sees
            # accumulators zeroed on the way to a wait.
            if not S.single_pass or walk.n_edge > 0:
                for EDGE in tl.static_range(1 - S.interior, 2):
                    for step in range(walk.n_edge if EDGE else walk.n_interior):
                        at = tile_at(walk, step, EDGE) * S.block_q
                        q, dout, qi, record = _load_queries(x, dx, stats, records, seq, head, at, starts[0], S, EDGE)
                        top, log_total, delta, hashes = record
                        row = (top[None, :], log_total[None, :], delta[None, :])
                        qk, dp = dot(k, q.T, None), dot(v, dout.T, None)
                        draws = hashes[None, :] * hashed(starts[1], ki[:, None])
                        p, _, dqk = gradients(
                            qk, dp, row, draws, rule, seq, head, qi[None, :], ki[:, None], keys, S, EDGE
                        )
                        dv = dot(p, dout, dv)
                        dk = dot(dqk, q, dk)
                        if S.single_pass:
                            dq = dot(dqk.to(k.dtype).T, k, None) * (rule.scale + seq.fill)
                            store_rows(dx.q, seq, head, seq.q0 + at, qi < seq.n_q, S.dim, dq)
        dk = tl.where(exists[:, None], dk * rule.scale, seq.fill)
        dv = tl.where(exists[:, None], dv * keep_scale(rule), seq.fill)
        store_rows(dx.k, seq, kv_head, seq.k0 + start, ki < seq.n_k, S.dim, dk)
        store_rows(dx.v, seq, kv_head, seq.k0 + start, ki < seq.n_k, S.value_dim, dv)


@triton.jit
def score_gradients(
    x: Operands,
    dx: Operands,
    stats: View,
    rule: Rule,
    seq: Sequence,
    head: tl.tensor,
    first_query: tl.tensor,
    first_key: tl.tensor,
    S: tl.constexpr,
) -> tl.tensor:
    """Of any one tile, with queries for rows."""
    starts = dropout_starts(rule, seq, head, S)
    q, dout, qi, record = _load_queries(x, dx, stats, None, seq, head, first_query, starts[0], S, True)
    top, log_total, delta, hashes = record
    keys = shared_keys(rule, seq, S)
    k, v, ki, _ = load_keys(x, rule, seq, keys, head // S.group, first_key, S, True)
    row = (top[:, None], log_total[:, None], delta[:, None])
    qk, dp = dot(q, k.T, None), dot(dout, v.T, None)
    draws = hashes[:, None] * column_keys(starts[1], ki, S.block_q)
    return gradients(qk, dp, row, draws, rule, seq, head, qi[:, None], ki[None, :], keys, S, True)[1]


@triton.jit
def _share(program: tl.tensor, count: tl.tensor, SUMMED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Peel one axis off a program number: the range that it covers there, and what is left."""
    if SUMMED:
        first, end, rest = program * 0, program * 0 + count, program
    else:
        first, end, rest = program % count, program % count + 1, program // count
    return first, end, rest


@triton.jit(do_not_specialize=["batch", "n_q", "n_k", "left", "right"])
def bias_pass(
    x: Operands,
    dx: Operands,
    stats: View,
    dbias: View,
    rule: Rule,
    batch: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """A tile of the bias's gradient. SUMMED says where it broadcasts: batch, queries, heads, keys.

    Recomputing the scores keeps memory linear: the gradient never exists before it is summed.
    """
    k_first, k_end, program = _share(tl.program_id(0), tl.cdiv(n_k, S.block_k), SUMMED[3])
    q_first, q_end, program = _share(program, tl.cdiv(n_q, S.block_q), SUMMED[1])
    h_first, h_end, program = _share(program, S.heads, SUMMED[2])
    b_first, b_end, program = _share(program, batch, SUMMED[0])
    zero = program * 0
    total = tl.full([S.block_q, S.block_k], 0, tl.float32)
    for k_tile in range(k_first, k_end):
        for q_tile in range(q_first, q_end):
            for head in range(h_first, h_end):
                for index in range(b_first, b_end):
                    seq = sequence(index, zero, n_q, zero, n_k, left, right, zero)
                    total += score_gradients(x, dx, stats, rule, seq, head, q_tile * S.block_q, k_tile * S.block_k, S)

    rows = q_first * S.block_q + tl.arange(0, 1 if SUMMED[1] else S.block_q)[:, None]
    cols = k_first * S.block_k + tl.arange(0, 1 if SUMMED[3] else S.block_k)[None, :]
    by_key = tl.sum(total, 0)[None, :] if SUMMED[1] else total
    summed = tl.sum(by_key, 1)[:, None] if SUMMED[3] else by_key
    own = sequence(b_first, zero, n_q, zero, n_k, left, right, zero)
    tl.store(element(dbias, own, h_first, rows, cols), summed, (rows < n_q) & (cols < n_k))
