"""The backward: one kernel, launched for dq and then with KEYS for dk and dv. No atomics.

A program owns a tile of (q, dout) and streams (k, v) past it, or with KEYS the other way round.
"""

import triton.language as tl

from fasttx_kernels.attention.backward import queries_in_range, shared_keys
from fasttx_kernels.attention.hopper.gluon_api import barrier, fence_async_shared, gl, jit, mma, mma_wait
from fasttx_kernels.attention.hopper.ring import (
    Ring,
    Steps,
    arrived,
    close_ring,
    fetch,
    hash_columns,
    make_ring,
    make_vector,
    nth_tile,
    one_a_thread,
    store_tile,
    zero_rows,
)
from fasttx_kernels.attention.memory import finish_delta, load_stats, record_at, store_records
from fasttx_kernels.attention.rules import (
    Keys,
    Rule,
    Sequence,
    View,
    Walk,
    dropout_starts,
    element,
    keep_scale,
    key_exists,
    keys_in_range,
    walk_keys,
    walk_queries,
)
from fasttx_kernels.attention.schedule import locate
from fasttx_kernels.attention.softmax import gradients
from fasttx_kernels.dropout import hashed
from fasttx_kernels.interface import Operands


@jit
def _fetch_pair(
    rings: Ring,
    sources: tl.tensor,
    steps: Steps,
    serial: tl.tensor,
    seq: Sequence,
    walk: Walk,
    own_head: tl.tensor,
    KEYS: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """With KEYS the walk repeats for each query head of the group."""
    n = walk.n_interior + walk.n_edge
    if KEYS:
        member = serial // gl.maximum(n, 1) if S.group > 1 else 0
        head, row, wanted = (
            own_head * S.group + member,
            seq.q0 + nth_tile(walk, serial - member * n) * S.block_q,
            serial < n * S.group,
        )
    else:
        head, row, wanted = own_head // S.group, seq.k0 + nth_tile(walk, serial) * S.block_k, serial < n
    for i in gl.static_range(2):
        fetch(rings[i], serial, sources[i], steps[2 + i], seq, head, row, wanted)


@jit
def load_records(records: View, seq: Sequence, head: tl.tensor, qi: tl.tensor) -> tuple[tl.tensor, ...]:
    at, inside = record_at(records, seq, head, qi), qi < seq.n_q
    return (
        gl.load(at, inside, 0.0),
        gl.load(at + 1, inside, 0.0),
        gl.load(at + 2, inside, 0.0),
        gl.load(at + 3, inside, 0.0),
    )


@jit
def store_key_gradients(
    dx: Operands,
    dk: tl.tensor,
    dv: tl.tensor,
    rule: Rule,
    seq: Sequence,
    keys: Keys,
    kv_head: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
) -> None:
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [S.block_k // 16, 1], [16, S.dim, 16])
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [S.block_k // 16, 1], [1, 0])
    exists = key_exists(rule, seq, keys, start + gl.arange(0, S.block_k, gl.SliceLayout(1, OUT)))[:, None]
    first, count = seq.k0 + start, seq.n_k - start
    store_tile(dx.k, seq, kv_head, first, count, gl.where(exists, dk * rule.scale, seq.fill), ROWS)
    store_tile(dx.v, seq, kv_head, first, count, gl.where(exists, dv * keep_scale(rule), seq.fill), ROWS)


@jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def backward(
    own_a: tl.tensor,
    own_b: tl.tensor,
    other_a: tl.tensor,
    other_b: tl.tensor,
    steps: Steps,
    dx: Operands,
    saved: View,
    KEYS: tl.constexpr,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """`saved` holds views of the output, the statistics and the records."""
    OWN: tl.constexpr = S.block_k if KEYS else S.block_q
    OTHER: tl.constexpr = S.block_q if KEYS else S.block_k
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [OWN // 16, 1], [16, OTHER, 16])
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [OWN // 16, 1], [16, S.dim, 16])
    COLS: tl.constexpr = gl.SliceLayout(0, SCORES)
    OPERAND: tl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [OWN // 16, 1], [1, 0])
    seq, own_head, start = locate(work, n_q, n_k, left, right, S.heads // S.group if KEYS else S.heads, OWN, KEYS)
    first, count = (seq.k0 if KEYS else seq.q0) + start, (seq.n_k if KEYS else seq.n_q) - start
    if count > 0:
        mine = start + gl.arange(0, OWN, gl.SliceLayout(1, SCORES))
        if KEYS:
            keys = shared_keys(rule, seq, S)
            first_query, end_query = queries_in_range(rule, seq, 0, start, S)
            walk = walk_queries(rule, seq, start, first_query, end_query, S)
        else:
            keys = keys_in_range(rule, seq, own_head, mine, S)
            walk = walk_keys(seq, keys, start, gl.minimum(start + OWN, seq.n_q) - 1, S)
        n, zero = walk.n_interior + walk.n_edge, start * 0
        own, sources = (make_ring(own_a, 1), make_ring(own_b, 1)), (other_a, other_b)
        rings = (make_ring(other_a, S.stages), make_ring(other_b, S.stages))
        fence_async_shared()
        barrier()
        fetch(own[0], zero, own_a, steps[0], seq, own_head, first, count > 0)
        fetch(own[1], zero, own_b, steps[1], seq, own_head, first, count > 0)
        for ahead in gl.static_range(tl.constexpr(S.stages)):
            _fetch_pair(rings, sources, steps, zero + ahead, seq, walk, own_head, KEYS, S)
        if not KEYS:
            row = gl.arange(0, OWN, gl.SliceLayout(1, ROWS))[:, None]
            out = gl.load(
                element(saved[0], seq, own_head, first + row, gl.arange(0, S.dim, gl.SliceLayout(0, ROWS))[None, :]),
                row < count,
                0.0,
            )
            top, log_total = load_stats(saved[1], seq, own_head, mine)
        a, b = arrived(own[0], zero), arrived(own[1], zero)
        if not KEYS:
            products = gl.convert_layout(
                gl.sum(out.to(gl.float32) * b.load(ROWS).to(gl.float32), 1), gl.SliceLayout(1, SCORES)
            )
            delta = finish_delta(products, dx.lse, seq, own_head, mine)
            hashes = hashed(dropout_starts(rule, seq, own_head, S)[0], mine)
            store_records(saved[2], seq, own_head, mine, (top, log_total, delta, hashes))
        else:  # a tile's records wait in shared memory, and take no registers during the products
            staged = (
                make_vector(gl.float32, OTHER),
                make_vector(gl.float32, OTHER),
                make_vector(gl.float32, OTHER),
                make_vector(gl.float32, OTHER),
            )

        unused = gl.full([OWN, OTHER], 0, gl.float32, SCORES)
        da, db = gl.full([OWN, S.dim], 0, gl.float32, OUT), gl.full([OWN, S.dim], 0, gl.float32, OUT)
        for member in range(S.group if KEYS else 1):
            head = own_head * S.group + member if KEYS else own_head
            starts = dropout_starts(rule, seq, head, S)
            for EDGE in gl.static_range(2):
                for step in range(walk.n_interior if EDGE else 0, n if EDGE else walk.n_interior):
                    serial, at = member * n + step, nth_tile(walk, step) * OTHER
                    theirs = at + gl.arange(0, OTHER, COLS)
                    if KEYS:
                        records = load_records(saved[2], seq, head, one_a_thread(at, OTHER))
                    c, d = arrived(rings[0], serial), arrived(rings[1], serial)
                    if EDGE:
                        if (at + OTHER > seq.n_q) if KEYS else (at < keys.clear_first) | (at + OTHER > keys.clear_end):
                            index = at + gl.arange(0, OTHER, gl.SliceLayout(1, ROWS))
                            there = index < seq.n_q if KEYS else key_exists(rule, seq, keys, index)
                            zero_rows(c, there, ROWS)
                            zero_rows(d, there, ROWS)
                    next_qk = mma(a, c.permute((1, 0)), unused, use_acc=False, is_async=True)
                    next_dp = mma(b, d.permute((1, 0)), unused, use_acc=False, is_async=True)
                    if KEYS:
                        for i in gl.static_range(3 if rule.drop is None else 4):
                            staged[i].store(records[i])
                        barrier()
                    else:
                        their_hashes = hash_columns(starts[1], at, OTHER, SCORES)
                    qk, dp = mma_wait(0, deps=[next_qk, next_dp])
                    if KEYS:
                        stats = (
                            staged[0].load(COLS)[None, :],
                            staged[1].load(COLS)[None, :],
                            staged[2].load(COLS)[None, :],
                        )
                        hashes = staged[3].load(COLS).to(gl.int32, bitcast=True)
                        draws = hashes[None, :] * hashed(starts[1], mine[:, None])
                        p, _, dqk = gradients(
                            qk, dp, stats, draws, rule, seq, head, theirs[None, :], mine[:, None], keys, S, EDGE
                        )
                        if EDGE and rule.drop is not None:
                            # This wait never blocks, but it ends the basic block: as one, it spills at 168 registers.
                            arrived(own[0], zero)
                        weights, slopes = (
                            gl.convert_layout(p.to(a.dtype), OPERAND),
                            gl.convert_layout(dqk.to(a.dtype), OPERAND),
                        )
                        next_db, next_da = mma(weights, d, db, is_async=True), mma(slopes, c, da, is_async=True)
                        db, da, weights, slopes = mma_wait(0, deps=[next_db, next_da, weights, slopes])
                    else:
                        stats, ki = (top[:, None], log_total[:, None], delta[:, None]), theirs[None, :]
                        draws = hashes[:, None] * their_hashes
                        dqk = gradients(qk, dp, stats, draws, rule, seq, head, mine[:, None], ki, keys, S, EDGE)[2]
                        slopes = gl.convert_layout(dqk.to(a.dtype), OPERAND)
                        da, slopes = mma_wait(0, deps=[mma(slopes, c, da, is_async=True), slopes])
                    barrier()
                    _fetch_pair(rings, sources, steps, serial + S.stages, seq, walk, own_head, KEYS, S)
        barrier()
        for i in gl.static_range(2):
            close_ring(own[i])
            close_ring(rings[i])
        if KEYS:
            store_key_gradients(dx, da, db, rule, seq, keys, own_head, start, S)
        else:
            store_tile(dx.q, seq, own_head, first, count, da * (rule.scale + seq.fill), ROWS)
