"""Tiles on their way through shared memory: TMA fills a ring of stages, each with its barrier."""

from typing import NamedTuple

import triton.language as tl

from fasttx_kernels.attention.hopper.gluon_api import barrier, fence_async_shared, gl, jit, mbarrier, tma_load
from fasttx_kernels.attention.rules import Sequence, View, Walk, element, tile_at
from fasttx_kernels.dropout import hashed


class Steps(NamedTuple):
    """A descriptor sees its tensor as one matrix, in which a batch or a head is a step down or across."""

    batch_down: int
    batch_across: int
    head_down: int
    head_across: int


class Ring(NamedTuple):
    tiles: "gl.shared_memory_descriptor"  # shared memory, [stages, rows, dim]
    filled: "gl.shared_memory_descriptor"  # a barrier for each stage


@jit
def make_vector(DTYPE: tl.constexpr, COUNT: tl.constexpr) -> "gl.shared_memory_descriptor":
    return gl.allocate_shared_memory(DTYPE, [COUNT], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@jit
def make_barriers(COUNT: tl.constexpr, ARRIVALS: tl.constexpr) -> "gl.shared_memory_descriptor":
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@jit
def make_ring(source: tl.tensor, STAGES: tl.constexpr) -> Ring:
    tiles = gl.allocate_shared_memory(
        source.dtype, [STAGES, source.block_type.shape[0], source.block_type.shape[1]], source.layout
    )
    return Ring(tiles, make_barriers(STAGES, 1))


@jit
def close_ring(ring: Ring) -> None:
    """A barrier must be invalidated before its memory holds anything else."""
    for stage in gl.static_range(tl.constexpr(ring.tiles.shape[0])):
        mbarrier.invalidate(ring.filled.index(stage))


@jit
def fetch(
    ring: Ring,
    serial: tl.tensor,
    source: tl.tensor,
    steps: Steps,
    seq: Sequence,
    head: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """Start loading tile number `serial` of all that pass through the ring. Every warp must be done with that stage."""
    batch, stage = seq.index.to(gl.int32), serial % ring.tiles.shape[0]
    corner = [
        batch * steps.batch_down + head * steps.head_down + row,
        batch * steps.batch_across + head * steps.head_across,
    ]
    mbarrier.expect(ring.filled.index(stage), source.block_type.nbytes, wanted)
    tma_load(source, corner, ring.filled.index(stage), ring.tiles.index(stage), wanted)


@jit
def arrived(ring: Ring, serial: tl.tensor) -> tl.tensor:
    stage = serial % ring.tiles.shape[0]
    mbarrier.wait(ring.filled.index(stage), serial // ring.tiles.shape[0] & 1)
    return ring.tiles.index(stage)


@jit
def wait_until_free(freed: "gl.shared_memory_descriptor", serial: tl.tensor) -> None:
    """A new barrier counts as having completed the phase before its first, so the first lap does not wait."""
    mbarrier.wait(freed.index(serial % freed.shape[0]), (serial // freed.shape[0] & 1) ^ 1)


@jit
def zero_rows(tile: tl.tensor, exists: tl.tensor, ROWS: tl.constexpr) -> None:
    """TMA brings whole tiles, a neighbour's rows included, and a weight of zero would not silence a NaN."""
    tile.store(gl.where(exists[:, None], tile.load(ROWS), 0.0))
    fence_async_shared()
    barrier()


@jit
def nth_tile(walk: Walk, step: tl.tensor) -> tl.tensor:
    """The walk's interior first, then its edges."""
    return gl.where(step < walk.n_interior, tile_at(walk, step, False), tile_at(walk, step - walk.n_interior, True))


@jit
def one_a_thread(first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """COUNT indices from `first` on. In the layout of the scores, every thread would hold a quarter of the columns."""
    return first + gl.arange(0, COUNT, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@jit
def hash_columns(start: tl.tensor, first: tl.tensor, COUNT: tl.constexpr, SCORES: tl.constexpr) -> tl.tensor:
    """Dropout's hashes for a tile's columns. Threads share the work, and exchange the results."""
    return gl.convert_layout(hashed(start, one_a_thread(first, COUNT)), gl.SliceLayout(0, SCORES))[None, :]


@jit
def store_tile(
    x: View, seq: Sequence, head: tl.tensor, first: tl.tensor, count: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr
) -> None:
    """The first `count` rows of `tile`, through a layout in which each thread stores 16 bytes."""
    if x is not None:
        row = gl.arange(0, tile.shape[0], gl.SliceLayout(1, ROWS))[:, None]
        col = gl.arange(0, tile.shape[1], gl.SliceLayout(0, ROWS))[None, :]
        gl.store(
            element(x, seq, head, first + row, col),
            gl.convert_layout(tile.to(x.ptr.dtype.element_ty), ROWS),
            row < count,
        )
