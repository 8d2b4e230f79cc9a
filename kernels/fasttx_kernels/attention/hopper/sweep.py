"""One tile of queries against its keys, as both forward kernels compute it.

While the softmax works on one tile's scores, the tensor cores weigh the last tile's values.
"""

from typing import NamedTuple

import triton.language as tl

from fasttx_kernels.attention.hopper.gluon_api import barrier, gl, jit, mbarrier, mma, mma_wait
from fasttx_kernels.attention.hopper.ring import Ring, arrived, fetch, hash_columns, nth_tile, store_tile, zero_rows
from fasttx_kernels.attention.memory import store_stats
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
    to_log2,
    walk_keys,
)
from fasttx_kernels.attention.softmax import advance, finish
from fasttx_kernels.dropout import hashed


class Task(NamedTuple):
    """A block's tile of queries, and the keys that it visits."""

    seq: Sequence
    head: tl.tensor
    start: tl.tensor
    keys: Keys
    walk: Walk
    n_tiles: tl.tensor


@jit
def plan_task(seq: Sequence, head: tl.tensor, start: tl.tensor, rule: Rule, S: tl.constexpr) -> Task:
    keys = keys_in_range(rule, seq, head, start, S)
    walk = walk_keys(seq, keys, start, gl.minimum(start + S.block_q, seq.n_q) - 1, S)
    return Task(seq, head, start, keys, walk, walk.n_interior + walk.n_edge)


