"""The fp32 sums of dq that the single pass adds to, and the kernels that run before and after it.

Each head's tile of queries has a whole tile of sums to itself, so that TMA never touches a neighbour's rows.
It also has a counter: the number of the last tile of keys that has added to it, plus one. The first such tile
overwrites the sums, so only the counters need clearing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.attention.hopper.descriptors import describe
from fasttx_kernels.attention.hopper.gluon_api import TensorDescriptor
from fasttx_kernels.attention.memory import finish_delta, load_rows, load_stats, store_records, store_rows
from fasttx_kernels.attention.rules import Rule, Sequence, View
from fasttx_kernels.attention.schedule import locate, work_for
from fasttx_kernels.attention.tiles import Tile
from fasttx_kernels.interface import Operands, Problem


def allocate(p: Problem, tile: Tile) -> tuple[TensorDescriptor, Tensor]:
    """The sums, and their counters with one more for the tickets."""
    _, _, heads, dim = p.q.shape
    places = work_for(p, tile.block_q, False)[1] * heads
    sums = p.q.new_empty((places * tile.block_q, dim), dtype=torch.float32)
    return describe(sums, list(sums.shape), dim, (tile.block_q, dim)), p.q.new_empty(places + 1, dtype=torch.int32)


@triton.jit
def first_slot(seq: Sequence, work: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """A sequence's tiles of queries are numbered from here on, and stay below the count that `work_for` gives."""
    index = seq.index.to(tl.int32)
    if work is None:
        slot = index * ((seq.n_q + S.block_q - 1) // S.block_q)
    else:
        slot = seq.q0 // S.block_q + index
    return slot


@triton.jit
def place_of(slot: tl.tensor, head: tl.tensor, start: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Which counter and tile of sums belong to the queries at `start`, in the sequence whose first is `slot`."""
    return (slot + start // S.block_q) * S.heads + head


@triton.jit
def interleave_rows(tile: tl.tensor) -> tl.tensor:
    """Rows 0 to 7 become 0, 4, 1, 5, 2, 6, 3, 7, which moves no register.

    Half a warp stores 32 bytes of each of four adjacent rows, and TMA's swizzle would put two of them in one bank.
    """
    return tile.reshape(tile.shape[0] // 8, 2, 4, tile.shape[1]).permute(0, 2, 1, 3).reshape(tile.shape)


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def prepare(
    dx: Operands,
    saved: View,
    counters: tl.tensor,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Write the records, and clear the counters: one for each program here, and the tickets' after them."""
    tl.store(counters + tl.program_id(0), 0)
    tl.store(counters + tl.num_programs(0), 0, tl.program_id(0) == 0)
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, S.block_q, False)
    if start < seq.n_q:
        qi = start + tl.arange(0, S.block_q)
        out = load_rows(saved[0], seq, head, seq.q0 + start, qi < seq.n_q, S.dim, S.dim, True)
        dout = load_rows(dx.out, seq, head, seq.q0 + start, qi < seq.n_q, S.dim, S.dim, True)
        delta = finish_delta(tl.sum(out.to(tl.float32) * dout.to(tl.float32), 1), dx.lse, seq, head, qi)
        top, log_total = load_stats(saved[1], seq, head, qi)
        store_records(saved[2], seq, head, qi, (top, log_total, delta, qi * 0))


@triton.jit(do_not_specialize=["n_q", "n_k", "left", "right"])
def finish(
    dq: View,
    sums: tl.tensor,
    counters: tl.tensor,
    rule: Rule,
    work: tl.tensor,
    n_q: tl.tensor,
    n_k: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Scale and round the sums. Those that no tile of keys has written count as zero."""
    seq, head, start = locate(work, n_q, n_k, left, right, S.heads, S.block_q, False)
    if start < seq.n_q:
        place, row = place_of(first_slot(seq, work, S), head, start, S), tl.arange(0, S.block_q)
        written = tl.load(counters + place, seq.n_live > 0, 0) > 0  # rows of no sequence have no place of their own
        interleaved = row // 8 * 8 + row % 4 * 2 + row // 4 % 2
        at = sums + (place.to(tl.int64) * S.block_q + interleaved[:, None]) * S.dim + tl.arange(0, S.dim)[None, :]
        total = tl.load(at, written, 0.0)
        store_rows(dq, seq, head, seq.q0 + start, start + row < seq.n_q, S.dim, total * (rule.scale + seq.fill))
