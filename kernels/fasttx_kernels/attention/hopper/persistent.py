"""The forward with one block on each multiprocessor, for heads so wide that no second block would fit.

One warpgroup fetches, and runs ahead into the next task while two others finish the last. Each of those
holds 64 of a task's queries. All three work out the same tasks, so only barriers pass between them.

The block goes over its tasks twice: all of them with the lazy maximum, and then, exactly, those that its guard refused.
"""

from typing import NamedTuple

import triton.language as tl

from fasttx_kernels.attention.hopper.gluon_api import barrier, fence_async_shared, gl, jit, mbarrier
from fasttx_kernels.attention.hopper.ring import (
    Ring,
    Steps,
    fetch,
    make_barriers,
    make_ring,
    make_vector,
    one_a_thread,
    wait_until_free,
)
from fasttx_kernels.attention.hopper.sweep import (
    Task,
    fetch_keys,
    is_unsound,
    nothing_seen,
    plan_task,
    release,
    store_results,
    sweep,
)
from fasttx_kernels.attention.rules import Rule, View
from fasttx_kernels.attention.schedule import locate_task

ALL_TURNS = tl.constexpr(-1)  # a set of turns is a word, with a bit for each turn modulo 32


class Channels(NamedTuple):
    """What the warps share. Pairs of `queries`, `queries_freed` and `refused` have one for each warpgroup."""

    queries: tuple[Ring, Ring]
    queries_freed: tuple["gl.shared_memory_descriptor", ...]
    rings: tuple[Ring, Ring]  # of k and v
    rings_freed: tuple["gl.shared_memory_descriptor", ...]
    refused: tuple["gl.shared_memory_descriptor", ...]  # the turns to repeat
    judged: "gl.shared_memory_descriptor"  # completes once both warpgroups have written `refused`
    meeting: "gl.shared_memory_descriptor"  # where the second warpgroup waits while the first zeroes rows of v


@jit
def _task(
    turn: tl.tensor, turns: tl.tensor, rule: Rule, work: tl.tensor, sizes: tl.tensor, S: tl.constexpr
) -> tuple[Task, tl.tensor]:
    """The block's task in this turn, and whether it has one among `turns`.

    Causal tasks shorten as their numbers rise, so blocks take them in reverse order in every other turn.
    """
    n_tasks, n_q, n_k, left, right = sizes
    blocks, block = gl.num_programs(0), gl.program_id(0)
    number = turn * blocks + gl.where(turn % 2 == 0, block, blocks - 1 - block)
    seq, head, start = locate_task(
        gl.minimum(number, n_tasks - 1), work, n_q, n_k, left, right, S.heads, S.block_q, False
    )
    wanted = (number < n_tasks) & (start < seq.n_q) & ((turns >> turn % 32 & 1) != 0)
    return plan_task(seq, head, start, rule, S), wanted


