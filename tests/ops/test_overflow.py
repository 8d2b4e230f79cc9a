"""Inputs near the limit of each dtype: results are right where stock's are finite, and never finite and wrong."""

import functools
import itertools
from collections.abc import Callable, Sequence

import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, dtype_name, ops, outputs_and_gradients
from stock_positions import inverse_frequencies, stock_rotate_heads
from torch import Tensor

import fasttx
from fasttx.accuracy import compare
from fasttx.reference.activation import ACTIVATIONS
from fasttx.reference.loss import Labels, soft_cap
from fasttx.reference.norm import Norm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's overflow warnings, in Triton's interpreter
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
RMS_LIMIT = 1e30  # above it, the exact gradient of an RMS norm is near the smallest fp32 number


def make_magnitudes(dtype: torch.dtype, device: str, limit: float = torch.inf) -> Tensor:
    """[rows, 1], in both signs: values on either side of those whose cube, square or double overflows."""
    largest = torch.finfo(dtype).max
    values = [30, 300, 2e4, 1e7, 1e12, 1e15, 5e18, 1e20, 1e30, largest / 4, largest]
    values = [x for x in values if x <= min(largest, limit)]
    return torch.tensor([*values, *(-x for x in values)], device=device)[:, None]


def assert_rows_are_right(
    function: Callable[..., Tensor], stock: Callable[..., Tensor], inputs: Sequence[Tensor], dtype: torch.dtype
) -> None:
    """Check each row of the output, and of the first input's gradient, against the error bound.

    An element may be inf or NaN only where stock's is too, or in a row that stock gets wrong by half its size.
    """
    inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
    runs = [
        outputs_and_gradients(implementation, inputs, run_dtype, range(1, len(inputs)), dtype)
        for implementation, run_dtype in ((function, dtype), (stock, dtype), (stock, torch.float64))
    ]
    failures = []
    for is_gradient, results in enumerate(zip(*runs, strict=True)):
        for row, (actual, baseline, expected) in enumerate(zip(*(x[0].detach() for x in results), strict=True)):
            stock_error, size = (x.nan_to_num(0, 0, 0).abs().max() for x in (baseline - expected, expected))
            is_checked = actual.isfinite() | (baseline.isfinite() & (stock_error <= size / 2))
            comparison = compare(
                actual[is_checked], baseline[is_checked], expected[is_checked], gradient=bool(is_gradient)
            )
            if not comparison.ok:
                name = "gradient" if is_gradient else "output"
                failures.append(f"{name} of row {row}, which starts with {inputs[0][row].flatten()[0]:g}: {comparison}")
    assert not failures, "\n".join(failures)


@each_dtype
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activation(device, kind, gated, dtype):
    def stock(x):
        return ACTIVATIONS[kind](x[:, :20]) * x[:, 20:] if gated else ACTIVATIONS[kind](x)

    magnitudes = make_magnitudes(dtype, device)
    x = torch.randn(len(magnitudes) + 2, 40, device=device)
    x[:, :3] = F.pad(magnitudes, (0, 0, 0, 2), value=torch.inf)
    x[-1, :3] = -torch.inf
    x = x if kind in ("relu", "identity") else x[:-2]
    assert_rows_are_right(lambda x: ops.activation(x, None, kind, gated), stock, [x], dtype)


def test_inactive_relu_stops_an_infinite_gradient(device):
    x = torch.tensor([[-1.0, 0.0, 1.0]], device=device, requires_grad=True)
    (gradient,) = torch.autograd.grad(ops.activation(x, None, "relu"), x, torch.full_like(x, torch.inf))
    assert gradient.tolist() == [[0, 0, torch.inf]]


ROW_PATTERNS = {
    "spread": lambda noise: noise,
    "outlier": lambda noise: F.pad(noise[:, 1:] * 0, (1, 0), value=1),
    "offset": lambda noise: 0.95 + noise / 20,
    "constant": torch.ones_like,
}


def make_rows(pattern: str, width: int, dtype: torch.dtype, device: str, limit: float = torch.inf) -> Tensor:
    magnitudes = make_magnitudes(dtype, device, limit)
    return magnitudes * ROW_PATTERNS[pattern](torch.rand(len(magnitudes), width, device=device) * 2 - 1)


@each_dtype
@pytest.mark.parametrize("pattern", ["spread", "outlier", "offset"])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_norm(device, kind, pattern, dtype):
    stock = functools.partial(F.layer_norm if kind == "layer" else F.rms_norm, normalized_shape=[200], eps=1e-5)
    x = make_rows(pattern, 200, dtype, device, RMS_LIMIT if kind == "rms" else torch.inf)
    assert_rows_are_right(lambda x: ops.add_norm(x, None, Norm(kind, eps=1e-5)).y, stock, [x], dtype)


@each_dtype
@pytest.mark.parametrize("has_norm", [False, True])
def test_rotary(device, has_norm, dtype):
    x = make_rows("spread", 64, dtype, device, RMS_LIMIT if has_norm else torch.inf).view(-1, 2, 32)
    positions, inv_freq = torch.arange(len(x), device=device) + 1, inverse_frequencies(32, device)

    def rotate(x, weight):
        norm = Norm("rms", weight, None, 1e-6) if has_norm else Norm("none")
        return ops.rotate_heads(x, [(2, norm)], positions, inv_freq, scale=1.0)

    def stock(x, weight):
        return stock_rotate_heads(x, [(2, weight if has_norm else None, 1e-6, 0.0)], positions, 32)

    assert_rows_are_right(rotate, stock, [x, torch.randn(32, device=device)], dtype)


@each_dtype
@pytest.mark.parametrize(
    ("smoothing", "softcap", "pattern"),
    [*itertools.product([0.0, 0.1], [None], ROW_PATTERNS), (0.1, 30.0, "outlier"), (0.1, 30.0, "constant")],
)
def test_cross_entropy(device, smoothing, softcap, pattern, dtype):
    def stock(logits, target):
        logits = soft_cap(logits.to(torch.promote_types(logits.dtype, torch.float32)), softcap)
        return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)

    def compute_loss(logits, target):
        return ops.cross_entropy(logits, Labels(target, smoothing=smoothing, softcap=softcap))

    logits = make_rows(pattern, 50, dtype, device)
    assert_rows_are_right(compute_loss, stock, [logits, torch.arange(len(logits), device=device)], dtype)


def test_label_smoothing_when_the_highest_logit_is_in_a_later_tile(device):
    logits, target = 1e6 + torch.arange(9000.0, device=device)[None] / 1000, torch.tensor([8000], device=device)
    assert_rows_are_right(
        lambda logits, target: ops.cross_entropy(logits, Labels(target, smoothing=0.5)),
        functools.partial(F.cross_entropy, reduction="none", label_smoothing=0.5),
        [logits, target],
        torch.float32,
    )


@each_dtype
def test_attention_with_soft_cap(device, dtype):
    def stock(q, k, v):
        scores = soft_cap(torch.einsum("bqhd,bkhd->bhqk", q, k) / 4, 5.0)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)

    q = make_rows("spread", 64, dtype, device, limit=1e30).view(-1, 4, 1, 16)
    k, v = torch.randn(2, len(q), 6, 1, 16, device=device)
    assert_rows_are_right(functools.partial(fasttx.attention, softcap=5.0), stock, [q, k, v], dtype)
