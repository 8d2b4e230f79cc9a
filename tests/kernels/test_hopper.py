"""The Gluon attention kernels: on Hopper where there is one, and emulated where there is no GPU."""

import concurrent.futures
import gc
import weakref

import cpu_stock as stock
import pytest
import torch
from attention_cases import attention_mask, check, operands, packed
from helpers import assert_like_stock
from repeatable import assert_identical, both_ways, counts, seeded

import fasttx
from fasttx_kernels import switches
from fasttx_kernels.attention import launcher

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16 = torch.bfloat16
ALL_THREE = ["hopper.forward.forward", "hopper.backward.backward", "hopper.backward.backward"]


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("n_q", "n_k", "dim"), [(64, 64, 64), (130, 333, 64), (200, 70, 128), (140, 400, 128)])
def test_shapes(hopper, launches, n_q, n_k, dim, causal, dtype):
    check(operands(hopper, n_q, n_k, batch=1, dim=dim), dtype, causal=causal)
    assert launches == ALL_THREE


def test_all_options_together(hopper):
    inputs = [*operands(hopper, 90, 200, heads=4, kv_heads=2, dim=64), torch.randn(4, 90, 200, device=hopper)]
    options = {"key_mask": torch.rand(2, 200, device=hopper) > 0.2, "alibi_slopes": torch.rand(2, 4, device=hopper) / 8}
    check(inputs, BF16, causal=True, window=(150, None), softcap=3.0, scale=0.3, return_lse=True, **options)


def test_a_narrow_window(hopper):
    check(operands(hopper, 260, 260, batch=1, heads=1, dim=64), BF16, window=(20, 20))


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3)], ids=["heads first", "rows first"])
def test_layouts(hopper, launches, order):
    fused = torch.randn(2, 100, 6, 64, device=hopper).to(BF16).permute(order).contiguous().permute(order)
    results = both_ways(fasttx.attention, fused.chunk(3, 2))
    assert launches == ALL_THREE
    assert_identical(results, both_ways(fasttx.attention, [x.contiguous() for x in fused.chunk(3, 2)]))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(hopper, causal):
    lengths_q, lengths_k = [3, 0, 70, 150, 64], [140, 9, 0, 150, 64]
    cu = stock.bounds(lengths_q, hopper), stock.bounds(lengths_k, hopper)
    assert_like_stock(
        lambda *qkv: fasttx.varlen_attention(*qkv, *cu, 150, 150, causal=causal),
        lambda *qkv: stock.varlen_attention(*qkv, lengths_q, lengths_k, causal=causal),
        packed(hopper, lengths_q, lengths_k, 2, 1, dim=64),
        BF16,
    )


@pytest.mark.parametrize("dtype", [torch.float16, BF16])
@pytest.mark.parametrize("rise", [8.0, 15.0, 200.0])
def test_the_guard_of_the_lazy_maximum(hopper, rise, dtype):
    """Later keys score higher than the first tile's by `rise`, up to where their weights would overflow."""
    q, k, v = operands(hopper, 64, 200, batch=1, heads=1, dim=64)
    q[..., 0], k[:, :64, :, 0], k[:, 64:, :, 0] = 8, 0, rise
    check([q, k, v], dtype, frozen={0, 1})


def test_large_values(hopper):
    x = torch.full((1, 200, 1, 64), 133120.0, dtype=BF16, device=hopper)
    assert_identical(fasttx.attention(x, x, x), x)


def test_nan_in_a_neighbour_or_a_dropped_key(hopper):
    inputs = [torch.randn(260, 1, 64, device=hopper).to(BF16) for _ in "qkv"]
    cu, present = counts(inputs[0], 0, 150, 170, 250), torch.ones(260, dtype=torch.bool, device=hopper)
    present[150:170] = False
    poisoned = [x.masked_fill(~present[:, None, None], torch.nan) for x in inputs]
    for op, changed in (
        (lambda *qkv: fasttx.varlen_attention(*qkv, cu, cu, 150, 150), poisoned),
        (lambda *qkv: fasttx.attention(*(x[None] for x in qkv), key_mask=present[None])[0], [inputs[0], *poisoned[1:]]),
    ):
        assert_identical(*([x[present] for x in both_ways(op, tensors)] for tensors in (changed, inputs)))


def test_bad_sequence_bounds_give_nan(hopper):
    inputs = [torch.randn(200, 1, 64, device=hopper).to(BF16) for _ in "qkv"]
    cu = counts(inputs[0], 0, 250, 200)
    torch.use_deterministic_algorithms(False)
    assert all(x.isnan().all() for x in both_ways(lambda *qkv: fasttx.varlen_attention(*qkv, cu, cu, 250, 250), inputs))


def test_the_dropout_stream_is_the_triton_kernels(hopper):
    kept = seeded(attention_mask)(hopper, 0.17, length=150) / 0.83
    ours = seeded(lambda *qkv: fasttx.attention(*qkv, dropout_p=0.17))
    assert_like_stock(ours, lambda *qkv: stock.attention(*qkv, kept=kept), operands(hopper, dim=64), BF16)


def test_a_repeated_form_runs_on_its_own_tensors_and_keeps_none(hopper, launches, monkeypatch):
    problems, forward = [], launcher.forward
    monkeypatch.setattr(launcher, "forward", lambda *args: (problems.append(None), forward(*args)))
    monkeypatch.setattr("fasttx.ops.repeat._thread.plans", {})
    first, second = ([torch.randn(1, 2, 40, 64, device=hopper).to(BF16) for _ in "qkv"] for _ in range(2))
    references = [weakref.ref(x) for x in (*first, fasttx.scaled_dot_product_attention(*first))]
    out = fasttx.scaled_dot_product_attention(*second)
    assert len(problems) == 1
    assert_identical(out.transpose(1, 2), fasttx.attention(*(x.transpose(1, 2) for x in second)))
    del first
    gc.collect()
    assert not any(reference() is not None for reference in references)
    switches.override -= {"gluon"}
    fasttx.scaled_dot_product_attention(*second)
    assert launches == [*["hopper.forward.forward"] * 3, "forward.forward"]


@pytest.mark.gpu
def test_tma_is_the_first_work_of_a_new_thread(hopper):
    """The kernel is loaded and the allocator has room, so nothing else gives that thread a CUDA context."""
    inputs = [x.to(BF16) for x in operands(hopper, dim=64)]
    torch.use_deterministic_algorithms(False)  # which would fill the output first
    expected = fasttx.attention(*inputs).clone()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(fasttx.attention, *inputs).result(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_250_repeats_are_bitwise_equal(hopper, dim):
    inputs = [x.to(BF16) for x in operands(hopper, 1000, 1000, batch=8, heads=12, dim=dim)]
    first = both_ways(fasttx.attention, inputs)
    for _ in range(250):
        assert all(map(torch.equal, both_ways(fasttx.attention, inputs), first))
