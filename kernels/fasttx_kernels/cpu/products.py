"""Products with their bias, activation, gate and residual."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx_kernels.cpu import library
from fasttx_kernels.cpu.launch import (
    Fields,
    choice,
    count,
    fixed_length,
    launch,
    matrix,
    new_rows,
    on_huge_pages,
    optional_matrix,
    vector,
)
from fasttx_kernels.extension import ACTIVATIONS

Weights = tuple[Tensor, Tensor | None]  # a weight [features, depth] with any strides, and its bias
MAX_PARTS = 3


def _gate_and_value(parts: Sequence[Weights]) -> Sequence[Weights]:
    features = [weight.shape[0] for weight, _ in parts]
    if len(parts) == 2 and features[0] == features[1]:
        return parts
    if len(parts) != 1 or features[0] % 2:
        raise ValueError(f"a gated product needs two equal halves; got weights of {features} features")
    (weight, bias), half = parts[0], features[0] // 2
    return [(weight[rows], None if bias is None else bias[rows]) for rows in (slice(half), slice(half, None))]


def _weights(parts: Sequence[Weights], depth: int, gated: bool) -> tuple[Fields, int]:
    """The field of a product's weights, and the width of its result."""
    if not 1 <= len(parts) <= MAX_PARTS:
        raise ValueError(f"a product takes 1 to {MAX_PARTS} weights; got {len(parts)}")
    width, weights = 0, []
    for weight, bias in _gate_and_value(parts) if gated else parts:
        features = fixed_length(weight)
        weights.append((matrix(weight, depth, strided=True), vector(bias, features), features))
        width = features if gated else width + features
    return tuple(weights), width


def _product(
    x: Tensor,
    weights: Fields,
    out: Tensor,
    width: int,
    activation: str = "identity",
    gated: bool = False,
    residual: Tensor | None = None,
) -> Fields:
    depth = x.shape[-1]
    operands = matrix(x, depth, strided=True), weights, optional_matrix(residual, width), matrix(out, width)
    return *operands, count(x, out, residual), depth, choice(ACTIVATIONS, activation), gated


def _work(x: Tensor, width: int) -> int:
    return width * x.shape[-1] * (1 + x.shape[0] // 16)


def linear(
    x: Tensor,
    parts: Sequence[Weights],
    *,
    activation: str = "identity",
    gated: bool = False,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """activation(x @ weight.T + bias) + residual, for one to three weights side by side.

    `gated` gives activation(first half) * second half + residual. `x` is [rows, depth] with any strides. Operands
    may differ in dtype. Sums are fp32, and the result has `dtype`, or that of `x`. `out` may overlap only `residual`.
    """
    weights, width = _weights(parts, x.shape[-1], gated)
    if out is None:
        out = new_rows(x, width, dtype=dtype or x.dtype)
    launch("linear", _product(x, weights, on_huge_pages(out), width, activation, gated, residual), work=_work(x, width))
    return out


def feed_forward(x: Tensor, up: Sequence[Weights], down: Weights, *, activation: str, gated: bool) -> Tensor:
    """linear(linear(x, up, activation, gated), [down]), without transposing what lies between them."""
    up_weights, inner = _weights(up, x.shape[-1], gated)
    down_weights, width = _weights([down], inner, False)
    hidden = new_rows(x, inner, dtype=x.dtype, row_multiple=library.native.ROW_MULTIPLE)
    out = new_rows(x, width, dtype=x.dtype)
    first = _product(x, up_weights, on_huge_pages(hidden), inner, activation, gated)
    launch("feed_forward", (first, _product(hidden, down_weights, on_huge_pages(out), width)), work=_work(x, inner))
    return out
