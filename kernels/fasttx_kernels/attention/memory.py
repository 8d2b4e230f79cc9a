"""Loads, stores and products of attention's tiles in Triton."""

import triton
import triton.language as tl

from fasttx_kernels.attention.rules import Sequence, View, element


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """fp32 operands are split in two TF32 parts, which keeps fp32 accuracy on the tensor cores.

    The tensor cores truncate their running sum, and over 256 terms that drifts outside the error bound.
    Such a product is taken as a batch of shorter ones, which are added with rounding.
    """
    if b.dtype != tl.float32:
        product = tl.dot(a.to(b.dtype), b, acc)
    elif b.shape[0] <= 128:
        product = tl.dot(a, b, acc, input_precision="tf32x3")
    else:
        PARTS: tl.constexpr = b.shape[0] // 32
        rows = tl.permute(tl.reshape(a, a.shape[0], PARTS, 32), 1, 0, 2)
        product = tl.sum(tl.dot(rows, tl.reshape(b, PARTS, 32, b.shape[1]), input_precision="tf32x3"), 0)
        if acc is not None:
            product += acc
    return product


@triton.jit
def tile_indices(start: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`start` is a multiple of BLOCK, which the compiler forgets once a pipelined loop has handed it on."""
    return tl.multiple_of(start & -BLOCK, BLOCK) + tl.arange(0, BLOCK)


@triton.jit
def _pointers(
    x: View, seq: Sequence, head: tl.tensor, first: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr
) -> tl.tensor:
    inner = tl.arange(0, ROWS)[:, None].to(tl.int64) * x.row + tl.arange(0, COLS)[None, :].to(tl.int64) * x.col
    return element(x, seq, head, first, 0) + inner


@triton.jit
def load_rows(
    x: View,
    seq: Sequence,
    head: tl.tensor,
    first: tl.tensor,
    exists: tl.tensor,
    DIM: tl.constexpr,
    COLS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tensor:
    """The rows from `first` on, zero-padded to COLS. In an EDGE tile, only those that exist."""
    at = _pointers(x, seq, head, first, exists.shape[0], COLS)
    in_dim = tl.arange(0, COLS)[None, :] < DIM
    if EDGE:
        tile = tl.load(at, exists[:, None] & in_dim, 0.0)
    elif DIM < COLS:
        tile = tl.load(at, in_dim, 0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def store_rows(
    x: View, seq: Sequence, head: tl.tensor, first: tl.tensor, exists: tl.tensor, DIM: tl.constexpr, tile: tl.tensor
) -> None:
    if x is not None:
        inside = exists[:, None] & (tl.arange(0, tile.shape[1])[None, :] < DIM)
        tl.store(_pointers(x, seq, head, first, tile.shape[0], tile.shape[1]), tile, inside)


@triton.jit
def store_stats(
    stats: View,
    lse: View,
    seq: Sequence,
    head: tl.tensor,
    qi: tl.tensor,
    top: tl.tensor,
    log_total: tl.tensor,
    natural: tl.tensor,
) -> None:
    if stats is not None:
        at = element(stats, seq, head, seq.q0 + qi, 0)
        tl.store(at, top, qi < seq.n_q)
        tl.store(at + stats.col, log_total, qi < seq.n_q)
    if lse is not None:
        tl.store(element(lse, seq, head, seq.q0 + qi, 0), natural, qi < seq.n_q)


@triton.jit
def load_stats(stats: View, seq: Sequence, head: tl.tensor, qi: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Queries past the end get statistics under which every weight is zero."""
    at = element(stats, seq, head, seq.q0 + qi, 0)
    return tl.load(at, qi < seq.n_q, 0.0), tl.load(at + stats.col, qi < seq.n_q, float("inf"))


@triton.jit
def finish_delta(products: tl.tensor, dlse: View, seq: Sequence, head: tl.tensor, qi: tl.tensor) -> tl.tensor:
    """`products` is each row's sum of out * dout."""
    if dlse is not None:
        products -= tl.load(element(dlse, seq, head, seq.q0 + qi, 0), qi < seq.n_q, 0.0)
    return products


@triton.jit
def record_at(records: View, seq: Sequence, head: tl.tensor, qi: tl.tensor) -> tl.tensor:
    """What the query pass leaves for the key pass: a query's top, log2 total, delta and dropout hash.

    Read as zeros past the end, they give a finite weight, which meets a zero row of q and dout.
    """
    return element(records, seq, head, 0, 0) + tl.cast(seq.q0, tl.int64) * 4 + qi * 4


@triton.jit
def store_records(records: View, seq: Sequence, head: tl.tensor, qi: tl.tensor, row: tl.tensor) -> None:
    for i in tl.static_range(4):
        tl.store(record_at(records, seq, head, qi) + i, row[i].to(tl.float32, bitcast=True), qi < seq.n_q)
