"""What every launcher needs: the device's limits, strided views and the launch itself."""

import contextlib
import functools
import math
import threading
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from fasttx_kernels import interpreter

INTERPRETED: bool = knobs.runtime.interpret
if INTERPRETED:
    interpreter.repair()
COMPILED = tl.constexpr(not INTERPRETED)  # for kernels: the interpreter knows no inline assembly


class Hardware(NamedTuple):
    arch: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the most bytes that one block may ask for


# What CPU tensors run on: few multiprocessors, so that persistent kernels loop at test sizes.
SIMULATED = Hardware(arch=90, multiprocessors=2, shared_memory=232448)


@functools.cache
def _gpu(index: int) -> Hardware:
    gpu: Any = torch.cuda.get_device_properties(index)
    return Hardware(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def hardware(x: Tensor) -> Hardware:
    return _gpu(x.get_device()) if x.is_cuda else SIMULATED


Pointer: TypeAlias = Any  # a Tensor on the host, and a pointer to its data in a kernel


# Makes a NamedTuple from all of its fields, in half the time that its constructor takes.
new_tuple = tuple.__new__


class Matrix(NamedTuple):
    """A pointer with its two strides."""

    ptr: Pointer
    row: int
    col: int


def matrix(x: Tensor | None) -> Matrix | None:
    return None if x is None else new_tuple(Matrix, (x, *x.stride()))


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


# Triton binds a kernel's arguments anew in every launch, which costs more than the launch does. So only the
# first launch of each variant goes through Triton, and later ones start the compiled kernel directly.
# That takes knowing what Triton specialises on. With a release that is not tested, every launch is Triton's.
KNOWN_TRITON = (3, 6) <= tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)
MAX_VARIANTS = 512  # remembered for one kernel


class _Variants:
    """What Triton has compiled for one kernel."""

    def __init__(self, kernel: JITFunction) -> None:
        self.is_constexpr = [parameter.is_constexpr for parameter in kernel.params]
        self.is_variable = [not flag for flag in self.is_constexpr]
        self.compiled: dict[Hashable, CompiledKernel] = {}


_variants: dict[Hashable, _Variants] = {}  # by the kernel's Python function: a JITFunction takes a lock to hash


def _add_specialization(key: list[object], args: Iterable[Any]) -> None:
    """Append all that Triton's choice of a variant can depend on, for arguments that are not constexprs."""
    for x in args:
        if x is None:
            key.append(None)
        elif (kind := type(x)) is int:
            if -0x80000000 <= x <= 0x7FFFFFFF:
                key.append("one" if x == 1 else "int32" if x % 16 else "int32 by 16")
            else:
                key.append((x >= 2**63, x % 16 == 0))
        elif kind is not Tensor and isinstance(x, tuple):
            key += (kind, len(x))
            _add_specialization(key, x)
        elif kind is float or kind is bool:
            key.append(kind)
        elif isinstance(x, Tensor):
            key += (x.dtype, x.data_ptr() % 16 == 0)
        else:  # a tensor descriptor, of Triton or of Gluon
            key += (kind, x.base.dtype, tuple(x.block_shape), getattr(x, "layout", None))


def _is_observed(kernel: JITFunction) -> bool:
    """Whether a profiler, a sanitizer or a debugging mode has asked Triton to see or change launches."""
    runtime = knobs.runtime
    before, after = runtime.launch_enter_hook, runtime.launch_exit_hook  # a chain of hooks, one hook, or None
    return bool(
        getattr(before, "calls", before)
        or getattr(after, "calls", after)
        or kernel.pre_run_hooks
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )


def _start(compiled: CompiledKernel, grid: tuple[int, ...], device: int, args: tuple[object, ...]) -> None:
    x, y, z = (*grid, 1, 1)[:3]
    stream = driver.active.get_current_stream(device)
    compiled.run(x, y, z, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)  # no hooks


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def _bind_context(device: int) -> None:
    """A new thread, autograd's included, has no CUDA context until some call needs one.

    Triton binds one as it launches, but encodes TMA descriptors before that, which fails without one.
    `set_device` binds it even for the current device, unlike `torch.cuda.device`, and is legal in a capture.
    """
    torch.cuda.set_device(device)
    _thread.has_context = True


