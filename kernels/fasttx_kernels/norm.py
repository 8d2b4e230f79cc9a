"""One kernel for layer norm, RMS norm, residual adds and embedding sums.

    total = dropout(terms[0] + shift) + terms[1] + ...
    y     = dropout(norm(total) * (weight + offset) + bias)

Every part but the first term may be None. A term is a matrix, or rows looked up in a table, times its scale.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.chain import await_inputs, is_chained, prefetch
from fasttx_kernels.dropout import apply_dropout
from fasttx_kernels.interface import Addend, Formula, Gradients, Outputs, Seal
from fasttx_kernels.launch import Matrix, cdiv, hardware, launch, matrix, power_of_two
from fasttx_kernels.rows import (
    MAX_RESIDENT_WARPS,
    finish_sums,
    load_tile,
    load_vector,
    partial_sums,
    store_partial,
    store_tile,
)

WIDEST_TILE = 8192  # a wider row does not fit in registers, and is read in pieces


class Term(NamedTuple):
    source: Any  # Matrix
    index: Any = None  # [rows]: which row of `source` each output row takes
    size: Any = None  # rows in `source`; an index outside gives NaN
    scale: Any = None
    seal: Seal = None


class Tile(NamedTuple):
    rows: int
    cols: int
    warps: int


@functools.lru_cache
def _tile(width: int, per_thread: int) -> Tile:
    cols = min(max(power_of_two(width), 32), WIDEST_TILE)
    warps = min(max(cols // (32 * per_thread), 1), 16)
    return Tile(min(max(32 * warps * per_thread // cols, 1), 16), cols, warps)


@triton.jit
def _average(sums: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Correctly rounded, so that the average of equal values is that value.

    Triton's `/` is approximate. A product with 1 / WIDTH is too, and fuses with the subtraction that follows.
    """
    return tl.div_rn(sums, tl.full(sums.shape, WIDTH, tl.float32))


