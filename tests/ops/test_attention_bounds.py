"""Programs find their own packed sequence. Whatever the bounds hold, each row has one owner."""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl

import fasttx
from fasttx_kernels.attention.schedule import locate_task, work_for
from fasttx_kernels.interface import Problem
from fasttx_kernels.launch import launch

BLOCK = 16


@triton.jit
def _note_tiles(slots, tiles, work, n_q, n_k, BLOCK: tl.constexpr, KEYS: tl.constexpr):
    seq, _, start = locate_task(tl.load(slots + tl.program_id(0)), work, n_q, n_k, 0, 0, 1, BLOCK, KEYS)
    fields = (start, seq.index, seq.q0, seq.n_q, seq.k0, seq.n_k, seq.n_live, seq.fill != seq.fill)
    for i in tl.static_range(8):
        tl.store(tiles + tl.program_id(0) * 8 + i, fields[i].to(tl.int64))


def located(cu, totals, keys, longest=99, slots=None):
    """For each slot, its tile's start and then the fields of its sequence, of which the last says that it is NaN."""
    q, k = (cu[0].new_empty(1, total, 1, 1) for total in totals)
    work, count = work_for(Problem(q, k, k, 1.0, cu_q=cu[0], cu_k=cu[1], longest_k=longest), BLOCK, keys)
    slots = torch.tensor(slots or range(count), dtype=torch.int32, device=q.device)
    tiles = slots.new_empty((len(slots), 8), dtype=torch.int64)
    launch(_note_tiles, (len(slots),), tiles, slots, tiles, work, *totals, BLOCK, keys)
    return [tuple(tile) for tile in tiles.tolist()]


def owned_stretches(cu, totals, longest=99):
    """The stretches that hold queries and keys. Asserts that tiles of either cover each row once, and agree on them."""
    stretches = []
    for keys, total in zip((False, True), totals, strict=True):
        tiles, rows = located(cu, totals, keys, longest), []
        for start, _, q0, n_q, k0, n_k, _, _ in tiles:
            assert 0 <= q0 <= q0 + n_q <= totals[0] and 0 <= k0 <= k0 + n_k <= totals[1] and start >= 0
            first, count = (k0, n_k) if keys else (q0, n_q)
            rows += range(first + start, first + min(start + BLOCK, count))
        assert sorted(rows) == list(range(total))
        stretches.append({tile[1:] for tile in tiles})
    assert stretches[0] == stretches[1]
    return stretches[0]


def drawn_bounds(n, first, seed):
    draw = random.Random(seed)
    return list(itertools.accumulate((draw.choice((0, 1, 2, 3, 4, 5, 16, 17)) for _ in range(n)), initial=first))


def live(q, k, indices):
    return {(i, q[i], q[i + 1] - q[i], k[i], k[i + 1] - k[i], k[i + 1] - k[i], 0) for i in indices}


@pytest.mark.parametrize("n", [0, 1, 33])
def test_each_sequence_is_found_and_the_rows_around_them_are_unused(kernels, n):
    q, k = drawn_bounds(n, 20, 0), drawn_bounds(n, 3, 1)
    cu = torch.tensor(q, device=kernels), torch.tensor(k, dtype=torch.int32, device=kernels)
    around = {(0, 0, 20, 0, 3, 0, 0), (max(n - 1, 0), q[-1], 2, k[-1], 40, 0, 0)}
    assert owned_stretches(cu, (q[-1] + 2, k[-1] + 40)) == live(q, k, range(n)) | around


def test_three_steps_of_the_search(kernels):
    bounds, indices = drawn_bounds(1100, 0, 0), (0, 34, 35, 36, 555, 1084, 1085, 1099)
    cu = torch.tensor(bounds, dtype=torch.int32, device=kernels)
    tiles = located((cu, cu), (bounds[-1],) * 2, True, slots=[bounds[i] // BLOCK + i + 1 for i in indices])
    assert {tile[1:] for tile in tiles} == live(bounds, bounds, indices) and not any(tile[0] for tile in tiles)


@pytest.mark.parametrize(
    ("side", "entry", "value", "spoiled"),
    [(0, 1, -1, range(2)), (1, 17, 2**32 + 100, range(16, 18)), (0, 33, 0, range(32, 34))],
    ids=str,
)
def test_a_wrong_bound_spoils_the_run_in_which_it_is_found(kernels, side, entry, value, spoiled):
    """The first step cuts 34 sequences into runs of two."""
    q, k = drawn_bounds(34, 3, 0), drawn_bounds(34, 3, 1)
    cu, totals = [torch.tensor(x, device=kernels) for x in (q, k)], (q[-1] + 2, k[-1] + 2)
    cu[side][entry] = value
    stretches = owned_stretches(cu, totals)
    assert sum(stretch[-1] for stretch in stretches) == 1
    assert {stretch for stretch in stretches if stretch[-2]} == {
        stretch for stretch in live(q, k, set(range(34)) - set(spoiled)) if stretch[-2]
    }


def test_shared_bounds_are_held_to_the_keys_too(kernels):
    cu = torch.tensor([0, 5, 30], device=kernels)
    assert owned_stretches((cu, cu), (30, 20)) == {(0, 0, 30, 0, 20, 0, 1)}


def test_a_call_is_one_launch_and_only_an_overlong_sequence_gives_nan(kernels, launches):
    x, cu = torch.randn(30, 1, 16, device=kernels), torch.tensor([0, 5, 25, 30], device=kernels)
    out = fasttx.varlen_attention(x, x, x, cu, cu, 20, 19)
    assert launches == ["forward.forward"]
    assert out[5:25].isnan().all() and out[:5].isfinite().all() and out[25:].isfinite().all()
