"""What the speed of the small kernels rests on, read from their code for Hopper."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import triton

from fasttx_kernels.launch import SIMULATED, resident_blocks

pytestmark = [pytest.mark.compile_gate, pytest.mark.newest_only]
WAIT, RELEASE = "ACQBULK", "PREEXIT"  # griddepcontrol.wait and griddepcontrol.launch_dependents


def opcodes(code):
    return re.findall(r"\*/\s+(?:@!?U?P\d+\s+)?([A-Z][\w.]*)", code)


def count(ops, pattern):
    return sum(bool(re.match(pattern, op)) for op in ops)


def around_the_wait(ops):
    assert ops.index(WAIT) < ops.index(RELEASE)
    return ops[: ops.index(WAIT)], ops[ops.index(WAIT) :]


def first_loads(ops):
    """How many 16-byte loads are issued before a branch, a barrier or any arithmetic on their values."""
    ops = ops[next(i for i, op in enumerate(ops) if re.match(r"LDG\.E\.128", op)) :]
    end = next(i for i, op in enumerate(ops) if re.match(r"BRA|BAR|HMMA|FADD|FMUL|FFMA", op))
    return count(ops[:end], r"LDG\.E\.128")


@pytest.fixture(scope="module")
def extension():
    """The built extension's bf16 kernels by name: registers, bytes of stack, bytes of shared memory and opcodes."""
    if (spec := importlib.util.find_spec("fasttx_kernels._C")) is None:
        pytest.skip("the CUDA C++ extension was not built")
    tool = Path(triton.knobs.nvidia.cuobjdump.path)

    def dump(*options):
        command = [tool, "-arch", "sm_90", *options, spec.origin]
        environment = os.environ | {"PATH": str(tool.parent)}  # it calls nvdisasm
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    usage = r"Function (\S*\d([a-z_]+)_kernelI13__nv_bfloat16\S*):\s+REG:(\d+) STACK:(\d+) SHARED:(\d+)"
    kernels = re.findall(usage, dump("-res-usage"))
    listing = dump("-sass", "-fun", ",".join(symbol for symbol, *_ in kernels))
    code = {text.split()[0]: text for text in listing.split("Function : ")[1:]}
    return {name: (*map(int, sizes), opcodes(code[symbol])) for symbol, name, *sizes in kernels}


@pytest.mark.parametrize("neighbour", ["residual", "attend"])
def test_two_blocks_with_a_norm_leave_room_for_their_neighbour(extension, neighbour):
    registers, _, shared, _ = zip(*(extension[name] for name in ("normed", "normed", neighbour)), strict=True)
    assert sum(-(-n // 8) * 8 * 256 for n in registers) <= 65536
    assert sum(shared) <= 108 * 1024  # as share_multiprocessors() asks


@pytest.mark.parametrize(
    ("name", "early", "together", "stack"), [("attend", 8, 9, 0), ("residual", 12, 6, 0), ("normed", 8, 6, 40)]
)
def test_the_decode_step_loads_ahead_of_its_wait_and_together_after_it(extension, name, early, together, stack):
    """The stack is `sincosf`'s, for large angles, and one register's."""
    before, after = around_the_wait(extension[name][3])
    assert count(before, r"LDG\.E\.128") == early and first_loads(after) == together
    assert extension[name][1] <= stack and not count(before, "STL")


def test_the_decode_step_reads_biases_and_the_norms_vectors_ahead_of_its_wait(extension):
    residual, normed = (around_the_wait(extension[name][3])[0] for name in ("residual", "normed"))
    assert count(residual, r"LDG\.E\.U16") == 1 and count(normed, r"LDG\.E\.U16") == 2 and count(normed, "LDGSTS") == 1


def test_the_small_norm_makes_one_round_trip(extension):
    before, after = around_the_wait(extension["add_norm"][3])
    assert not count(before, "LDG") and first_loads(after) == count(after, "LDG") == 4


@pytest.fixture(scope="module")
def launched():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[1] / "support/hot_kernels.py"]
    result = subprocess.run(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return [json.loads(line) for line in result.stdout.splitlines()]


def first(launched, name):
    return next(kernel for kernel in launched if kernel["kernel"] == name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["_few_rows", "_forward"])
def test_a_chained_kernel_only_prefetches_ahead_of_its_wait(launched, name):
    kernel = first(launched, name)
    before, _ = around_the_wait(opcodes(kernel["code"]))
    assert kernel["is_dependent"] and count(before, r"CCTL\.E\.PF2") and not count(before, "LDG|STG")


@pytest.mark.slow
def test_packed_attention_is_one_launch_of_one_kernel_whatever_the_counts(launched):
    assert len({kernel.get("hash") for kernel in launched[:3]}) == 1 and launched[3]["kernel"] == "_few_rows"


@pytest.mark.slow
def test_a_thread_hashes_one_column_and_the_softmax_stays_in_its_warp(launched):
    for loop in first(launched, "forward")["loops"]:
        assert count(loop, r".*0x2c1b3c6d") == 1  # dropout's second multiplier
        assert count(loop, r"BAR") <= 4


@pytest.mark.slow
def test_the_fp32_product_is_three_on_the_tensor_cores(launched):
    ops = opcodes(first(launched, "_product")["code"])
    assert count(ops, r"HGMMA\.64x128x8\.F32\.TF32") == 3 * 32 // 8
    assert not any(kernel["spills"] for kernel in launched)


@pytest.mark.slow
def test_two_blocks_of_the_loss_share_a_multiprocessor(launched):
    loss = launched[-1]
    assert resident_blocks(loss["registers"], 16, 0, SIMULATED) >= 2 and count(opcodes(loss["code"]), "LDGSTS")


@pytest.mark.slow
def test_column_sums_come_from_one_wave(launched):
    pairs = [(launched[i - 1], kernel) for i, kernel in enumerate(launched) if kernel["kernel"] == "_finish_sums"]
    assert [kernel["kernel"] for kernel, _ in pairs] == ["_backward", "_activation", "_activation"]
    for kernel, finish in pairs:
        (programs, pieces), blocks = kernel["grid"], min(resident_blocks(kernel["registers"], 4, 0, SIMULATED), 8)
        assert finish["shares"] == programs == 132 * blocks // pieces


@pytest.mark.parametrize(
    ("registers", "warps", "shared", "blocks"),
    [(128, 4, 0, 4), (129, 4, 0, 3), (97, 1, 0, 16), (80, 8, 0, 3), (32, 4, 76800, 3), (32, 4, 76801, 2)],
)
def test_resident_blocks(registers, warps, shared, blocks):
    assert resident_blocks(registers, warps, shared, SIMULATED) == blocks
