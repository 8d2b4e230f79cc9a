"""Gives a hand-written module a class whose methods are the routed copies of its own."""

import abc
import functools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from fasttx import pickling
from fasttx.adapters import routing
from fasttx.adapters.class_reads import find_class_dependencies
from fasttx.adapters.routing import Route
from fasttx.adapters.swap import can_swap, derived_class, stock_class, swap_back

Method = tuple[type, str]  # the class that defines it, and its name


def own_methods(cls: type) -> Iterator[tuple[Method, object]]:
    """Each definition in the user's classes among `cls` and its bases, with its function."""
    for base in cls.__mro__:
        for name, x in vars(base).items() if routing.is_own(base.__module__) else ():
            if type(x) in (FunctionType, staticmethod, classmethod) and not name.endswith("__"):
                yield (base, name), getattr(x, "__func__", x)


def routes_of(module: nn.Module) -> dict[Method, Route]:
    return getattr(type(module), "fasttx_routes", {})


def _find_routable_methods(cls: type) -> dict[Method, object]:
    return {
        (base, name): fn
        for (base, name), fn in own_methods(cls)
        if type(vars(base)[name]) is not classmethod and routing.sites_of(fn)
    }


def _describe_class_dependency(function_name: str) -> str:
    return f"{function_name} depends on the module's exact class, and fusing needs a subclass"


def _get_class_fallback_reason(cls: Any) -> str | None:
    """Return why no subclass can replace `cls`, whatever the instance, or None."""
    is_usual = all(getattr(cls, name) is getattr(object, name) for name in ("__new__", "__reduce__", "__reduce_ex__"))
    if not is_usual or type(cls) not in (type, abc.ABCMeta):
        return "its class has a metaclass, __new__ or __reduce__"
    for (_, name), fn in _find_routable_methods(cls).items():
        if attributes := [attribute for attribute in vars(fn) if not attribute.startswith("__")]:
            return f"its method {name} has the function attribute {attributes[0]}, which an override would hide"
    function_name = find_class_dependencies(cls).own_class
    return None if function_name is None else _describe_class_dependency(function_name)


def find_fallback_reasons(root: nn.Module) -> dict[int, str]:
    """Return, by `id`, why a module of `root` that has routable calls must keep its class."""
    classes = {id(module): stock_class(module) for module in root.modules()}
    class_reasons = {cls: _get_class_fallback_reason(cls) for cls in {*classes.values()} if _find_routable_methods(cls)}
    dependents: dict[int, str] = {}
    for module in root.modules() if class_reasons else ():
        own_class, submodule_classes, compared_classes = find_class_dependencies(classes[id(module)], module)
        if own_class is not None:
            dependents[id(module)] = own_class
        if submodule_classes is not None:
            dependents |= dict.fromkeys(map(id, module.modules()), submodule_classes)
        if compared_classes:
            dependents |= {key: compared_classes[cls] for key, cls in classes.items() if cls in compared_classes}
    reasons = {key: _describe_class_dependency(function_name) for key, function_name in dependents.items()}
    return reasons | {key: reason for key, cls in classes.items() if (reason := class_reasons.get(cls)) is not None}


def _entry(before: type, base: type, name: str, route: Route) -> Any:
    def entry(self: nn.Module, /, *args: object, **kwargs: object) -> object:
        fn = route.read()
        if not isinstance(self, before):  # a wrapper on the instance may still hold this method after `restore`
            return fn(self, *args, **kwargs)
        if (copy := route.replacement(fn)) is None:
            return getattr(super(before, self), name)(*args, **kwargs)
        return copy(self, *args, **kwargs)

    is_static = type(vars(base)[name]) is staticmethod
    method = routing.caller(route) if is_static else routing.disguised(entry, route.read())
    vars(method).update(vars(route.read()) | vars(method))  # the markers of decorators, such as `__signature__`
    return staticmethod(method) if is_static else method


def _class_before(base: type, routes: dict[Method, Route]) -> type:
    """The entries for the methods of `base`. It also hides our classes from a registry in `__init_subclass__`."""
    before = type(base.__name__, (), {"__module__": base.__module__, "__init_subclass__": lambda cls, **_: None})
    for (owner, name), route in routes.items():
        if owner is base:
            setattr(before, name, _entry(before, base, name, route))
    return before


def _prepare_scriptable(module: nn.Module) -> nn.Module:
    """TorchScript compiles the source of the user's class, so the module goes back to that."""
    swap_back(module)
    own = getattr(stock_class(module), "__prepare_scriptable__", None)
    return module if own is None else own(module)


def _method_route(base: type, name: str) -> Route:
    return Route(lambda: getattr(base, name))


@functools.cache
def _routed_class(stock: type, methods: tuple[Method, ...]) -> type:
    """A class of entries lies just before each class with a routed method, so that `super()` meets it too."""
    routes = {method: _method_route(*method) for method in methods}
    parents = [
        type(base)(base.__name__, (_class_before(base, routes), base), {"__module__": base.__module__})
        for base in dict.fromkeys(base for base, _ in methods if base is not stock)
    ]
    namespace = {"fasttx_routes": routes, "__prepare_scriptable__": _prepare_scriptable}
    return derived_class(stock, (_class_before(stock, routes), stock, *parents), lambda: pickling.OWN_MODULE, namespace)


def routed_class(stock: type) -> type:
    """`stock` itself if it makes no call to route, or if no subclass can replace it."""
    methods = tuple(_find_routable_methods(stock))
    return _routed_class(stock, methods) if methods and _get_class_fallback_reason(stock) is None else stock


def route_calls(root: nn.Module) -> None:
    """In every module that has not been given a fused class, unless its code or the model's could tell."""
    class_for, fallback_reasons = functools.cache(routed_class), find_fallback_reasons(root)
    for module in root.modules():
        if routes_of(module):  # its class may have gained a method since
            swap_back(module)
        if id(module) in fallback_reasons:
            continue
        if can_swap(module) and (cls := class_for(type(module))) is not type(module):  # type: ignore[arg-type]
            module.__class__ = cls
