"""Matmuls with something fused in, for inference in half precision. Plain ones stay with cuBLAS.

`few_rows` is for latency: it reads up to three weights where they lie, splits a long inner
dimension, and on Hopper starts while the kernel before it still runs. `many_rows` is for throughput.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fasttx_kernels.activation import activate
from fasttx_kernels.chain import await_inputs, is_chained, prefetch
from fasttx_kernels.launch import COMPILED, Matrix, cdiv, hardware, launch, matrix
from fasttx_kernels.rows import load_vector, store_tile

FEW_ROWS = 512
PREFETCHED_DEPTH = tl.constexpr(1024)  # of a program's weights; by then its own pipeline runs ahead


@triton.jit(do_not_specialize=["n_rows"])
def _few_rows(
    x: Matrix,
    weights: "tuple[Matrix, ...]",
    biases: tl.tensor,
    out: Matrix,
    n_rows: tl.tensor,
    WIDTHS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    INNER_LAST: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """Axis 2 picks the weight, or with SPLITS the part of the inner dimension, whose rows of `out` it fills."""
    which, part = tl.program_id(2) // SPLITS, tl.program_id(2) % SPLITS
    weight, width, offset = weights[0].ptr, which * 0 + WIDTHS[0], which * 0
    if biases is not None:
        bias = biases[0]
    for i in tl.static_range(1, len(weights)):
        weight, offset = tl.where(which >= i, weights[i].ptr, weight), tl.where(which >= i, offset + width, offset)
        width = tl.where(which >= i, WIDTHS[i], width)
        if biases is not None:
            bias = tl.where(which >= i, biases[i], bias)
    row = tl.program_id(1) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    col = tl.program_id(0) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    if CHAINED:
        if tl.program_id(1) == 0:  # one address in each 128 bytes of the weights that this column of programs reads
            ACROSS: tl.constexpr = 1 if INNER_LAST else TILE[1]
            ALONG: tl.constexpr = 64 if INNER_LAST else 1
            cols = tl.minimum(tl.program_id(0) * TILE[1] + ACROSS * tl.arange(0, TILE[1] // ACROSS), width - 1)
            terms = ALONG * tl.arange(0, PREFETCHED_DEPTH // ALONG)
            terms = tl.minimum((terms // TILE[2] * SPLITS + part) * TILE[2] + terms % TILE[2], DEPTH - 1)
            prefetch(weight + cols[:, None].to(tl.int64) * weights[0].row + terms.to(tl.int64) * weights[0].col)
            if biases is not None:
                prefetch(bias + cols)
    await_inputs(CHAINED)
    if tl.program_id(0) * TILE[1] < width:
        acc = tl.full([TILE[0], TILE[1]], 0, tl.float32)
        for step in range(tl.cdiv(DEPTH, SPLITS * TILE[2])):
            inner = (step * SPLITS + part) * TILE[2] + tl.arange(0, TILE[2])
            a = tl.load(
                x.ptr + row.to(tl.int64) * x.row + inner[None, :], (row < n_rows) & (inner[None, :] < DEPTH), 0.0
            )
            at = weight + col.to(tl.int64) * weights[0].row + inner[:, None].to(tl.int64) * weights[0].col
            acc = tl.dot(a, tl.load(at, (col < width) & (inner[:, None] < DEPTH), 0.0), acc)
        if biases is not None:
            acc += tl.where(part == 0, load_vector(bias, col, width), 0.0)
        store_tile(out, part * n_rows + row, offset + col, (row < n_rows) & (col < width), activate(acc, KIND)[0])


def few_rows(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor] | None, out: Tensor, kind: str) -> None:
    """out = activation(x @ cat(weights).T + cat(biases)). The weights share their strides.

    Where `out` has a multiple of the rows of `x`, each stretch of it takes a partial sum.
    """
    (n_rows, depth), widths = x.shape, tuple(weight.shape[0] for weight in weights)
    splits = out.shape[0] // n_rows
    tile = (64, 32, 128) if n_rows <= 128 else (64, 64, 128)
    chained = is_chained(x)
    grid = (cdiv(max(widths), tile[1]), cdiv(n_rows, tile[0]), len(weights) * splits)
    args = (
        matrix(x),
        tuple(map(matrix, weights)),
        biases and tuple(biases),
        matrix(out),
        n_rows,
        widths,
        depth,
        splits,
        kind,
    )
    launch(_few_rows, grid, x, *args, tile, weights[0].stride(1) == 1, chained, num_stages=3, launch_pdl=chained)


@triton.jit
def gelu_exponent(x: tl.tensor) -> tl.tensor:
    """u with (1 + tanh(u)) / 2 equal to the normal distribution function at x, to 4e-5 / max(|x|, 1)."""
    s = tl.minimum(x * x, 49.0)
    return x * (0.7976276 + s * (0.03692554 - s * 0.00034117))


@triton.jit
def _quick_activation(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """GELU through the hardware's tanh, good to 2**-11: erf would cost more than the fusion saves."""
    if KIND == "gelu" or KIND == "gelu_tanh":
        u = gelu_exponent(x) if KIND == "gelu" else x * (0.7978845608028654 + 0.035677408136300125 * x * x)
        if COMPILED:
            tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [u], tl.float32, True, 1)
        else:
            tanh = 1 - 2 / (tl.exp(2 * u) + 1)
        y = 0.5 * x * (1 + tanh)
    else:
        y = activate(x, KIND)[0]
    return y


@triton.jit(do_not_specialize=["n_rows"])
def _many_rows(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    n_rows: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
    INNER_LAST: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + TILE[1] - 1) // TILE[1]
    for tile in tl.range(tl.program_id(0), tl.cdiv(n_rows, TILE[0]) * across, tl.num_programs(0), flatten=True):
        row, col = tile // across * TILE[0], tile % across * TILE[1]
        acc = tl.full([TILE[0], TILE[1]], 0, tl.float32)
        for inner in range(0, DEPTH, TILE[2]):
            w = weight.load([col, inner]).T if INNER_LAST else weight.load([inner, col])
            acc = tl.dot(x.load([row, inner]), w, acc)
        if bias is not None:
            acc += load_vector(bias, col + tl.arange(0, TILE[1])[None, :], WIDTH)
        out.store([row, col], _quick_activation(acc, KIND).to(out.dtype))


def many_rows(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, kind: str) -> None:
    """out = activation(x @ weight.T + bias), by TMA. Two blocks share a multiprocessor, so that one's
    activation runs beside the other's products."""
    rows, cols, depth = tile = (128, 128, 64)
    inner_last = weight.stride(1) == 1
    stored = (weight, [cols, depth]) if inner_last else (weight.T, [depth, cols])
    a, b, c = (TensorDescriptor.from_tensor(*pair) for pair in ((x, [rows, depth]), stored, (out, [rows, cols])))
    programs = min(2 * hardware(x).multiprocessors, cdiv(out.shape[0], rows) * cdiv(out.shape[1], cols))
    args = (a, b, bias, c, *out.shape, x.shape[1], kind, tile, inner_last)
    launch(_many_rows, (programs,), x, *args, num_warps=4, num_stages=2)
