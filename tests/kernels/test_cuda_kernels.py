"""The CUDA C++ kernels: on a GPU where there is one, and built for the CPU where there is not."""

import cpu_stock
import pytest
import torch
import torch.nn.functional as F
from helpers import DTYPES, assert_like_stock, dtype_name, off_by_one

import fasttx
from fasttx.reference.activation import activation
from fasttx_kernels import extension

pytestmark = [pytest.mark.newest_only, pytest.mark.usefixtures("poisoned_memory")]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def check(ours, stock, inputs, dtype):
    assert_like_stock(ours, stock, inputs, dtype, frozen=range(len(inputs)))


@every_dtype
@pytest.mark.parametrize("width", [8, 264, 768, 8192])
def test_small_norms(cuda_kernels, width, dtype):
    device, launched = cuda_kernels
    x, residual, weight, bias = (
        torch.randn(shape, device=device) for shape in ((2, 3, width), (2, 3, width), width, width)
    )
    check(
        *(lambda x, w, b, f=f: f(x, [width], w, b) for f in (fasttx.layer_norm, F.layer_norm)),
        [x + 3, weight, bias],
        dtype,
    )
    check(*(lambda x, f=f: f(x, [width]) for f in (fasttx.rms_norm, F.rms_norm)), [x], dtype)
    check(
        lambda x, r, w: fasttx.add_layer_norm(x, r, w, None, return_sum=True),
        lambda x, r, w: (F.layer_norm(x + r, [width], w), x + r),
        [x, residual, weight],
        dtype,
    )
    assert launched == ["add_norm"] * 3


def test_a_constant_row_gives_the_bias(cuda_kernels):
    device, launched = cuda_kernels
    bias = torch.randn(768, device=device)
    assert (
        torch.equal(fasttx.layer_norm(torch.full((768,), 0.7, device=device), [768], None, bias, 1e-12), bias)
        and launched
    )


@pytest.mark.parametrize("depth", [200, 768])
def test_a_constant_row_gives_the_bias_to_a_projection(cuda_kernels, depth):
    device, _ = cuda_kernels
    x = (10 * torch.randn(16, 1, device=device)).repeat(1, depth)
    bias, weight = torch.randn(depth, device=device), torch.randn(16, depth, device=device)

    def project(x):
        out = x.new_empty((16, 16))
        extension.project(x, out, [(weight, None)], "logits", norm=("layer", None, bias, 1e-12, 0.0))
        return out

    assert torch.equal(project(x), project(torch.zeros_like(x)))


@pytest.mark.gpu
def test_a_dependent_launch_captured_after_a_copy(cuda_kernels):
    """A programmatic edge joins two kernels only. After a memcpy node, capture must make an ordinary one."""
    source, x = torch.zeros(2, 256, 8192, device="cuda")
    fasttx.rms_norm(x, [8192])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = fasttx.rms_norm(x.copy_(source), [8192])
    assert cuda_kernels[1] == ["add_norm"] * 2
    for _ in range(20):
        source.normal_()
        graph.replay()
        assert torch.equal(y, fasttx.rms_norm(source, [8192]))


def test_layer_norm_with_an_overflowed_variance_is_nan(cuda_kernels):
    device, launched = cuda_kernels
    x = torch.tensor([1e19, -1e19], device=device).repeat(1, 64)
    weight, out = torch.ones(16, 128, device=device).bfloat16(), x.new_empty(1, 16)
    extension.project(x, out, [(weight, None)], "logits", norm=("layer", None, None, 1e-5, 0.0))
    assert out.isnan().all() and fasttx.layer_norm(x, [128]).isnan().all()
    assert launched == ["project", "add_norm"]


def test_norms_that_do_not_suit_go_to_triton(cuda_kernels):
    device, launched = cuda_kernels
    x, weight = torch.randn(4, 32, device=device), torch.randn(32, device=device)
    for a, w in (
        (off_by_one(x), weight),
        (x, off_by_one(weight)),
        (x[:, :16], weight[:16]),
        (x[:, :12].contiguous(), weight[:12]),
    ):
        check(*(lambda a, w, f=f: f(a, w.shape, w) for f in (fasttx.layer_norm, F.layer_norm)), [a, w], torch.float32)
    assert fasttx.layer_norm(x, [32], weight.requires_grad_()).requires_grad
    with pytest.raises(RuntimeError, match="weight must have shape"):
        fasttx.layer_norm(x, [32], weight.detach()[:16])
    assert not launched


