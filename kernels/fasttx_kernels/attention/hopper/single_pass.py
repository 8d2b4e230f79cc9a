"""The backward in one pass over rows of any length: five products a tile, where two passes take seven.

A block owns 128 keys and streams the queries past them. One warp fetches, two warpgroups compute, and two more
warps take turns at adding a tile's share of dq to the sums that `sums.py` describes.

Shares are added in the order of their keys, so results repeat bit for bit. A block takes its task from a ticket,
and waits only for the tile of keys before its own. That has an earlier ticket, and so is running or done, whatever
order blocks start in and however few are resident.

Every block walks from its last query to its first. Under a causal rule all then start at the same query, and
each follows the one before it. Walking upwards, a block would idle until that one had come down the diagonal.
"""

from typing import NamedTuple

import triton.language as tl

from fasttx_kernels.attention.backward import queries_in_range, shared_keys
from fasttx_kernels.attention.hopper.backward import load_records, store_key_gradients
from fasttx_kernels.attention.hopper.gluon_api import (
    await_tma_writes,
    barrier,
    fence_async_global,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    mma,
    mma_wait,
    tma_add,
    tma_store,
)
from fasttx_kernels.attention.hopper.ring import (
    Ring,
    Steps,
    arrived,
    fetch,
    make_barriers,
    make_ring,
    one_a_thread,
    wait_until_free,
    zero_rows,
)
from fasttx_kernels.attention.hopper.sums import first_slot, interleave_rows, place_of
from fasttx_kernels.attention.rules import Rule, Sequence, View, Walk, key_exists, scores, walk_queries
from fasttx_kernels.attention.schedule import locate_task
from fasttx_kernels.attention.softmax import gradients
from fasttx_kernels.attention.tiles import Tile
from fasttx_kernels.interface import UNBOUNDED, Operands, Problem
from fasttx_kernels.launch import cdiv, hardware

WRITERS = tl.constexpr(2)  # an addition makes three trips to L2 in a row, which may take longer than a step


class Task(NamedTuple):
    """A block's tile of keys, and the queries that it visits."""

    seq: Sequence
    walk: Walk
    kv_head: tl.tensor
    start: tl.tensor
    n_steps: tl.tensor


class Channels(NamedTuple):
    """What the warps share."""

    own: tuple[Ring, Ring]  # k and v
    rings: tuple[Ring, Ring]  # of q and dout
    records: "gl.shared_memory_descriptor"  # [stages * 3, block_q], filled when the stage's q is
    rings_freed: "gl.shared_memory_descriptor"
    shares: Ring  # of dq, with a stage for each writer
    shares_freed: "gl.shared_memory_descriptor"


