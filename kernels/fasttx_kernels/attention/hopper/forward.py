"""The forward with a block for each tile of queries. Its warps fetch their own keys."""

import triton.language as tl

from fasttx_kernels.attention.hopper.gluon_api import barrier, fence_async_shared, gl, jit
from fasttx_kernels.attention.hopper.ring import Ring, Steps, close_ring, fetch, make_ring
from fasttx_kernels.attention.hopper.sweep import (
    Task,
    fetch_keys,
    is_unsound,
    nothing_seen,
    plan_task,
    store_results,
    sweep,
)
from fasttx_kernels.attention.rules import Rule, View
from fasttx_kernels.attention.schedule import locate
from fasttx_kernels.chain import await_inputs


@jit
def _fill(rings: Ring, feeds: tl.tensor, serial: tl.tensor, task: Task, S: tl.constexpr) -> None:
    for ahead in gl.static_range(tl.constexpr(S.stages)):
        for i in gl.static_range(2):
            fetch_keys(rings[i], feeds[i], serial, serial * 0 + ahead, task, S)


@jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def forward(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    steps: Steps,
    out: View,
    stats: View,
    lse: View,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    SCORES: tl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, S.block_k, 16])
    await_inputs(S.chained)
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, S.block_q, False)
    if start < seq.n_q:
        qi = start + gl.arange(0, S.block_q, gl.SliceLayout(1, SCORES))
        task = plan_task(seq, head, start, rule, S)
        n, zero = task.n_tiles, start * 0
        acc, top, total = nothing_seen(qi, S)
        if n > 0:
            own, rings = make_ring(q, 1), (make_ring(k, S.stages), make_ring(v, S.stages))
            feeds = ((k, steps[1]), (v, steps[2]))
            fence_async_shared()
            barrier()
            fetch(own, zero, q, steps[0], seq, head, seq.q0 + start, n > 0)
            _fill(rings, feeds, zero, task, S)
            acc, top, total = sweep(own, zero, rings, feeds, zero, rule, task, qi, True, S)
            if is_unsound(top, total, rule, task, qi, own):
                barrier()
                _fill(rings, feeds, n, task, S)
                acc, top, total = sweep(own, zero, rings, feeds, n, rule, task, qi, False, S)
            barrier()
            close_ring(own)
            close_ring(rings[0])
            close_ring(rings[1])
        store_results((out, stats, lse), (acc, top, total), rule, task, start, qi, S)
