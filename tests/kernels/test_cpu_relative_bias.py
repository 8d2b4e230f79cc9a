"""The relative-position bias in the CPU kernels, over many tiles and on each instruction set."""

import itertools

import pytest
import torch
from cpu_kernels import each_instruction_set, threads  # noqa: F401
from helpers import DTYPES, assert_like_stock, dtype_name, off_by_one
from relative_cases import any_buckets, assert_identical, bounds, key_range, log_buckets, operands, results, with_biases

from fasttx.ops.backends import CPU
from fasttx.reference import attention as reference
from fasttx.reference.attention import Options
from fasttx_kernels.cpu import recording

pytestmark = pytest.mark.usefixtures("cpu")
BUCKETS = {
    "falling": lambda: log_buckets(100, 20),
    "rising": lambda: log_buckets(100, 20).flip(0),
    "skipping": lambda: torch.arange(0, 81, 2, dtype=torch.int32),
    "zigzag": lambda: (torch.arange(-50, 51, dtype=torch.int32) % 10 - 5).abs(),
    "any": lambda: any_buckets(200, 81),
}


def ours(o):
    return with_biases(lambda *args: CPU.attend(*args, lse=True), o)


def check(inputs, o, dtype=torch.float32, frozen=()):
    assert_like_stock(ours(o), with_biases(reference.attention, o), inputs, dtype, frozen)


@pytest.mark.parametrize("name", BUCKETS)
@pytest.mark.parametrize(("n_q", "n_k"), [(130, 75), (1, 139)])
def test_buckets(name, n_q, n_k):
    inputs, o = operands(n_q, n_k, n_buckets=81), Options(0.3, buckets=BUCKETS[name]())
    check(inputs, o)
    check(inputs, o, frozen=range(5))  # one query then takes the decode kernel


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_tiles_that_start_inside_a_vector(dtype):
    key_mask, ranges = torch.rand(2, 1, 1, 200) > 0.3, key_range((5, 190), (70, 139))
    o = Options(0.3, left=77, right=21, key_mask=key_mask, key_range=ranges, buckets=BUCKETS["falling"]())
    check(operands(150, 200, heads=4, kv_heads=2, n_buckets=81), o, dtype)


@pytest.mark.parametrize("whole", list(itertools.product((False, True), repeat=3)), ids=str)
def test_biases_that_broadcast(whole):
    inputs = operands(75, 139, n_buckets=81)
    inputs[3:] = [x[tuple(slice(None if own else 1) for own in whole)] for x in inputs[3:]]
    check(inputs, Options(0.3, buckets=BUCKETS["falling"]()))


@pytest.mark.parametrize("n_buckets", [3, 9, 17])
def test_a_vector_never_reaches_past_a_row(n_buckets):
    inputs = operands(20, 20, n_buckets=n_buckets)
    o = Options(0.3, buckets=torch.arange(n_buckets, dtype=torch.int32))
    check([*inputs[:3], *map(off_by_one, inputs[3:])], o)


def test_a_table_that_many_rows_share():
    q, k, v, *_ = operands(5, 5, batch=4096, n_buckets=1)
    check([q, k, v, *torch.randn(2, 1, 1, 2, 3)], Options(0.3, buckets=torch.arange(3).int()), frozen=range(3))


@pytest.mark.parametrize("shared", [False, True])
def test_threads_do_not_change_the_result(shared):
    """One thread differentiates in one pass, and seven in two."""
    inputs = operands(300, 333, batch=1, n_buckets=81)
    if shared:
        inputs[3:] = [x[:, :1] for x in inputs[3:]]
    attend = ours(Options(0.3, cu_q=bounds([9, 280]), cu_k=bounds([20, 300], 5), buckets=BUCKETS["falling"]()))
    with threads(1):
        expected = results(attend, inputs)
    for count in (2, 7):
        with threads(count):
            assert_identical(results(attend, inputs), expected)


def test_a_program_reads_the_biases_in_each_replay():
    table, buckets = torch.randn(21, 2).T[None, None], log_buckets(30, 5)

    def inputs(lengths):
        return torch.randn(sum(lengths), 4, 16), bounds(lengths), torch.randn(sum(lengths), 2, 21)

    def attend(qkv, cu, key_bias):
        o = Options(0.3, cu_q=cu, cu_k=cu, buckets=buckets, query_bias=table, key_bias=key_bias)
        return CPU.attend_packed(qkv, 1, o)

    with recording(*inputs([3, 4])) as program:
        program.returns(attend(*program.inputs))
    for lengths in ([1], [200, 0, 3, 70]):
        table.normal_()
        assert_identical(program(*(given := inputs(lengths)))[0], attend(*given))
    buckets[3] = 21
    with pytest.raises(ValueError, match="entry 3 is 21"):
        program(*inputs([5]))