@triton.jit
def _term(term: Term, row: tl.tensor, col: tl.tensor, n_rows: tl.tensor, width: tl.constexpr) -> tl.tensor:
    inside = (row < n_rows) & (col < width)
    if term.index is None:
        x = load_tile(term.source, row, col, inside)
    else:
        index = tl.load(term.index + row, row < n_rows, 0)
        known = (index >= 0) & (index < term.size)
        x = tl.where(known, load_tile(term.source, index, col, inside & known), float("nan"))
    if term.scale is not None:
        x *= tl.load(term.scale).to(tl.float32).to(term.source.ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _gain(f: Formula, col: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    weight = load_vector(f.weight, col, WIDTH)
    if f.offset is not None:
        weight += tl.cast(f.offset, tl.float32)
    return weight


@triton.jit
def _total(
    terms: Term,
    f: Formula,
    out: Outputs,
    row: tl.tensor,
    col: tl.tensor,
    n_rows: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    x = _term(terms[0], row, col, n_rows, WIDTH)
    if f.shift is not None:
        x += load_vector(f.shift, col, WIDTH)
    x = apply_dropout(x, f.drop_term, row, col)
    for i in tl.static_range(1, TERMS):
        x += _term(terms[i], row, col, n_rows, WIDTH)
    if out.total is not None:  # normalise the very values that the backward will read
        x = x.to(out.total.ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit(do_not_specialize=["n_rows"])
def _forward(
    terms: Term,
    f: Formula,
    out: Outputs,
    stats: tl.tensor,
    n_rows: tl.tensor,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cols = tl.arange(0, COLS)[None, :]
    if CHAINED:
        if tl.program_id(0) == 0:
            lines = tl.minimum(32 * tl.arange(0, COLS // 32), WIDTH - 1)
            if f.weight is not None:
                prefetch(f.weight + lines)
            if f.bias is not None:
                prefetch(f.bias + lines)
    await_inputs(CHAINED)
    x = _total(terms, f, out, row, cols, n_rows, TERMS, WIDTH)

    # `rest` is the mean's own rounding error. With it a constant row centres to exactly zero, which
    # matters when eps is 1e-12.
    mean = tl.zeros([ROWS, 1], tl.float32)
    rest = tl.zeros([ROWS, 1], tl.float32)
    rstd = tl.full([ROWS, 1], 1.0, tl.float32)
    if KIND == "layer":
        for first in range(0, WIDTH, COLS):
            if WIDTH > COLS:
                x = _total(terms, f, out, row, first + cols, n_rows, TERMS, WIDTH)
            mean += tl.sum(x, 1)[:, None]
        mean = _average(mean, WIDTH)
    if KIND != "none":
        squares = tl.zeros([ROWS, 1], tl.float32)
        for first in range(0, WIDTH, COLS):
            if WIDTH > COLS:
                x = _total(terms, f, out, row, first + cols, n_rows, TERMS, WIDTH)
            centred = tl.where(first + cols < WIDTH, x - mean, 0.0)
            squares += tl.sum(centred * centred, 1)[:, None]
            if KIND == "layer":
                rest += tl.sum(centred, 1)[:, None]
        if KIND == "layer":
            rest = _average(rest, WIDTH)
        variance = _average(squares, WIDTH) - rest * rest
        rstd = tl.rsqrt(tl.where(variance < 0, 0.0, variance) + tl.cast(f.eps, tl.float32))
        if KIND == "layer":  # an rstd of 0 would hide the overflow
            rstd = tl.where(variance == float("inf"), float("nan"), rstd)
    if stats is not None:
        tl.store(stats + 2 * row, mean + rest, row < n_rows)
        tl.store(stats + 2 * row + 1, rstd, row < n_rows)

    for first in range(0, WIDTH, COLS):
        col = first + cols
        inside = (row < n_rows) & (col < WIDTH)
        if WIDTH > COLS:
            x = _total(terms, f, out, row, col, n_rows, TERMS, WIDTH)
        store_tile(out.total, row, col, inside, x)
        y = (x - mean - rest) * rstd
        if f.weight is not None:
            y *= _gain(f, col, WIDTH)
        if f.bias is not None:
            y += load_vector(f.bias, col, WIDTH)
        y = apply_dropout(y, f.drop_output, row, col)
        store_tile(out.y, row, col, inside, y)
        store_tile(out.y_cast, row, col, inside, y)


def forward(addends: Sequence[Addend], formula: Formula, outputs: Outputs, stats: Tensor | None, kind: str) -> None:
    """`kind` is "layer", "rms" or "none". `stats` is fp32 [rows, 2]: the mean and 1 / deviation."""
    n_rows, width = outputs.y.shape
    tile = _tile(width, per_thread=32)  # one warp holds a row of 1024, whose sums then need no shared memory
    terms = tuple([Term(matrix(x), index, None if index is None else x.shape[0], scale) for x, index, scale in addends])
    views = Outputs(*map(matrix, outputs))
    chained = is_chained(outputs.y)
    args = (terms, formula, views, stats, n_rows, len(terms), width, kind, tile.rows, tile.cols, chained)
    launch(_forward, (cdiv(n_rows, tile.rows),), outputs.y, *args, num_warps=tile.warps, launch_pdl=chained)


@triton.jit
def _upstream(
    total: Matrix,
    stats: tl.tensor,
    f: Formula,
    grad: Outputs,
    row: tl.tensor,
    col: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The gradient of y, the same times the weight, the normalised row, and 1 / deviation."""
    inside = (row < n_rows) & (col < WIDTH)
    dy = load_tile(grad.y, row, col, inside)
    if grad.y_cast is not None:
        dy += load_tile(grad.y_cast, row, col, inside)
    dy = apply_dropout(dy, f.drop_output, row, col)
    weighted = dy
    if f.weight is not None:
        weighted *= _gain(f, col, WIDTH)
    if stats is None:
        normed, rstd = dy * 0.0, tl.full(row.shape, 1.0, tl.float32)
    else:
        mean = tl.load(stats + 2 * row, row < n_rows, 0.0)
        rstd = tl.load(stats + 2 * row + 1, row < n_rows, 0.0)
        normed = tl.where(inside, (load_tile(total, row, col, inside) - mean) * rstd, 0.0)
    return dy, weighted, normed, rstd


@triton.jit(do_not_specialize=["n_rows"])
def _row_sums(
    total: Matrix,
    stats: tl.tensor,
    f: Formula,
    grad: Outputs,
    sums: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """The backward's two sums over a row, for rows wider than one tile."""
    row = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    along = tl.zeros([1, COLS], tl.float32)
    level = tl.zeros([1, COLS], tl.float32)
    for first in range(0, WIDTH, COLS):
        _, weighted, normed, _ = _upstream(
            total, stats, f, grad, row, first + tl.arange(0, COLS)[None, :], n_rows, WIDTH
        )
        along += weighted * normed
        level += weighted
    tl.store(sums + 2 * row, tl.sum(along, 1)[:, None])
    tl.store(sums + 2 * row + 1, tl.sum(level, 1)[:, None])


@triton.jit(do_not_specialize=["n_rows"])
def _backward(
    total: Matrix,
    stats: tl.tensor,
    f: Formula,
    grad: Outputs,
    into: Gradients,
    sums: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)[None, :]
    dshift = tl.zeros([ROWS, COLS], tl.float32)
    dweight = tl.zeros([ROWS, COLS], tl.float32)
    dbias = tl.zeros([ROWS, COLS], tl.float32)
    STAGES: tl.constexpr = 3 if COLS <= 1024 else 2 if COLS <= 4096 else 1  # rows in flight, as shared memory allows
    for tile in tl.range(tl.program_id(0), tl.cdiv(n_rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < n_rows) & (col < WIDTH)
        dy, dx, normed, rstd = _upstream(total, stats, f, grad, row, col, n_rows, WIDTH)
        dweight += dy * normed
        dbias += dy
        if KIND != "none":
            if sums is None:
                along, level = tl.sum(dx * normed, 1)[:, None], tl.sum(dx, 1)[:, None]
            else:
                along, level = (
                    tl.load(sums + 2 * row, row < n_rows, 0.0),
                    tl.load(sums + 2 * row + 1, row < n_rows, 0.0),
                )
            dx -= normed * (along / WIDTH)
            if KIND == "layer":
                dx -= level / WIDTH
            dx *= rstd
        if grad.total is not None:
            dx += load_tile(grad.total, row, col, inside)
        store_tile(into.total, row, col, inside, dx)
        dx = apply_dropout(dx, f.drop_term, row, col)
        store_tile(into.term, row, col, inside, dx)
        dshift += dx
    store_partial(into.shift, col, WIDTH, WIDTH, dshift)
    store_partial(into.weight, col, WIDTH, WIDTH, dweight)
    store_partial(into.bias, col, WIDTH, WIDTH, dbias)


def backward(
    total: Tensor | None, stats: Tensor | None, formula: Formula, grads: Outputs, into: Gradients, kind: str
) -> None:
    n_rows, width = grads.y.shape
    tile = _tile(width, per_thread=8)
    resident = hardware(grads.y).multiprocessors * (MAX_RESIDENT_WARPS // tile.warps)
    pieces = cdiv(width, tile.cols)
    programs = min(cdiv(n_rows, tile.rows), cdiv(resident, pieces))
    saved = (matrix(total), stats, formula, Outputs(*map(matrix, grads)))
    sums = None
    if pieces > 1 and stats is not None:
        sums = stats.new_empty(stats.shape)
        launch(_row_sums, (n_rows,), sums, *saved, sums, n_rows, width, tile.cols, num_warps=tile.warps)
    partials = partial_sums(into[2:5], programs)
    targets = Gradients(matrix(into.term), matrix(into.total), *partials)
    args = (*saved, targets, sums, n_rows, width, kind, tile.rows, tile.cols)
    programs, _ = launch(_backward, (programs, pieces), grads.y, *args, persistent=True, num_warps=tile.warps)
    finish_sums(partials, into[2:5], programs)
