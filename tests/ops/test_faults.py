"""The faults that attention and norm kernels are known for, each on every op that it can touch."""

import concurrent.futures

import cpu_stock as stock
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_like_stock, assert_within_bound, off_by_one, ops, spread_out
from repeatable import assert_identical, both_ways, counts
from stock_positions import inverse_frequencies, stock_rotary, stock_rotate_heads
from torch.autograd import forward_ad

import fasttx
from fasttx.reference.loss import Labels
from fasttx.reference.norm import Lookup, Norm

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16 = torch.bfloat16


def varlen(q, k, v):
    cu = torch.arange(0, 141, 70, dtype=torch.int32, device=q.device).clamp(max=q.shape[0])
    return fasttx.varlen_attention(q, k, v, cu, cu, 70, 70)


def indices(like, n, size):
    return torch.arange(n, device=like.device) * 7 % size


def rotate_heads(x, q_weight, k_weight):
    norms = [(2, Norm("rms", q_weight, None, 1e-6, 1.0)), (2, Norm("rms", k_weight, None, 1e-6))]
    positions, inv_freq = indices(x, x.shape[1], 99), inverse_frequencies(8, x.device)
    return ops.rotate_heads(x, norms, positions, inv_freq, scale=1.0, by_head=True)


def scaled_embed(table, weight):
    lookup = Lookup(table, indices(table, 20, 9), scale=torch.full((), 3.0, device=table.device))
    return ops.embed([lookup], Norm("rms", weight, None, 9.0, 1.0))


# Each op, with the shapes of its floating-point arguments.
OPS = {
    "attention": (
        lambda q, k, v, b: fasttx.attention(q, k, v, bias=b, causal=True),
        [(2, 20, 2, 16), (2, 140, 2, 16), (2, 140, 2, 16), (20, 140)],
    ),
    "sdpa": (fasttx.scaled_dot_product_attention, [(2, 2, 20, 16)] * 3),
    "varlen": (varlen, [(140, 2, 16)] * 3),
    "layer_norm": (lambda x, w, b: fasttx.layer_norm(x, [48], w, b), [(2, 9, 48), (48,), (48,)]),
    "rms_norm": (lambda x, w: fasttx.rms_norm(x, [48], w), [(2, 9, 48), (48,)]),
    "add_layer_norm": (fasttx.add_layer_norm, [(2, 9, 48), (2, 9, 48), (48,), (48,)]),
    "rotary": (lambda x: fasttx.rotary(x, indices(x, x.shape[1], 99)), [(2, 9, 2, 16)]),
    "rotate_heads": (rotate_heads, [(2, 3, 6, 16), (16,), (16,)]),
    "activation": (lambda x, b: ops.activation(x, b, "gelu"), [(2, 9, 48), (48,)]),
    "embed": (lambda t, w: ops.embed([Lookup(t, indices(t, 20, 9))], Norm("rms", w, None, 1e-6)), [(9, 48), (48,)]),
    "scaled_embed": (scaled_embed, [(9, 48), (48,)]),
    "capped_loss": (lambda x: ops.cross_entropy(x, Labels(indices(x, x.shape[0], 70), softcap=2.0)), [(5, 70)]),
    "loss": (
        lambda x, w: fasttx.linear_cross_entropy(x, w, indices(x, x.shape[0], 70), reduction="none"),
        [(9, 16), (70, 16)],
    ),
}


STOCK = {
    "attention": lambda q, k, v, b: stock.attention(q, k, v, bias=b, causal=True),
    "sdpa": stock.sdpa,
    "varlen": lambda *qkv: stock.varlen_attention(*qkv, [70, 70], [70, 70]),
    "layer_norm": lambda x, w, b: F.layer_norm(x, [48], w, b),
    "rms_norm": lambda x, w: F.rms_norm(x, [48], w, torch.finfo(torch.float32).eps),
    "add_layer_norm": lambda x, r, w, b: F.layer_norm(x + r, [48], w, b),
    "rotary": lambda x: stock_rotary(x, indices(x, x.shape[1], 99), 16, False),
    "rotate_heads": lambda x, q, k: stock_rotate_heads(
        x, [(2, q, 1e-6, 1.0), (2, k, 1e-6, 0.0)], indices(x, x.shape[1], 99), 8, by_head=True
    ),
    "activation": lambda x, b: F.gelu(x + b),
    "embed": lambda t, w: F.rms_norm(F.embedding(indices(t, 20, 9), t), [48], w, 1e-6),
    "scaled_embed": lambda t, w: F.rms_norm(F.embedding(indices(t, 20, 9), t) * 3, [48], 1 + w, 9.0),
    "capped_loss": lambda x: F.cross_entropy(2 * torch.tanh(x / 2), indices(x, x.shape[0], 70), reduction="none"),
    "loss": lambda x, w: F.cross_entropy(F.linear(x, w), indices(x, x.shape[0], 70), reduction="none"),
}
every_op = pytest.mark.parametrize("name", OPS)


