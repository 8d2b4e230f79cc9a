"""Whether a tensor goes to the kernels, and what the caller's modes ask for."""

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from fasttx.ops.recomputation import has_observing_mode
from fasttx.torch_internals import (
    assume_constant_result,
    has_tracing_mode,
    is_dual_level_open,
    is_func_transform_active,
    is_jit_tracing,
    is_lazy,
)
from fasttx_kernels import switches
from fasttx_kernels.availability import HAS_TRITON, get_unavailable_reason

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

triton_on_cpu = False  # whether CPU tensors go to the Triton kernels, in its interpreter
if HAS_TRITON:
    from fasttx_kernels.launch import INTERPRETED

    triton_on_cpu = INTERPRETED


@assume_constant_result
def _gpu_is_supported(device_index: int) -> bool:
    return get_unavailable_reason(device_index) is None


def has_kernels(x: Tensor) -> bool:
    """Whether the Triton kernels run on the device of `x`."""
    return _gpu_is_supported(x.get_device()) if x.is_cuda else triton_on_cpu and x.is_cpu


def is_for_cpu_kernels(x: Tensor) -> bool:
    return x.is_cpu and not triton_on_cpu


def is_plain(x: Tensor) -> bool:
    """False for tensor subclasses and nested, sparse or lazy tensors, whose memory is not what it seems."""
    kind = type(x)
    plain_type = kind is Tensor or kind is Parameter or (is_compiling() and kind.__name__ in ("FakeTensor", "Buffer"))
    return plain_type and not x.is_nested and x.layout == torch.strided and (is_compiling() or not is_lazy(x))


@assume_constant_result
def _is_exporting() -> bool:
    """Hidden from Dynamo, which in torch 2.11 takes `is_exporting()` to be true under torch.compile too."""
    return torch.compiler.is_exporting()


def is_traced() -> bool:
    """Whether torch.jit.trace, an export, `make_fx`, a torch.func transform or forward-mode AD is at work.

    They must see plain aten ops, and no branch on a tensor's values or on a size that may change.
    """
    return is_dual_level_open() or (
        _is_exporting() if is_compiling() else is_jit_tracing() or is_func_transform_active() or has_tracing_mode()
    )


def ops_are_observed() -> bool:
    """Whether a tracer or a torch mode is shown each op. A mode may change them, so a model must run stock's."""
    return is_traced() or has_observing_mode()


def is_eager() -> bool:
    """Whether ops run as they are called, so that Python may branch on sizes and keep tensors for later."""
    return not (is_compiling() or is_traced())


def triton_reads(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the Triton kernels can read these tensors. They compute in fp32, so none may be float64."""
    if not has_kernels(x) or x.dtype not in KERNEL_DTYPES or not is_plain(x):
        return False
    for other in others:  # noqa: SIM110 (a generator would double the cost)
        if other is not None and (other.dtype is torch.float64 or not is_plain(other)):
            return False
    return True


def uses_kernels(x: Tensor, *others: Tensor | None) -> bool:
    """Whether this call goes to the Triton kernels. `choose_backend` knows of the C++ ones too."""
    return triton_reads(x, *others) and not is_traced()


@assume_constant_result
def _is_path_enabled(name: str, device_index: int) -> bool:
    return name in switches.get_enabled_paths(device_index)


def path_is_on(name: str, x: Tensor) -> bool:
    """`switches.is_enabled` for code that torch.compile traces."""
    return _is_path_enabled(name, x.get_device() if x.is_cuda else -1)


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype to which autocast would bring `x` for a matmul."""
    kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in KERNEL_DTYPES:
        return torch.get_autocast_dtype(kind)
    return None


def autocast(x: Tensor) -> Tensor:
    dtype = autocast_dtype(x)
    return x if dtype is None else x.to(dtype)
