"""The CPU kernels that treat each row alone: norms, embeddings, rotary positions, gather and scatter."""

import pytest
import torch
from cpu_kernels import among_nans, each_instruction_set, in_float64  # noqa: F401
from helpers import DTYPES, assert_within_bound, dtype_name

from fasttx.reference import norm as reference
from fasttx.reference import positions
from fasttx_kernels import cpu
from fasttx_kernels.interface import NO_HEADS, Addend, HeadGroup, Rotation

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
PLAIN_LAYER_NORM = ("layer", None, None, 1e-12, 0.0)


def make_norm(kind, width, dtype):
    weight, bias = torch.randn(2, width).to(dtype)
    return kind, None if kind == "none" else weight, bias if kind == "layer" else None, 1e-5, 0.0


def embed(lookups, norm):
    return cpu.embed([Addend(*lookup) for lookup in lookups], norm)


def rotary(x, positions, inv_freq, heads=1, **options):
    return cpu.rotary(x, Rotation(positions, inv_freq, (HeadGroup(heads), NO_HEADS), **options))


def stock_add_norm(x, residual, norm, shift):
    total = reference.add(x, shift, 0.0, residual)
    return reference.normalize(total, reference.Norm(*norm)), total


@each_dtype
@pytest.mark.parametrize("kind", ["layer", "rms", "none"])
@pytest.mark.parametrize("width", [3, 16, 77, 768, 20011])
def test_add_norm(kind, width, dtype):
    x, residual = (among_nans((torch.randn(11, width) + 3).to(dtype)) for _ in range(2))
    norm, shift = make_norm(kind, width, dtype), torch.randn(width).to(dtype)
    for args in ((x, residual, norm, shift), (x, None, (kind, None, None, 1e-5, 0.0), None)):
        y, cast, total = cpu.add_norm(*args[:3], shift=args[3], cast_dtype=torch.float32, total_dtype=dtype)
        assert torch.equal(cast.to(dtype), y)
        for triple in zip((y, total), stock_add_norm(*args), stock_add_norm(*in_float64(args)), strict=True):
            assert_within_bound(*triple)


def test_a_large_mean_loses_nothing():
    y = cpu.add_norm(torch.arange(40000.0, 40004.0)[None], None, PLAIN_LAYER_NORM).y
    torch.testing.assert_close(y[0], torch.tensor([-3.0, -1, 1, 3]) / 5**0.5)


@each_dtype
@pytest.mark.parametrize("width", [1, 768, 1001])
def test_a_constant_row_gives_the_bias(width, dtype):
    _, weight, bias, *_ = make_norm("layer", width, dtype)
    x = (torch.randn(50, 1) * 100).to(dtype).repeat(1, width)
    assert torch.equal(cpu.add_norm(x, None, ("layer", weight, bias, 1e-12, 0.0)).y, bias.expand_as(x))


def test_a_nan_stays_in_its_row():
    x = torch.randn(3, 21)
    x[1, 20] = torch.nan
    assert cpu.add_norm(x, None, PLAIN_LAYER_NORM).y.isnan().sum(1).tolist() == [0, 21, 0]


@each_dtype
def test_embed(dtype):
    words, places, given = (torch.randn(size, 45).to(dtype) for size in (100, 7, 30))
    lookups = [(words, torch.randint(100, (30,))), (places, torch.randint(7, (30,), dtype=torch.int32)), (given, None)]

    def stock(lookups, norm):
        return reference.embed([reference.Lookup(*lookup) for lookup in lookups], reference.Norm(*norm), 0.0)

    for args in ((lookups, make_norm("layer", 45, dtype)), (lookups[:1], make_norm("none", 45, dtype))):
        assert_within_bound(embed(*args), stock(*args), stock(*in_float64(args)))