def problem(name, device, dtype=BF16):
    op, shapes = OPS[name]
    return op, [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def random_like(y):
    """The same values in every dtype."""
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(BF16).to(y)


def assert_keeps_the_bound(results, name, inputs, cotangent=torch.ones_like):
    """Two variants of a kernel may add in different orders, so each is judged against stock, not the other."""
    runs = [
        both_ways(STOCK[name], [x.to(dtype).contiguous() for x in inputs], cotangent) for dtype in (BF16, torch.float64)
    ]
    for i, tensors in enumerate(zip(results, *runs, strict=True)):
        assert_within_bound(*tensors, label=f"gradient {i - 1}" if i else "output", gradient=i > 0)


@every_op
@pytest.mark.parametrize("disturb", [spread_out, off_by_one])
def test_strides_and_alignment(fused, name, disturb):
    op, inputs = problem(name, fused)
    results = both_ways(op, map(disturb, inputs), lambda y: y.new_ones(()).expand(y.shape))
    assert_keeps_the_bound(results, name, inputs)


@every_op
def test_expanded_inputs(fused, name):
    """Each along its shortest axis: with equal keys or classes a gradient is zero, and only its noise is left."""
    op, inputs = problem(name, fused)
    inputs = [x.narrow(x.shape.index(min(x.shape)), 0, 1).expand(x.shape) for x in inputs]
    assert_keeps_the_bound(both_ways(op, inputs, random_like), name, inputs, random_like)


@every_op
def test_nothing_is_clobbered_and_backward_runs_twice(fused, name):
    op, inputs = problem(name, fused)
    y = op(*(x.requires_grad_() for x in inputs))
    grad = torch.randn_like(y)
    before = [x.detach().clone() for x in (*inputs, y, grad)]
    assert_identical(torch.autograd.grad(y, inputs, grad, retain_graph=True), torch.autograd.grad(y, inputs, grad))
    assert_identical([x.detach() for x in (*inputs, y, grad)], before)


@every_op
def test_create_graph_gives_the_same_gradients(fused, name):
    op, inputs = problem(name, fused, torch.float32)
    y = op(*(x.requires_grad_() for x in inputs))
    grads = torch.autograd.grad(y, inputs, torch.ones_like(y), create_graph=True)
    torch.testing.assert_close(grads, both_ways(op, inputs)[1:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in OPS if name != "sdpa"])  # torch's has no forward-mode derivative
def test_forward_mode_keeps_its_tangents(device, name):
    op, inputs = problem(name, device, torch.float32)
    tangents = [torch.randn_like(x) for x in inputs]
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(op(*map(forward_ad.make_dual, inputs, tangents))).tangent
    cotangent = random_like(tangent)
    _, *grads = both_ways(STOCK[name], [x.double() for x in inputs], random_like)
    expected = sum((grad * direction).sum() for grad, direction in zip(grads, tangents, strict=True))
    torch.testing.assert_close((tangent * cotangent).sum().double(), expected, atol=1e-3, rtol=1e-4)


@every_op
def test_fp32_inputs_under_autocast_after_inference_mode(fused, name):
    op, inputs = problem(name, fused, torch.float32)
    with torch.inference_mode():
        op(*inputs)
    with torch.autocast(fused, BF16):
        y = op(*(x.requires_grad_() for x in inputs))
    for grad in torch.autograd.grad(y.sum(), inputs):
        assert grad.dtype == torch.float32 and grad.isfinite().all()


@pytest.mark.parametrize("name", [name for name in OPS if "embed" not in name])
def test_a_batch_of_zero(device, name):
    op, inputs = problem(name, device)
    y, *grads = both_ways(
        op, [x[:0] if x.dim() == inputs[0].dim() and (name != "loss" or x is inputs[0]) else x for x in inputs]
    )
    assert y.shape[0] == 0 and not any(grad.any() for grad in grads)


@every_op
def test_repeats_are_bitwise_equal_across_threads(fused, name):
    op, inputs = problem(name, fused)
    first = both_ways(op, inputs)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for result in pool.map(lambda _: both_ways(op, inputs), range(250 if fused == "cuda" else 2)):
            assert_identical(result, first)


@every_op
def test_compiles_whole_with_dynamic_shapes(kernels, name):
    torch._dynamo.reset()
    op, inputs = problem(name, kernels)
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend="inductor" if kernels == "cuda" else "aot_eager")
    assert_keeps_the_bound(both_ways(compiled, inputs), name, inputs)


