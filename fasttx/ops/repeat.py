"""Small attention calls are bound by the host, and most of that time goes to checks and the choice of tiles.

A call that comes again in the same form skips both, and repeats its launch on the new tensors.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.dispatch import HAS_TRITON, needs_grad, uses_kernels
from fasttx.torch_internals import current_cuda_device, is_any_autocast_enabled
from fasttx_kernels import switches
from fasttx_kernels.interface import Operands

if HAS_TRITON:
    from fasttx_kernels.attention.rules import View
    from fasttx_kernels.launch import Launch, Launches, new_tuple, watched

MAX_ELEMENTS, MAX_FORMS = 2**20, 256


type Tensors = tuple[Tensor, ...]  # q, k, v and the output
type Binder = Callable[[Tensors], tuple[object, ...]]  # gives a launch's arguments, and keeps no tensor alive


class _Plan(NamedTuple):
    launch: "Launch"
    bind: Binder
    shape: torch.Size
    stride: tuple[int, ...]


class _Thread(threading.local):
    """A thread's first launch gives it the CUDA context that TMA descriptors need, so threads share no plans."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, _Plan | None] = {}


_thread = _Thread()


def suits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if torch.compiler.is_compiling() or not uses_kernels(q, k, v) or q.numel() > MAX_ELEMENTS:
        return False
    current = not q.is_cuda or q.get_device() == current_cuda_device()
    return current and not (needs_grad(q, k, v) or is_any_autocast_enabled())


def _bind_triton(
    strides: list[tuple[int, ...]], after_views: tuple[object, ...], others: tuple[object, ...], tensors: Tensors
) -> tuple[object, ...]:
    views = [new_tuple(View, (x, *stride)) for x, stride in zip(tensors, strides, strict=True)]
    return new_tuple(Operands, (*views, *after_views)), *others


def _bind_gluon(
    kind: type, fields: list[dict[str, Any]], steps: object, strides: tuple[int, ...], others: Any, tensors: Tensors
) -> tuple[object, ...]:
    """The descriptors skip their constructor, whose checks this form has passed."""
    descriptors: list[object] = [object.__new__(kind) for _ in fields]
    for descriptor, known, x in zip(descriptors, fields, tensors[:3], strict=True):
        vars(descriptor).update(known, base=x)
    return *descriptors, steps, new_tuple(View, (tensors[3], *strides)), *others


def _plan(launches: "Launches", tensors: Tensors) -> _Plan | None:
    """For a call that was one launch of a forward kernel on `tensors`, and on no copies of them."""
    if len(launches) != 1:
        return None
    launch, args = launches[0]
    if isinstance(args[0], Operands):
        views = args[0][:4]
        given = [view.ptr for view in views]
        bind = functools.partial(_bind_triton, [view[1:] for view in views], args[0][4:], args[1:])
    else:
        descriptors, steps, out = args[:3], args[3], args[4]
        given = [*(descriptor.base for descriptor in descriptors), out.ptr]
        fields = [vars(descriptor) | {"base": None} for descriptor in descriptors]
        bind = functools.partial(_bind_gluon, type(args[0]), fields, steps, out[1:], args[5:])
    if any(x.data_ptr() != y.data_ptr() for x, y in zip(given, tensors, strict=True)):
        return None
    return _Plan(launch, bind, tensors[3].shape, tensors[3].stride())


def _call_and_watch(fn: Callable[..., Tensor], *args: object) -> "tuple[Tensor, Launches]":
    with watched() as launches:
        return fn(*args), launches


def repeated(fn: Callable[..., Tensor], inputs: tuple[Tensor, ...], options: tuple[Hashable, ...]) -> Tensor:
    """`fn(*inputs, *options)`. The form holds all that its checks, and Triton's specialisation, look at."""
    plans, layouts = _thread.plans, [(x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for x in inputs]
    form: tuple[object, ...] = (options, switches.get_enabled_paths(inputs[0].get_device()), *layouts)
    if (plan := plans.get(form)) is not None:
        out = inputs[0].new_empty_strided(plan.shape, plan.stride)
        plan.launch.repeat(out, *plan.bind((*inputs, out)))
        return out
    # In a copy of the context, so that an interrupt cannot leave a watcher that keeps every later launch's tensors.
    out, launches = contextvars.copy_context().run(_call_and_watch, fn, *inputs, *options)
    if len(plans) >= MAX_FORMS:
        plans.clear()
    plans[form] = _plan(launches, (*inputs, out))
    return out
