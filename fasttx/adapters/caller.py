"""How a task model tells its base model what it will read, through stock code that passes no such argument."""

import threading
from collections.abc import Callable

from torch import nn

from fasttx.runtime.interrupts import call_with_cleanup
from fasttx.runtime.plan import Needs


class _Current(threading.local):
    """Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.base: nn.Module | None = None
        self.needs: Needs | None = None


_current = _Current()


def call_with_needs[T](base: nn.Module, needs: Needs, function: Callable[[], T]) -> T:
    """Return `function()`, during which this thread's calls of `base` compute only what `needs` lists."""
    outer_base, outer_needs = _current.base, _current.needs

    def call_function() -> T:
        _current.base, _current.needs = base, needs
        return function()

    def restore_needs() -> None:
        _current.base, _current.needs = outer_base, outer_needs

    return call_with_cleanup(call_function, restore_needs)


def needs_of(base: nn.Module) -> Needs | None:
    """None outside `call_with_needs`. A model that has been put inside the base model computes everything."""
    return _current.needs if _current.base is base or _current.needs is None else Needs()
