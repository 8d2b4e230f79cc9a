"""`scaled_dot_product_attention` as a stand-in for torch's."""

import functools
import inspect

import cpu_stock
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_like_stock
from torch.nn.attention import SDPBackend, sdpa_kernel

import fasttx
from fasttx_kernels.attention import launcher

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def math_backend(*args, **kwargs):
    with sdpa_kernel(SDPBackend.MATH):
        return cpu_stock.sdpa(*args, **kwargs)


def stock(q, *args, **kwargs):
    return (math_backend if q.dtype == torch.float64 else cpu_stock.sdpa)(q, *args, **kwargs)


def check(inputs, dtype=torch.bfloat16, frozen=(), **options):
    ours = functools.partial(fasttx.scaled_dot_product_attention, **options)
    assert_like_stock(ours, functools.partial(stock, **options), inputs, dtype, frozen)


def operands(device, n_q, n_k, batch=2):
    return [torch.randn(batch, 2, n, 16, device=device) for n in (n_q, n_k, n_k)]


def test_signature():
    names = ["query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"]
    assert list(inspect.signature(fasttx.scaled_dot_product_attention).parameters) == names


@pytest.mark.parametrize(("n_q", "n_k"), [(2, 5), (5, 2), (70, 200), (200, 140)])
def test_causal_rule_is_top_left(fused, n_q, n_k):
    check(operands(fused, n_q, n_k), is_causal=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(20, 16), (30, 16), (30, 8)],
        [(3, 20, 16), (3, 30, 16), (3, 30, 16)],
        [(2, 3, 2, 20, 16), (2, 3, 2, 30, 16), (2, 3, 2, 30, 16)],
        [(2, 3, 20, 16), (1, 3, 30, 16), (2, 1, 30, 16)],
        [(1, 1, 20, 16), (2, 3, 30, 16), (30, 16)],
    ],
)
def test_ranks_and_broadcasting(fused, shapes):
    check(
        [*(torch.randn(shape, device=fused) for shape in shapes), torch.rand(20, 30, device=fused) > 0.2],
        torch.float32,
    )


def test_grouped_heads(fused):
    q, k, v = (torch.randn(1, heads, 20, 16, device=fused) for heads in (6, 2, 2))
    check([q, k, v], enable_gqa=True)
    with pytest.raises(RuntimeError, match="enable_gqa"):
        fasttx.scaled_dot_product_attention(q, k, v)


@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 150), (2, 1, 70, 150), (2, 2, 70, 150), (70, 150), (1, 2, 1, 150), (2, 1, 70, 1)]
)
def test_bool_masks(fused, shape):
    check([*operands(fused, 70, 150), torch.rand(shape, device=fused) > 0.3])


def documents(device):
    """Block-diagonal and causal, with padding: what Hugging Face builds for packed documents."""
    at = torch.arange(320, device=device)
    return ((at[:, None] // 140 == at // 140) & (at[:, None] >= at) & (at < 300))[None, None]


@pytest.mark.parametrize("blank", [False, -torch.inf, torch.finfo(torch.bfloat16).min])
def test_dense_masks_skip_the_tiles_that_they_blank(kernels, blank):
    mask = documents(kernels) if blank is False else torch.where(documents(kernels), 0.0, blank)
    q, k, v = operands(kernels, 320, 320, batch=1)
    check([q, k, v, mask], frozen={3})
    v[:, :, :128] = torch.nan  # a tile that is computed spreads its NaN, masked or not
    out = fasttx.scaled_dot_product_attention(q, k, v, mask)
    assert out[:, :, 256:].isfinite().all()


def test_key_range_of_a_mask(kernels):
    mask = torch.zeros(1, 3, 1, 600, dtype=torch.bool, device=kernels)
    mask[0, 0, 0, 10:400] = mask[0, 1, 0, 5] = mask[0, 1, 0, 599] = True
    x = torch.empty(1, 600, 1, 8, device=kernels)
    key_range = launcher.with_key_range(launcher.Problem(x[:, :3], x, x, 1.0, mask=mask)).key_range
    assert key_range[0, :, 0, :3].tolist() == [[10, 400, 1], [5, 600, 0], [600, 0, 0]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rows_with_little_or_nothing_to_attend_to(fused, dtype):
    q, k, v = (x.to(dtype).requires_grad_() for x in operands(fused, 4, 200))
    mask = torch.zeros(4, 200, dtype=dtype, device=fused)
    mask[0], mask[1, :128], mask[2] = -torch.inf, -torch.inf, torch.finfo(dtype).min
    assert_like_stock(fasttx.scaled_dot_product_attention, math_backend, [q, k, v, mask], dtype, frozen={3})
    out = fasttx.scaled_dot_product_attention(q, k, v, mask)
    assert not out[:, :, 0].any() and not torch.autograd.grad(out.sum(), q)[0][:, :, 0].any()


def test_output_is_laid_out_like_the_query(fused):
    q = torch.randn(2, 3, 5, 16, device=fused)
    assert fasttx.scaled_dot_product_attention(q, q, q).is_contiguous()
    q = torch.randn(2, 5, 3, 16, device=fused).transpose(1, 2)
    assert fasttx.scaled_dot_product_attention(q, q, q).transpose(1, 2).is_contiguous()


def test_autocast(fused):
    q, k, v = (x.requires_grad_() for x in operands(fused, 9, 9))
    with torch.autocast(fused, torch.bfloat16):
        out = fasttx.scaled_dot_product_attention(q, k, v, torch.randn(9, 9, device=fused))
    out.sum().backward()
    assert (out.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32)


def test_vmap_runs_torchs_op(kernels):
    ours, torchs = map(torch.vmap, (fasttx.scaled_dot_product_attention, F.scaled_dot_product_attention))
    inputs = operands(kernels, 9, 9)
    assert torch.equal(ours(*inputs), torchs(*inputs))


@pytest.mark.parametrize("scale", [None, -0.5])
@torch.no_grad()
def test_a_repeated_form_runs_on_its_own_tensors(kernels, monkeypatch, scale):
    """A negative scale launches on a copy of the query, so that call is not repeated."""
    x, problems, forward = torch.randn(2, 2, 9, 16, device=kernels), [], launcher.forward
    monkeypatch.setattr(launcher, "forward", lambda *args: (problems.append(None), forward(*args)))
    monkeypatch.setattr("fasttx.ops.repeat._thread.plans", {})
    sign, size = (1, None) if scale is None else (-1, -scale)
    for inputs in ((x, x, x), operands(kernels, 9, 9), operands(kernels, 9, 9)):
        assert_like_stock(
            functools.partial(fasttx.scaled_dot_product_attention, is_causal=True, scale=scale),
            lambda q, k, v: stock(sign * q, k, v, is_causal=True, scale=size),
            inputs,
            torch.float32,
            frozen={0, 1, 2},
        )
    assert len(problems) == (1 if scale is None else 3)
