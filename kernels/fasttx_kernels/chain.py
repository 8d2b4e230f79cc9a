"""Dependent launch: from Hopper on, a kernel may start while the one before it in the stream still runs.

A launcher passes `is_chained(x)` both to its kernel, which hands it to `await_inputs`, and as `launch_pdl`.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fasttx_kernels import switches
from fasttx_kernels.launch import INTERPRETED, hardware


def is_chained(x: Tensor) -> bool:
    return switches.is_enabled("matmul", x) and not INTERPRETED and hardware(x).arch >= 90


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    """Waits for the kernel before this one, then lets the next one start. It precedes every load and store."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Asks L2 for the lines at `pointers`. Unlike a load it cannot go stale, so it may precede `await_inputs`."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)
