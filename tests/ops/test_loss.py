"""`linear_cross_entropy` against a projection followed by torch's loss."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_like_stock, assert_within_bound, dtype_name

import fasttx
from fasttx.ops.backends import choose_backend
from fasttx.reference import loss as reference

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def problem(device, rows=24, classes=301):
    target = torch.randint(classes, (rows,), device=device)
    target[::3] = -100
    return [
        torch.randn(rows, 32, device=device),
        torch.randn(classes, 32, device=device) / 4,
        torch.randn(classes, device=device),
        target,
    ]


def check(inputs, dtype, frozen=(), weight=None, **options):
    def cast(x):
        return None if weight is None else weight.to(dtype).to(x.dtype)

    assert_like_stock(
        lambda x, w, b, t: fasttx.linear_cross_entropy(x, w, t, linear_bias=b, weight=cast(x), **options),
        lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t, cast(x), **options),
        inputs,
        dtype,
        frozen,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("extras", [False, True])
def test_options(device, extras, reduction, dtype):
    options = {"weight": torch.rand(301, device=device), "label_smoothing": 0.1} if extras else {}
    check(problem(device), dtype, reduction=reduction, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_logits_that_are_too_large_to_keep(device, monkeypatch, dtype):
    monkeypatch.setattr("fasttx.ops.rows.CHUNK_BYTES", 301 * 32)
    monkeypatch.setattr("fasttx.ops.fused.loss.KEPT_BYTES", 0)
    check(problem(device, rows=70), dtype)


@pytest.mark.parametrize("trained", range(3))
def test_one_input_needs_a_gradient(fused, trained):
    check(problem(fused), torch.bfloat16, frozen=set(range(3)) - {trained})


def test_50257_logits_near_minus_20(fused):
    x, weight, bias, target = problem(fused, rows=5, classes=50257)
    check([x, weight / 10, bias - 20, target], torch.bfloat16)


def test_a_confident_label_keeps_its_gradient(fused):
    bias = torch.zeros(100, device=fused).index_fill(0, torch.tensor([7], device=fused), 10).bfloat16().requires_grad_()
    x, weight = torch.zeros(1, 8, device=fused).bfloat16(), torch.zeros(100, 8, device=fused).bfloat16()
    fasttx.linear_cross_entropy(x, weight, torch.tensor([7], device=fused), linear_bias=bias).backward()
    assert bias.grad[7].item() == pytest.approx(bias.double().softmax(0)[7].item() - 1, rel=2**-8)


def test_fp16_autocast_with_a_scaled_loss(fused):
    x, weight, _, target = problem(fused, classes=5000)

    def gradient(fn, dtype):
        w = weight.to(dtype).detach().requires_grad_()
        with torch.autocast(fused, torch.float16, enabled=dtype == torch.float32):
            value = fn(x.to(dtype), w, target)
        assert value.dtype == dtype
        return torch.autograd.grad(value * 65536, w)[0]

    def stock(x, w, t):
        return F.cross_entropy(F.linear(x, w), t)

    runs = (
        gradient(fasttx.linear_cross_entropy, torch.float32),
        gradient(stock, torch.float32),
        gradient(stock, torch.float64),
    )
    assert_within_bound(*runs, gradient=True)


@pytest.mark.parametrize("classes", [64, 301])
def test_the_backward_reuses_the_forwards_copy_of_the_weight(fused, classes):
    x, weight, bias, target = problem(fused, rows=64, classes=classes)
    ours, stock = (
        torch.autocast(fused, torch.bfloat16)(fn)
        for fn in (
            lambda x, w, b, t: fasttx.linear_cross_entropy(x, w, t, linear_bias=b),
            lambda x, w, b, t: F.cross_entropy(F.linear(x, w, b), t),
        )
    )
    assert_like_stock(ours, stock, [x, weight, bias, target], torch.float32)
    loss = ours(x.requires_grad_(), weight, bias, target)
    expected = torch.autograd.grad(loss, x, retain_graph=True)[0]
    weight.data.fill_(torch.nan)
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)


@pytest.mark.parametrize(("dtype", "passes"), [(torch.bfloat16, []), (torch.float16, ["loss.backward"])])
def test_the_forward_forms_the_gradient_unless_it_would_underflow(kernels, launches, dtype, passes):
    check(problem(kernels, rows=4), dtype)
    assert launches == ["loss.forward", *passes]


def test_backward_twice(fused):
    x, weight, _, target = problem(fused)
    x = x.bfloat16().requires_grad_()
    value = fasttx.linear_cross_entropy(x, weight.bfloat16(), target)
    assert torch.equal(torch.autograd.grad(value, x, retain_graph=True)[0], torch.autograd.grad(value, x)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cross_entropy_leaves_the_callers_logits_as_they_are(device, dtype):
    def ours(logits, t):
        return choose_backend(logits).cross_entropy(logits, reference.Labels(t)), logits

    def stock(logits, t):
        return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), t, reduction="none"), logits

    x, weight, bias, target = problem(device)
    assert_like_stock(ours, stock, [F.linear(x, weight, bias), target], dtype)


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_caller_may_edit_the_logits_before_the_backward(device, poisoned_memory, create_graph):
    x, target = torch.randn(4, 37, device=device, requires_grad=True), torch.tensor([3, -100, 0, 36], device=device)
    logits = x * 1
    loss = choose_backend(x).cross_entropy(logits, reference.Labels(target)).sum()
    logits.zero_()
    expected = torch.autograd.grad(F.cross_entropy(x, target, reduction="sum"), x)
    torch.testing.assert_close(torch.autograd.grad(loss, x, create_graph=create_graph), expected)


def test_every_label_ignored(device):
    x, weight, _, target = problem(device)
    x.requires_grad_()
    assert fasttx.linear_cross_entropy(x, weight, target.fill_(5), ignore_index=5).isnan()
    total = fasttx.linear_cross_entropy(x, weight, target, ignore_index=5, reduction="sum")
    assert total == 0 and not torch.autograd.grad(total, x)[0].any()
    assert not torch.autograd.grad(fasttx.linear_cross_entropy(x, weight, target, ignore_index=5), x)[0].any()


def test_only_labelled_rows_are_projected(device):
    x, weight, _, target = problem(device)
    x[target == -100] = torch.nan
    weight.requires_grad_()
    fasttx.linear_cross_entropy(x, weight, target.cpu()).backward()
    assert weight.grad.isfinite().all()


def test_one_row_probabilities_and_more_dimensions(device):
    x, weight, bias, target = problem(device)
    check([x[1], weight, bias, target[1]], torch.float16)
    check([x, weight, bias, torch.rand(24, 301, device=device).softmax(1)], torch.float32, frozen={3})
    grid, labels = torch.randn(5, 3, 32, device=device), torch.randint(5, (24, 3), device=device)
    assert_like_stock(
        fasttx.linear_cross_entropy,
        lambda x, w, t: F.cross_entropy(torch.einsum("nf,cdf->ncd", x, w), t),
        [x, grid, labels],
        torch.float32,
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_uint8_targets(device, reduction):
    """156 has the bits of the default ignore_index, -100."""
    x, weight, bias, _ = problem(device, rows=4)
    target = torch.tensor([156, 0, 255, 7], dtype=torch.uint8, device=device)
    check([x, weight, bias, target], torch.float32, reduction=reduction)
    check([x, weight, bias, target], torch.float32, reduction=reduction, ignore_index=255)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_unbatched_input_with_a_target_of_one_element(device, reduction):
    x, weight, bias, target = problem(device)
    actual = fasttx.linear_cross_entropy(x[1], weight, target[1:2], linear_bias=bias, reduction=reduction)
    torch.testing.assert_close(actual, F.cross_entropy(F.linear(x[1], weight, bias), target[1:2], reduction=reduction))


@pytest.mark.parametrize("name", [name for name in fasttx.__all__ if inspect.isfunction(getattr(F, name, None))])
def test_signature_matches_torch(name):
    actual, expected = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (fasttx, F)
    )
    assert actual == expected


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no such options")
def test_options_limit_the_size_of_the_logits(cpu):
    x, weight, bias, target = problem(cpu, rows=256)
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=8, chunking_method=None)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss = fasttx.linear_cross_entropy(x.requires_grad_(), weight, target, linear_bias=bias, options=options)
    torch.testing.assert_close(loss, F.cross_entropy(F.linear(x, weight, bias), target))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 256 * 301 * 4 / 2


def test_options_on_a_torch_without_them(cpu, monkeypatch):
    monkeypatch.delattr(F, "linear_cross_entropy", raising=False)
    x, weight, _, target = problem(cpu)
    with pytest.raises(ValueError, match="options must be None"):
        fasttx.linear_cross_entropy(x, weight, target, options=object())


def test_an_unknown_label(kernels):
    x, weight, _, target = problem(kernels)
    target[1] = 301
    with pytest.raises(IndexError, match="Target 301 is out of bounds"):
        fasttx.linear_cross_entropy(x, weight, target.cpu())
    losses = choose_backend(x).row_losses(x, weight, None, reference.Labels(target))
    assert losses.isnan().nonzero().tolist() == [[1]]
