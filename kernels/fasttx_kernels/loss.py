"""Cross entropy over rows of logits, with class weights and label smoothing.

With weights w, smoothing s and C classes, a row's loss is sum(t * -log softmax), where
t = (1 - s) * w[label] at the label, plus s * w / C everywhere. A soft cap comes before all of it.
"""

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.elementary import tanh
from fasttx_kernels.interface import Labels
from fasttx_kernels.launch import Matrix, cdiv, launch, matrix, power_of_two

FLOAT32_MIN = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _label(labels: Labels, row: tl.tensor, CLASSES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The row's label, clamped; whether it counts; and t at the label, NaN for an unknown label."""
    label = tl.load(labels.target + row)
    counts = label != labels.ignore_index
    known = (label >= 0) & (label < CLASSES)
    label = tl.where(known, label, 0)
    share = tl.where(known, 1.0, float("nan"))
    if labels.weight is not None:
        share *= tl.load(labels.weight + label).to(tl.float32)
    if labels.smoothing is not None:
        share *= 1 - labels.smoothing
    return label, counts, share


@triton.jit
def _spread(labels: Labels, col: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    """The part of t that smoothing gives to every class."""
    share = tl.where(col < CLASSES, labels.smoothing / CLASSES, 0.0)
    if labels.weight is not None:
        share *= tl.load(labels.weight + col, col < CLASSES, 0.0).to(tl.float32)
    return share


@triton.jit
def _capped(x: tl.tensor, labels: Labels) -> tuple[tl.tensor, tl.tensor]:
    """Logits after the cap, if there is one, and the cap's slope there."""
    slope = 1.0
    if labels.softcap is not None:
        t = tanh(x * tl.div_rn(1.0, tl.cast(labels.softcap, tl.float32)))
        x, slope = t * labels.softcap, 1 - t * t
    return x, slope


@triton.jit
def _gradient(
    x: tl.tensor,
    labels: Labels,
    col: tl.tensor,
    label: tl.tensor,
    share: tl.tensor,
    stats: "tuple[tl.tensor, ...]",
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Of a row's loss, with respect to the logits `x`."""
    top, total, rest, spread = stats
    x, slope = _capped(x, labels)
    per_total = 1 / total
    p = tl.exp(x - top) * per_total
    grad = share * tl.where(col == label, -rest * per_total, p)
    if labels.smoothing is not None:
        grad += spread * p - _spread(labels, col, CLASSES)
    return grad * slope


@triton.jit
def _forward(
    logits: Matrix,
    labels: Labels,
    loss: tl.tensor,
    stats: tl.tensor,
    copy: Matrix,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label, counts, share = _label(labels, row, CLASSES)
    start = logits.ptr + row * logits.row
    top = tl.full([], FLOAT32_MIN, tl.float32)
    # The label's own term is kept out of the sum: its gradient, softmax - 1, is minus the others' share.
    others = tl.zeros([COLS], tl.float32)
    spread = tl.zeros([COLS], tl.float32)
    spread_gaps = tl.zeros([COLS], tl.float32)  # sums spread * (top - x): sums of the logits themselves would cancel
    # The few large blocks that form a gradient have no neighbours to hide their loads behind.
    STAGES: tl.constexpr = 5 if GRADIENT and labels.weight is None else 1
    for first in tl.range(0, tl.where(counts, CLASSES, 0), COLS, num_stages=STAGES):
        col = first + tl.arange(0, COLS)
        x = tl.load(start + col, col < WIDTH, 0.0).to(tl.float32)
        if copy is not None:
            tl.store(copy.ptr + row * copy.row + col, x, col < WIDTH)
        x = _capped(x, labels)[0]
        x = tl.where(col < CLASSES, x, -float("inf"))
        higher = tl.maximum(top, tl.max(x))
        others = others * tl.exp(top - higher) + tl.where(col == label, 0.0, tl.exp(x - higher))
        if labels.smoothing is not None:
            spread_gaps += spread * tl.where(first > 0, higher - top, 0.0)
            spread_gaps -= _spread(labels, col, CLASSES) * tl.where(col < CLASSES, x - higher, 0.0)
            spread += _spread(labels, col, CLASSES)
        top = higher
    picked = _capped(tl.load(start + label).to(tl.float32), labels)[0] - top
    rest = tl.sum(others)
    total = rest + tl.exp(picked)
    value = share * (tl.log(total) - picked)
    if labels.smoothing is not None:
        value += tl.sum(spread) * tl.log(total) + tl.sum(spread_gaps)
    tl.store(loss + row, tl.where(counts, value, 0.0))
    row_stats = top, total, rest, tl.sum(spread)
    for i in tl.static_range(4):
        tl.store(stats + 4 * row + i, row_stats[i])
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the label's logit
        for done in tl.range(0, WIDTH, COLS, num_stages=STAGES):  # from the end, which L2 is surest to hold still
            col = (WIDTH - 1) // COLS * COLS - done + tl.arange(0, COLS)
            x = tl.load(start + col, counts & (col < WIDTH), 0.0).to(tl.float32)
            grad = tl.where(counts & (col < CLASSES), _gradient(x, labels, col, label, share, row_stats, CLASSES), 0.0)
            tl.store(start + col, grad, col < WIDTH, cache_modifier=".cs")  # and this row may leave L2


@triton.jit
def _backward(
    logits: Matrix,
    labels: Labels,
    stats: tl.tensor,
    dloss: tl.tensor,
    dlogits: Matrix,
    CLASSES: tl.constexpr,
    WIDTH: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    pieces: tl.constexpr = (WIDTH + COLS - 1) // COLS
    row = tl.program_id(0).to(tl.int64) // pieces
    col = tl.program_id(0) % pieces * COLS + tl.arange(0, COLS)
    label, counts, share = _label(labels, row, CLASSES)
    x = tl.load(logits.ptr + row * logits.row + col, col < WIDTH, 0.0).to(tl.float32)
    stats += 4 * row
    row_stats = tl.load(stats), tl.load(stats + 1), tl.load(stats + 2), tl.load(stats + 3)
    grad = _gradient(x, labels, col, label, share, row_stats, CLASSES)
    grad = tl.where(counts & (col < CLASSES), grad * tl.load(dloss + row), 0.0)
    tl.store(dlogits.ptr + row * dlogits.row + col, grad, col < WIDTH)


def forward(
    logits: Tensor, classes: int, labels: Labels, loss: Tensor, stats: Tensor, copy: Tensor | None = None
) -> None:
    """Columns of `logits` past `classes` are alignment. `stats` is fp32 [rows, 4].

    `copy` takes the logits of the rows that are not ignored.
    """
    n_rows, width = logits.shape
    args = (matrix(logits), labels, loss, stats, matrix(copy), classes, width, min(power_of_two(width), 4096), False)
    launch(_forward, (n_rows,), logits, *args, num_warps=8)


def forward_with_gradient(logits: Tensor, classes: int, labels: Labels, loss: Tensor, stats: Tensor) -> None:
    """Also overwrites each row with the gradient of its own loss.

    A row is read twice. Blocks are large, so that few rows are open at once and the second read finds them in L2.
    """
    n_rows, width = logits.shape
    cols = min(power_of_two(width), 4096)
    args = (matrix(logits), labels, loss, stats, None, classes, width, cols, True)
    launch(_forward, (n_rows,), logits, *args, num_warps=max(cols // 256, 4))


def backward(logits: Tensor, classes: int, labels: Labels, stats: Tensor, dloss: Tensor, dlogits: Tensor) -> None:
    """`dlogits` may be `logits` itself."""
    n_rows, width = logits.shape
    cols = min(power_of_two(width), 2048)
    args = (matrix(logits), labels, stats, dloss, matrix(dlogits), classes, width, cols)
    launch(_backward, (n_rows * cdiv(width, cols),), logits, *args)