@pytest.mark.parametrize("name", [*OPS, "decode", "sinusoid"])
def test_opcheck(kernels, monkeypatch, name):
    torch.use_deterministic_algorithms(False)
    calls, call = [], fasttx.ops.op.Op.__call__
    monkeypatch.setattr(fasttx.ops.op.Op, "__call__", lambda self, a: (calls.append((self, a)), call(self, a))[1])
    if name in OPS:
        both_ways(*problem(name, kernels))
    elif name == "decode":
        x = torch.randn(2, 9, 2, 16, device=kernels)
        fasttx.decode_attention(x[:, 0], x, x, counts(x, 3, 9))
    else:
        fasttx.sinusoidal_encoding(torch.arange(5, device=kernels), 8)
    ((op, args),) = calls
    args = [x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in args]
    assert set(torch.library.opcheck(op.registered, tuple(args)).values()) == {"SUCCESS"}


@pytest.mark.gpu
@every_op
def test_a_side_stream_and_a_capture(name):
    """The input is ready only on the side stream, and a capture refuses any wait for the device."""
    op, inputs = problem(name, "cuda")
    expected, late = both_ways(op, inputs), torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        on_side_stream = both_ways(op, [late.copy_(inputs[0]), *inputs[1:]])
    torch.cuda.synchronize()
    assert_identical(on_side_stream, expected)
    torch.use_deterministic_algorithms(False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = both_ways(op, inputs)
    graph.replay()
    assert_keeps_the_bound(replayed, name, inputs)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_a_device_that_is_not_current(name):
    op, inputs = problem(name, "cuda:0")
    assert_keeps_the_bound(both_ways(op, [x.to("cuda:1") for x in inputs]), name, inputs)


def far_apart(x):
    """With rows of the first dimension 2**30 elements apart. The gaps are never touched."""
    if not x.is_cuda:
        torch.use_deterministic_algorithms(False)
    return x.new_empty_strided(x.shape, (2**30, *x.stride()[1:])).copy_(x)


def test_offsets_past_2_to_the_31(fused):
    x, lengths = torch.randn(3, 5, 2, 16, device=fused).half(), torch.tensor([5, 4, 5], device=fused)
    far, cu, head_norm = far_apart(x), counts(x, 0, 1, 3), Norm("rms", x[0, 0, 0], None, 1e-6)
    for op in (
        lambda x: fasttx.attention(x, x, x),
        lambda x: fasttx.attention(*[x.transpose(0, 1)] * 3),
        lambda x: fasttx.attention(*[x.transpose(0, 2)] * 3),
        lambda x: fasttx.varlen_attention(*[x[:, 0]] * 3, cu, cu, 2, 2),
        lambda x: fasttx.layer_norm(x.flatten(1), [160]),
        lambda x: fasttx.rotary(x, indices(x, 5, 9)),
        lambda x: ops.rotate_heads(x, [(1, head_norm)], indices(x, 5, 9), inverse_frequencies(8, fused), scale=1.0),
        lambda x: ops.project_heads(x[:, 0], x[:, 1], 0.5),
        lambda x: ops.activation(x.flatten(1), None, "silu"),
    ):
        assert_identical(both_ways(op, [far]), both_ways(op, [x]))
    assert_identical(
        fasttx.decode_attention(x[:, 0], far, far, lengths), fasttx.decode_attention(x[:, 0], x, x, lengths)
    )


@pytest.mark.gpu
def test_a_norm_of_more_than_2_to_the_32_elements():
    x = torch.randn(1_048_584, 4096, dtype=torch.float16, device="cuda")
    assert_identical(fasttx.layer_norm(x, [4096])[-8:], fasttx.layer_norm(x[-1024:], [4096])[-8:])


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(65536, 3, 1, 16), (1, 3, 65536, 16)])
def test_grid_limits(shape):
    def plain(q, k, v):
        return stock.attention(q, k, v, return_lse=True)[0]

    assert_like_stock(fasttx.attention, plain, [torch.randn(shape, device="cuda") for _ in "qkv"], BF16)


