"""create_graph=True through every op: gradient penalties and Hessian-vector products."""

import pytest
import stock_attention as stock
import torch
import torch.nn.functional as F
from helpers import assert_within_bound
from stock_positions import inverse_frequencies, stock_rotate_heads
from torch.utils.checkpoint import checkpoint

import fasttx
from fasttx.ops.backends import choose_backend
from fasttx.ops.linear import Weights
from fasttx.reference.loss import Labels
from fasttx.reference.norm import NO_NORM, Lookup, Norm

pytestmark = pytest.mark.usefixtures("poisoned_memory")
QKV, ROWS = [(2, 9, 2, 16)] * 3, [(5, 24), (5, 24), (24,), (24,)]


def ids(like, n, size):
    return torch.arange(n, device=like.device) * 3 % size


def varlen(q, k, v, **options):
    cu = stock.bounds([9, 9], q.device)
    return fasttx.varlen_attention(*(x.flatten(0, 1) for x in (q, k, v)), cu, cu, 9, 9, **options).view(q.shape)


def embed(table, rows, weight, bias, p=0.0):
    lookups = [Lookup(table, ids(table, 5, 4), padding_idx=1), Lookup(rows)]
    return choose_backend(table).embed(lookups, Norm("layer", weight, bias, 1e-5), p)


def block(x, up, up_bias, down, down_bias, p=0.0):
    backend = choose_backend(x)
    branch = backend.feed_forward(x, [Weights(up, up_bias)], "silu", True, Weights(down, down_bias), (p, p))
    return backend.add_norm(branch.value, x, Norm("rms", eps=1e-6), shift=branch.shift, dropout_p=branch.dropout_p).y


def stock_block(x, up, up_bias, down, down_bias):
    first, second = F.linear(x, up, up_bias).chunk(2, -1)
    return F.rms_norm(x + F.linear(F.silu(first) * second, down, down_bias), [24], eps=1e-6)


def stock_rotary(x):
    angle = ids(x, 9, 7)[:, None, None] * 10000 ** (torch.arange(0, 16, 2, device=x.device).double() / -16)
    (a, b), cos, sin = x.chunk(2, -1), angle.cos().to(x.dtype), angle.sin().to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_heads(x, q_weight, k_weight):
    norms = [(1, Norm("rms", q_weight, None, 1e-6, 1.0)), (1, Norm("rms", k_weight, None, 1e-6))]
    inv_freq = inverse_frequencies(8, x.device)
    return choose_backend(x).rotate_heads(x, norms, ids(x, 4, 7), inv_freq, scale=1.0, by_head=True)


def scaled_embed(table, weight):
    """And a second norm with an offset."""
    backend, norm = choose_backend(table), Norm("rms", weight, None, 1.0, 1.0)
    x = backend.embed([Lookup(table, ids(table, 7, 5), scale=torch.tensor(3.0, device=table.device))], norm)
    return backend.add_norm(x, None, norm).y


BLOCK = [(5, 24), (16, 24), (16,), (24, 8), (24,)]
# Ours, stock's, and the shapes of their arguments.
CASES = {
    "attention": (
        lambda q, k, v, b: fasttx.attention(q, k, v, bias=b, window=(4, 2)),
        lambda q, k, v, b: stock.attention(q, k, v, bias=b, window=(4, 2), return_lse=True)[0],
        [(2, 9, 2, 16), (2, 11, 1, 16), (2, 11, 1, 16), (9, 11)],
    ),
    "lse": (
        lambda *qkv: fasttx.attention(*qkv, softcap=2.0, return_lse=True)[1],
        lambda *qkv: stock.attention(*qkv, softcap=2.0, return_lse=True)[1],
        QKV,
    ),
    "one tensor three times": (
        lambda x: checkpoint(fasttx.attention, x, x, x, use_reentrant=False),
        lambda x: stock.attention(x, x, x, return_lse=True)[0],
        QKV[:1],
    ),
    "varlen": (
        lambda *qkv: varlen(*qkv, causal=True),
        lambda *qkv: stock.attention(*qkv, causal=True, return_lse=True)[0],
        QKV,
    ),
    "layer_norm": (
        lambda x, w, b: fasttx.layer_norm(x, [24], w, b),
        lambda x, w, b: F.layer_norm(x, [24], w, b),
        ROWS[1:],
    ),
    "add_layer_norm": (
        lambda *args: torch.mul(*fasttx.add_layer_norm(*args, return_sum=True)),
        lambda x, r, w, b: F.layer_norm(x + r, [24], w, b) * (x + r),
        ROWS,
    ),
    "embed": (
        embed,
        lambda t, r, w, b: F.layer_norm(F.embedding(ids(t, 5, 4), t, 1) + r, [24], w, b),
        ROWS,
    ),
    "embed without a norm": (
        lambda t: choose_backend(t).embed([Lookup(t, ids(t, 7, 5))], NO_NORM),
        lambda t: t[ids(t, 7, 5)],
        ROWS[:1],
    ),
    "feed_forward": (block, stock_block, BLOCK),
    "rotary": (lambda x: fasttx.rotary(x, ids(x, 9, 7)), stock_rotary, QKV[:1]),
    "rotate_heads": (
        rotate_heads,
        lambda x, q, k: stock_rotate_heads(x, [(1, q, 1e-6, 1.0), (1, k, 1e-6, 0.0)], ids(x, 4, 7), 8, by_head=True),
        [(4, 3, 16), (16,), (16,)],
    ),
    "project_heads": (
        lambda x, t: choose_backend(x).project_heads(x, t, 0.5),
        lambda x, t: (x.transpose(0, 1) @ t.permute(1, 2, 0)).transpose(0, 1) / 2,
        [(5, 2, 16), (7, 2, 16)],
    ),
    "scaled embed": (
        scaled_embed,
        lambda t, w: F.rms_norm(F.rms_norm(t[ids(t, 7, 5)] * 3, [24], 1 + w, 1.0), [24], 1 + w, 1.0),
        ROWS[1:3],
    ),
    "capped cross entropy": (
        lambda x: choose_backend(x).cross_entropy(x, Labels(ids(x, 5, 11), softcap=0.5)).to(x.dtype),
        lambda x: F.cross_entropy(torch.tanh(2 * x) / 2, ids(x, 5, 11), reduction="none"),
        [(5, 11)],
    ),
    "loss": (
        lambda x, w, b: fasttx.linear_cross_entropy(x, w, ids(x, 5, 11), linear_bias=b, label_smoothing=0.1),
        lambda x, w, b: F.cross_entropy(F.linear(x, w, b), ids(x, 5, 11), label_smoothing=0.1),
        [(5, 24), (11, 24), (11,)],
    ),
    "cross entropy": (
        lambda x: choose_backend(x).cross_entropy(x, Labels(ids(x, 5, 11))).to(x.dtype),
        lambda x: F.cross_entropy(x, ids(x, 5, 11), reduction="none"),
        [(5, 11)],
    ),
}


