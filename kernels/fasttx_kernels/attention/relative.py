"""The gradient of the relative-position bias. Each element has one writer, so results repeat bit for bit.

All scores on one diagonal of a tile share a bucket. So the tile is skewed until its diagonals are columns, and a
product with a matrix of zeros and ones adds each column to its bucket.
"""

import triton
import triton.language as tl

from fasttx_kernels.attention.backward import queries_in_range, score_gradients, shared_keys
from fasttx_kernels.attention.rules import Rule, View, bucket_of, element, tile_at, walk_keys, walk_queries
from fasttx_kernels.attention.schedule import locate
from fasttx_kernels.interface import Operands
from fasttx_kernels.matmul_fp32 import split_tf32

BLOCK_BUCKETS = tl.constexpr(64)


@triton.jit
def _skew(x: tl.tensor, diagonals: tl.tensor) -> tl.tensor:
    """[row, diagonal] from a square [row, column]. A diagonal is a column less its row."""
    columns = tl.arange(0, x.shape[0])[:, None] + diagonals[None, :]
    inside = (columns >= 0) & (columns < x.shape[1])
    return tl.where(inside, tl.gather(x, tl.where(inside, columns, 0), 1), 0.0)


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def relative_pass(
    x: Operands,
    dx: Operands,
    stats: View,
    dbias: View,
    KEYS: tl.constexpr,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A tile of queries, or of KEYS, by a block of buckets. Tiles of scores that add to none of them are skipped."""
    BLOCK: tl.constexpr = S.block_q
    tl.static_assert(S.block_k == BLOCK)
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, BLOCK, KEYS)
    if KEYS:
        first_row, n_rows = seq.k0, seq.n_k
    else:
        first_row, n_rows = seq.q0, seq.n_q
    if start < n_rows:
        if KEYS:
            first, end = queries_in_range(rule, seq, head, start, S)
            walk = walk_queries(rule, seq, start, first, end, S)
        else:
            walk = walk_keys(seq, shared_keys(rule, seq, S), start, tl.minimum(start + BLOCK, n_rows) - 1, S)
        buckets = tl.program_id(1) * BLOCK_BUCKETS + tl.arange(0, BLOCK_BUCKETS)[None, :]
        diagonals = tl.arange(0, 2 * BLOCK) - BLOCK
        total = tl.full([BLOCK, BLOCK_BUCKETS], 0, tl.float32)
        for step in range(walk.n_edge):
            other = tile_at(walk, step, True) * BLOCK
            if KEYS:
                first_query, first_key, ahead = other, start, start - other - diagonals
            else:
                first_query, first_key, ahead = start, other, other - start + diagonals
            bucket = bucket_of(rule.buckets, rule.farthest, ahead - (seq.n_k - seq.n_q))
            if tl.max((bucket // BLOCK_BUCKETS == tl.program_id(1)).to(tl.int32)) != 0:
                ds = score_gradients(x, dx, stats, rule, seq, head, first_query, first_key, S)
                skewed = _skew(ds.T if KEYS else ds, diagonals)
                high, low = split_tf32(skewed)
                picks = (bucket[:, None] == buckets).to(tl.float32)  # exact in TF32
                total += tl.dot(high, picks, tl.dot(low, picks, input_precision="tf32"), input_precision="tf32")
        rows = start + tl.arange(0, BLOCK)[:, None]
        inside = (rows < n_rows) & (buckets < rule.n_buckets)
        tl.store(element(dbias, seq, head, first_row + rows, buckets), total + seq.fill, inside)