@pytest.mark.gpu
def test_memory_is_linear_at_128k_tokens():
    inputs = [torch.randn(1, 131072, 2, 64, dtype=BF16, device="cuda") for _ in "qkv"]
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    y = both_ways(lambda *qkv: fasttx.attention(*qkv, causal=True), inputs)[0]
    assert torch.cuda.max_memory_allocated() - start < 6 * inputs[0].nbytes
    last = [inputs[0][:, -4:], *inputs[1:]]
    runs = (stock.attention(*(x.to(dtype) for x in last), causal=True) for dtype in (BF16, torch.float64))
    assert_within_bound(y[:, -4:], *runs)


def test_a_last_partial_tile_of_very_low_scores(fused):
    q, k, v = (torch.randn(1, n, 1, 16, device=fused) for n in (5, 704 - 3, 704 - 3))
    assert_like_stock(fasttx.attention, stock.attention, [q / 10 + 5.5, k / 10 - 5.5, v], BF16)


def test_large_values(fused):
    x = torch.full((1, 1, 1, 64), 133120.0, dtype=BF16, device=fused)
    y, *grads = both_ways(fasttx.attention, [x, x, x])
    assert_identical([y, *grads], [x, x * 0, x * 0, torch.ones_like(x)])
    assert_identical(fasttx.decode_attention(x, x, x, counts(x, 1)), x)


@pytest.mark.parametrize("length", [40, 200])
def test_nan_in_keys_that_the_key_mask_drops(device, length):
    q, k, v = (torch.randn(2, length, 1, 16, device=device).to(BF16) for _ in "qkv")
    key_mask = torch.rand(2, length, device=device) > 0.3
    key_mask[1] = torch.arange(length, device=device) < 30

    def op(*qkv):
        return fasttx.attention(*qkv, key_mask=key_mask)

    poisoned = [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in (k, v)]
    assert_identical(both_ways(op, [q, *poisoned]), both_ways(op, [q, k, v]))


@pytest.mark.parametrize("longest", [70, 200])
def test_nan_in_a_neighbour_and_rows_outside_every_sequence(device, longest):
    inputs = [torch.randn(150, 1, 16, device=device).to(BF16) for _ in "qkv"]
    cu = counts(inputs[0], 4, 50, 70, 140)

    def op(*qkv):
        return fasttx.varlen_attention(*qkv, cu, cu, longest, longest)

    clean = both_ways(op, inputs)
    for x in inputs:
        x[50:70] = torch.nan
    for poisoned, expected in zip(both_ways(op, inputs), clean, strict=True):
        assert_identical((poisoned[:50], poisoned[70:]), (expected[:50], expected[70:]))
        assert not poisoned[:4].any() and not poisoned[140:].any()


def test_a_changed_last_token_leaves_earlier_outputs_alone(device):
    x = torch.randn(1, 100, 1, 16, device=device)
    changed = torch.cat([x[:, :-1], x[:, -1:] * 50], 1)
    assert_identical(*(fasttx.attention(y, y, y, causal=True)[:, :-1] for y in (x, changed)))


@pytest.mark.parametrize(
    ("bounds", "longest"), [((0, 60, 40, 100), 100), ((0, 50, 2**31 - 1), 200), ((-5, 100), 200), ((0, 100), 20)]
)
def test_bad_sequence_bounds_give_nan(kernels, bounds, longest):
    inputs = [torch.randn(100, 1, 16, device=kernels).to(BF16) for _ in "qkv"]
    cu = counts(inputs[0], *bounds)
    torch.use_deterministic_algorithms(False)
    assert all(
        x.isnan().all() for x in both_ways(lambda *qkv: fasttx.varlen_attention(*qkv, cu, cu, longest, longest), inputs)
    )


