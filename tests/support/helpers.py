"""Comparison with stock PyTorch under the error bound."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fasttx.accuracy import compare
from fasttx.ops.backends import choose_backend

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")


def dtype_name(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def assert_within_bound(result, stock, exact, label="output", gradient=False, model=False):
    comparison = compare(result, stock, exact, gradient=gradient, model=model)
    assert comparison.ok, f"{label}: {comparison}"


def outputs_and_gradients(fn, inputs, dtype, frozen=(), cotangent_dtype=None):
    """Floating inputs are cast to `dtype`, keeping their strides. Each output gets a fixed random gradient."""
    inputs = [
        x.detach().to(dtype).requires_grad_(i not in frozen) if x.is_floating_point() else x
        for i, x in enumerate(inputs)
    ]
    outputs = tree_leaves(fn(*inputs))
    leaves = [x for x in inputs if x.requires_grad]
    if not leaves:
        return outputs, []
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator).to(cotangent_dtype or dtype).to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, cotangents)


def assert_like_stock(ours, stock, inputs, dtype, frozen=()):
    """Outputs and gradients of `ours` keep the bound that `stock` sets, with `stock` in float64 as the answer."""
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    runs = [
        outputs_and_gradients(fn, inputs, kind, frozen, dtype)
        for fn, kind in ((ours, dtype), (stock, dtype), (stock, torch.float64))
    ]
    for gradient, tensors in enumerate(zip(*runs, strict=True)):
        for i, triple in enumerate(zip(*tensors, strict=True)):
            assert triple[0].dtype == triple[1].dtype
            assert_within_bound(*triple, label=f"{'gradient' if gradient else 'output'} {i}", gradient=gradient)


def off_by_one(x):
    """The same values, one element into a buffer, so that no 16-byte load is aligned."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def spread_out(x):
    """The same values with every stride changed, the last included, and NaN in the gaps."""
    buffer = x.new_full([2 * n for n in reversed(x.shape)], torch.nan)
    return buffer[(slice(None, None, 2),) * x.dim()].permute(*reversed(range(x.dim()))).copy_(x)


class _Ops:
    """The back ends' methods as functions: each call chooses its back end from its first tensor."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: getattr(choose_backend(tree_leaves(args)[0]), name)(*args, **kwargs)


ops = _Ops()


def freed(x):
    x.untyped_storage().resize_(0)
    return x
