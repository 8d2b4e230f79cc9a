"""What a layer does to each head before attention: QK norm with rotary, and products with position vectors."""

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_like_stock, dtype_name, ops
from stock_positions import inverse_frequencies, stock_rotary, stock_rotate_heads

from fasttx.reference.norm import NO_NORM, Norm

pytestmark = pytest.mark.usefixtures("poisoned_memory")

# The shape of x, the width that rotates, by_head, and for each group its heads and the (eps, offset) of its norm.
LAYERS = {
    "qwen": ((5, 8, 128), 128, False, [(4, (1e-6, 0.0)), (2, (0.5, 0.0))]),
    "gemma, in several tiles": ((2, 3, 19, 256), 256, False, [(11, (1e-6, 1.0)), (7, (1e-6, 1.0))]),
    "partial": ((2, 3, 5, 45), 22, False, [(2, (1e-6, 1.0)), (1, (1e-6, 0.0))]),
    "only q": ((40, 3, 32), 32, False, [(3, (1e-6, 0.0))]),
    "only k": ((4, 5, 32), 16, False, [(3, None), (1, (1e-6, 1.0))]),
    "neox": ((2, 3, 12, 80), 20, True, [(4, None), (4, None)]),
    "by head, with norms": ((3, 6, 40), 40, True, [(2, (1e-6, 0.0)), (2, (1e-6, 0.0))]),
}


def layer(name, device):
    """Ours, stock's, and their inputs."""
    shape, width, by_head, groups = LAYERS[name]
    positions, inv_freq = torch.randint(8192, shape[:-2], device=device), inverse_frequencies(width, device)

    def with_weights(weights):
        weights = iter(weights)
        return [(heads, next(weights), *norm) if norm else (heads, None, 0.0, 0.0) for heads, norm in groups]

    def ours(x, *weights):
        norms = [(n, NO_NORM if w is None else Norm("rms", w, None, *rest)) for n, w, *rest in with_weights(weights)]
        return ops.rotate_heads(x, norms, positions, inv_freq, scale=1.0, by_head=by_head)

    def stock(x, *weights):
        return stock_rotate_heads(x, with_weights(weights), positions, width, by_head)

    weights = [torch.randn(shape[-1], device=device) for _, norm in groups if norm]
    return ours, stock, [torch.randn(shape, device=device) * 3, *weights]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("name", LAYERS)
def test_rotate_heads(device, name, dtype):
    assert_like_stock(*layer(name, device), dtype)


@pytest.mark.parametrize("frozen", [(0, 1, 2), (0, 1), (0, 2), (1, 2)], ids=str)
def test_only_some_inputs_need_a_gradient(fused, frozen):
    assert_like_stock(*layer("partial", fused), torch.float16, frozen)


@pytest.mark.parametrize("name", ["qwen", "neox"])
def test_it_is_one_kernel(kernels, launches, name):
    ours, _, inputs = layer(name, kernels)
    ours(*inputs)
    assert launches == ["positions.rotary"]


@pytest.mark.parametrize("train", [False, True])
def test_the_scale_multiplies_only_what_rotates(device, train):
    x, positions = torch.randn(3, 2, 8, device=device, requires_grad=train), torch.zeros(3, device=device).long()
    norm = Norm("rms", torch.randn(8, device=device), eps=1e-6)
    y = ops.rotate_heads(x, [(1, norm)], positions, inverse_frequencies(4, device), scale=1.5)
    factors = torch.tensor([1.5] * 4 + [1.0] * 4, device=device)
    expected = torch.stack([F.rms_norm(x[:, 0], [8], norm.weight, 1e-6) * factors, x[:, 1]], 1)
    torch.testing.assert_close(y, expected)
    if train:
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), x) for out in (y, expected)))


def test_a_nan_stays_in_its_head(fused):
    ours, _, (x, q_weight, k_weight) = layer("qwen", fused)
    x[1, 0, 5] = x[2, 7, 9] = torch.nan
    y = ours(x.requires_grad_(), q_weight, k_weight.requires_grad_())
    assert y.isnan().any(-1).nonzero().tolist() == [[1, 0], [2, 7]]
    dx, dweight = torch.autograd.grad(y, (x, k_weight), torch.ones_like(y))
    assert dx.isnan().any(-1).nonzero().tolist() == [[1, 0]] and dweight.isfinite().all()


@pytest.mark.parametrize(("kind", "has_weight"), [("layer", True), ("rms", False)])
def test_norms_that_the_kernels_lack_are_not_ignored(fused, kind, has_weight):
    x, positions = torch.randn(3, 2, 8, device=fused) + 1, torch.arange(3, device=fused)
    weight = torch.randn(8, device=fused) if has_weight else None
    y = ops.rotate_heads(x, [(2, Norm(kind, weight, eps=1e-5))], positions, inverse_frequencies(8, fused), scale=1.0)
    normed = getattr(F, f"{kind}_norm")(x, [8], weight, eps=1e-5)
    torch.testing.assert_close(y, stock_rotary(normed, positions, 8, False))


def test_without_a_norm_the_input_is_not_saved(fused):
    ours, _, (x,) = layer("neox", fused)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
        ours(x.requires_grad_())
    assert saved and x.numel() not in saved


def head_products(x, table):
    """As DeBERTa computes them, but fp16 scores are returned in fp32."""
    scores = (x.transpose(-2, -3) @ table.permute(1, 2, 0)).transpose(-2, -3) / 8
    return scores.float() if scores.dtype == torch.float16 else scores


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("frozen", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("tokens", [(7,), (2, 5)], ids=str)
def test_project_heads(device, tokens, frozen, dtype):
    assert_like_stock(
        lambda qkv, tables: ops.project_heads(qkv[..., 3:6, :], tables[:, :3], 1 / 8),
        lambda qkv, tables: head_products(qkv[..., 3:6, :], tables[:, :3]),
        [torch.randn(*tokens, 9, 24, device=device), torch.randn(31, 6, 24, device=device)],
        dtype,
        frozen,
    )


def test_project_heads_follows_autocast(device):
    x, table = torch.randn(4, 2, 8, device=device), torch.randn(5, 2, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert ops.project_heads(x, table, 0.5).dtype == torch.bfloat16