@jit
def _count_turns(turns: tl.tensor, n_tasks: tl.tensor) -> tl.tensor:
    return gl.where(turns == 0, 0, (n_tasks - 1) // gl.num_programs(0) + 1)


@jit
def _refused_turns(channels: Channels) -> tl.tensor:
    EACH: tl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    mbarrier.wait(channels.judged.index(0), 0)
    return gl.max(channels.refused[0].load(EACH) | channels.refused[1].load(EACH), 0)


@jit
def _produce(
    channels: Channels, sources: tl.tensor, steps: Steps, rule: Rule, work: tl.tensor, sizes: tl.tensor, S: tl.constexpr
) -> None:
    own_serial, serial, turns = sizes[0] * 0, sizes[0] * 0, sizes[0] * 0 + ALL_TURNS
    for EXACT in gl.static_range(2):
        if EXACT:
            turns = _refused_turns(channels)
        for turn in range(_count_turns(turns, sizes[0])):
            task, wanted = _task(turn, turns, rule, work, sizes, S)
            for step in range(gl.where(wanted, task.n_tiles, 0)):
                for i in gl.static_range(2):
                    wait_until_free(channels.rings_freed[i], serial + step)
                    barrier()  # once a stage is refilled, a warp that is late could miss a whole phase
                    fetch_keys(channels.rings[i], (sources[1 + i], steps[1 + i]), serial, step, task, S)
                if step == 0:  # the last task frees its queries after its keys
                    for half in gl.static_range(2):
                        wait_until_free(channels.queries_freed[half], own_serial)
                        barrier()
                        row = task.seq.q0 + task.start + 64 * half
                        fetch(
                            channels.queries[half], own_serial, sources[0], steps[0], task.seq, task.head, row, wanted
                        )
            if wanted & (task.n_tiles > 0):
                own_serial, serial = own_serial + 1, serial + task.n_tiles


@jit
def _consume(
    channels: Channels,
    results: View,
    rule: Rule,
    work: tl.tensor,
    sizes: tl.tensor,
    HALF: tl.constexpr,
    S: tl.constexpr,
) -> None:
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, S.block_k, 16])
    own, rings, freed = channels.queries[HALF], channels.rings, channels.rings_freed
    own_serial, serial, refused, turns = sizes[0] * 0, sizes[0] * 0, sizes[0] * 0, sizes[0] * 0 + ALL_TURNS
    for EXACT in gl.static_range(2):
        if EXACT:
            channels.refused[HALF].store(one_a_thread(0, 32) * 0 + refused)
            barrier()
            mbarrier.arrive(channels.judged.index(0))
            turns = _refused_turns(channels)
        for turn in range(_count_turns(turns, sizes[0])):
            task, wanted = _task(turn, turns, rule, work, sizes, S)
            if wanted:
                start = task.start + 64 * HALF
                qi = start + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
                acc, top, total = nothing_seen(qi, S)
                if task.n_tiles > 0:
                    acc, top, total = sweep(
                        own, own_serial, rings, freed, serial, rule, task, qi, not EXACT, S, channels.meeting, HALF
                    )
                    barrier()
                    release(rings[1], freed[1], serial, task.n_tiles - 1, task, S)
                    mbarrier.arrive(channels.queries_freed[HALF].index(0))
                    own_serial, serial = own_serial + 1, serial + task.n_tiles
                if not EXACT:
                    refused |= is_unsound(top, total, rule, task, qi, own).to(gl.int32) << turn % 32
                store_results(results, (acc, top, total), rule, task, start, qi, S)


@jit(do_not_specialize=["n_tasks", "n_q", "n_k", "left", "right"])
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    steps: Steps,
    out: View,
    stats: View,
    lse: View,
    n_tasks: tl.tensor,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Launched with the four warps of the producer. The descriptor of `q` is for 64 rows.

    As a further partition, the producer would have to hold what the compiler hoists for the others, and spill it.
    """
    tl.static_assert(S.block_q == 128)
    channels = Channels(
        (make_ring(q, 1), make_ring(q, 1)),
        (make_barriers(1, 1), make_barriers(1, 1)),
        (make_ring(k, S.stages), make_ring(v, S.stages)),
        (make_barriers(S.stages, 2), make_barriers(S.stages, 2)),
        (make_vector(gl.int32, 32), make_vector(gl.int32, 32)),
        make_barriers(1, 2),
        make_barriers(1, 2),
    )
    fence_async_shared()
    barrier()
    sizes = (n_tasks, n_q, n_k, left, right)
    gl.warp_specialize(
        [
            (_produce, (channels, (q, k, v), steps, rule, work, sizes, S)),
            (_consume, (channels, (out, stats, lse), rule, work, sizes, tl.constexpr(0), S)),
            (_consume, (channels, (out, stats, lse), rule, work, sizes, tl.constexpr(1), S)),
        ],
        [4, 4],  # warps of the two that compute
        [232, 232],  # and their registers, which leave 40 for the producer
    )
