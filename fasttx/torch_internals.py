"""Every private name of torch that fasttx uses. Checked against torch 2.11 and 2.16."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction, FunctionCtx
from torch.nn.attention import SDPBackend
from torch.nn.modules import module as _module
from torch.nn.modules import transformer as _transformer
from torch.utils._device import DeviceContext
from torch.utils._pytree import register_pytree_node
from torch.utils._pytree import tree_map_only as tree_map_only

# Modes of the calling thread.
is_jit_tracing = torch._C._is_tracing
is_func_transform_active = torch._C._are_functorch_transforms_active
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
backward_keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
current_cuda_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)  # absent from CPU builds


def assume_constant_result[F: Callable[..., Any]](fn: F) -> F:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo.

    That import takes as long as torch's own, and fails if a directory named `triton` stands in for the package.
    """
    vars(fn)["_dynamo_marked_constant"] = True
    return fn


# Unlike torch's public context managers, these guards are written in C++ and restore the state in their destructor too.
# So no interrupt can leave it changed, provided that only a `with` statement refers to the guard.
def disable_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """Return a guard like `torch.inference_mode(False)`. It also restores the grad mode that it found."""
    return torch.inference_mode(False) if torch.compiler.is_compiling() else torch._C._InferenceMode(False)


def disable_autocast(device_type: str) -> contextlib.AbstractContextManager[Any]:
    """Return a guard like `torch.autocast(device_type, enabled=False)`."""
    return torch.autocast(device_type, enabled=False) if torch.compiler.is_compiling() else torch._C._DisableAutocast()


_TRACING_MODES = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def has_tracing_mode() -> bool:
    """Whether `make_fx` or a FakeTensorMode is at work, to which a kernel on raw pointers would be invisible."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACING_MODES)):
        return True
    return torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)


def count_observing_modes() -> int:
    """The number of function and dispatch modes that are shown this thread's ops. A default device reads no op."""
    count = 0 if torch.compiler.is_compiling() else torch._C._len_torch_dispatch_stack()
    if torch._C._is_torch_function_mode_enabled():
        for mode in torch.overrides._get_current_function_mode_stack():
            count += type(mode) is not DeviceContext
    return count


class Checkpoints(NamedTuple):
    """The checkpoints around a call. Each is an object that both of its passes share, such as a Function's `ctx`."""

    forwards: Collection[object]  # those that are in their first pass, inside `recomputed`
    recomputed: object | None = None  # the innermost one that is in its second pass
    recomputation_id: object = None  # differs between two recomputations of one checkpoint
    has_hidden_context: bool = False  # in the forward of a Function that takes no `ctx`, as with `setup_context`


_BACKWARD_METHODS = [name for name in ("apply", "apply_boxed") if hasattr(BackwardCFunction, name)]
_COMPOSABLE = "torch.distributed._composable"
_top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_get_graph_task_id = torch._C._current_graph_task_id
_is_forward_ad_enabled = torch._C._is_fwd_grad_enabled  # it is disabled in the forward of a Function


def _get_composable_generator(module: nn.Module) -> Any:
    """A composable checkpoint has no stack frame: the module's hooks keep its generator."""
    definitions: Any = sys.modules.get(f"{_COMPOSABLE}.checkpoint_activation")
    if definitions is None or "checkpoint" not in (sys.modules[f"{_COMPOSABLE}.contract"]._get_registry(module) or ()):
        return None
    return getattr(definitions.checkpoint.state(module), "_ac_generator", None)


def _walk_checkpoints() -> Iterator[tuple[object, object]]:
    """From the innermost out, each checkpoint with the id of its recomputation, or with None in its first pass."""
    frame = sys._getframe().f_back
    while frame is not None:
        module_name, code, generator = frame.f_globals.get("__name__"), frame.f_code, None
        if module_name == "torch.autograd.function" and code.co_name in _BACKWARD_METHODS:
            if isinstance(context := frame.f_locals.get("self"), FunctionCtx):
                yield context, _get_graph_task_id()
        elif module_name == "torch.nn.modules.module":
            generator = _get_composable_generator(frame.f_locals["self"]) if code.co_name == "inner" else None
        elif code.co_varnames[:1] == ("ctx",):
            if isinstance(context := frame.f_locals.get("ctx"), FunctionCtx):
                yield context, None
        elif module_name == "torch.utils.checkpoint":
            if code.co_name == "unpack_hook" and "gid" in frame.f_locals:
                yield frame.f_locals["frame"], frame.f_locals["gid"]
            generator = frame.f_locals.get("gen")
        if generator is not None and generator.gi_frame and (shared := generator.gi_frame.f_locals.get("new_frame")):
            yield shared, None
        frame = frame.f_back


def find_checkpoints() -> Checkpoints | None:
    """Return None outside every checkpoint and autograd Function, and in inference mode, which saves no tensors."""
    if _is_forward_ad_enabled():
        if _get_graph_task_id() == -1 and _top_saved_tensors_hooks(True) is None:
            return None
    elif torch.is_inference_mode_enabled():
        return None
    forwards: dict[int, object] = {}
    for checkpoint, recomputation_id in _walk_checkpoints():
        if recomputation_id is not None:
            forwards.pop(id(checkpoint), None)  # a Function's backward takes `ctx` too
            return Checkpoints(forwards.values(), checkpoint, recomputation_id)
        forwards[id(checkpoint)] = checkpoint
    is_hidden = not _is_forward_ad_enabled() and not any(isinstance(x, FunctionCtx) for x in forwards.values())
    return Checkpoints(forwards.values(), has_hidden_context=is_hidden) if forwards or is_hidden else None


