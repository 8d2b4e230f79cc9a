"""The relative-position bias on every back end."""

import pytest
import torch
from helpers import DTYPES, assert_like_stock, assert_within_bound, dtype_name, spread_out
from relative_cases import (
    NAMES,
    any_buckets,
    assert_identical,
    bounds,
    key_range,
    log_buckets,
    operands,
    results,
    with_biases,
)

from fasttx.ops.backends import PLAIN, choose_backend
from fasttx.reference import attention as reference
from fasttx.reference.attention import Options


@pytest.fixture(params=["kernels", "cpu", "reference", "slots"])
def backend(request, poisoned_memory):
    """A back end, whose device is the default one during the test."""
    with torch.device(request.getfixturevalue("reference" if request.param == "slots" else request.param)):
        yield PLAIN if request.param == "slots" else choose_backend(torch.zeros(1))


def through(backend, o, names=NAMES):
    return with_biases(lambda *args: backend.attend(*args, lse=True), o, names)


def check(backend, inputs, o, dtype=torch.float32, frozen=(), names=NAMES):
    assert_like_stock(through(backend, o, names), with_biases(reference.attention, o, names), inputs, dtype, frozen)


def packing(queries, keys, **options):
    """With two queries and three keys before the first sequence."""
    cu_q, cu_k = bounds(queries, 2), bounds(keys, 3)
    return Options(0.3, cu_q=cu_q, cu_k=cu_k, longest_k=max(keys, default=0), buckets=log_buckets(30, 5), **options)


@pytest.mark.parametrize(("n_q", "n_k"), [(3, 7), (7, 3)])
def test_the_reference_is_the_formula(n_q, n_k):
    (q, k, v, query_bias, key_bias), buckets = operands(n_q, n_k), any_buckets(2, 21)
    bias = torch.zeros(2, n_q, 2, n_k)
    for i in range(n_q):
        for j in range(n_k):
            bucket = buckets[min(max(j - (i + n_k - n_q), -2), 2) + 2]
            bias[:, i, :, j] = query_bias[:, i, :, bucket] + key_bias[:, j, :, bucket]
    relative = Options(0.3, softcap=2.0, buckets=buckets, query_bias=query_bias, key_bias=key_bias)
    dense = Options(0.3, softcap=2.0, bias=bias)
    assert_identical(reference.attention(q, k, v, relative), reference.attention(q, k, v, dense))
    assert_identical(reference.weights(q, k, relative), reference.weights(q, k, dense))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_both_biases(backend, dtype):
    check(backend, operands(batch=1, n_buckets=81), Options(0.3, buckets=log_buckets(50, 20)), dtype)


def test_with_every_other_option(backend):
    o = Options(
        0.3,
        left=40,
        right=5,
        softcap=3.0,
        slopes=torch.rand(2, 1, 2, 1) / 8,
        key_mask=torch.rand(2, 1, 1, 70) > 0.3,
        mask=torch.rand(2, 37, 1, 70) > 0.3,
        buckets=any_buckets(9, 21),
    )
    check(backend, [*operands(), torch.randn(1, 37, 2, 70)], o, names=(*NAMES, "bias"))


@pytest.mark.parametrize(("name", "shape"), [("query_bias", (1, 1, 2)), ("key_bias", (1, 20, 1))], ids=str)
def test_one_bias_that_broadcasts_and_alone_has_a_gradient(backend, name, shape):
    inputs = [*operands(20, 20)[:3], torch.randn(7, *shape).permute(1, 2, 3, 0)]
    check(backend, inputs, Options(0.3, right=0, buckets=any_buckets(4, 7)), frozen=range(3), names=[name])


def test_one_bucket(backend):
    """Triton compiles a 1 as a constant."""
    check(backend, operands(5, 9, n_buckets=1), Options(0.3, buckets=any_buckets(1, 1)), frozen=[3])


