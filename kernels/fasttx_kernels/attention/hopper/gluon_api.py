"""Gluon under one set of names for every supported Triton. The tests emulate this file on a CPU."""

from typing import Any

from triton.experimental.gluon import jit
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin, ir
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma as mma
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait as mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


@builtin
def _tma_add(target: Any, corner: Any, tile: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has this operation, but no name for it."""
    corner = _semantic._convert_to_ir_values(corner, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, target.handle, corner, tile.handle)


barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _tma_add)


@jit
def await_tma_writes() -> None:
    """Until they have reached global memory. Triton 3.6's `store_wait` waits only until their source has been read."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)


@jit
def fence_async_global() -> None:
    """Orders TMA's accesses to global memory with ordinary ones."""
    gl.inline_asm_elementwise("fence.proxy.async.global; mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)


__all__ = [
    "TensorDescriptor",
    "await_tma_writes",
    "barrier",
    "fence_async_global",
    "fence_async_shared",
    "gl",
    "jit",
    "mbarrier",
    "mma",
    "mma_wait",
    "tma_add",
    "tma_load",
    "tma_store",
]
