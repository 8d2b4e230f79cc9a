"""Calls that are bound by the host, and so make their checks in C++. None can be recorded, and each may decline."""

import torch
from torch import Tensor

from fasttx_kernels.cpu import library
from fasttx_kernels.cpu.launch import MIN_PARALLEL_WORK, on_huge_pages
from fasttx_kernels.extension import NORMS, Norm

native = library.native and library.native.SmallCalls(library.EXCHANGE_API, (Tensor, torch.nn.Parameter))


def all_within(matrix: Tensor, low: int, high: int) -> bool:
    """Whether `matrix` is known to hold integers or flags in [low, high]."""
    return native is not None and native.all_within(matrix, low, high)


def _large_output(like: Tensor) -> Tensor:
    return on_huge_pages(torch.empty_like(like))


def dense_norm(x: Tensor, residual: Tensor | None, norm: Norm, keep_total: bool) -> tuple[Tensor, Tensor | None] | None:
    """norm(x + residual) and the sum, in inference on contiguous tensors of one dtype. None for any other call."""
    (kind, weight, bias, eps, offset), is_large = norm, x.numel() >= MIN_PARALLEL_WORK
    if library.why_unavailable() or not (isinstance(eps, float) and isinstance(keep_total, bool)):
        return None
    isa, threads = library.target(is_large)
    allocate, trains = _large_output if is_large else torch.empty_like, torch.is_grad_enabled()
    return native.add_norm(
        isa, threads, x, residual, NORMS[kind], weight, bias, eps, offset, keep_total, trains, allocate
    )
