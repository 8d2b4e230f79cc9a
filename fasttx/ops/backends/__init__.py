"""The back ends, and the choice of one for a call."""

from torch import Tensor

from fasttx.ops.backends.cpu import CpuBackend
from fasttx.ops.backends.plain import Backend
from fasttx.ops.backends.plain_cpu import PlainCpuBackend
from fasttx.ops.backends.wide_cpu import WideCpuBackend
from fasttx.ops.dispatch import HAS_TRITON, KERNEL_DTYPES, autocast_dtype, is_eager, is_plain, uses_kernels
from fasttx.ops.fused.launchers import multiplies_in_fp32
from fasttx_kernels.cpu import why_unavailable

__all__ = ["Backend", "choose_backend", "fp32_backend"]

PLAIN, PLAIN_CPU, CPU, WIDE_CPU = Backend(), PlainCpuBackend(), CpuBackend(), WideCpuBackend()
if HAS_TRITON:
    from fasttx.ops.backends.gpu import GpuBackend

    GPU = GpuBackend()


def choose_backend(x: Tensor, *others: Tensor | None) -> Backend:
    """The back end for a call that computes in the dtype of `x`, on its device, and also reads `others`.

    The choice holds for that call only: it depends on whether a compiler or a tracer is at work.
    """
    if uses_kernels(x, *others):
        return GPU
    if x.is_cpu and is_eager() and is_plain(x):
        return CPU if x.dtype in KERNEL_DTYPES and why_unavailable() is None else PLAIN_CPU
    return PLAIN


def fp32_backend(backend: Backend, like: Tensor) -> Backend | None:
    """One that takes fp32 activations between 16-bit weights like these, where that is no slower than `backend`."""
    serves = backend is CPU and like.element_size() == 2 and autocast_dtype(like) is None
    return WIDE_CPU if serves and multiplies_in_fp32(like.dtype) else None
