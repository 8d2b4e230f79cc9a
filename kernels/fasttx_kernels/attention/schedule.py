"""Which sequence, head and tile a program works on, and which range of keys a mask leaves each query."""

from typing import NamedTuple

import triton
import triton.language as tl

from fasttx_kernels.attention.lanes import LANES, lanes, uniform
from fasttx_kernels.attention.rules import Sequence, View
from fasttx_kernels.interface import Problem
from fasttx_kernels.launch import Pointer, cdiv, launch

LIVE, UNUSED, INVALID = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Packing(NamedTuple):
    """The bounds of packed sequences. The integers are `_disguised`."""

    cu_q: Pointer
    cu_k: Pointer
    sequences: int
    longest_k: int
    distinct: int  # 1 if queries and keys may have different bounds


def _disguised(count: int) -> int:
    """Triton compiles a kernel for a 1 in a tuple, and another for a multiple of 16. This is neither."""
    return 2 * count + 3


@triton.jit
def _revealed(count: tl.tensor) -> tl.tensor:
    return (count >> 1) - 1


@triton.jit
def sequence(
    index: tl.tensor,
    q0: tl.tensor,
    n_q: tl.tensor,
    k0: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    state: tl.tensor,
) -> Sequence:
    shift = n_k - n_q  # the last query stands at the last key
    n_live, fill = tl.where(state == LIVE, n_k, 0), tl.where(state == INVALID, float("nan"), 0.0)
    return Sequence(tl.cast(index, tl.int64), q0, n_q, k0, n_k, shift - left, shift + right + 1, n_live, fill)


