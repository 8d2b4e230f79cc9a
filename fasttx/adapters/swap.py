"""Changes what a module does by changing its class, and nothing else about it.

The new class has the old one's name and module, so transformers' registries, which are keyed on
those, treat the two alike.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fasttx import pickling
from fasttx.runtime.provenance import is_shadowed
from fasttx.runtime.unsupported import Unsupported, refuse_scripting
from fasttx.torch_internals import assume_constant_result

_ENTRY_POINTS = ("forward", "encode")


def _entry_point(stock: type, mixin: type, name: str) -> Callable[..., Any]:
    """The mixin's method under the stock signature. It has no `__wrapped__`, since the stock one may be patched."""

    def entry(self: nn.Module, *args: object, **kwargs: object) -> Any:
        # A wrapper on the instance may still hold this method after `restore`.
        return getattr(mixin if isinstance(self, mixin) else stock, name)(self, *args, **kwargs)

    del functools.update_wrapper(entry, getattr(stock, name), updated=()).__wrapped__
    entry.__signature__ = inspect.signature(getattr(stock, name))  # type: ignore[attr-defined]
    return entry


def accelerated_class(stock: Any, mixin: type) -> type:
    """The methods of `mixin` go before the stock ones, under the stock signatures."""
    return _accelerated_class(stock, mixin, stock.forward)


@functools.cache
def _accelerated_class(stock: Any, mixin: Any, signed_like: object) -> type:
    namespace: dict[str, object] = {"__prepare_scriptable__": refuse_scripting}
    for name in _ENTRY_POINTS:
        if getattr(mixin, name, None) is not getattr(nn.Module, name, None):
            namespace[name] = _entry_point(stock, mixin, name)
    return derived_class(stock, (mixin, stock), lambda: pickling.kind_of(mixin), namespace)


def derived_class(stock: Any, bases: tuple[type, ...], kind: Callable[[], str], namespace: dict[str, object]) -> type:
    """A class that passes for `stock`. `kind` gives the key by which a pickle makes it again."""

    def __reduce_ex__(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        if type(self) is not cls:
            return object.__reduce_ex__(self, protocol)  # type: ignore[return-value]
        return pickling.rebuild, (kind(), stock), self.__getstate__()

    disguise = {
        "__module__": stock.__module__,
        "__qualname__": stock.__qualname__,
        "__doc__": stock.__doc__,
        "__init__": stock.__init__,
        "__reduce_ex__": __reduce_ex__,
        "fasttx_stock": stock,
    }
    cls = type(stock)(stock.__name__, bases, disguise | namespace)
    return cls


def _blank(stock: type, mixin: type) -> Any:
    """Pickles of release 0.1.0 call this, with the mixins under the names that they had there."""
    return object.__new__(accelerated_class(stock, mixin))


def stock_class(module: nn.Module) -> type:
    return getattr(type(module), "fasttx_stock", type(module))


def is_swapped(module: nn.Module) -> bool:
    return hasattr(type(module), "fasttx_stock")


def can_swap(module: nn.Module) -> bool:
    """A parametrized module keeps its class, which `remove_parametrizations` takes apart."""
    return not is_swapped(module) and not parametrize.is_parametrized(module)


def swap(module: nn.Module, mixin: type) -> None:
    if can_swap(module):
        module.__class__ = accelerated_class(module.__class__, mixin)


def swap_back(module: nn.Module) -> None:
    """A class that another library has since derived from ours stays. Without state, it runs stock code."""
    if "fasttx_stock" in vars(type(module)):
        if "forward" in vars(module) and not is_shadowed(module, "forward"):
            del module.forward
        module.__class__ = stock_class(module)


def wrapped_functions(fn: object) -> list[object]:
    """`fn`, and then what a partial, a bound method or a decorator calls, as far as that can be seen."""
    chain = [fn]
    while len(chain) < 32 and (names := [x for x in ("func", "__func__", "__wrapped__") if hasattr(chain[-1], x)]):
        chain.append(getattr(chain[-1], names[0]))
    return chain


@assume_constant_result
def parameter_names(cls: Any) -> tuple[str, ...]:
    """Those of the stock `forward` that may be given by position."""
    parameters = list(inspect.signature(cls.fasttx_stock.forward).parameters.values())[1:]
    return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def named_arguments(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    arguments = {**dict(zip(names, args, strict=False)), **kwargs}
    if len(arguments) != len(args) + len(kwargs):
        raise Unsupported("a call's arguments did not fit its signature")
    return arguments
