"""Which fasttx class stands in for which torch class."""

import functools
from typing import Any

from torch import nn

from fasttx.ops.dispatch import ops_are_observed
from fasttx.ops.recomputation import repeat_choice
from fasttx.runtime.inspector import Inspector, patched_method
from fasttx.runtime.stack import Stack
from fasttx.runtime.state import HoldsReading, State, describe, set_state, state_of
from fasttx.runtime.unsupported import refuse_scripting

STAND_INS: dict[type, type] = {}


def stand_in[Class: type](cls: Class) -> Class:
    """Register `cls` for its torch base, whose constructor it keeps. The parts that this builds become ours too."""
    base: Any = next(base for base in cls.__mro__ if base.__module__.startswith("torch.nn.") and base is not nn.Module)
    STAND_INS[base] = cls

    @functools.wraps(base.__init__)
    def __init__(self: nn.Module, *args: object, **kwargs: object) -> None:
        super(cls, self).__init__(*args, **kwargs)  # type: ignore[arg-type]
        for module in self.modules():
            if type(module) in STAND_INS:
                module.__class__ = STAND_INS[type(module)]
            if isinstance(module, HoldsStack) and state_of(module) is None:
                set_state(module, State())

    cls.__init__ = __init__  # type: ignore[misc]
    cls.__prepare_scriptable__ = refuse_scripting  # type: ignore[attr-defined]
    return cls


def torch_class(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base in STAND_INS), None)


def runs_stock(module: nn.Module) -> bool:
    """Whether a stand-in must leave this call to torch: a trace or a mode gets torch's ops, and a patch must act."""
    return ops_are_observed() or repeat_choice(module, patched_method(module) is not None)


class HoldsStack(HoldsReading):
    """A stand-in that runs the block. Its `fasttx_read` raises Unsupported where torch's own code must run."""

    def fasttx_read(self, inspector: Inspector) -> Stack:
        raise NotImplementedError


def read_stack(module: HoldsStack, inspector: Inspector) -> Stack:
    inspector.origin(module, "it", entered=True)
    return module.fasttx_read(inspector)


def require_fused(module: nn.Module) -> None:
    """Raises Unsupported with the reason why a stand-in, as it is now, runs torch's code."""
    if isinstance(module, HoldsStack):
        describe(module, read_stack)
    else:
        Inspector().origin(module, "it", entered=True)