def wrap_recomputation(checkpoint: object, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Make each later recomputation of `checkpoint` call `wrapper(recompute)`."""

    def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: wrapper(functools.partial(function, *args))

    def bind_weakly(name: str) -> Callable[..., Any]:
        """A bound method would put the autograd graph in a reference cycle."""
        method = weakref.WeakMethod(getattr(checkpoint, name))
        return lambda *args: method()(*args)  # type: ignore[misc]

    attributes = vars(checkpoint)
    for name in _BACKWARD_METHODS if isinstance(checkpoint, FunctionCtx) else ["recompute_fn"]:
        attributes[name] = wrap(attributes.get(name) or bind_weakly(name))


def register_empty_pytree_node(cls: type) -> None:
    """Make `tree_map` and `tree_flatten` find no leaves in an instance of `cls`, and rebuild it as `cls()`."""
    register_pytree_node(cls, lambda _: ([], None), lambda leaves, context: cls())


def is_marked_for_compiler(fn: object) -> bool:
    """Whether `torch.compile`, `torch.compiler.disable` or a decorator of TorchScript has made or marked `fn`."""
    return any(name.startswith(("_torchdynamo", "_dynamo", "_torchscript")) for name in vars(fn))


def scripted_source(fn: object) -> object:
    """The function that `torch.jit.script` compiled into `fn`, or else `fn`."""
    return getattr(fn, "_torchdynamo_inline", fn) if isinstance(fn, torch.jit.ScriptFunction) else fn


def attention_is_unfused(*args: Any, enable_gqa: bool) -> bool:
    """Whether torch's attention takes its math back end for these arguments."""
    return torch._fused_sdp_choice(*args, enable_gqa=enable_gqa) == SDPBackend.MATH.value


def is_lazy(x: torch.Tensor) -> bool:
    """Whether torch has yet to negate the values in memory, or holds none since all are zero."""
    return x.is_neg() or x._is_zerotensor()


def is_dual_level_open() -> bool:
    """Whether tensors may carry the tangents of forward-mode AD. A level is open for all threads."""
    return forward_ad._current_level >= 0


def assert_async(condition: torch.Tensor, message: str) -> None:
    """A RuntimeError on a CPU, and a device-side assertion on CUDA. Other devices go unchecked."""
    if condition.is_cpu or condition.is_cuda:
        torch._assert_async(condition, message)


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def cuda_autocast_covers(op: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "AutocastCUDA")


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made `module`. Its copies share every plain attribute with the original."""
    return "_is_replica" in vars(module)


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP manages the parameters of `module`. It frees and refills their memory around each call."""
    return "_is_fsdp_managed_module" in vars(module)


def is_compiled(module: nn.Module) -> bool:
    """Whether `module.compile()` has been called."""
    return module._compiled_call_impl is not None


# What runs between `module(x)` and its `forward`, or when that reads an attribute.
CALL_METHODS = ("__call__", "_call_impl", "__getattr__")


def children(module: nn.Module) -> dict[str, Any]:
    """The table behind `named_children()`, at a fifth of the cost. An entry may be None."""
    return module._modules


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The module's own parameters and buffers. An entry may be None."""
    return module._parameters, module._buffers


def hook_tables(module: nn.Module) -> tuple[dict[int, Callable[..., Any]], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks


class NoticesMoves(nn.Module):
    """Calls `before_move` when `.to()`, `.half()` or their like replaces a tensor of the module, also from a parent."""

    def before_move(self) -> None:
        raise NotImplementedError

    def run_move(self, move: Callable[[], Any]) -> Any:
        """Return `move()`, which converts all tensors of the module. `share_memory` is such a move too."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], *args: object, **kwargs: object) -> Any:
        def convert(x: torch.Tensor) -> torch.Tensor:
            converted = fn(x)
            if converted is not x or torch.__future__.get_swap_module_params_on_conversion():
                self.before_move()
            return converted

        return self.run_move(functools.partial(super()._apply, convert, *args, **kwargs))


def has_joined_projection(attention: nn.MultiheadAttention) -> bool:
    """Whether q, k and v come from `in_proj_weight`, and not from three weights."""
    return attention._qkv_same_embed_dim


def is_causal_mask(mask: torch.Tensor, hint: bool | None) -> bool:
    """torch.nn's own test of an additive mask, which takes the caller's word where there is one."""
    return _transformer._detect_is_causal_mask(mask, hint, mask.shape[-1])


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def end_allocation_to_pool(device: int, pool: tuple[int, int]) -> bool:
    """If the allocator still serves a capture from `pool`, stop that and give up the capture's hold on the pool."""
    try:
        torch._C._cuda_endAllocateToPool(device, pool)
    except RuntimeError:  # "not currently recording"
        return False
    torch._C._cuda_releasePool(device, pool)
    return True


def hold_up_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy for this many clock cycles."""
    torch.cuda._sleep(cycles)


def mark_static_address(x: torch.Tensor) -> None:
    """Let a compiled CUDA graph write into `x` where it lies."""
    torch._dynamo.mark_static_address(x)


def flash_varlen(qkv: tuple[torch.Tensor, ...], cu_seqlens: torch.Tensor, longest: int, p: float) -> torch.Tensor:
    """torch's FlashAttention-2 on [tokens, heads, dim], with dropout `p`."""
    return torch.ops.aten._flash_attention_forward(*qkv, cu_seqlens, cu_seqlens, longest, longest, p, False, False)[0]


def efficient_varlen(qkv: tuple[torch.Tensor, ...], cu_seqlens: torch.Tensor, longest: int, p: float) -> torch.Tensor:
    """torch's memory-efficient attention on [tokens, heads, dim], with dropout `p`."""
    rest = (None, cu_seqlens, cu_seqlens, longest, longest, p, 0, torch.is_grad_enabled())
    return torch.ops.aten._efficient_attention_forward(*(x[None] for x in qkv), *rest)[0][0]
