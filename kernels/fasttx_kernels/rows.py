"""Tiles of row-major work: loads, stores, and column sums over a persistent grid."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.launch import Matrix, cdiv, launch

MAX_RESIDENT_WARPS = 32  # of a persistent grid, on a multiprocessor: more would only add partial sums


@triton.jit
def load_tile(x: Matrix, row: tl.tensor, col: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return tl.load(x.ptr + row.to(tl.int64) * x.row + col.to(tl.int64) * x.col, inside, 0.0).to(tl.float32)


@triton.jit
def store_tile(x: Matrix, row: tl.tensor, col: tl.tensor, inside: tl.tensor, value: tl.tensor) -> None:
    if x is not None:
        tl.store(x.ptr + row.to(tl.int64) * x.row + col * x.col, value, inside)


@triton.jit
def load_vector(ptr: tl.tensor, col: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.load(ptr + col, col < width, 0.0).to(tl.float32)


@triton.jit
def store_partial(ptr: tl.tensor, col: tl.tensor, end: tl.tensor, width: tl.tensor, tile: tl.tensor) -> None:
    """Store this program's column sums as its row of `ptr`, fp32 [programs, width]."""
    if ptr is not None:
        tl.store(ptr + tl.program_id(0).to(tl.int64) * width + col, tl.sum(tile, 0)[None, :], col < end)


@triton.jit(do_not_specialize=["programs"])
def _finish_sums(
    partials: tl.tensor, outs: tl.tensor, programs: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> None:
    col = tl.program_id(0) * COLS + tl.arange(0, COLS)
    for i in tl.static_range(len(outs)):
        if tl.program_id(1) == i:
            total = tl.zeros([ROWS, COLS], tl.float32)
            for first in range(0, programs, ROWS):
                row = first + tl.arange(0, ROWS)[:, None]
                inside = (row < programs) & (col[None, :] < width)
                total += tl.load(partials[i] + row.to(tl.int64) * width + col[None, :], inside, 0.0)
            tl.store(outs[i] + col, tl.sum(total, 0), col < width)


def partial_sums(outs: Sequence[Tensor | None], programs: int) -> list[Tensor | None]:
    """Room for each program's share of the column sums `outs`."""
    return [None if out is None else out.new_empty((programs, out.numel()), dtype=torch.float32) for out in outs]


def finish_sums(partials: Sequence[Tensor | None], outs: Sequence[Tensor | None], programs: int | None = None) -> None:
    """Add up the shares, or those of the first `programs`, in a fixed order, so that gradients repeat bit for bit."""
    shares = tuple(x for x in partials if x is not None)
    if shares:
        programs, width = shares[0].shape[0] if programs is None else programs, shares[0].shape[1]
        sums = tuple(x for x in outs if x is not None)
        launch(_finish_sums, (cdiv(width, 16), len(sums)), sums[0], shares, sums, programs, width, 256, 16)
