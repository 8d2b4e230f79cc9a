"""The CUDA C++ extension, where it was built and can run. csrc/cuda/api.h says what each argument is."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx_kernels import availability, switches

DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
NORMS = {"none": 0, "layer": 1, "rms": 2}
ACTIVATIONS = {"identity": 0, "gelu": 1, "gelu_tanh": 2, "silu": 3, "relu": 4}
EPILOGUES = {"residual": 0, "logits": 1, "activation": 2, "gated": 3, "qkv": 4}
SMALL_NORM = 2**21  # elements; past this the launch no longer decides, and Triton's tiles take over

Norm = tuple[str, Tensor | None, Tensor | None, float, float]  # kind, weight, bias, eps, the weight's offset


@functools.cache
def library() -> Any:
    """The compiled module. Call this only if there is no `obstacle`."""
    return importlib.import_module("fasttx_kernels._C")


@functools.cache
def obstacle() -> str | None:
    """Why the extension cannot be used here."""
    try:
        module = library()
    except ImportError as error:
        return f"it was not built or does not load ({error})"
    if torch.cuda.is_available():
        try:
            probe = torch.zeros(8, device="cuda")
            module.add_norm(_target(probe), probe.data_ptr(), 0, probe.data_ptr(), 0, 1, 8, (NORMS["rms"], 0, 0, 1.0))
        except RuntimeError as error:
            return f"this GPU or driver cannot run it ({error})"
    return None


def runs_on(x: Tensor) -> bool:
    return x.is_cuda and x.get_device() == torch.cuda.current_device()


@functools.cache
def _stream_reader(device_index: int) -> Callable[[int], int]:
    """Gives the handle of a device's current stream. Triton's way builds no `Stream`, and is the quicker."""
    if availability.get_unavailable_reason(device_index):
        return lambda device: torch.cuda.current_stream(device).cuda_stream
    from triton.runtime import driver

    return driver.active.get_current_stream


def _target(x: Tensor) -> tuple[int, int, int]:
    device = x.get_device()
    return DTYPES[x.dtype], device, _stream_reader(device)(device) if device >= 0 else 0


def serves(x: Tensor) -> bool:
    return switches.is_enabled("cuda", x) and x.dtype in DTYPES and runs_on(x) and obstacle() is None


def address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def fits(x: Tensor | None, like: Tensor) -> bool:
    """Whether the kernels can read `x` as it lies, beside `like`."""
    if x is None:
        return True
    plain = type(x) is Tensor or type(x) is torch.nn.Parameter
    return (
        plain
        and x.dtype is like.dtype
        and x.get_device() == like.get_device()
        and x.is_contiguous()
        and not x.data_ptr() % 16
    )


def _norm_fields(norm: Norm) -> tuple[int, int, int, float]:
    kind, weight, bias, eps, offset = norm
    if offset:
        raise ValueError(f"the CUDA C++ norms add no offset to their weight; got {offset}")
    return NORMS[kind], address(weight), address(bias), eps


def norm(x: Tensor, residual: Tensor | None, norm: Norm, keep_total: bool) -> tuple[Tensor, Tensor | None] | None:
    """norm(x + residual) and the sum, or None if this call is not one for the extension."""
    (kind, weight, bias, _, offset), module, width, size = norm, library(), x.shape[-1], x.numel()
    if kind == "none" or offset or not 0 < size <= SMALL_NORM or width % 8 or width > module.WIDEST_NORM:
        return None
    if not (fits(x, x) and fits(residual, x) and fits(weight, x) and fits(bias, x)):
        return None
    if (weight is not None and weight.shape != (width,)) or (bias is not None and bias.shape != (width,)):
        return None
    y, total = torch.empty_like(x), torch.empty_like(x) if keep_total else None
    pointers = (x.data_ptr(), address(residual), y.data_ptr(), address(total))
    switches.used_paths.add("cuda")
    module.add_norm(_target(x), *pointers, size // width, width, _norm_fields(norm))
    return y, total


class Cache(NamedTuple):
    keys: Tensor  # [batch, capacity, kv_heads, dim]
    values: Tensor
    lengths: Tensor  # int32 [batch]
    heads: int

    def fields(self) -> tuple[int, ...]:
        _, capacity, kv_heads, dim = self.keys.shape
        return (*map(address, self[:3]), capacity, self.heads, kv_heads, dim)


def project(
    x: Tensor,
    out: Tensor,
    parts: Sequence[tuple[Tensor, Tensor | None]],
    epilogue: str,
    *,
    norm: Norm = ("none", None, None, 0.0, 0.0),
    activation: str = "identity",
    cache: Cache | None = None,
    rotary: tuple[Tensor | None, float] = (None, 1.0),
) -> None:
    weights = [(weight.data_ptr(), address(bias), weight.shape[0]) for weight, bias in parts] + [(0, 0, 0)] * (
        3 - len(parts)
    )
    operands = (x.data_ptr(), out.data_ptr(), *x.shape, _norm_fields(norm), weights)
    after = (
        EPILOGUES[epilogue],
        ACTIVATIONS[activation],
        cache.fields() if cache else (0,) * 7,
        address(rotary[0]),
        rotary[1],
    )
    switches.used_paths.add("cuda")
    library().project(_target(parts[0][0]), *operands, *after)


def attend(q: Tensor, out: Tensor, cache: Cache, scale: float, partials: Tensor, tickets: Tensor) -> None:
    """`partials` is fp32 [batch, heads, splits, dim + 2], and `tickets` int32 zeros [batch, heads]."""
    pointers = map(address, (q, out, partials, tickets))
    library().attend(_target(q), *pointers, q.shape[0], partials.shape[2], scale, cache.fields())
