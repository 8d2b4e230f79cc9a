"""Every kernel compiles for every supported GPU, fits its shared memory and keeps to its registers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from sass import HOT, OLDEST_TRITON

pytestmark = pytest.mark.compile_gate
ARCHITECTURES = [
    pytest.param(89, marks=pytest.mark.newest_only),
    90,
    *(pytest.param(arch, marks=pytest.mark.slow) for arch in (80, 100, 120)),
]


def compiled(arch, group):
    """A kernel that needs more shared memory than the GPU has fails to load, and so fails here."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).parents[1] / "compile_gate.py", str(arch), group]
    result = subprocess.run(
        command, env=environment | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stderr[-4000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert kernels
    return kernels


def assert_lean(kernels):
    """The hot sm90 kernels keep their blocks on a multiprocessor, spill in no loop, and serialise no wgmma."""
    hot = [kernel for kernel in kernels if "blocks" in kernel]
    expected = {(kernel["case"], name) for kernel in kernels for name in HOT.get(kernel["case"], ())}
    assert {(kernel["case"], kernel["kernel"]) for kernel in hot} == expected
    for kernel in hot:
        assert kernel["blocks"] >= HOT[kernel["case"]][kernel["kernel"]], kernel
        assert kernel["spills"] and not any(kernel["spills"]), kernel
        assert not kernel["serialised"], kernel
        if kernel["kernel"] == "forward":
            assert kernel["awaits_inputs"] == (kernel["case"] != "gluon persistent"), kernel


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_tile_table(arch):
    """Spills are tolerated only for fp32 and wide heads, whose tiles cannot shrink further."""
    kernels = compiled(arch, "tile_table")
    if arch == 90:
        assert_lean(kernels)
    for kernel in kernels:
        assert kernel["stack"] <= (64 if "bfloat16 64 " in kernel["case"] else 1024), kernel
        # Over more terms than this, the tensor cores' truncation leaves the error bound.
        assert 0 < kernel["tf32_depth"] <= 128 or "float32" not in kernel["case"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("group", ["attention_options", "other_kernels"])
def test_other_kernels(arch, group):
    if group == "attention_options" and arch in (80, 120):
        pytest.skip("sm89 stands for these: it has their tensor-core instructions, and no more shared memory")
    kernels = compiled(arch, group)
    if arch == 90:
        assert_lean(kernels)
    for kernel in kernels:
        if kernel["case"] == "half bias" and "blocks" in kernel:
            assert kernel["global_loads"][0] == 0, f"interior tiles read the bias element by element: {kernel}"
        assert kernel["stack"] <= (1024 if group == "attention_options" else 256), kernel
        if kernel["case"] in ("norm", "embedding") and kernel["kernel"] == "_forward":
            assert not kernel["inexact_divisions"], f"a constant row would not give the bias: {kernel}"


@pytest.mark.slow
def test_relative_bias():
    kernels = compiled(90, "relative_bias")
    assert sum(kernel["kernel"] == "relative_pass" for kernel in kernels) == 3
    assert all(kernel["stack"] <= 128 for kernel in kernels), kernels


def test_gluon():
    kernels = [kernel for kernel in compiled(90, "hopper") if kernel["kernel"] in ("forward", "backward")]
    assert len(kernels) == 15
    assert_lean(kernels)
    for kernel in kernels:
        if kernel["kernel"] == "forward" and "blocks" in kernel:
            # The two that rescale a thread's rows may follow the product, which they scale.
            late = max(stretches[-1] for stretches in kernel["exponentials"])
            assert late <= 2, f"the softmax does not overlap the product: {kernel}"
            assert not any(kernel["global_loads"]), f"a loop reads dropout's seed again: {kernel}"
        if kernel["case"] == "gluon single pass":
            (stretches,) = kernel["exponentials"]
            assert sum(stretches) == 32, f"a thread's 32 weights are computed twice: {kernel}"
            assert stretches[1] >= 16, f"the softmax does not overlap dp's product: {kernel}"
        if "everything" not in kernel["case"]:
            # Triton 3.9 hoists more of the persistent kernel's scalars than its producer's 40 registers hold.
            assert kernel["stack"] <= (96 if kernel["case"] == "gluon persistent" and not OLDEST_TRITON else 64), kernel


def test_100_lengths_compile_one_kernel_for_each_tile():
    assert sorted(kernel["kernel"] for kernel in compiled(90, "many_lengths")) == [
        "_forward",
        "_rotary",
        "forward",
        "forward",
        "forward",
    ]