@pytest.mark.parametrize("bad", [-1, 10, 2**32 + 1])
def test_an_index_outside_its_table_is_refused(bad):
    table, index = torch.randn(10, 64), torch.zeros(2000, dtype=torch.int64)
    index[1500] = bad
    for call in (
        lambda: embed([(table, index * 0), (table, index)], PLAIN_LAYER_NORM),
        lambda: cpu.gather_rows(table, index),
        lambda: cpu.scatter_rows(table, index[1499:1502], torch.ones(3, 64)),
    ):
        with pytest.raises(IndexError, match=f"index {bad} is out of range for 10 rows"):
            call()


def test_an_empty_table_is_refused():
    with pytest.raises(IndexError, match="0 rows"):
        embed([(torch.ones(0, 4), torch.tensor([0]))], PLAIN_LAYER_NORM)


@each_dtype
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("dim", "pairs"), [(64, 32), (2, 1), (45, 19)])
def test_rotary(dim, pairs, interleaved, dtype):
    x = among_nans(torch.randn(9, 5 * dim).to(dtype)).unflatten(1, (5, dim))
    args = (x, torch.tensor([0, 1, 2, 3, 500, 4095, 8191, 131071, -7]), 1e4 ** -(torch.arange(pairs) / pairs))
    options = {"interleaved": interleaved, "heads": 3, "scale": 1.25}
    y = rotary(*args, **options)
    # Both round the angle to fp32, so stock on fp32 inputs is the answer, and its error leaves no slack.
    exact = positions.rotary(x.float(), *args[1:], **options)
    assert_within_bound(y, exact.to(dtype), exact.double())
    assert torch.equal(y[:, 3:], x[:, 3:])


@each_dtype
def test_gather_and_scatter(dtype):
    source, index = among_nans(torch.randn(40, 37).to(dtype)), torch.randperm(40)[:25]
    assert torch.equal(cpu.gather_rows(source, index), source[index])
    target = torch.zeros(40, 39)
    cpu.scatter_rows(target[:, 1:-1], index, source[:25])
    expected = torch.zeros(40, 39)
    expected[index, 1:-1] = source[:25].float()
    assert torch.equal(target, expected)


@each_dtype
def test_conversions_round_as_torch_does(dtype):
    bits = torch.randint(-(2**31), 2**31, (4, 5000), dtype=torch.int32)
    bits[1], bits[2] = bits[1] & ~0xFFFF | 0x8000, bits[2] & ~0x1FFF | 0x1000  # ties
    bits[3, :4] = torch.tensor([0x7F800000, 0x7F800001, 0x7FFFFFFF, 0x7F7FFFFF])
    x = bits.view(torch.float32)
    torch.testing.assert_close(cpu.gather_rows(x, None, dtype=dtype), x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_no_rows():
    x, index = torch.ones(0, 8), torch.zeros(0, dtype=torch.int64)
    assert cpu.add_norm(x, x, PLAIN_LAYER_NORM).y.shape == (0, 8)
    assert embed([(torch.ones(3, 8), index)], PLAIN_LAYER_NORM).shape == (0, 8)
    assert rotary(x.view(0, 2, 4), index, torch.ones(2)).shape == (0, 2, 4)
    assert cpu.gather_rows(torch.ones(3, 8), index).shape == (0, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: cpu.add_norm(x, x[:2], PLAIN_LAYER_NORM), "4 rows"),
        (lambda x: cpu.add_norm(x, x[:, :5], PLAIN_LAYER_NORM), "6 columns"),
        (lambda x: cpu.gather_rows(x.T, None), "adjacent"),
        (lambda x: cpu.add_norm(x, None, ("layer", torch.ones(5), None, 1e-5, 0.0)), "vector of 6"),
        (lambda x: cpu.add_norm(x, None, ("batch", None, None, 1e-5, 0.0)), "batch"),
        (lambda x: embed([], PLAIN_LAYER_NORM), "1 to 3"),
        (lambda x: cpu.gather_rows(x, torch.zeros(2)), "int32 or int64"),
        (lambda x: cpu.scatter_rows(x, torch.arange(3), x), "4 rows"),
        (lambda x: rotary(x.view(4, 2, 3), torch.arange(4), torch.ones(2)), "a head has 3"),
        (lambda x: rotary(x.view(4, 1, 6), torch.arange(3), torch.ones(2)), "4 rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 6))