def resident_blocks(registers: int, warps: int, shared: int, gpu: Hardware) -> int:
    """How many blocks a multiprocessor's registers and shared memory hold, for a thread's `registers`.

    Each of its four quarters has 512 registers a lane, handed out in eights. The driver keeps 1 KiB for each block.
    """
    by_registers = 4 * (512 // (8 * cdiv(max(registers, 1), 8))) // warps
    return min(by_registers, (gpu.shared_memory + 1024) // (shared + 1024))


def _one_wave(grid: tuple[int, ...], compiled: CompiledKernel, gpu: Hardware) -> tuple[int, ...]:
    blocks = resident_blocks(compiled.n_regs, compiled.metadata.num_warps, compiled.metadata.shared, gpu)
    return min(grid[0], max(blocks * gpu.multiprocessors // math.prod(grid[1:]), 1)), *grid[1:]


def launch(
    kernel: JITFunction, grid: tuple[int, ...], on: Tensor, *args: object, persistent: bool = False, **options: int
) -> tuple[int, ...]:
    """Run `kernel` on the device of `on`, in that device's current stream. Gives the grid that ran.

    `args` has a value for every parameter. `options` are Triton's own, such as `num_warps`.
    A `persistent` kernel loops over its work along axis 0, which is cut to the programs that can run at once.
    """
    if 0 in grid:
        return grid
    compiled, device = None, -1
    if INTERPRETED:
        with interpreter.running():
            kernel[grid](*args, **options)
    else:
        device = driver.active.get_current_device()
        if on.is_cuda:
            if on.get_device() != device:
                with torch.cuda.device(on.device):
                    return launch(kernel, grid, on, *args, persistent=persistent, **options)
            if not _thread.has_context:
                _bind_context(device)
        compiled, grid = _launch_compiled(kernel, grid, device, args, options, hardware(on) if persistent else None)
    if (launches := _watcher.get()) is not None:
        launches.append((Launch(kernel, grid, options, compiled, device), args))
    return grid


def _launch_through_triton(
    kernel: JITFunction, grid: tuple[int, ...], args: tuple[object, ...], options: dict[str, int], fit: Hardware | None
) -> tuple[CompiledKernel, tuple[int, ...]]:
    compiled = kernel.run(*args, grid=grid, warmup=fit is not None, enable_fp_fusion=True, **options)
    if fit is not None:
        compiled.run  # noqa: B018 (this property loads the kernel, which tells its registers)
        grid = _one_wave(grid, compiled, fit)
        compiled[(*grid, 1, 1)[:3]](*args)
    return compiled, grid


def _launch_compiled(
    kernel: JITFunction,
    grid: tuple[int, ...],
    device: int,
    args: tuple[object, ...],
    options: dict[str, int],
    fit: Hardware | None,
) -> tuple[CompiledKernel | None, tuple[int, ...]]:
    """Gives the variant that ran, if it may be started directly, and the grid, cut to one wave on `fit`."""
    if not KNOWN_TRITON or _is_observed(kernel):
        return None, _launch_through_triton(kernel, grid, args, options, fit)[1]
    variants = _variants.get(kernel.fn) or _variants.setdefault(kernel.fn, _Variants(kernel))
    parts: list[object] = [device, *options.items(), *compress(args, variants.is_constexpr)]
    _add_specialization(parts, compress(args, variants.is_variable))
    key = tuple(parts)
    if (compiled := variants.compiled.get(key)) is not None:
        if fit is not None:
            grid = _one_wave(grid, compiled, fit)
        _start(compiled, grid, device, args)
        return compiled, grid
    compiled, grid = _launch_through_triton(kernel, grid, args, options, fit)
    if len(variants.compiled) >= MAX_VARIANTS:
        variants.compiled.clear()
    variants.compiled[key] = compiled
    return compiled, grid


class Launch(NamedTuple):
    """A launch that was made, but for its arguments."""

    kernel: JITFunction
    grid: tuple[int, ...]
    options: dict[str, int]
    compiled: CompiledKernel | None
    device: int

    def repeat(self, on: Tensor, *args: object) -> None:
        """The caller vouches that this thread made the launch on the current device, and that `args` fit it."""
        if self.compiled is None or _is_observed(self.kernel):
            launch(self.kernel, self.grid, on, *args, persistent=False, **self.options)
        else:
            _start(self.compiled, self.grid, self.device, args)


Launches: TypeAlias = list[tuple[Launch, tuple[Any, ...]]]
_watcher: ContextVar[Launches | None] = ContextVar("launches", default=None)


@contextlib.contextmanager
def watched() -> Iterator[Launches]:
    """Collects this thread's launches, each with its arguments."""
    launches: Launches = []
    token = _watcher.set(launches)
    try:
        yield launches
    finally:
        _watcher.reset(token)