def heads_together(p: Problem, tile: Tile) -> int:
    """So many that a head's tasks start about two steps apart. With more, its queries and sums would leave L2."""
    longest = p.q.shape[1] if p.cu_q is None else min(p.q.shape[1], p.longest_k)
    steps = max(cdiv(longest, tile.block_q), 1) * (p.q.shape[2] // p.k.shape[2])
    return cdiv((4 if p.right < UNBOUNDED else 2) * hardware(p.q).multiprocessors, steps)  # a causal walk is half


@jit
def _task_number(ticket: tl.tensor, together: tl.tensor, work: tl.tensor, n_k: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Tickets go to the first tiles of `together` heads, then to their second tiles, and so on.

    That starts the longest causal tasks first, and gives each a lead over the one that waits for it.
    """
    if work is None:
        tiles = gl.maximum((n_k + S.block_k - 1) // S.block_k, 1)
    else:
        tiles = gl.num_programs(0) // (S.heads // S.group)
    heads = gl.num_programs(0) // tiles  # of all sequences, unless they are packed
    first = ticket // tiles // together * together
    rest, size = ticket - first * tiles, gl.minimum(together, heads - first)
    head, tile = first + rest % size, rest // size
    return head * tiles + tile if work is None else tile * heads + head


@jit
def _walk(rule: Rule, seq: Sequence, start: tl.tensor, S: tl.constexpr) -> Walk:
    """Empty for a tile of keys outside the sequence."""
    first, end = queries_in_range(rule, seq, 0, start, S)
    return walk_queries(rule, seq, start, first, gl.where((start >= 0) & (start < seq.n_k), end, 0), S)


@jit
def _queries(task: Task, step: tl.tensor, S: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A step's head and first query. A group's heads change fastest, so that walks of any length keep in step."""
    tile = task.walk.first + (task.n_steps - 1 - step) // S.group
    return task.kv_head * S.group + step % S.group, tile * S.block_q


@jit
def _produce(channels: Channels, sources: tl.tensor, steps: Steps, records: View, task: Task, S: tl.constexpr) -> None:
    for step in range(task.n_steps):
        head, at = _queries(task, step, S)
        fields = load_records(records, task.seq, head, one_a_thread(at, S.block_q))
        wait_until_free(channels.rings_freed, step)
        for i in gl.static_range(3):
            channels.records.index(step % S.stages * 3 + i).store(fields[i])
        barrier()
        for i in gl.static_range(2):
            fetch(channels.rings[i], step, sources[i], steps[2 + i], task.seq, head, task.seq.q0 + at, True)


@jit
def _write(
    channels: Channels,
    sums: tl.tensor,
    counters: tl.tensor,
    slot: tl.tensor,
    shared_end: tl.tensor,
    task: Task,
    WRITER: tl.constexpr,
    S: tl.constexpr,
) -> None:
    """The tile of keys before this one visits the same queries up to `shared_end`. No earlier tile gets further."""
    turn = task.start // S.block_k
    for step in range(WRITER, task.n_steps, WRITERS):
        head, at = _queries(task, step, S)
        place = place_of(slot, head, at, S)
        if at < shared_end:
            while gl.atomic_add(counters + place, 0, sem="acquire") != turn:
                pass
            fence_async_global()
            tma_add(sums, [place * S.block_q, 0], arrived(channels.shares, step))
        else:
            tma_store(sums, [place * S.block_q, 0], arrived(channels.shares, step))
        await_tma_writes()
        fence_async_global()
        barrier()
        mbarrier.arrive(channels.shares_freed.index(WRITER))
        gl.atomic_xchg(counters + place, turn + 1, sem="release")


@jit
def _consume(channels: Channels, dx: Operands, rule: Rule, task: Task, S: tl.constexpr) -> None:
    """Scores are held with keys for rows. The softmax runs beside dp's product, and storing a share beside dk's."""
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, S.block_q, 16])
    OUT: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, S.dim, 16])
    ACROSS: tl.constexpr = 128 // S.block_q  # the warpgroups split a share's columns, unless it has rows for both
    SHARE: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [8 // ACROSS, ACROSS], [16, S.dim // ACROSS, 16])
    COLS: tl.constexpr = gl.SliceLayout(0, SCORES)
    OPERAND: tl.constexpr = gl.DotOperandLayout(0, OUT, 2)
    ROWS: tl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    seq, walk, keys = task.seq, task.walk, shared_keys(rule, task.seq, S)
    ki = task.start + gl.arange(0, S.block_k, gl.SliceLayout(1, SCORES))
    dk, dv = gl.full([S.block_k, S.dim], 0, gl.float32, OUT), gl.full([S.block_k, S.dim], 0, gl.float32, OUT)
    if task.n_steps > 0:
        k, v = arrived(channels.own[0], task.start * 0), arrived(channels.own[1], task.start * 0)
        exists = key_exists(rule, seq, keys, task.start + gl.arange(0, S.block_k, gl.SliceLayout(1, ROWS)))
        n_interior = walk.n_interior
        if gl.min(exists.to(gl.int32), 0) == 0:  # dq is a sum over the keys, so those that do not exist need a mask
            n_interior *= 0
            zero_rows(k, exists, ROWS)
            zero_rows(v, exists, ROWS)
        exchange = gl.allocate_shared_memory(k.dtype, [1, S.block_k, S.block_q], k.layout)
        unused = gl.full([S.block_k, S.block_q], 0, gl.float32, SCORES)
        no_share = gl.full([S.block_q, S.dim], 0, gl.float32, SHARE)
        for step in range(task.n_steps):
            head, at = _queries(task, step, S)
            q, dout = arrived(channels.rings[0], step), arrived(channels.rings[1], step)
            if at + S.block_q > seq.n_q:
                inside = at + gl.arange(0, S.block_q, gl.SliceLayout(1, ROWS)) < seq.n_q
                zero_rows(q, inside, ROWS)
                zero_rows(dout, inside, ROWS)
            # Products take a 64-bit descriptor for every 16 terms. Hoisted out of the loop those would spill, so
            # their addresses depend on a zero that the compiler cannot see through.
            zero = at >> 31
            k, v = channels.own[0].tiles.index(zero), channels.own[1].tiles.index(zero)
            next_qk = mma(k, q.permute((1, 0)), unused, use_acc=False, is_async=True)
            next_dp = mma(v, dout.permute((1, 0)), unused, use_acc=False, is_async=True)
            qk = mma_wait(1, deps=[next_qk])
            qi, tile = at + gl.arange(0, S.block_q, COLS)[None, :], at // S.block_q
            if (tile < walk.interior) | (tile >= walk.interior + n_interior):
                qk = scores(qk, rule, seq, head, qi, ki[:, None], keys, True)  # plain scores are the products, masked
            first = step % S.stages * 3
            top = channels.records.index(first).load(COLS)[None, :]
            log_total = channels.records.index(first + 1).load(COLS)[None, :]
            # The weights do not depend on dp, which is still on its way. The compiler computes them once.
            p = gradients(qk, unused, (top, log_total, top), qi, rule, seq, head, qi, ki[:, None], keys, S, False)[0]
            # Here this wait also ends the basic block: ptxas would hoist the next one above the exponentials.
            wait_until_free(channels.shares_freed, step)
            row = (top, log_total, channels.records.index(first + 2).load(COLS)[None, :])
            dp = mma_wait(0, deps=[next_dp])
            dqk = gradients(qk, dp, row, qi, rule, seq, head, qi, ki[:, None], keys, S, False)[2].to(k.dtype)
            weights = gl.convert_layout(p.to(k.dtype), OPERAND)
            next_dv = mma(weights, dout, dv, is_async=True)
            slopes_by_key = exchange.index(zero)
            slopes_by_key.store(dqk)
            fence_async_shared()
            barrier()
            slopes = gl.convert_layout(dqk, OPERAND)
            next_share = mma(slopes_by_key.permute((1, 0)), k, no_share, use_acc=False, is_async=True)
            next_dk = mma(slopes, q, dk, is_async=True)
            share, dv, weights = mma_wait(1, deps=[next_share, next_dv, weights])
            writer = step % channels.shares_freed.shape[0]
            channels.shares.tiles.index(writer).store(interleave_rows(share))
            dk, slopes = mma_wait(0, deps=[next_dk, slopes])
            fence_async_shared()  # just before the wait, it would crash the ptxas of CUDA 12.8
            barrier()
            mbarrier.arrive(channels.rings_freed.index(step % S.stages))
            mbarrier.arrive(channels.shares.filled.index(writer))
    store_key_gradients(dx, dk, dv, rule, seq, keys, task.kv_head, task.start, S)


@jit(do_not_specialize=["n_places", "together", "n_q", "n_k", "left", "right"])
def backward(
    k: tl.tensor,
    v: tl.tensor,
    q: tl.tensor,
    dout: tl.tensor,
    steps: Steps,
    sums: tl.tensor,
    counters: tl.tensor,
    n_places: tl.tensor,
    together: tl.tensor,
    dx: Operands,
    records: View,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """For plain scores without dropout. Launched with the eight warps that compute, each on 16 keys."""
    tl.static_assert(S.block_k == 128 and (S.block_q == 64 or S.block_q == 128))
    number = _task_number(gl.atomic_add(counters + n_places, 1, sem="relaxed"), together, work, n_k, S)
    seq, kv_head, start = locate_task(number, work, n_q, n_k, left, right, S.heads // S.group, S.block_k, True)
    walk = _walk(rule, seq, start, S)
    task = Task(seq, walk, kv_head, start, (walk.n_interior + walk.n_edge) * S.group)
    channels = Channels(
        (make_ring(k, 1), make_ring(v, 1)),
        (make_ring(q, S.stages), make_ring(dout, S.stages)),
        gl.allocate_shared_memory(gl.float32, [S.stages * 3, S.block_q], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_barriers(S.stages, 1),
        make_ring(sums, WRITERS),
        make_barriers(WRITERS, 1),
    )
    fence_async_shared()
    barrier()
    fetch(channels.own[0], start * 0, k, steps[0], seq, kv_head, seq.k0 + start, task.n_steps > 0)
    fetch(channels.own[1], start * 0, v, steps[1], seq, kv_head, seq.k0 + start, task.n_steps > 0)
    slot, before = first_slot(seq, work, S), _walk(rule, seq, start - S.block_k, S)
    shared_end = (before.first + before.n_interior + before.n_edge) * S.block_q
    gl.warp_specialize(
        [
            (_consume, (channels, dx, rule, task, S)),
            (_produce, (channels, (q, dout), steps, records, task, S)),
            (_write, (channels, sums, counters, slot, shared_end, task, tl.constexpr(0), S)),
            (_write, (channels, sums, counters, slot, shared_end, task, tl.constexpr(1), S)),
        ],
        [1, 1, 1],  # warps of the producer and the writers
        [24, 24, 24],  # and their registers, which leave 240 for each thread that computes
    )