def test_bad_cache_lengths_give_nan_in_their_row(kernels):
    x = torch.randn(4, 9, 2, 16, device=kernels)
    y = fasttx.decode_attention(x[:, 0], x, x, counts(x, 10, 9, -1, 0))
    assert y.isnan().flatten(1).all(1).tolist() == [True, False, True, False] and not y[3].any()


@pytest.mark.parametrize("host", ["cpu", "reference"])
def test_the_host_refuses_bad_bounds_where_it_can_see_them(request, host):
    request.getfixturevalue(host)
    x = torch.randn(10, 1, 8)
    with pytest.raises(ValueError, match="cu_seqlens_q must never fall"):
        fasttx.varlen_attention(x, x, x, counts(x, 0, 6, 4), counts(x, 0, 6, 10), 10, 10)
    with pytest.raises(ValueError, match="cache's 10 slots"):
        fasttx.decode_attention(x[:1], x[None], x[None], counts(x, 11))


BAD_CALLS = {
    "one dtype": lambda x: fasttx.attention(x, x.half(), x),
    "one dim for q and k": lambda x: fasttx.attention(x, x[..., :8], x),
    r"\[batch, seq, heads, dim\]": lambda x: fasttx.attention(x[0], x[0], x[0]),
    "multiple of the 3 key heads": lambda x: fasttx.attention(x, x[:, :, :3], x[:, :, :3]),
    "key_mask must be bool": lambda x: fasttx.attention(x, x, x, key_mask=x[..., 0, 0]),
    "key_mask must have shape": lambda x: fasttx.attention(x, x, x, key_mask=x[:1, :, 0, 0] > 0),
    "bias must broadcast": lambda x: fasttx.attention(x, x, x, bias=x),
    "window must be": lambda x: fasttx.attention(x, x, x, window=(-1, 0)),
    "softcap must be positive": lambda x: fasttx.attention(x, x, x, softcap=0.0),
    "dropout_p must lie": lambda x: fasttx.attention(x, x, x, dropout_p=1.5),
    "alibi_slopes must have shape": lambda x: fasttx.attention(x, x, x, alibi_slopes=x[0, 0, 0]),
    "k is on meta": lambda x: fasttx.attention(x, x.to("meta"), x),
    "int32 or int64": lambda x: fasttx.varlen_attention(*[x[0]] * 3, x[0, 0, 0], x[0, 0, 0], 5, 5),
    "one entry more": lambda x: fasttx.varlen_attention(*[x[0]] * 3, counts(x, 0, 5), counts(x, 0, 2, 5), 5, 5),
    "one query a row": lambda x: fasttx.decode_attention(x, x, x, counts(x, 1, 1)),
    "lengths must have shape": lambda x: fasttx.decode_attention(x[:, 0], x, x, counts(x, 1)),
    "normalized_shape": lambda x: fasttx.layer_norm(x, [15]),
    "residual must have shape": lambda x: fasttx.add_rms_norm(x, x[0], None),
    "weight is on meta": lambda x: fasttx.add_rms_norm(x, x, x[0, 0, 0].to("meta")),
    "rotary_dim must be even": lambda x: fasttx.rotary(x, indices(x, 5, 9), rotary_dim=7),
    "positions must broadcast": lambda x: fasttx.rotary(x, indices(x, 4, 9)),
    "dim must be at least 1": lambda x: fasttx.sinusoidal_encoding(x, 0),
    "target must have shape": lambda x: fasttx.linear_cross_entropy(x[0, 0], x[0, 0], indices(x, 3, 4)),
    "reduction must be": lambda x: fasttx.linear_cross_entropy(x[0, 0], x[0, 0], indices(x, 4, 4), reduction="max"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments(device, message):
    with pytest.raises(RuntimeError, match=message):
        BAD_CALLS[message](torch.randn(2, 5, 4, 16, device=device))


def test_a_residual_around_a_norm(fused):
    def around(norm):
        return lambda x, w: x + norm(x.sin(), x, w)

    inputs = [torch.randn(5, 32, device=fused), torch.randn(32, device=fused)]
    assert_like_stock(
        around(fasttx.add_rms_norm), around(lambda a, b, w: F.rms_norm(a + b, [32], w, 1e-6)), inputs, torch.float32
    )
