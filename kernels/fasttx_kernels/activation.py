"""y = dropout(activation(x + bias)), or with a gate, activation(first half) * second half."""

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.dropout import apply_dropout
from fasttx_kernels.interface import Dropout
from fasttx_kernels.launch import Matrix, cdiv, hardware, launch, matrix
from fasttx_kernels.rows import (
    MAX_RESIDENT_WARPS,
    finish_sums,
    load_tile,
    load_vector,
    partial_sums,
    store_partial,
    store_tile,
)

ROWS, COLS = 8, 256


@triton.jit
def _sigmoid(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With its slope, which as s * (1 - s) would cancel for large z."""
    small = tl.exp(-tl.abs(z))
    larger = 1 / (1 + small)
    return tl.where(z < 0, small * larger, larger), small * larger * larger


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope."""
    if KIND == "relu":  # a select, since a product with 0 would turn an infinite x into NaN
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif KIND == "identity":
        value, slope = x, tl.full(x.shape, 1, tl.float32)
    else:
        share, rise = _compute_share(x, KIND)
        value, slope = x * share, share + x * rise
    return value, slope


@triton.jit
def _compute_share(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """share(x) and its derivative, for an activation of the form x * share(x)."""
    if KIND == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 u)
        share, rise = _sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        rise *= 1.5957691216057308 + 0.21406444881780073 * x * x
    else:
        tl.static_assert(KIND == "silu")
        share, rise = _sigmoid(x)
    return share, rise


@triton.jit
def _shifted(
    x: Matrix, bias: tl.tensor, row: tl.tensor, col: tl.tensor, inside: tl.tensor, end: tl.tensor
) -> tl.tensor:
    value = load_tile(x, row, col, inside)
    if bias is not None:
        value += load_vector(bias, col, end)
    return value


@triton.jit(do_not_specialize=["n_rows"])
def _activation(
    x: Matrix,
    bias: tl.tensor,
    drop: Dropout,
    y: Matrix,
    dy: Matrix,
    dx: Matrix,
    dbias: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    GATED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes y, the gradients, or both: the backward gets y back for the price of one store."""
    col = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    sums = tl.full([TILE[0], TILE[1]], 0, tl.float32)
    gate_sums = tl.full([TILE[0], TILE[1]], 0, tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(n_rows, TILE[0]), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * TILE[0] + tl.arange(0, TILE[0])[:, None]
        inside = (row < n_rows) & (col < WIDTH)
        value, slope = activate(_shifted(x, bias, row, col, inside, WIDTH), KIND)
        gate = _shifted(x, bias, row, col + WIDTH, inside, 2 * WIDTH) if GATED else 1.0
        store_tile(y, row, col, inside, apply_dropout(value * gate, drop, row, col))
        if dy is not None:
            grad = apply_dropout(load_tile(dy, row, col, inside), drop, row, col)
            input_grad = grad * gate * slope
            if KIND == "relu":  # as in torch, an inactive unit gives 0 even for an infinite gradient
                input_grad = tl.where(slope == 0, 0.0, grad * gate)
            store_tile(dx, row, col, inside, input_grad)
            sums += input_grad
            if GATED:
                store_tile(dx, row, col + WIDTH, inside, grad * value)
                gate_sums += grad * value
    store_partial(dbias, col, WIDTH, WIDTH * (1 + GATED), sums)
    if GATED:
        store_partial(dbias, col + WIDTH, 2 * WIDTH, 2 * WIDTH, gate_sums)


def activation(
    x: Tensor,
    bias: Tensor | None,
    drop: Dropout | None,
    kind: str,
    gated: bool,
    *,
    y: Tensor | None = None,
    dy: Tensor | None = None,
    dx: Tensor | None = None,
    dbias: Tensor | None = None,
) -> None:
    n_rows, width = x.shape[0], x.shape[1] // (1 + gated)
    programs, pieces = cdiv(n_rows, ROWS), cdiv(width, COLS)
    if dbias is not None:
        programs = min(programs, cdiv(MAX_RESIDENT_WARPS // 4 * hardware(x).multiprocessors, max(pieces, 1)))
    partials = partial_sums([dbias], programs)
    args = (matrix(x), bias, drop, matrix(y), matrix(dy), matrix(dx), partials[0], n_rows)
    constants = (width, kind, int(gated), (ROWS, COLS))
    programs, _ = launch(_activation, (programs, pieces), x, *args, *constants, persistent=dbias is not None)
    finish_sums(partials, [dbias], programs)
