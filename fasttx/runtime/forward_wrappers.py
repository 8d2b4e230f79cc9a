"""Recognises the wrappers that training libraries leave on a model's `forward`.

`Accelerator.prepare`, and so a Trainer in mixed precision, runs `forward` under autocast and casts its outputs to
fp32. TRL's trainers add an argument, without which their wrapper only delegates. Neither wrapper reads a position.
"""

import contextlib
import copy
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import nn

from fasttx.runtime import provenance

_OPERATIONS = "accelerate.utils.operations"
_CONVERT_OUTPUTS = f"{_OPERATIONS}.convert_outputs_to_fp32.<locals>.forward"
_AUTOCAST = "torch.amp.autocast_mode.autocast_decorator.<locals>.decorate_autocast"
_TRL_HEAD = "trl.trainer.utils.add_fused_lm_head.<locals>._fused_forward"
_MAX_WRAPPER_COUNT = 256  # each Trainer adds its own; a cycle of wrappers must not hang


def _get_origin(function: object) -> str:
    return provenance.origin(function) if type(function) is FunctionType else ""


def _get_nonlocals(function: FunctionType) -> dict[str, Any]:
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _is_stock_converter(converter: object, namespace: dict[str, Any]) -> bool:
    functions = {name: namespace.get(name) for name in ("convert_to_fp32", "recursively_apply")}
    functions["ConvertOutputsToFp32.__call__"] = type(converter).__call__
    return all(_get_origin(function) == f"{_OPERATIONS}.{name}" for name, function in functions.items())


def find_forward_autocasts(module: nn.Module) -> list[torch.autocast] | None:
    """Return the autocast contexts that `module.forward` enters before its class's `forward`, outermost first.

    Return None if the instance's `forward` has an unknown wrapper, or never reaches that of the class.
    """
    forward: Any = vars(module).get("forward", type(module).forward)
    autocasts: list[torch.autocast] = []
    for _ in range(_MAX_WRAPPER_COUNT):
        if inspect.ismethod(forward) and forward.__self__ is module:
            forward = forward.__func__
        if forward is type(module).forward:
            return autocasts
        if (origin := _get_origin(forward)) not in (_CONVERT_OUTPUTS, _AUTOCAST, _TRL_HEAD):
            break
        variables = _get_nonlocals(forward)
        if origin == _CONVERT_OUTPUTS and _is_stock_converter(variables.get("model_forward"), forward.__globals__):
            forward = variables["model_forward"].model_forward
        elif origin == _AUTOCAST and type(variables.get("autocast_instance")) is torch.autocast:
            autocasts.append(variables["autocast_instance"])
            forward = variables.get("func")
        elif origin == _TRL_HEAD and (forward.__kwdefaults__ or {}).get("fused_lm_head") is False:
            forward = variables.get("original_forward")
        else:
            break
    return None


class ForwardAutocast:
    """A context with the autocast state of `module.forward`, for code that runs in place of that method.

    It can be entered repeatedly, but not recursively. It has no effect if `forward` has an unknown wrapper.
    """

    def __init__(self, module: nn.Module) -> None:
        # Copies, because an autocast object stores the state that it restores, and `forward` enters the originals.
        self._autocasts = list(map(copy.copy, find_forward_autocasts(module) or ()))
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            for autocast in self._autocasts:
                stack.enter_context(autocast)
            self._exit_stack = stack.pop_all()

    def __exit__(self, *exception: object) -> None:
        self._exit_stack.close()

    def exclude_callback[**P, R](self, callback: Callable[P, R] | None) -> Callable[P, R] | None:
        """Return a function, for use inside this context, that calls `callback` in the caller's autocast state."""
        if callback is None or not self._autocasts:
            return callback

        def call_outside(*args: P.args, **kwargs: P.kwargs) -> R:
            self.__exit__()
            result = callback(*args, **kwargs)
            self.__enter__()
            return result

        return call_outside
