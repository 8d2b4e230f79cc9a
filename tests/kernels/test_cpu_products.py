"""The CPU products. A few rows take dots or sweeps, by the weights' layout; many rows take panels."""

import pytest
import torch
import torch.nn.functional as F
from cpu_kernels import among_nans, each_instruction_set, in_float64, threads  # noqa: F401
from helpers import DTYPES, assert_within_bound, dtype_name, spread_out
from hypothesis import given, settings
from hypothesis import strategies as st

from fasttx.reference.activation import ACTIVATIONS
from fasttx_kernels import cpu

LAYOUTS = {
    "linear": torch.clone,
    "conv1d": lambda x: x.T.contiguous().T,
    "linear among NaN": among_nans,
    "conv1d among NaN": lambda x: among_nans(x.T).T,
    "spread": spread_out,
}
ROUTES = [(1, "linear"), (2, "linear"), (3, "conv1d"), (11, "linear"), (70, "linear"), (70, "conv1d")]


def stock(x, parts, residual=None, activation="identity", gated=False):
    y = torch.cat([F.linear(x, weight, bias) for weight, bias in parts], 1)
    y = ACTIVATIONS[activation](y.chunk(2, 1)[0]) * y.chunk(2, 1)[1] if gated else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


def check(x, parts, residual=None, **options):
    result = cpu.linear(x, parts, residual=residual, **options)
    assert result.dtype == x.dtype
    exact = stock(*in_float64((x, parts, residual)), **options)
    assert_within_bound(result, stock(x, parts, residual, **options), exact)


def weights(features, depth, dtype=torch.float32, layout="linear", bias=True):
    weight = (torch.randn(features, depth) / max(depth, 1) ** 0.5).to(dtype)
    return LAYOUTS[layout](weight), torch.randn(features).to(dtype) if bias else None


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_route_on_odd_sizes(dtype, layout):
    for depth in (37, 530, 1064):
        parts = [weights(75, depth, dtype, layout), weights(18, depth, dtype, layout, bias=False)]
        for rows in (1, 2, 6, 8, 9, 16, 17, 33, 50, 150):
            check(LAYOUTS[layout](torch.randn(rows, depth).to(dtype)), parts)


