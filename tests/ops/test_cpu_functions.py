"""Which calls of the public functions reach the C++ kernels, and what they keep for the backward."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_like_stock, assert_within_bound, dtype_name, freed, off_by_one

import fasttx
from fasttx.ops import norm_api
from fasttx.ops.backends import CPU, PLAIN
from fasttx.ops.fused import launchers
from fasttx.ops.linear import Weights
from fasttx_kernels.cpu import library, why_unavailable
from fasttx_kernels.cpu.small_calls import all_within, dense_norm

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.skipif(bool(why_unavailable()), reason="needs the kernels")]


@pytest.fixture
def no_call_is_too_small():
    """The sizes stay as users have them."""


@pytest.fixture
def launched(monkeypatch):
    names, run = [], library.native.run
    monkeypatch.setattr(library.native, "run", lambda *args: (names.append(args[2]), run(*args))[1])
    return names


def sdpa(x, **options):
    heads = x.unflatten(1, (4, -1)).transpose(0, 1)[None]
    return fasttx.scaled_dot_product_attention(heads, heads, heads, **options)


CALLS = {
    "sdpa": (sdpa, "attention_backward"),
    "sdpa_dropout": (lambda x: sdpa(x, dropout_p=0.1), "attention_backward"),
    "layer_norm": (lambda x: fasttx.layer_norm(x, x.shape[1:]), "add_norm_backward"),
    "rms_norm": (lambda x: fasttx.rms_norm(x, x.shape[1:]), "add_norm_backward"),
    "add_layer_norm": (lambda x: fasttx.add_layer_norm(x, x, None, None), "add_norm_backward"),
    "add_rms_norm": (lambda x: fasttx.add_rms_norm(x, x, None, dropout_p=0.1), "add_norm_backward"),
    "loss": (lambda x: fasttx.linear_cross_entropy(x, x[:20], torch.arange(len(x)) % 4), "cross_entropy_backward"),
}


@pytest.mark.parametrize("name", CALLS)
def test_large_calls_reach_the_kernels_and_small_ones_torch(launched, name):
    call, kernel = CALLS[name]
    call(torch.randn(8, 32, requires_grad=True)).sum().backward()
    assert not launched
    call(torch.randn(512, 2048, requires_grad=True)).sum().backward()
    assert kernel in launched


def norms(x, residual, weight, bias):
    return fasttx.rms_norm(x, [77], weight, 1e-6), fasttx.add_layer_norm(x, residual, weight, bias, return_sum=True)


def stock_norms(x, residual, weight, bias):
    return F.rms_norm(x, [77], weight, 1e-6), (F.layer_norm(x + residual, [77], weight, bias), x + residual)


NORM_SHAPES = ((2, 3, 77), (2, 3, 77), (77,), (77,))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_small_dense_norms_take_the_short_way_in_inference(monkeypatch, dtype):
    results = []
    monkeypatch.setattr(norm_api, "dense_norm", lambda *args: (results.append(dense_norm(*args)), results[-1])[1])
    inputs = [torch.randn(shape) for shape in NORM_SHAPES]
    assert_like_stock(lambda *args: norms(*map(off_by_one, args)), stock_norms, inputs, dtype, frozen=range(4))
    assert len(results) == 2
    assert None not in results


@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        torch._neg_view,
        lambda x: x.requires_grad_(),
        lambda x: torch._efficientzerotensor((2, *x.shape))[1],
        lambda x: x[..., :1].expand_as(x),
        lambda x: x.as_subclass(type("Subclass", (torch.Tensor,), {})),
    ],
    ids=["strided", "negated lazily", "trained", "zero lazily", "expanded", "subclass"],
)
def test_the_short_way_looks_at_every_operand(operand, change):
    inputs = [torch.randn(shape) for shape in NORM_SHAPES]
    inputs[operand] = change(inputs[operand])
    ours, stock = norms(*inputs), stock_norms(*inputs)
    torch.testing.assert_close(ours, stock)
    assert ours[1][0].requires_grad == stock[1][0].requires_grad
    assert type(ours[1][0]) is type(stock[1][0])


@pytest.mark.parametrize("operand", range(4))
@pytest.mark.parametrize(
    "change",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_mkldnn,
        torch.Tensor.double,
        torch.Tensor.int,
        lambda x: x.to("meta"),
        lambda x: x[None],
        lambda x: x[1:],
        lambda x: x.sum(),
        lambda x: torch.nested.nested_tensor([x, x]),
        freed,
        lambda x: freed(off_by_one(x)),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_the_short_way_declines_what_it_cannot_read(operand, change):
    inputs = [torch.randn(shape) for shape in NORM_SHAPES]
    assert dense_norm(*inputs[:2], ("layer", *inputs[2:], 1e-5, 0.0), True) is not None
    inputs[operand] = change(inputs[operand])
    assert dense_norm(*inputs[:2], ("layer", *inputs[2:], 1e-5, 0.0), True) is None


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=dtype_name)
def test_the_range_of_indices_is_checked_through_their_strides(dtype):
    table = torch.full((5, 8), -1, dtype=dtype)
    inside = table[1:4, 1::2].copy_(torch.arange(12).view(3, 4))
    for view in (inside, inside.T, inside[None, :, 0].expand(2, 3), inside.bool()):
        low, high = int(view.min()), int(view.max())
        assert all_within(view, low, high)
        assert not all_within(view, low + 1, high)
        assert not all_within(view, low, high - 1)
    assert not any(all_within(x, 0, 20) for x in (inside.float(), inside[0], torch._neg_view(inside)))


@pytest.mark.parametrize("rows", [1, 512])
@pytest.mark.parametrize("eps", [None, "1e-5"])
def test_an_eps_that_is_no_number_is_named(rows, eps):
    x = torch.randn(rows, 1024)
    with pytest.raises(TypeError, match=r"eps.* must be"):
        fasttx.layer_norm(x, [1024], eps=eps)
    with pytest.raises(TypeError, match=r"eps.* must be"):
        fasttx.add_layer_norm(x, x, None, None, eps=eps)


def test_a_norms_weight_of_another_dtype_is_read_as_such():
    x, weight = torch.randn(3, 77), torch.randn(77).bfloat16()
    torch.testing.assert_close(fasttx.add_rms_norm(x, x, weight), F.rms_norm(2 * x, [77], weight.float(), 1e-6))


@pytest.mark.parametrize("cast", [torch.bfloat16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize(("x_is_cast", "weights_are_cast"), [(False, False), (True, False), (False, True)])
def test_products_under_autocast(launched, cast, x_is_cast, weights_are_cast):
    x = torch.randn(2, 3, 45).to(cast if x_is_cast else torch.float32)
    tensors = [torch.randn(shape).to(cast if weights_are_cast else torch.float32) for shape in ((19, 45), 19) * 2]

    def run(backend, x, *tensors):
        up = [Weights(*tensors[:2]), Weights(*tensors[2:])]
        with torch.autocast("cpu", cast):
            return backend.project(x, up), backend.expand(x, up, "silu", True, 0.0)

    exact = run(PLAIN, x.double(), *(tensor.double() for tensor in tensors))
    for triple in zip(run(CPU, x, *tensors), run(PLAIN, x, *tensors), exact, strict=True):
        assert triple[0].dtype == cast
        assert_within_bound(*triple)
    assert launched == ["linear"] * 2


def test_under_autocast_many_rows_and_training_are_left_to_torch(launched, monkeypatch):
    monkeypatch.setattr(launchers, "_HAS_BF16_DOT", True)
    weights = [Weights(torch.randn(8, 8), None)]
    with torch.autocast("cpu", torch.bfloat16):
        for x in (torch.randn(launchers.MAX_ROWS_UNCAST + 1, 8), torch.randn(2, 8, requires_grad=True)):
            assert CPU.project(x, weights).dtype == torch.bfloat16
    assert not launched


TOKENS = 1024
BOUNDS = torch.tensor([0, TOKENS])
ATTENTION = {
    "sdpa": lambda x: fasttx.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, dropout_p=0.1, is_causal=True),
    "dropout": lambda x: fasttx.attention(x, x, x, dropout_p=0.1),
    "alibi": lambda x: fasttx.attention(x, x, x, alibi_slopes=torch.ones(1), softcap=5.0),
    "lse": lambda x: fasttx.attention(x, x, x, return_lse=True)[1],
    "key_mask": lambda x: fasttx.attention(x, x, x, causal=True, key_mask=torch.arange(TOKENS)[None] % 3 > 0),
    "varlen": lambda x: fasttx.varlen_attention(x[0], x[0], x[0], BOUNDS, BOUNDS, TOKENS, TOKENS, dropout_p=0.1),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_saves_nothing_quadratic(name):
    x, saved = torch.randn(1, TOKENS, 1, 16, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t.numel()), t)[1], lambda t: t):
        ATTENTION[name](x)
    assert 0 < sum(saved) <= 5 * x.numel()