def test_fp32_biases_beside_bf16(backend):
    inputs, o = operands(9, 20), Options(0.3, buckets=log_buckets(30, 5))
    inputs[:3] = [x.bfloat16() for x in inputs[:3]]
    stock = with_biases(reference.attention, o)
    runs = results(through(backend, o), inputs), results(stock, inputs), results(stock, [x.double() for x in inputs])
    for i, triple in enumerate(zip(*runs, strict=True)):
        assert triple[0].dtype == triple[1].dtype
        assert_within_bound(triple[0].bfloat16(), triple[1].bfloat16(), triple[2], gradient=i > 0)


@pytest.mark.parametrize(("queries", "keys"), [([0, 1, 5, 5, 34], [9, 0, 6, 6, 40]), ([], [])], ids=str)
@pytest.mark.parametrize("shared", [False, True])
def test_packed(backend, queries, keys, shared):
    inputs = operands(sum(queries) + 5, sum(keys) + 4, batch=1)
    ranges = key_range(*((1, max(n - 1, 1)) for n in keys)) if keys else None
    if shared:
        inputs[3] = inputs[3][:, :1]
    check(backend, inputs, packing(queries, keys, key_range=ranges))


def test_packed_tokens_without_a_batch(backend):
    cu = bounds([3, 1, 16])
    o = Options(0.3, cu_q=cu, cu_k=cu, longest_k=16, buckets=log_buckets(30, 5))

    def ours(qkv, query_bias, key_bias):
        return backend.attend_packed(qkv, 1, o._replace(query_bias=query_bias, key_bias=key_bias))

    def stock(qkv, query_bias, key_bias):
        own = o._replace(query_bias=query_bias, key_bias=key_bias[None])
        return reference.attention(*qkv[None].split([2, 1, 1], 2), own)[0][0]

    inputs = [torch.randn(20, 4, 16), torch.randn(1, 1, 2, 21), torch.randn(20, 2, 21)]
    assert_like_stock(ours, stock, inputs, torch.float32)
    assert_like_stock(ours, stock, inputs, torch.float32, frozen=range(3))


@pytest.mark.parametrize("lengths", [[70, 70], [3, 66]], ids=str)
def test_one_query_on_a_cache(backend, lengths):
    inputs, o = operands(n_q=1), Options(0.3, left=60, buckets=log_buckets(30, 5))
    for i, n in enumerate(lengths):
        for x in (inputs[1], inputs[2], inputs[4]):
            x[i, n:] = torch.nan

    def ours(q, k, v, own):
        return backend.attend_cache(q, k, v, torch.tensor(lengths), own)[0]

    def stock(q, k, v, own):
        rows = []
        for i, n in enumerate(lengths):
            row = own._replace(query_bias=own.query_bias[i, None], key_bias=own.key_bias[i, None, :n])
            rows.append(reference.attention(q[i, None], k[i, None, :n], v[i, None, :n], row)[0])
        return torch.cat(rows)

    assert_like_stock(with_biases(ours, o), with_biases(stock, o), inputs, torch.float32, frozen=range(5))


def test_the_bias_of_a_dropped_key_may_hold_nan(backend):
    inputs, key_mask = operands(batch=1), torch.rand(1, 1, 1, 70) > 0.3
    attend = through(backend, Options(0.3, key_mask=key_mask, buckets=log_buckets(30, 5)))
    clean = results(attend, inputs)
    inputs[4].masked_fill_(~key_mask.transpose(1, 3), torch.nan)
    assert_identical(results(attend, inputs), clean)


def test_nan_stays_in_its_sequence(backend):
    inputs, cu = operands(30, 30, batch=1), bounds([10, 5, 15])
    attend = through(backend, Options(0.3, cu_q=cu, cu_k=cu, longest_k=15, buckets=log_buckets(30, 5)))
    clean = results(attend, inputs)
    inputs[3][:, 10:15] = inputs[4][:, 10:15] = torch.nan
    for x, y in zip(results(attend, inputs), clean, strict=True):
        assert x[:, 10:15].isnan().any()
        assert_identical((x[:, :10], x[:, 15:]), (y[:, :10], y[:, 15:]))


def test_strides(backend):
    inputs, o = operands(9, 20), Options(0.3, buckets=log_buckets(30, 5))
    expected = results(through(backend, o), inputs)
    o = o._replace(buckets=o.buckets.repeat_interleave(2)[::2])
    assert_identical(results(through(backend, o), [*inputs[:3], *map(spread_out, inputs[3:])]), expected)


