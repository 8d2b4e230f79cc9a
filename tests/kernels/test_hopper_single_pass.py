"""The Gluon backward in one pass. The tile table names it only once the tuner has found it right and fastest."""

import cpu_stock as stock
import pytest
import torch
from attention_cases import check, operands, packed
from helpers import assert_like_stock, assert_within_bound
from repeatable import assert_identical, both_ways, counts, seeded

import fasttx
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.tiles import Tile

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16, KERNEL = torch.bfloat16, "hopper.single_pass.backward"


def set_resident_blocks(monkeypatch, device, blocks):
    if device == "cpu":
        monkeypatch.setattr("gluon_on_cpu.gl.resident_blocks", blocks)


@pytest.fixture
def offered(request, hopper, monkeypatch):
    """Three blocks run at once, the youngest first, so that one which does not wait its turn spoils a sum."""
    lookup, tile = tiles.lookup, getattr(request, "param", Tile(64, 128, 8, 2))
    monkeypatch.setattr(tiles, "lookup", lambda key: lookup(key) | {"gluon_single_pass": tile})
    set_resident_blocks(monkeypatch, hopper, 3)
    return hopper


@pytest.fixture
def single_pass(offered, launches):
    yield offered
    assert KERNEL in launches and "hopper.backward.backward" not in launches


@pytest.mark.parametrize(
    ("n_q", "n_k", "options"),
    [
        (100, 300, {"return_lse": True}),
        (330, 260, {"causal": True}),  # the first queries see nothing
        (300, 300, {"window": (70, 10)}),  # each tile of keys is the first for some queries
    ],
)
def test_walks(single_pass, n_q, n_k, options):
    check(operands(single_pass, n_q, n_k, batch=1, heads=1, dim=128), BF16, **options)


@pytest.mark.parametrize("offered", [Tile(128, 128, 8, 2), Tile(64, 128, 8, 3)], indirect=True)
def test_narrow_heads_in_groups(single_pass):
    check(operands(single_pass, 140, 200, batch=1, heads=2, kv_heads=1, dim=64), torch.float16, causal=True)


def test_results_do_not_depend_on_which_blocks_run_together(single_pass, monkeypatch):
    """Three heads' tasks are handed out in groups of two."""
    inputs = [x.to(BF16).requires_grad_() for x in operands(single_pass, 70, 260, batch=3, heads=1, dim=64)]
    out, results = fasttx.attention(*inputs), []
    dout = torch.randn_like(out)
    for blocks in (1, 9):
        set_resident_blocks(monkeypatch, single_pass, blocks)
        results.append(torch.autograd.grad(out, inputs, dout, retain_graph=True))
    theirs = [both_ways(stock.attention, [x.to(kind) for x in inputs], dout.to)[1:] for kind in (BF16, torch.float64)]
    for triple in zip(results[0], *theirs, strict=True):
        assert_within_bound(*triple, gradient=True)
    assert_identical(*results)


def test_packed_sequences_with_empty_ones_and_nan_beside_them(single_pass):
    lengths_q, lengths_k = [70, 0, 3, 20], [140, 9, 0, 130]
    cu = stock.bounds(lengths_q, single_pass), stock.bounds(lengths_k, single_pass)

    def ours(q, k, v):
        q, k, v = q.clone(), k.clone(), v.clone()
        q[70:73] = k[140:149] = v[140:149] = torch.nan
        return fasttx.varlen_attention(q, k, v, *cu, 70, 140, causal=True)

    def theirs(*qkv):
        return stock.varlen_attention(*qkv, lengths_q, lengths_k, causal=True)

    assert_like_stock(ours, theirs, packed(single_pass, lengths_q, lengths_k, 2, 2, dim=128), BF16)


def test_rows_of_no_sequence_get_zeros_and_bad_bounds_nan(single_pass):
    inputs = [torch.randn(200, 1, 128, device=single_pass).to(BF16) for _ in "qkv"]

    def gradients(*bounds):
        cu = counts(inputs[0], *bounds)
        return torch.stack(both_ways(lambda *qkv: fasttx.varlen_attention(*qkv, cu, cu, 250, 250), inputs)[1:])

    around = gradients(10, 60)
    assert around[:, 10:60].any(3).all() and not around[:, :10].any() and not around[:, 60:].any()
    torch.use_deterministic_algorithms(False)
    assert gradients(0, 250, 200).isnan().all()


def test_dropped_keys_hold_nan_and_all_scores_are_low(single_pass):
    """The first tile of keys is dropped whole. A zeroed key that got no mask would have an infinite weight."""
    q, k, v = operands(single_pass, 64, 400, batch=1, heads=1, dim=128)
    q[..., 0], k[..., 0] = 40, -34
    present = torch.ones(1, 400, dtype=torch.bool, device=single_pass)
    present[:, :130] = present[:, 300:310] = False

    def ours(q, k, v):
        k, v = (x.masked_fill(~present[..., None, None], torch.nan) for x in (k, v))
        return fasttx.attention(q, k, v, key_mask=present)

    assert_like_stock(ours, lambda *qkv: stock.attention(*qkv, key_mask=present), [q, k, v], BF16)


@pytest.mark.parametrize("options", [{"dropout_p": 0.1}, {"softcap": 3.0}])
def test_two_passes_serve_what_it_declines(offered, launches, options):
    inputs = [x.to(BF16) for x in operands(offered, 40, 40, batch=1, heads=1, dim=128)]
    seeded(both_ways)(lambda *qkv: fasttx.attention(*qkv, **options), inputs)
    assert launches[1:] == ["hopper.backward.backward"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_many_waves_are_right_and_repeat_bit_for_bit_in_a_graph(single_pass, causal):
    inputs = operands(single_pass, 2000, 2000, batch=4, heads=16, kv_heads=8, dim=128)
    check(inputs, BF16, causal=causal)
    inputs = [x.to(BF16) for x in inputs]

    def step():
        return both_ways(lambda *qkv: fasttx.attention(*qkv, causal=causal), inputs)

    first, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(250):
        graph.replay()
        assert all(map(torch.equal, replayed, first))
