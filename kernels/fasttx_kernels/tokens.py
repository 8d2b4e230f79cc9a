"""Kernels over token ids: the summary of a padded batch, and the choice of the next token."""

from typing import Protocol

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.launch import Matrix, launch, matrix, power_of_two


@triton.jit
def _read(x: Matrix, col: tl.tensor, n_cols: tl.tensor) -> tl.tensor:
    return tl.load(x.ptr + tl.program_id(0).to(tl.int64) * x.row + col.to(tl.int64) * x.col, col < n_cols, 0)


@triton.jit
def _extent(flags: tl.tensor, col: tl.tensor, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.minimum(first, tl.where(flags, col, first)), tl.maximum(end, tl.where(flags, col + 1, 0))


@triton.jit(do_not_specialize=["n_cols"])
def _summarize_batch(
    mask: Matrix,
    read: Matrix,
    labelled: Matrix,
    indices: Matrix,
    out: tl.tensor,
    n_cols: tl.tensor,
    SIZES: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    zeros = tl.zeros([COLS], tl.int32)
    key_first, key_end, keys, labels, outside = zeros + n_cols, zeros, zeros, zeros, zeros
    first, end = key_first, zeros
    for start in range(0, n_cols, COLS):
        col = start + tl.arange(0, COLS)
        needed = col < n_cols
        if mask is not None:
            needed = _read(mask, col, n_cols) != 0
        key_first, key_end = _extent(needed, col, key_first, key_end)
        keys += needed.to(tl.int32)
        if read is not None:
            needed |= _read(read, col, n_cols) != 0
        if labelled is not None:
            needed |= _read(labelled, col, n_cols) != 0
            labels += (_read(labelled, col, n_cols) != 0).to(tl.int32)
        first, end = _extent(needed, col, first, end)
        for i in tl.static_range(len(SIZES)):
            index = _read(indices[i], col, n_cols)
            outside |= ((index < 0) | (index >= SIZES[i])).to(tl.int32)
    row = out + tl.program_id(0).to(tl.int64) * 7
    tl.store(row, tl.min(key_first))
    tl.store(row + 1, tl.max(key_end))
    tl.store(row + 2, tl.sum(keys))
    tl.store(row + 3, tl.min(first))
    tl.store(row + 4, tl.max(end))
    tl.store(row + 5, tl.sum(labels))
    tl.store(row + 6, tl.max(outside))


def summarize_batch(
    flags: tuple[Tensor | None, ...], indices: list[tuple[Tensor, int]], out: Tensor, n_cols: int
) -> None:
    """`flags` is the mask, the other positions that are read, and those with a label: each [batch, seq] or None."""
    tables = tuple(matrix(index) for index, _ in indices) or None
    args = (*map(matrix, flags), tables, out, n_cols, tuple(size for _, size in indices), 512)
    launch(_summarize_batch, (out.shape[0],), out, *args)


@triton.jit(do_not_specialize=["capacity"])
def _choose(
    scores: Matrix, p: tl.tensor, capacity: tl.tensor, CLASSES: tl.constexpr, ENDS: tl.constexpr, COLS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    best = tl.full([COLS], -float("inf"), tl.float32)
    where = tl.zeros([COLS], tl.int32)
    for first in range(0, CLASSES, COLS):
        col = first + tl.arange(0, COLS)
        x = tl.load(scores.ptr + row * scores.row + col, col < CLASSES, -float("inf")).to(tl.float32)
        # NaN beats every number, as in torch.argmax. The largest finite value stands in for infinity.
        x = tl.where(x != x, float("inf"), tl.minimum(x, 3.4028234663852886e38))
        where = tl.where(x > best, col, where)
        best = tl.where(x > best, x, best)
    token = tl.min(tl.where(best == tl.max(best), where, CLASSES)).to(tl.int64)  # ties go to the lowest id

    count, ended_at, length = tl.load(p.made + row), tl.load(p.ended_at + row), tl.load(p.lengths + row)
    shown = tl.where(ended_at > 0, tl.load(p.end_tokens), token)
    for i in tl.static_range(ENDS):
        ended_at = tl.where((ended_at == 0) & (token == tl.load(p.end_tokens + 1 + i)), count + 1, ended_at)
    tl.debug_barrier()  # every warp has read the state that one of them now writes
    tl.store(p.tokens + row * capacity + count, shown, count < capacity)
    tl.store(p.current + row, shown)
    tl.store(p.made + row, count + 1)
    tl.store(p.lengths + row, length + 1)
    tl.store(p.ended_at + row, ended_at)


class Progress(Protocol):
    """The NamedTuple `fasttx.reference.tokens.Progress`, as far as the host reads it."""

    @property
    def tokens(self) -> Tensor: ...
    @property
    def end_tokens(self) -> Tensor: ...


def choose(scores: Tensor, p: Progress) -> None:
    """Append each row's best token to `p`."""
    batch, classes = scores.shape
    args = (matrix(scores), p, p.tokens.shape[1], classes, p.end_tokens.numel() - 1, min(power_of_two(classes), 8192))
    launch(_choose, (batch,), scores, *args, num_warps=16)