def test_dropout_keeps_its_mask_for_the_gradients(fused):
    """With create_graph=True the reference is differentiated, under the forward's mask."""
    with torch.device(fused):
        inputs = [x.requires_grad_() for x in operands(20, 40, batch=1)]
        out, _ = through(choose_backend(inputs[0]), Options(0.3, dropout_p=0.3, buckets=log_buckets(30, 5)))(*inputs)
        dout = torch.randn_like(out)
        gradients = torch.autograd.grad(out, inputs, dout, retain_graph=True)
        torch.testing.assert_close(gradients, torch.autograd.grad(out, inputs, dout, create_graph=True))


def test_double_backward(backend):
    def penalty(attend):
        def gradients(*inputs):
            return torch.autograd.grad(attend(*inputs)[0].sum(), inputs, create_graph=True)

        return gradients

    o = packing([4, 3], [2, 5])
    ours, stock = with_biases(backend.attend, o), with_biases(reference.attention, o)
    assert_like_stock(penalty(ours), penalty(stock), operands(10, 10, batch=1), torch.float32)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.slow
def test_compiled(device, packed):
    with torch.device(device):
        o = packing([4, 3], [2, 5]) if packed else Options(0.3, buckets=log_buckets(30, 5))
        inputs = operands(10, 11, batch=1)
    ours = with_biases(lambda q, *args: choose_backend(q).attend(q, *args, lse=True), o)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_like_stock(compiled, with_biases(reference.attention, o), inputs, torch.float32)


def test_plain_pytorch_keeps_nothing_quadratic_for_the_backward():
    inputs, o, kept = operands(1100, 1100, batch=1, heads=1), Options(0.3, buckets=log_buckets(30, 5)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.numel()), x)[1], lambda x: x):
        with_biases(PLAIN.attend, o)(*(x.requires_grad_() for x in inputs))
    assert sum(kept) < 1100 * 1100 / 4
    check(PLAIN, inputs, o._replace(left=600))


@pytest.mark.parametrize("bucket", [-1, 21])
def test_a_bucket_past_the_table_gives_an_error_or_nan(backend, bucket):
    attend = through(backend, Options(0.3, buckets=torch.tensor([0, bucket, 1], dtype=torch.int32)))
    if backend.name == "Triton kernels":
        assert results(attend, operands(5, 5))[0].isnan().all()
    else:
        with pytest.raises((ValueError, RuntimeError), match=r"buckets must lie between 0 and 20|out of bounds"):
            attend(*operands(5, 5))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("buckets", None, "needs buckets"),
        ("buckets", (4,), "needs buckets"),
        ("query_bias", (2, 4, 2, 21), "query_bias must"),
        ("query_bias", (2, 5, 2, 1), "query_bias must"),
        ("key_bias", (2, 5, 2, 21), "key_bias must"),
        ("key_bias", (3, 6, 2, 21), "key_bias must"),
    ],
    ids=str,
)
def test_bad_shapes(backend, name, shape, message, trains):
    q, k, v, query_bias, key_bias = operands(5, 6)
    o = Options(0.3, buckets=any_buckets(2, 1), query_bias=query_bias, key_bias=key_bias)
    wrong = None if shape is None else getattr(o, name).new_zeros(shape)
    with pytest.raises(ValueError, match=message):
        backend.attend(q.requires_grad_(trains), k, v, o._replace(**{name: wrong}))


def test_gluon_declines(hopper, launches):
    with torch.device(hopper):
        q = torch.randn(1, 64, 1, 64).bfloat16()
        o = Options(0.1, buckets=any_buckets(3, 4), query_bias=torch.randn(1, 1, 1, 4))
    choose_backend(q).attend(q.requires_grad_(), q, q, o)[0].sum().backward()
    assert launches == ["forward.forward", "backward.query_pass", "backward.key_pass"]
    choose_backend(q).attend(q, q, q, Options(0.1))  # without the bias it serves, as the fixture checks
