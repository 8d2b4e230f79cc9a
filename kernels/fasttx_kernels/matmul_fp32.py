"""An fp32 matmul on the tensor cores, with fp32's error, for inference.

Each operand is the sum of its rounding to TF32 and a remainder, and three of the four products matter. The tensor
cores truncate as they accumulate, so each short stretch of the inner dimension is summed apart, the small products
first, and then added in fp32. An operand that is infinite, or rounds to infinity in TF32, gives NaN.

`benchmarks/tune_attention.py` regenerates the table of tiles.
"""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.activation import activate
from fasttx_kernels.launch import Matrix, cdiv, launch, matrix
from fasttx_kernels.rows import load_tile, load_vector, store_tile

TABLE, KERNEL = Path(__file__).with_suffix(".json"), "product"
DEPTH_MULTIPLE = 32


class Tile(NamedTuple):
    rows: int
    cols: int
    depth: int  # of a stretch
    warps: int
    stages: int


def key(n_rows: int, width: int) -> str:
    """In tiles of 128 by 128, a small output is at most one wave of an H100, and a medium one four."""
    size = n_rows * width
    return f"fp32 product {'small' if size <= 2**21 else 'medium' if size <= 2**23 else 'large'}"


@functools.cache
def lookup(key: str) -> Tile:
    return Tile(*json.loads(TABLE.read_text())[key][KERNEL])


@triton.jit
def split_tf32(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x` rounded to TF32, and the remainder."""
    high = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def _split_weight(weight: Matrix, high: Matrix, low: Matrix, WIDTH: tl.constexpr, DEPTH: tl.constexpr) -> None:
    row = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    col = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    inside = (row < WIDTH) & (col < DEPTH)
    rounded, remainder = split_tf32(load_tile(weight, row, col, inside))
    store_tile(high, row, col, inside, rounded)
    store_tile(low, row, col, inside, remainder)


@triton.jit(do_not_specialize=["n_rows"])
def _product(
    x: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    bias: tl.tensor,
    out: Matrix,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`x` is [n_rows, DEPTH], and `high` and `low` are [WIDTH, DEPTH], all contiguous."""
    across: tl.constexpr = (WIDTH + TILE[1] - 1) // TILE[1]
    row = tl.program_id(0) // across * TILE[0] + tl.arange(0, TILE[0])[:, None]
    col = tl.program_id(0) % across * TILE[1] + tl.arange(0, TILE[1])[None, :]
    inner = tl.arange(0, TILE[2])
    # Past the edge a tile repeats the last row or column, which takes no mask in the loop.
    left = tl.minimum(row, n_rows - 1).to(tl.int64) * DEPTH + inner[None, :]
    right = tl.minimum(col, WIDTH - 1).to(tl.int64) * DEPTH + inner[:, None]
    acc = tl.full([TILE[0], TILE[1]], 0, tl.float32)
    for first in range(0, DEPTH, TILE[2]):
        x_high, x_low = split_tf32(tl.load(x + left + first))
        w_high, w_low = tl.load(high + right + first), tl.load(low + right + first)
        stretch = tl.dot(x_low, w_high, input_precision="tf32")
        stretch = tl.dot(x_high, w_low, stretch, input_precision="tf32")
        acc += tl.dot(x_high, w_high, stretch, input_precision="tf32")
    if bias is not None:
        acc += load_vector(bias, col, WIDTH)
    store_tile(out, row, col, (row < n_rows) & (col < WIDTH), activate(acc, KIND)[0])


def product(
    x: Tensor, weights: Sequence[Tensor], bias: Tensor | None, out: Tensor, kind: str, tile: Tile | None = None
) -> None:
    """out = activation(x @ cat(weights).T + bias). `x` is contiguous, and DEPTH_MULTIPLE divides its width.

    The weights are split beforehand, since the tensor cores read them from shared memory, inner dimension last.
    """
    (n_rows, width), depth = out.shape, x.shape[1]
    tile = tile or lookup(key(n_rows, width))
    halves = x.new_empty((2, width, depth))
    for weight, room in zip(weights, halves.split([len(weight) for weight in weights], 1), strict=True):
        grid = (cdiv(len(weight), 32), cdiv(depth, 32))
        launch(_split_weight, grid, x, matrix(weight), matrix(room[0]), matrix(room[1]), *weight.shape)
    programs = cdiv(n_rows, tile.rows) * cdiv(width, tile.cols)
    shape = (tile.rows, tile.cols, math.gcd(tile.depth, depth))
    args = (x, halves[0], halves[1], bias, matrix(out), n_rows, width, depth, kind, shape)
    launch(_product, (programs,), x, *args, num_warps=tile.warps, num_stages=tile.stages)
