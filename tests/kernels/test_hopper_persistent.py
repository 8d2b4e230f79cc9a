"""The persistent Gluon forward. The tile table names it only once the tuner has found it right and fastest."""

import cpu_stock as stock
import pytest
import torch
from attention_cases import attention_mask, check, operands, packed
from helpers import assert_like_stock
from repeatable import assert_identical, seeded

import fasttx
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.tiles import Tile

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16, QKV = torch.bfloat16, {0, 1, 2}


@pytest.fixture
def persistent(request, hopper, launches, monkeypatch):
    lookup, tile = tiles.lookup, getattr(request, "param", Tile(128, 128, 4, 2))
    monkeypatch.setattr(tiles, "lookup", lambda key: lookup(key) | {"gluon_persistent_forward": tile})
    yield hopper
    assert "hopper.persistent.forward" in launches


@pytest.mark.parametrize("persistent", [Tile(128, 128, 4, 2), Tile(128, 64, 4, 3)], indirect=True)
def test_blocks_take_several_tasks(persistent):
    """Three tasks for the two blocks of the simulated GPU, with walks that lap the ring."""
    check(operands(persistent, 300, 400, batch=1, heads=1, dim=128), BF16, frozen=QKV, causal=True, return_lse=True)


def test_the_backward_reads_its_statistics(persistent):
    inputs = [*operands(persistent, 70, 140, batch=1, kv_heads=1, dim=128), torch.randn(2, 70, 140, device=persistent)]
    check(inputs, BF16, frozen={3}, key_mask=torch.rand(1, 140, device=persistent) > 0.2, softcap=3.0)


def test_packed_sequences_with_empty_ones_and_a_nan_beside_them(persistent):
    lengths_q, lengths_k = [70, 0, 3, 150], [140, 9, 0, 150]
    cu = stock.bounds(lengths_q, persistent), stock.bounds(lengths_k, persistent)
    inputs = packed(persistent, lengths_q, lengths_k, 1, 1, dim=128)

    def ours(q, k, v):
        k, v = k.clone(), v.clone()
        k[140:149] = v[140:149] = torch.nan
        return fasttx.varlen_attention(q, k, v, *cu, 150, 150)

    assert_like_stock(ours, lambda *qkv: stock.varlen_attention(*qkv, lengths_q, lengths_k), inputs, BF16, frozen=QKV)


@pytest.mark.parametrize("row", [5, 100])
def test_a_task_that_one_warpgroup_refuses_is_repeated(persistent, row):
    """In the last head, one query's later keys score so far above its first that their weights overflow."""
    q, k, v = operands(persistent, 128, 200, batch=1, heads=3, dim=128)
    q[..., 0], k[:, :128, :, 0], k[:, 128:, :, 0] = 0, 0, 200
    q[:, row, 2, 0] = 12
    check([q, k, v], BF16, frozen=QKV)


def test_dropout(persistent):
    kept = seeded(attention_mask)(persistent, 0.17, length=150) / 0.83
    ours, inputs = seeded(lambda *qkv: fasttx.attention(*qkv, dropout_p=0.17)), operands(persistent, dim=64)
    assert_like_stock(ours, lambda *qkv: stock.attention(*qkv, kept=kept), inputs, BF16, frozen=QKV)


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
def test_more_than_32_turns_are_right_and_repeat_bit_for_bit(persistent, causal):
    q, k, v = operands(persistent, 300, 300, batch=48, heads=32, dim=128)
    k[::7, 200:, ::5] *= 50  # some tasks are refused
    check([q, k, v], BF16, frozen=QKV, causal=causal)
    inputs = [x.to(BF16) for x in (q, k, v)]
    first = fasttx.attention(*inputs, causal=causal)
    for _ in range(100):
        assert_identical(fasttx.attention(*inputs, causal=causal), first)
