"""The inference matmuls with something fused in."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_like_stock, ops

from fasttx.ops.backends import gpu_matmul
from fasttx.ops.linear import Weights
from fasttx.reference.activation import ACTIVATIONS
from fasttx.reference.norm import Norm
from fasttx_kernels import matmul_fp32
from fasttx_kernels.launch import hardware, watched

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def check(ours, stock, shapes, device, dtype=torch.bfloat16):
    assert_like_stock(
        ours, stock, [torch.randn(shape, device=device) / 3 for shape in shapes], dtype, frozen=range(len(shapes))
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 130])
def test_three_weights_are_read_where_they_lie(kernels, launches, rows, dtype):
    def pairs(p):
        return [Weights(w, b) for w, b in zip(p[:3], p[3:], strict=True)]

    shapes = [(rows, 136), (72, 136), (24, 136), (40, 136), 72, 24, 40]
    check(
        lambda x, *p: ops.project(x, pairs(p)),
        lambda x, *p: torch.cat([F.linear(x, *w) for w in pairs(p)], 1),
        shapes,
        kernels,
        dtype,
    )
    assert launches == ["matmul.few_rows"]


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "relu"])
@pytest.mark.parametrize("stored_transposed", [False, True])
@pytest.mark.parametrize(("rows", "kernel"), [(70, "matmul.few_rows"), (600, "matmul.many_rows")])
def test_activation_in_the_matmul(kernels, launches, switch_on, rows, kernel, stored_transposed, kind):
    if kernel == "matmul.many_rows" and hardware(torch.empty(0, device=kernels)).arch != 90:
        pytest.skip("needs Hopper")
    switch_on("matmul")

    def weight(w):
        return w.T.contiguous().T if stored_transposed else w

    check(
        lambda x, w, b: ops.feed_forward(x, [Weights(weight(w), b)], kind, False, lambda h: h, (0.0, 0.0)).value,
        lambda x, w, b: ACTIVATIONS[kind](F.linear(x, w, b)),
        [(rows, 136), (200, 136), 200],
        kernels,
    )
    assert launches == [kernel]


def test_split_products_are_summed_by_the_norm(kernels, switch_on):
    switch_on("matmul")

    def ours(x, w, b, residual):
        branch = ops.project_branch(x, Weights(w, b), 0.0)
        assert branch.value.shape == (4, 2, 9, 40)
        return ops.add_norm(branch.value, residual, Norm("layer", eps=1e-5)).y

    check(
        ours,
        lambda x, w, b, r: F.layer_norm(F.linear(x, w, b) + r, [40]),
        [(2, 9, 3080), (40, 3080), 40, (2, 9, 40)],
        kernels,
    )


@pytest.fixture
def fp32_product(kernels, switch_on, monkeypatch):
    if hardware(torch.empty(0, device=kernels)).arch != 90:
        pytest.skip("needs Hopper")
    switch_on("fp32")
    monkeypatch.setattr(gpu_matmul, "MIN_FP32_ROWS", 8)
    return kernels


def test_fp32_product_of_two_weights_stored_transposed(fp32_product, launches):
    def pairs(p):
        return [Weights(w.T.contiguous().T, b) for w, b in zip(p[:2], p[2:], strict=True)]

    check(
        lambda x, *p: ops.feed_forward(x, pairs(p), "gelu", False, lambda h: h, (0.0, 0.0)).value,
        lambda x, *p: F.gelu(torch.cat([F.linear(x, *w) for w in pairs(p)], 1)),
        [(130, 64), (70, 64), (70, 64), 70, 70],
        fp32_product,
        torch.float32,
    )
    assert launches == ["matmul_fp32.split_weight"] * 2 + ["matmul_fp32.product"]


def test_fp32_product_over_many_terms_of_one_sign_and_any_scale(fp32_product, launches):
    """Truncation in the tensor cores adds up fastest where nothing cancels."""
    depth = 3072 if fp32_product == "cuda" else 768
    scale = 10 ** torch.linspace(-15, 15, depth, device=fp32_product)
    x, weight = (torch.rand(rows, depth, device=fp32_product) for rows in (8, 24))
    inputs = [x * scale, weight / scale]
    assert_like_stock(lambda x, w: ops.project(x, [Weights(w, None)]), F.linear, inputs, torch.float32, frozen=(0, 1))
    assert "matmul_fp32.product" in launches


def test_fp32_product_takes_its_tile_from_the_table_and_shortens_its_stretch(fp32_product, monkeypatch):
    monkeypatch.setattr(matmul_fp32, "lookup", {"fp32 product small": matmul_fp32.Tile(64, 64, 64, 4, 3)}.get)
    with watched() as launches:
        check(
            lambda x, w: ops.project(x, [Weights(w, None)]), F.linear, [(70, 96), (24, 96)], fp32_product, torch.float32
        )
    assert launches[-1][0].grid == (2,)


def test_fp32_product_keeps_what_is_not_finite_in_its_row(fp32_product):
    x = torch.randn(8, 32, device=fp32_product)
    x[1, 3], x[2].view(torch.int32)[0] = torch.inf, 0x7FFFFFFF  # the GPU's NaN, which rounding would carry out of
    finite = ops.project(x, [Weights(torch.randn(16, 32, device=fp32_product), None)]).isfinite()
    assert not finite[1:3].any() and finite[0].all() and finite[3:].all()


@pytest.mark.parametrize("reason", ["switch", "tf32", "gradient", "rows", "depth"])
def test_fp32_products_that_stay_with_cublas(fp32_product, launches, monkeypatch, request, reason):
    if reason == "switch":
        monkeypatch.setattr("fasttx_kernels.switches.override", frozenset({"matmul"}))
    if reason == "tf32":
        settings, earlier = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
        request.addfinalizer(lambda: setattr(settings, "fp32_precision", earlier))
        settings.fp32_precision = "tf32"
    x = torch.randn(7 if reason == "rows" else 8, 40 if reason == "depth" else 32, device=fp32_product)
    weight = torch.randn(16, x.shape[1], device=fp32_product, requires_grad=reason == "gradient")
    assert torch.equal(ops.project(x, [Weights(weight, None)]), F.linear(x, weight)) and not launches
