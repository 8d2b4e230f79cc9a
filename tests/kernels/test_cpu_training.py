"""The backwards of the C++ kernels, on each instruction set and at widths that are no multiple of anything."""

import pytest
import torch
import torch.nn.functional as F
from cpu_kernels import each_instruction_set, threads  # noqa: F401
from helpers import DTYPES, assert_like_stock, dtype_name, ops, outputs_and_gradients
from repeatable import assert_identical

from fasttx.ops.linear import Weights
from fasttx.reference import norm as reference
from fasttx.reference.activation import ACTIVATIONS, activation
from fasttx.reference.loss import Labels, cross_entropy
from fasttx.reference.norm import Lookup, Norm
from fasttx_kernels import cpu as native

pytestmark = pytest.mark.usefixtures("cpu")
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


@every_dtype
@pytest.mark.parametrize("rows", [1, 7, 131])
@pytest.mark.parametrize("transposed", [False, True])
def test_products(rows, transposed, dtype):
    def pairs(parts):
        return [Weights(w.T if transposed else w, b) for w, b in zip(parts[::2], parts[1::2], strict=True)]

    shapes = [shape for n in (37, 5, 70) for shape in ((45, n) if transposed else (n, 45), (n,))]
    assert_like_stock(
        lambda x, *parts: ops.project(x, pairs(parts)),
        lambda x, *parts: torch.cat([F.linear(x, *pair) for pair in pairs(parts)], 1),
        randn((rows, 45), *shapes),
        dtype,
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_a_weights_gradient_has_its_layout(transposed):
    x, weight = torch.randn(9, 20), torch.randn(20, 30).T if transposed else torch.randn(30, 20)
    weight.requires_grad_()
    labels = Labels(torch.arange(9))
    for y in (
        ops.project(x, [Weights(weight, None)]),
        ops.activation(x, None, "gelu", then=weight),
        ops.row_losses(x, weight, None, labels),
    ):
        assert torch.autograd.grad(y.sum(), weight)[0].stride() == weight.stride()


@every_dtype
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(kind, gated, dtype):
    x, bias = randn((70, 74), (74,))
    x[0] *= 30
    ours, stock = (lambda x, b, fn=fn: fn(x, b, kind, gated, 0.0) for fn in (ops.activation, activation))
    assert_like_stock(ours, stock, [x, bias], dtype)


@every_dtype
@pytest.mark.parametrize("width", [3, 37, 1001])
@pytest.mark.parametrize("kind", ["layer", "rms"])
@pytest.mark.parametrize("shifted", [False, True])
def test_norms(kind, width, shifted, dtype):
    def ours(x, residual, weight, shift=None):
        y, _, total = ops.add_norm(x, residual, Norm(kind, weight, None, 1e-5), shift=shift, keep_total=True)
        return y, total

    def stock(x, residual, weight, shift=0):
        return reference.normalize(total := x + shift + residual, Norm(kind, weight, None, 1e-5)), total

    assert_like_stock(ours, stock, randn((70, width), (70, width), *[(width,)] * (1 + shifted)), dtype)


@every_dtype
@pytest.mark.parametrize("classes", [3, 1037])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_cross_entropy(classes, smoothing, dtype):
    target = torch.tensor([0, classes - 1, -100, 1, classes // 2])
    labels = Labels(target, weight=torch.rand(classes) + 0.5, smoothing=smoothing)
    ours, stock = (lambda x, fn=fn: fn(x, labels).to(x.dtype) for fn in (ops.cross_entropy, cross_entropy))
    assert_like_stock(ours, stock, [torch.randn(5, classes) * 3], dtype)


@pytest.mark.parametrize("label", [-1, 7])
def test_an_unknown_label(label):
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        ops.cross_entropy(torch.randn(2, 7), Labels(torch.tensor([0, label])))


def test_gradients_do_not_depend_on_the_number_of_threads():
    index = torch.randint(301, (500,))

    def model(table, weight, up, bias, down):
        torch.manual_seed(0)
        x = ops.embed([Lookup(table, index)], norm := Norm("layer", weight, None, 1e-5), 0.1)
        branch = ops.feed_forward(x, [Weights(up, bias)], "gelu", False, Weights(down, weight), (0.1, 0.1))
        x = ops.add_norm(branch.value, x, norm, shift=branch.shift, dropout_p=branch.dropout_p).y
        return ops.row_losses(x, table, None, Labels(index))

    inputs, runs = randn((301, 90), (90,), (200, 90), (200,), (90, 200)), []
    for count in (1, 3):
        with threads(count):
            outputs, gradients = outputs_and_gradients(model, inputs, torch.float32)
        runs.append([x.detach() for x in (*outputs, *gradients)])
    assert_identical(*runs)


def test_dropout_is_not_recorded_and_draws_nothing():
    x, state = torch.ones(2, 8), torch.get_rng_state()
    with pytest.raises(native.NotRecordable, match="seed"), native.recording(x) as program:
        ops.add_norm(program.inputs[0], None, Norm("rms"), dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_output_whose_rows_a_replay_cannot_change_is_not_recorded():
    with pytest.raises(native.NotRecordable, match="new_empty"), native.recording(torch.ones(2, 8)) as program:
        ops.activation(program.inputs[0], None, "gelu")