@jit
def fetch_keys(ring: Ring, feed: tl.tensor, serial: tl.tensor, step: tl.tensor, task: Task, S: tl.constexpr) -> None:
    """Tile `step` of k or v, if the walk is that long. `feed` is the descriptor with its steps."""
    row = task.seq.k0 + nth_tile(task.walk, step) * S.block_k
    fetch(ring, serial + step, feed[0], feed[1], task.seq, task.head // S.group, row, step < task.n_tiles)


@jit
def release(ring: Ring, feed: tl.tensor, serial: tl.tensor, step: tl.tensor, task: Task, S: tl.constexpr) -> None:
    """Every warp is done with tile `step`. With a producer, `feed` is the barriers on which it waits for that."""
    if S.persistent:
        mbarrier.arrive(feed.index((serial + step) % S.stages))
    else:
        fetch_keys(ring, feed, serial, step + S.stages, task, S)


@jit
def _meet(meeting: "gl.shared_memory_descriptor") -> None:
    """Wait for the other warpgroup. Two phases leave the barrier as it was, so nobody counts the meetings."""
    for parity in gl.static_range(2):
        barrier()
        mbarrier.arrive(meeting.index(0))
        mbarrier.wait(meeting.index(0), parity)


@jit
def _values(
    ring: Ring,
    serial: tl.tensor,
    start: tl.tensor,
    rule: Rule,
    task: Task,
    meeting: "gl.shared_memory_descriptor",
    HALF: tl.constexpr,
    EDGE: tl.constexpr,
    S: tl.constexpr,
) -> tl.tensor:
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    tile = arrived(ring, serial)
    if EDGE:
        if (start < task.keys.clear_first) | (start + S.block_k > task.keys.clear_end):
            if HALF == 0:
                ki = start + gl.arange(0, S.block_k, gl.SliceLayout(1, ROWS))
                zero_rows(tile, key_exists(rule, task.seq, task.keys, ki), ROWS)
            if S.persistent:
                _meet(meeting)
    return tile


@jit
def nothing_seen(qi: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The weighted values, top score and total weight before any key."""
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.dim, 16])
    total = (qi * 0).to(gl.float32)
    return gl.full([qi.shape[0], S.dim], 0, gl.float32, OUT), total - float("inf"), total


@jit
def sweep(
    own: Ring,
    own_serial: tl.tensor,
    rings: Ring,
    feeds: tl.tensor,
    serial: tl.tensor,
    rule: Rule,
    task: Task,
    qi: tl.tensor,
    LAZY: tl.constexpr,
    S: tl.constexpr,
    meeting: "gl.shared_memory_descriptor" = None,
    HALF: tl.constexpr = 0,
) -> tuple[tl.tensor, ...]:
    """Walk over at least one tile of keys, and release all but the last values. `serial` counts earlier tiles.

    LAZY keeps the first tile's top score for all others, which saves the maximum and all rescaling.
    Where two warpgroups share the rings, HALF says which this is, and they wait for each other at `meeting`.
    """
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.block_k, 16])
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.dim, 16])
    WEIGHTS: tl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    seq, head, n = task.seq, task.head, task.n_tiles
    cols = gl.arange(0, S.block_k, gl.SliceLayout(0, SCORES))[None, :]
    unused = gl.full([qi.shape[0], S.block_k], 0, gl.float32, SCORES)
    acc, top, total = nothing_seen(qi, S)
    starts = dropout_starts(rule, seq, head, S)
    hashes = hashed(starts[0], qi[:, None])

    q, start = arrived(own, own_serial), nth_tile(task.walk, 0) * S.block_k
    qk = mma_wait(0, deps=[mma(q, arrived(rings[0], serial).permute((1, 0)), unused, use_acc=False, is_async=True)])
    barrier()
    release(rings[0], feeds[0], serial, n * 0, task, S)
    s = scores(qk, rule, seq, head, qi[:, None], start + cols, task.keys, True)
    p, shrink, top, total = advance(s, top, total, rule)
    p = drop_weights(p, rule, hashes * hash_columns(starts[1], start, S.block_k, SCORES))
    weights = gl.convert_layout(p.to(q.dtype), WEIGHTS)

    middle = gl.maximum(task.walk.n_interior, 1)
    for EDGE in gl.static_range(2):
        for step in range(middle if EDGE else 1, n if EDGE else middle):
            v = _values(rings[1], serial + step - 1, start, rule, task, meeting, HALF, EDGE, S)
            next_qk = mma(q, arrived(rings[0], serial + step).permute((1, 0)), unused, use_acc=False, is_async=True)
            next_acc = mma(weights, v, acc, is_async=True)
            start = nth_tile(task.walk, step) * S.block_k
            s = scores(mma_wait(1, deps=[next_qk]), rule, seq, head, qi[:, None], start + cols, task.keys, EDGE)
            if LAZY:
                p = gl.exp2(s * to_log2(rule) - (top * to_log2(rule))[:, None])
                total += gl.sum(p, 1)
            else:
                p, shrink, top, total = advance(s, top, total, rule)
            p = drop_weights(p, rule, hashes * hash_columns(starts[1], start, S.block_k, SCORES))
            # This wait never blocks, but it ends the basic block: ptxas would hoist the next one above the softmax.
            arrived(own, own_serial)
            acc, weights = mma_wait(0, deps=[next_acc, weights])
            barrier()
            for i in gl.static_range(2):
                release(rings[i], feeds[i], serial, step - i, task, S)
            if not LAZY:
                acc *= gl.convert_layout(shrink, gl.SliceLayout(1, OUT))[:, None]
            weights = gl.convert_layout(p.to(q.dtype), WEIGHTS)
    last = _values(rings[1], serial + n - 1, start, rule, task, meeting, HALF, True, S)
    acc, weights = mma_wait(0, deps=[mma(weights, last, acc, is_async=True), weights])
    return acc, top, total


@jit
def is_unsound(top: tl.tensor, total: tl.tensor, rule: Rule, task: Task, qi: tl.tensor, q: Ring) -> tl.tensor:
    """The guard of a LAZY sweep: weights that may have overflowed, or a top too large for a fused multiply-add."""
    limit: tl.constexpr = 6e4 if q.tiles.dtype == gl.float16 else 1e18
    sound = (total < limit) & (gl.abs(top * to_log2(rule)) < 256)
    return (task.n_tiles > 1) & (gl.min((sound | (qi >= task.seq.n_q)).to(gl.int32), 0) == 0)


@jit
def store_results(
    results: View, sums: tl.tensor, rule: Rule, task: Task, start: tl.tensor, qi: tl.tensor, S: tl.constexpr
) -> None:
    """`results` holds views of the output, the statistics and the log-sum-exp. `qi` begins at `start`."""
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.dim, 16])
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    seq = task.seq
    factor, top, log_total, natural = finish(sums[1], sums[2], rule, seq)
    acc = sums[0] * gl.convert_layout(factor, gl.SliceLayout(1, OUT))[:, None]
    store_tile(results[0], seq, task.head, seq.q0 + start, seq.n_q - start, acc, ROWS)
    store_stats(results[1], results[2], seq, task.head, qi, top, log_total, natural)