def gradients(fn, inputs, create_graph):
    """Of a loss that is not linear in the output, so that the incoming gradient has a graph too."""
    y = fn(*inputs).float() if inputs[0].dtype != torch.float64 else fn(*inputs)
    direction = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    loss = (y * direction + y.square() / 8).sum()
    return torch.autograd.grad(loss, inputs, create_graph=create_graph, materialize_grads=True)


def hessian_times(fn, inputs, vectors, dtype):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    product = sum((g * v.to(dtype)).sum() for g, v in zip(gradients(fn, inputs, True), vectors, strict=True))
    return torch.cat([x.flatten() for x in torch.autograd.grad(product, inputs, materialize_grads=True)])


def problem(shapes, device, dtype=torch.float32):
    return ([(torch.randn(shape, device=device) / 2).to(dtype) for shape in shapes] for _ in ("inputs", "vectors"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_hessian_vector_product(device, name, dtype):
    ours, theirs, shapes = CASES[name]
    inputs, vectors = problem(shapes, device, dtype)
    runs = ((ours, dtype), (theirs, dtype), (theirs, torch.float64))
    assert_within_bound(*(hessian_times(fn, inputs, vectors, kind) for fn, kind in runs), gradient=True)


@pytest.mark.parametrize("name", CASES)
def test_the_gradient_of_sgn_has_no_memory(device, name):
    """torch marks it as all zeros instead. The second derivative of an L1 loss is one."""
    ours, _, shapes = CASES[name]
    inputs = [x.requires_grad_() for x in next(problem(shapes, device))]
    for gradient in torch.autograd.grad(ours(*inputs).sgn().sum(), inputs, materialize_grads=True):
        assert not gradient.any()


@pytest.mark.parametrize("name", CASES)
def test_tensors_that_are_negated_lazily(device, name):
    ours, theirs, shapes = CASES[name]
    inputs = [torch.complex(x, x).conj().imag.requires_grad_() for x in next(problem(shapes, device))]
    results = []
    for fn, args in ((ours, inputs), (ours, [x.clone() for x in inputs]), (theirs, inputs)):
        y = fn(*args)
        direction = torch.full(y.shape, 1j, device=device).conj().imag
        results.append((y, *torch.autograd.grad(y, inputs, direction, materialize_grads=True)))
    for result in results[:2]:
        torch.testing.assert_close(result, results[2], atol=1e-4, rtol=1e-4)


DROPOUT = {
    "attention": (lambda *qkv: fasttx.attention(*qkv, dropout_p=0.3), QKV),
    "varlen": (lambda *qkv: varlen(*qkv, dropout_p=0.3), QKV),
    "add_layer_norm": (lambda *args: fasttx.add_layer_norm(*args, dropout_p=0.3), ROWS),
    "embed": (lambda *args: embed(*args, p=0.3), ROWS),
    "feed_forward": (lambda *args: block(*args, p=0.3), BLOCK),
}


@pytest.mark.parametrize("name", DROPOUT)
def test_dropout_keeps_the_forwards_mask(device, name):
    """The plain backward knows the mask, so its change along a direction is the Hessian's product with that."""
    op, shapes = DROPOUT[name]
    inputs, vectors = problem(shapes, device)
    if name == "embed":
        vectors[0][1] = 0  # the padding row has an effect but no gradient

    def seeded(*args):
        torch.manual_seed(5)
        return op(*args)

    def gradient_at(step, create_graph=False):
        moved = [(x + step * v).requires_grad_() for x, v in zip(inputs, vectors, strict=True)]
        return torch.cat([g.flatten() for g in gradients(seeded, moved, create_graph)])

    torch.testing.assert_close(gradient_at(0, create_graph=True), gradient_at(0), atol=1e-4, rtol=1e-4)
    difference = (gradient_at(1e-3) - gradient_at(-1e-3)) / 2e-3
    assert (hessian_times(seeded, inputs, vectors, torch.float32) - difference).norm() < 0.01 * difference.norm()


def test_the_plain_backward_of_a_norm_saves_only_the_sum(fused):
    x, residual, weight, bias = (torch.randn(shape, device=fused, requires_grad=True) for shape in ROWS)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        fasttx.add_layer_norm(x, residual, weight, bias, dropout_p=0.1)
    assert saved.count(x.shape) == 1