@every_dtype
@pytest.mark.parametrize(("batch", "depth", "rows"), [(1, 72, 21), (16, 3336, 8), (9, 1000, 8)])
def test_projection_onto_the_residual_stream(cuda_kernels, batch, depth, rows, dtype):
    device, _ = cuda_kernels
    stream = torch.randn(batch, rows, device=device)

    def ours(x, w, b):
        extension.project(x, out := stream.clone(), [(w, b)], "residual")
        return out.to(dtype)

    inputs = [
        torch.randn(batch, depth, device=device),
        torch.randn(rows, depth, device=device) / 20,
        torch.randn(rows, device=device),
    ]
    check(ours, lambda x, w, b: stream.to(x.dtype) + F.linear(x, w, b), inputs, dtype)


@pytest.mark.parametrize("poisoned", ["input", "weight"])
def test_an_fp32_projection_keeps_the_gpus_nan(cuda_kernels, poisoned):
    """A GPU's NaN has every bit set, so rounding it to TF32 carries out of the exponent."""
    x, weight, out = (torch.ones(shape, device=cuda_kernels[0]) for shape in ((2, 8), (2, 8), (2, 2)))
    (x if poisoned == "input" else weight).view(torch.int32)[0, 3] = 0x7FFFFFFF
    extension.project(x, out, [(weight, None)], "residual")
    by_operand = out if poisoned == "input" else out.T
    assert by_operand[0].isnan().all() and (by_operand[1] == 9).all()


@every_dtype
@pytest.mark.parametrize(
    ("epilogue", "kind"),
    [("logits", "identity"), ("activation", "gelu"), ("activation", "relu"), ("gated", "silu"), ("gated", "gelu_tanh")],
)
def test_projection_through_the_norm(cuda_kernels, epilogue, kind, dtype):
    device, _ = cuda_kernels
    gated, depth = epilogue == "gated", 1608 if epilogue == "logits" else 72

    def ours(x, gain, first, second):
        out = x.new_empty((9, 37 if gated else 74), dtype=torch.float32 if epilogue == "logits" else dtype)
        extension.project(
            x.float(),
            out,
            [(first, None), (second, None)],
            epilogue,
            norm=("layer", gain, gain, 1e-5, 0.0),
            activation=kind,
        )
        return out.to(dtype)

    def stock(x, gain, first, second):
        return activation(
            F.linear(F.layer_norm(x, [depth], gain, gain), torch.cat([first, second])), None, kind, gated, 0.0
        )

    x, gain, first, second = (
        torch.randn(shape, device=device) for shape in ((9, depth), depth, (37, depth), (37, depth))
    )
    check(ours, stock, [x + 2, gain, first / 10, second / 10], dtype)


@every_dtype
@pytest.mark.parametrize(("dim", "splits"), [(8, 1), (80, 3), (128, 2)])
def test_attention_over_the_cache(cuda_kernels, dim, splits, dtype):
    device, _ = cuda_kernels
    lengths = [1, 300, 601]
    q, k, v = (torch.randn(3, rows, heads, dim, device=device) for rows, heads in ((1, 4), (610, 2), (610, 2)))
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = torch.nan
    tickets = torch.zeros(3, 4, dtype=torch.int32, device=device)

    def ours(q, k, v):
        cache = extension.Cache(k, v, torch.tensor(lengths, dtype=torch.int32, device=device), 4)
        extension.attend(
            q, out := torch.empty_like(q), cache, dim**-0.5, torch.empty(3, 4, splits, dim + 2, device=device), tickets
        )
        return out

    check(
        ours,
        lambda q, k, v: torch.cat([cpu_stock.attention(q[[i]], k[[i], :n], v[[i], :n]) for i, n in enumerate(lengths)]),
        [q, k, v],
        dtype,
    )
    assert not tickets.any()