@triton.jit
def _first_slot(index: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of sequence `index`, which starts at `row`. This leaves each a slot for every tile, and needs no prefix sum."""
    return (row.to(tl.uint32) // BLOCK).to(tl.int32) + index + 1


@triton.jit
def _is_wrong(start: tl.tensor, end: tl.tensor, total: tl.tensor) -> tl.tensor:
    return (start < 0) | (end < start) | (end > total)


@triton.jit
def _search(
    slot: tl.tensor, bounds: tl.tensor, totals: tl.tensor, n: tl.tensor, distinct: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The run of sequences [first, last) nearest to `slot`, and whether its bounds are wrong. If not, it is of one.

    A step cuts the run of sequences into a part for each lane, so 1024 take two steps, on lines that every program
    reads and L1 therefore holds. It also checks the cuts, in both `bounds`, and the search ends at a run whose cuts
    are wrong. All programs inside that run see the same cuts, so whatever the bounds hold, each row has one owner.
    """
    lane = lanes()
    first, last, step, faults = n * 0, n, tl.maximum(n, 2), n * 0
    while step > 1:
        step = (step + LANES - 1) // LANES
        left, right = tl.minimum(first + lane * step, last), tl.minimum(first + lane * step + step, last)
        start, end = tl.load(bounds[0] + left), tl.load(bounds[0] + right)
        other_start, other_end = tl.load(bounds[1] + left, distinct, 0), tl.load(bounds[1] + right, distinct, 0)
        is_wrong = _is_wrong(start, end, totals[0]) | _is_wrong(other_start, other_end, totals[1])
        is_before = (right < last) & (_first_slot(right, end, BLOCK) <= slot)
        parts_before = tl.sum(tl.where(is_wrong, LANES, is_before.to(tl.int32)), 0)
        faults |= parts_before
        first = tl.where(faults >= LANES, first, first + parts_before * step)
        last = tl.where(faults >= LANES, last, tl.minimum(first + step, last))
    return first, last, faults >= LANES


@triton.jit
def _rows(cu: tl.tensor, first: tl.tensor, last: tl.tensor, n: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, ...]:
    """The first row of the sequences [first, last), and their count of rows."""
    start, end = tl.load(cu + first, first >= 0, 0).to(tl.int32), tl.load(cu + last, last <= n, total).to(tl.int32)
    return start, end - start


@triton.jit
def _locate_packed(
    slot: tl.tensor,
    work: Packing,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Sequence, tl.tensor]:
    """The rows before the first sequence and after the last count as sequences -1 and n, so every row is written."""
    if KEYS:
        bounds, totals = (work.cu_k, work.cu_q), (n_k, n_q)
    else:
        bounds, totals = (work.cu_q, work.cu_k), (n_q, n_k)
    n = _revealed(work.sequences)
    before = slot < _first_slot(0, tl.load(bounds[0]), BLOCK)
    after = slot >= _first_slot(n, tl.load(bounds[0] + n), BLOCK)
    index, last, wrong = _search(slot, bounds, totals, n, _revealed(work.distinct) != 0, BLOCK)
    first = tl.where(tl.where(wrong, index == 0, before), -1, tl.where(after & ~wrong, n, index))
    last = tl.where(wrong, tl.where(last == n, n + 1, last), first + 1)
    q0, rows_q = _rows(work.cu_q, first, last, n, n_q)
    k0, rows_k = _rows(work.cu_k, first, last, n, n_k)
    state = tl.where(before | after, UNUSED, tl.where(rows_k > _revealed(work.longest_k), INVALID, LIVE))
    state = uniform(tl.where(wrong, INVALID, state))
    tile = slot - _first_slot(first, k0 if KEYS else q0, BLOCK)
    start = tl.minimum(tile, 2**30 // BLOCK) * BLOCK  # a wrong run has a spare slot for each of its sequences
    if not KEYS:
        start = tl.where(start < rows_q, ((rows_q - 1) & -BLOCK) - start, start)
    seq = sequence(uniform(index), uniform(q0), uniform(rows_q), uniform(k0), uniform(rows_k), left, right, state)
    return seq, uniform(start)


@triton.jit
def locate_task(
    program: tl.tensor,
    work: Packing,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    """A program's sequence, its head, and the start of its tile of queries, or of KEYS."""
    if work is None:
        tiles = tl.maximum(((n_k if KEYS else n_q) + BLOCK - 1) // BLOCK, 1)
        tile = program % tiles
        if not KEYS:  # under a causal rule the last queries have the most work: start them first
            tile = tiles - 1 - tile
        zero = program * 0
        seq = sequence(program // tiles // HEADS, zero, n_q, zero, n_k, left, right, zero)
        head, start = program // tiles % HEADS, tile * BLOCK
    else:
        seq, start = _locate_packed(program // HEADS, work, n_q, n_k, left, right, BLOCK, KEYS)
        head = program % HEADS
    return seq, head, start


@triton.jit
def locate(
    work: Packing,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[Sequence, tl.tensor, tl.tensor]:
    return locate_task(tl.program_id(0), work, n_q, n_k, left, right, HEADS, BLOCK, KEYS)


def work_for(p: Problem, block: int, keys: bool) -> tuple[Packing | None, int]:
    """What `locate` searches, if the problem is packed, and how many tiles of queries or of `keys` there may be."""
    (batch, n_q, _, _), n_k, cu_q, cu_k = p.q.shape, p.k.shape[1], p.cu_q, p.cu_k
    if cu_q is None or cu_k is None:
        return None, batch * max(cdiv(n_k if keys else n_q, block), 1)
    n = cu_q.numel() - 1
    distinct = n_q != n_k or cu_q.data_ptr() != cu_k.data_ptr() or cu_q.dtype != cu_k.dtype
    work = Packing(cu_q, cu_k, _disguised(n), _disguised(min(p.longest_k, n_k)), _disguised(distinct))
    return work, (n_k if keys else n_q) // block + n + 2


@triton.jit
def _mask_tile(
    x: View, batch: tl.tensor, head: tl.tensor, qi: tl.tensor, ki: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    return tl.load(x.ptr + batch * x.batch + head * x.head + qi * x.row + ki.to(tl.int64) * x.col, inside, 0)


@triton.jit(do_not_specialize=["heads", "n_q", "n_k"])
def _key_range(
    key_mask: View,
    mask: View,
    bias: View,
    key_range: View,
    heads: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tiles = tl.cdiv(n_q, ROWS)
    program = tl.program_id(0).to(tl.int64)
    batch, head = program // tiles // heads, program // tiles % heads
    qi = program % tiles * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.zeros([ROWS, COLS], tl.int32) + n_k
    end = tl.zeros([ROWS, COLS], tl.int32)
    count = tl.zeros([ROWS, COLS], tl.int32)
    highest = tl.full([ROWS, COLS], -float("inf"), tl.float32)
    for start in range(0, n_k, COLS):
        ki = start + tl.arange(0, COLS)[None, :]
        sees = (qi < n_q) & (ki < n_k)
        if key_mask is not None:
            sees &= _mask_tile(key_mask, batch, head, qi, ki, sees) != 0
        if mask is not None:
            sees &= _mask_tile(mask, batch, head, qi, ki, sees) != 0
        if bias is not None:
            shift = _mask_tile(bias, batch, head, qi, ki, sees).to(tl.float32)
            highest = tl.maximum(highest, tl.where(sees, shift, -float("inf")))
            sees &= ~(shift < -1e38)
        first = tl.minimum(first, tl.where(sees, ki, n_k))
        end = tl.maximum(end, tl.where(sees, ki + 1, 0))
        count += sees.to(tl.int32)
    firsts, ends = tl.min(first, 1)[:, None], tl.max(end, 1)[:, None]
    solid = tl.sum(count, 1)[:, None] == ends - firsts
    if bias is not None:  # finfo.min blanks a key only beside a higher one: a row full of it is uniform
        top = tl.max(highest, 1)[:, None]
        level = (top < -1e37) & (top > -float("inf"))
        firsts, ends, solid = tl.where(level, 0, firsts), tl.where(level, n_k, ends), solid & ~level
    at = key_range.ptr + batch * key_range.batch + head * key_range.head + qi * key_range.row
    tl.store(at, firsts, qi < n_q)
    tl.store(at + 1, ends, qi < n_q)
    tl.store(at + 2, solid.to(tl.int32), qi < n_q)


def scan_masks(key_mask: View | None, mask: View | None, bias: View | None, key_range: View, n_k: int) -> None:
    """Fill `key_range`, [batch, queries, heads, 4] with 1 for what the masks broadcast over."""
    batch, n_q, heads, _ = key_range.ptr.shape
    rows, cols = (1, 512) if n_q == 1 else (8, 256)
    launch(
        _key_range,
        (batch * heads * cdiv(n_q, rows),),
        key_range.ptr,
        key_mask,
        mask,
        bias,
        key_range,
        heads,
        n_q,
        n_k,
        rows,
        cols,
    )
