"""The CPU kernels that treat each head alone, and the recording of every variant of the row kernels."""

import pytest
import torch
from cpu_kernels import among_nans, each_instruction_set, threads  # noqa: F401
from helpers import DTYPES, assert_like_stock, assert_within_bound, dtype_name, spread_out
from repeatable import assert_identical, both_ways
from stock_positions import inverse_frequencies, stock_rotate_heads

from fasttx.ops.backends import CPU, PLAIN
from fasttx.ops.linear import Weights
from fasttx.reference.loss import Labels
from fasttx.reference.norm import NO_NORM, Lookup, Norm
from fasttx_kernels import cpu as kernels
from fasttx_kernels.interface import NO_HEADS, Addend, HeadGroup, Rotation

pytestmark = pytest.mark.usefixtures("cpu")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)


def rotate(x, q_weight, k_weight, width, by_head=False):
    norms = [(2, Norm("rms", q_weight, None, 1e-6, 1.0)), (1, Norm("rms", k_weight, None, 0.1))]
    positions = torch.arange(len(x)) * 7
    return CPU.rotate_heads(x, norms, positions, inverse_frequencies(width, "cpu"), scale=1.0, by_head=by_head)


@each_dtype
@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize(("dim", "width"), [(64, 64), (45, 38), (5, 2)])
def test_rotate_heads(dim, width, by_head, dtype):
    def stock(x, q_weight, k_weight):
        groups = [(2, q_weight, 1e-6, 1.0), (1, k_weight, 0.1, 0.0)]
        return stock_rotate_heads(x, groups, torch.arange(len(x)) * 7, width, by_head)

    inputs = [torch.randn(70, 6, dim), torch.randn(dim), torch.randn(dim)]
    assert_like_stock(lambda *args: rotate(*args, width, by_head), stock, inputs, dtype)


@each_dtype
@pytest.mark.parametrize(("rows", "dim", "n"), [(1, 64, 31), (49, 64, 512), (5, 3, 1), (300, 131, 259)])
def test_project_heads(rows, dim, n, dtype):
    inputs = [torch.randn(rows, 2, dim), torch.randn(n, 2, dim)]
    assert_like_stock(lambda *a: CPU.project_heads(*a, 0.3), lambda *a: PLAIN.project_heads(*a, 0.3), inputs, dtype)


@pytest.mark.parametrize("disturb", [spread_out, lambda x: among_nans(x.flatten(1)).view(x.shape)])
def test_project_heads_reads_any_strides(disturb):
    x, table = torch.randn(19, 3, 21), torch.randn(35, 3, 21)
    assert_identical(kernels.project_heads(disturb(x), disturb(table), 2.0), kernels.project_heads(x, table, 2.0))


def test_project_heads_on_nothing():
    assert kernels.project_heads(torch.ones(0, 2, 4), torch.ones(3, 2, 4), 1.0).shape == (0, 2, 3)
    assert_identical(kernels.project_heads(torch.ones(1, 2, 0), torch.ones(3, 2, 0), 1.0), torch.zeros(1, 2, 3))


@each_dtype
def test_capped_cross_entropy(dtype):
    labels = Labels(torch.tensor([0, 1030, 7]), smoothing=0.1, softcap=5.0)
    ours, stock = (lambda x, b=backend: b.cross_entropy(x, labels) for backend in (CPU, PLAIN))
    assert_like_stock(ours, stock, [torch.randn(3, 1031) * 5], dtype)


def test_results_do_not_depend_on_the_number_of_threads():
    x, weights, table = torch.randn(200, 6, 64), torch.randn(2, 64), torch.randn(300, 6, 64)

    def run(count):
        with threads(count):
            return both_ways(lambda x, w, t: CPU.project_heads(rotate(x, *w, 32), t, 0.5), [x, weights, table])

    assert_identical(run(1), run(3))


@each_dtype
def test_a_program_serves_any_length_and_reads_the_scale_anew(dtype):
    words, weight, relative = (torch.randn(shape).to(dtype) for shape in ((20, 48), (48, 48), (9, 48)))
    scale, inv_freq, gain = torch.tensor(3.0), inverse_frequencies(4, "cpu"), torch.randn(48).to(dtype) / 4
    norm, head_norm = Norm("rms", gain, None, 1e-6, 1.0), Norm("rms", gain[:8], None, 1e-6, 1.0)

    def model(backend, ids, cast=lambda x: x):
        whole, each = (n._replace(weight=cast(n.weight)) for n in (norm, head_norm))
        x = backend.embed([Lookup(cast(words), ids, scale=scale)], NO_NORM)
        qkv = backend.add_norm(x, x, whole).y.unflatten(1, (6, 8))
        qkv = backend.rotate_heads(qkv, [(2, each), (2, NO_NORM)], ids, inv_freq, scale=1.0, by_head=True)
        table = backend.project(cast(relative), [Weights(cast(weight), None)]).unflatten(1, (6, 8))
        return x, backend.project_heads(qkv[:, 2:4], table[:, 4:], 0.5)

    with kernels.recording(torch.zeros(2, dtype=torch.int64)) as program:
        program.returns(*model(CPU, *program.inputs))
    for length, value in ((1, 3.0), (13, -0.5)):
        ids = torch.randint(20, (length,))
        scale.fill_(value)
        for triple in zip(program(ids), model(PLAIN, ids), model(PLAIN, ids, torch.Tensor.double), strict=True):
            assert_within_bound(*triple)


def rotation(group, by_head=False):
    return Rotation(torch.arange(4), torch.ones(1), (group, NO_HEADS), by_head=by_head)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: kernels.rotary(x, rotation(HeadGroup(1), by_head=True)), "got 2 in all"),
        (lambda x: kernels.rotary(x, rotation(HeadGroup(1, torch.ones(5)))), "vector of 6"),
        (lambda x: kernels.project_heads(x, x[:, :1], 1.0), r"\[n, heads, depth\]"),
        (lambda x: kernels.project_heads(x, x, 1.0, torch.ones(3, 2, 4)), "4 rows"),
        (lambda x: kernels.embed([Addend(x[0], scale=torch.ones(0))], NO_NORM), "one number"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 2, 6))
