"""Gemma's variants of the row ops: a norm's offset, scaled embeddings and capped logits."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_like_stock, dtype_name, ops

from fasttx.ops.fused import loss
from fasttx.reference.loss import Labels
from fasttx.reference.norm import NO_NORM, Lookup, Norm

pytestmark = pytest.mark.usefixtures("poisoned_memory")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def stock_norm(x, weight, kind="rms"):
    return (getattr(F, f"{kind}_norm")(wide(x), x.shape[-1:], eps=1e-6) * (1 + wide(weight))).to(x.dtype)


@each_dtype
@pytest.mark.parametrize(("kind", "width", "frozen"), [("rms", 77, ()), ("layer", 64, ()), ("rms", 64, (0, 1, 2))])
def test_offset(device, kind, width, frozen, dtype):
    assert_like_stock(
        lambda x, r, w: ops.add_norm(x, r, Norm(kind, w, None, 1e-6, 1.0)).y,
        lambda x, r, w: stock_norm(x + r, w, kind),
        [torch.randn(shape, device=device) for shape in ((5, width), (5, width), width)],
        dtype,
        frozen,
    )


def test_offset_on_a_row_of_several_tiles(fused):
    inputs = [torch.randn(shape, device=fused) for shape in ((2, 8200), 8200)]
    assert_like_stock(
        lambda x, w: ops.add_norm(x, None, Norm("rms", w, None, 1e-6, 1.0)).y, stock_norm, inputs, torch.float32
    )


def test_the_offset_is_added_in_fp32_and_only_to_a_weight(device):
    x, weight = torch.ones(1, 8, device=device), torch.full((8,), 2.0**-12, device=device, dtype=torch.bfloat16)
    torch.testing.assert_close(ops.add_norm(x, None, Norm("rms", weight, offset=1.0)).y, x + 2.0**-12)
    torch.testing.assert_close(ops.add_norm(x, None, Norm("rms", offset=1.0)).y, x)


@each_dtype
@pytest.mark.parametrize("frozen", [(), (0, 1, 2, 3)], ids=["training", "inference"])
def test_scaled_lookups(device, frozen, dtype):
    ids, (first, third) = torch.randint(9, (12,), device=device), torch.tensor([2304**0.5, 0.3], device=device)

    def ours(words, places, given, weight):
        lookups = [Lookup(words, ids, 2, first), Lookup(places, ids), Lookup(given, scale=third)]
        return ops.embed(lookups, Norm("rms", weight, None, 1e-6, 1.0))

    def stock(words, places, given, weight):
        scales = [x.to(dtype).to(words.dtype) for x in (first, third)]
        return stock_norm(F.embedding(ids, words, 2) * scales[0] + places[ids] + given * scales[1], weight)

    words, *others = (torch.randn(shape, device=device) for shape in ((9, 45), (9, 45), (12, 45), 45))
    assert_like_stock(ours, stock, [words / 48, *others], dtype, frozen)


@pytest.mark.parametrize("train", [False, True])
def test_the_scale_is_rounded_to_the_tables_dtype(device, train):
    """Gemma 7B's 55.4256 is 55.5 in bf16, and the model was trained so."""
    table = torch.randn(7, 64, device=device).bfloat16().requires_grad_(train)
    y = ops.embed(
        [Lookup(table, torch.arange(7, device=device), scale=torch.tensor(3072**0.5, device=device))], NO_NORM
    )
    assert torch.equal(y, table * 55.5)
    if train:
        grad = torch.randn_like(y)
        assert torch.equal(torch.autograd.grad(y, table, grad)[0], grad * 55.5)


def test_a_learned_scale_gets_its_gradient(fused):
    table, scale = torch.randn(3, 8, device=fused), torch.tensor(2.0, device=fused, requires_grad=True)
    ops.embed([Lookup(table, scale=scale)], NO_NORM).sum().backward()
    torch.testing.assert_close(scale.grad, table.sum())


def stock_loss(logits, target, **options):
    return F.cross_entropy(wide(torch.tanh(logits / 30) * 30), target, reduction="none", **options)


@each_dtype
@pytest.mark.parametrize(("classes", "smoothing"), [(77, 0.0), (4200, 0.1)])
def test_capped_cross_entropy(device, classes, smoothing, dtype):
    target, weight = torch.tensor([0, classes - 1, -100, 5], device=device), torch.rand(classes, device=device)
    logits = torch.randn(4, classes, device=device) * torch.tensor([[0.01], [20], [1], [300]], device=device)
    logits[1, 7:9] = torch.tensor([-torch.inf, torch.inf])  # the cap makes them finite
    assert_like_stock(
        lambda x: ops.cross_entropy(x, Labels(target, weight, smoothing, softcap=30.0)),
        lambda x: stock_loss(x, target, weight=weight.to(wide(x).dtype), label_smoothing=smoothing),
        [logits],
        dtype,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("kept_bytes", [0, 2**20], ids=["recomputed", "kept"])
def test_capped_row_losses(device, monkeypatch, kept_bytes, dtype):
    monkeypatch.setattr(loss, "KEPT_BYTES", kept_bytes)
    target = torch.randint(70, (9,), device=device)
    assert_like_stock(
        lambda x, w, b: ops.row_losses(x, w, b, Labels(target, softcap=30.0)),
        lambda x, w, b: stock_loss(F.linear(x, w, b), target),
        [torch.randn(shape, device=device) * 2 for shape in ((9, 24), (70, 24), 70)],
        dtype,
    )


def test_the_kernels_serve_all_three(kernels, launches):
    table, ids = torch.randn(5, 8, device=kernels), torch.arange(5, device=kernels)
    norm = Norm("rms", table[0], offset=1.0)
    x = ops.add_norm(ops.embed([Lookup(table, ids, scale=table[1, 0])], norm), None, norm).y
    ops.row_losses(x, table, None, Labels(ids, softcap=30.0))
    assert launches == ["norm.forward", "norm.forward", "loss.forward"]