@settings(max_examples=100)
@given(st.data())
def test_any_mix_of_sizes_layouts_and_options(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    rows, depth, dtype, gated = pick(1, 4, 7, 12, 31, 49, 97), pick(1, 2, 15, 64, 130, 801), pick(*DTYPES), pick(0, 1)
    sizes = pick([34], [17, 17], [70, 70]) if gated else pick([33], [64, 7], [5, 129, 16])
    parts = [weights(size, depth, dtype, pick(*LAYOUTS), pick(True, False)) for size in sizes]
    residual = pick(None, among_nans(torch.randn(rows, sum(sizes) // (1 + gated)).to(dtype)))
    x = LAYOUTS[pick(*LAYOUTS)](torch.randn(rows, depth).to(dtype))
    check(x, parts, residual, activation=pick(*ACTIVATIONS), gated=bool(gated))


@pytest.mark.parametrize(("rows", "layout"), ROUTES)
def test_gate_and_residual(rows, layout):
    x, parts = torch.randn(rows, 300), [weights(90, 300, layout=layout) for _ in range(2)]
    check(x, parts, torch.randn(rows, 90), activation="silu", gated=True)
    check(x, parts[:1], activation="gelu", gated=True)
    stream = torch.randn(rows, 90)
    expected = cpu.linear(x, parts[:1], residual=stream)
    assert torch.equal(cpu.linear(x, parts[:1], residual=stream, out=stream), expected)


@settings(max_examples=60)
@given(st.data())
def test_a_feed_forward_equals_its_two_products_on_any_number_of_threads(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    rows, depth, inner = pick(0, 1, 36, 37, 49, 97, 100, 150, 301), pick(5, 72), pick(1, 23, 64, 300, 3001)
    dtype, gated, activation = pick(torch.float32, *DTYPES), pick(False, True), pick(*ACTIVATIONS)
    sizes = pick([2 * inner], [inner, inner]) if gated else pick([inner], [inner, 7, 18])
    up = [weights(size, depth, dtype, pick(*LAYOUTS), pick(True, False)) for size in sizes]
    down = weights(pick(3, 70), sum(sizes) // (1 + gated), dtype, pick(*LAYOUTS), pick(True, False))
    x = LAYOUTS[pick(*LAYOUTS)](torch.randn(rows, depth).to(dtype))
    x[rows // 2 : rows // 2 + 1, 0] = torch.nan
    expected = cpu.linear(cpu.linear(x, up, activation=activation, gated=gated), [down])
    for count in (1, 2, 3, 5):
        with threads(count):
            result = cpu.feed_forward(x, up, down, activation=activation, gated=gated)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_recorded_feed_forward_has_room_for_its_last_vector_of_rows():
    up, down = [weights(50, 24)], weights(24, 50)

    def twice(x):
        return cpu.feed_forward(
            cpu.feed_forward(x, up, down, activation="gelu", gated=False), up, down, activation="relu", gated=False
        )

    with cpu.recording(torch.empty(2, 24)) as program:
        program.returns(twice(*program.inputs))
    for x in (torch.randn(rows, 24) for rows in (3, 49, 113)):
        assert torch.equal(program(x)[0], twice(x))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("low", "high"), [(-1e-6, 1e-6), (-1, 1), (-5, -3), (-12, 12), (-1e4, -200), (-1e30, 1e30)])
def test_activations_over_their_range(activation, low, high):
    values = torch.linspace(low, high, 4001)
    check(torch.ones(1, 1), [(values[:, None], None)], activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("rows", "layout"), ROUTES[1:])
def test_a_nan_stays_in_its_row(rows, layout, activation):
    for dtype in DTYPES:
        x, parts = torch.randn(rows, 56).to(dtype), [weights(21, 56, dtype, layout)]
        clean = cpu.linear(x, parts, activation=activation)
        x[1, 7] = torch.nan
        result, others = cpu.linear(x, parts, activation=activation), torch.arange(rows) != 1
        assert result[1].isnan().all()
        assert torch.equal(result[others], clean[others])


@pytest.mark.parametrize(("rows", "layout"), ROUTES)
def test_long_sums_of_one_sign_keep_the_bound(rows, layout):
    x, weight = torch.rand(rows, 12008), LAYOUTS[layout](torch.rand(19, 12008))
    check(x, [(weight, None)])
    check(x.bfloat16(), [(weight.bfloat16(), None)])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_the_products_of_the_backward(dtype):
    x, weight, dy = (torch.randn(shape).to(dtype) for shape in ((1702, 45), (83, 45), (1702, 83)))
    for grad in (dy, torch.ones((), dtype=dtype).expand_as(dy)):
        check(grad, [(weight.T, None)])
        check(grad.T, [(x.T, None)])


@pytest.mark.parametrize(("rows", "layout"), ROUTES)
def test_operands_of_different_dtypes(rows, layout):
    x = torch.randn(rows, 66).bfloat16()
    parts = [weights(40, 66, dtype, layout) for dtype in DTYPES]
    result, wide = cpu.linear(x, parts, dtype=torch.float32), [(w.float(), b.float()) for w, b in parts]
    assert_within_bound(result, stock(x.float(), wide), stock(*in_float64((x, parts))))


@pytest.mark.parametrize(("rows", "layout"), ROUTES)
def test_only_the_output_is_written(rows, layout):
    x, parts, buffer = torch.randn(rows, 28), [weights(35, 28, layout=layout)], torch.full((rows + 2, 40), 7.0)
    before = [tensor.clone() for tensor in (x, *parts[0])]
    out = cpu.linear(x, parts, out=buffer[1:-1, 2:37])
    assert torch.equal(out, cpu.linear(x, parts))
    out.fill_(7.0)
    assert (buffer == 7).all()
    assert all(map(torch.equal, before, (x, *parts[0])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(("rows", "layout"), [*ROUTES, (400, "linear")])
def test_results_do_not_depend_on_the_number_of_threads(rows, layout, dtype):
    x, parts, results = torch.randn(rows, 296).to(dtype), [weights(333, 296, dtype, layout)], []
    for count in (1, 2, 3, 16):
        with threads(count):
            results.append(cpu.linear(x, parts, activation="gelu", dtype=torch.float32))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("rows", [11, 96])
def test_a_depth_past_the_cache_is_cut_into_slices_that_leave_no_trace(rows, gated):
    """Two threads have half the rows each, and so cut 96 rows elsewhere than one thread does."""
    x, parts, results = torch.randn(rows, 16004), [weights(37, 16004) for _ in range(2)], []
    check(x, parts, activation="silu", gated=gated)
    for count in (1, 2):
        with threads(count):
            results.append(cpu.linear(x, parts, gated=gated))
    assert torch.equal(*results)


@pytest.mark.parametrize("layout", ["linear", "conv1d"])
@pytest.mark.parametrize(("rows", "features", "depth"), [(0, 5, 7), (3, 0, 7), (70, 0, 7), (3, 5, 0), (70, 5, 0)])
def test_empty_operands(rows, features, depth, layout):
    x, parts = torch.randn(rows, depth), [weights(features, depth, layout=layout)]
    assert torch.equal(cpu.linear(x, parts), stock(x, parts))


@pytest.mark.parametrize("rows", [3, 40])
def test_offsets_past_two_to_the_31(rows):
    """Only the pages that are touched get memory."""
    storage = torch.UntypedStorage(2 * (2**31 + 200))
    weight = torch.empty(0, dtype=torch.bfloat16).set_(storage, 0, (3, 64), (2**30 + 8, 1)).normal_()
    for w in (weight, weight.T):
        x = torch.randn(rows, w.shape[1]).bfloat16()
        assert torch.equal(cpu.linear(x, [(w, None)]), cpu.linear(x, [(w.clone(), None)]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(3, 9)}, "9 columns"),
        ({"x": torch.ones(2, 3, 8)}, "matrix"),
        ({"x": torch.ones(3, 8, dtype=torch.float64)}, "float64"),
        ({"x": torch.ones(3, 8, device="meta")}, "CPU tensors"),
        ({"parts": []}, "1 to 3"),
        ({"parts": [(torch.ones(5, 8), torch.ones(4))]}, "vector of 5"),
        ({"residual": torch.ones(2, 5)}, "3 rows"),
        ({"out": torch.ones(5, 3).T}, "adjacent"),
        ({"gated": True}, "equal halves"),
        ({"activation": "mish"}, "mish"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        cpu.linear(**{"x": torch.ones(3, 8), "parts": [(torch.ones(5, 8), None)], **change})
