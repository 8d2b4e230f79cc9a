"""What `explain` says of a hand-written module: which of its calls are routed, and attention that cannot be."""

import functools
from types import CodeType, FunctionType

from torch import nn

from fasttx.adapters import bytecode, functional, routing
from fasttx.adapters.bytecode import Use
from fasttx.adapters.class_reads import get_static_attribute
from fasttx.adapters.findings import Findings
from fasttx.adapters.own_modules import Method, own_methods, routes_of
from fasttx.adapters.routing import Route, Site
from fasttx.adapters.swap import stock_class, wrapped_functions
from fasttx.runtime.provenance import is_shadowed

_PRODUCTS = ("@", "matmul", "bmm", "baddbmm", "einsum")
_TRANSPOSES = ("transpose", "permute", "mT", "T", "rearrange")
_BY_HAND = "it has attention written as matmul and softmax; call F.scaled_dot_product_attention to fuse it"
# Why a call is not routed.
_STALE = "it is not accelerated as it now stands; call accelerate again, before anything wraps or parametrizes it"
_PATCHED = "that function is patched; undo the patch to fuse it"
_OUT_OF_REACH = "no plain method or helper calls it by a global name; do that, or call fasttx's function instead"


def _held(module: nn.Module, path: bytecode.Path) -> object:
    """An attribute of the instance, or None if only running code could tell."""
    value = get_static_attribute(module, path)
    return value.func if isinstance(value, functools.partial) else value


class _Walk:
    """Follows the branches that the module's flags select, through its methods and the helpers that they call."""

    def __init__(self, module: nn.Module, methods: dict[Method, object], fallback_reason: str | None) -> None:
        self.module, self.methods = module, methods
        self.cause = _STALE if fallback_reason is None else f"{fallback_reason}; call fasttx's function instead"
        self.fused: dict[str, None] = {}
        self.unfused: dict[str, None] = {}
        self.names: list[str] = []  # that the code reads
        self.passed: set[str] = set()  # the routed functions that it stores, compares or passes on
        self.seen: set[tuple[FunctionType, Route | None]] = set()

    def is_bypassed(self, name: str) -> bool:
        """Whether a wrapper on the instance holds the stock method, as one does that is older than `accelerate`."""
        if not is_shadowed(self.module, name):
            return False
        chain = wrapped_functions(vars(self.module)[name])
        return getattr(stock_class(self.module), name) in chain and getattr(type(self.module), name) not in chain

    def method(self, name: str) -> None:
        for (base, defined), fn in self.methods.items():
            if defined == name and isinstance(fn, FunctionType):
                route = None if self.is_bypassed(name) else routes_of(self.module).get((base, name))
                self.function(fn, route, _OUT_OF_REACH if type(vars(base)[name]) is classmethod else self.cause)
                if not any("super" in x.__code__.co_names for x in wrapped_functions(fn) if type(x) is FunctionType):
                    return

    def value(self, fn: FunctionType, use: Use) -> object:
        if use.path[0] == "self":
            return _held(self.module, use.path[1:])
        return routing.value_of(fn, use.path, use.is_global)

    def function(self, fn: FunctionType, route: Route | None, cause: str) -> None:
        """`cause` is why a call that could be routed is not."""
        if (fn, route) not in self.seen:
            self.seen.add((fn, route))
            for code in bytecode.with_nested(fn.__code__):
                self.code(fn, code, {} if route is None else route.updated(fn).inner, cause)

    def code(self, fn: FunctionType, code: CodeType, routes: dict[Site, Route], cause: str) -> None:
        def truth(use: Use) -> bool | None:
            return flag if isinstance(flag := self.value(fn, use), bool) else None

        reached = bytecode.reached(code, truth)
        named = set()
        self.names += reached.names
        for use in reached.uses:
            site, value = Site(use.path, use.is_global), self.value(fn, use)
            route = None if use.is_kept else routes.get(site)
            self.names += ["softmax"] * isinstance(value, nn.Softmax)
            if (name := routing.routed_name(fn, *site) or functional.name_in_torch(value)) is not None:
                named.add(use.path[-1])
                if functional.name_in_torch(value) is None or not functional.is_unpatched(value, name):
                    self.miss(name, _PATCHED)
                elif route is not None:
                    self.fused[f"F.{name}"] = None
                elif use.is_kept:
                    self.passed.add(name)
                else:
                    self.miss(name, cause if site in routing.sites_of(fn) else _OUT_OF_REACH)
            elif use.path[0] == "self" and len(use.path) == 2 and any(x == use.path[1] for _, x in self.methods):
                self.method(use.path[1])
            elif routing.is_followed(value):
                self.function(value, route, cause if route or site in routing.sites_of(fn) else _OUT_OF_REACH)
            elif value is not None:
                named.add(use.path[-1])
        if functional.ATTENTION not in named and any(  # as after an import inside the function
            use.path[-1] == functional.ATTENTION and self.value(fn, use) is None for use in reached.uses
        ):
            self.miss(functional.ATTENTION, _OUT_OF_REACH)

    def findings(self) -> Findings:
        """Attention by hand has a softmax and two products, of which one transposes the keys or is an einsum."""
        for name in sorted(self.passed):
            if f"F.{name}" not in self.fused:
                self.miss(name, _OUT_OF_REACH)
        transposes = any(name in _TRANSPOSES for name in self.names) or self.names.count("einsum") > self.names.count(
            "@"
        )
        if transposes and "softmax" in self.names and sum(name in _PRODUCTS for name in self.names) >= 2:
            self.unfused[_BY_HAND] = None
        return Findings(sorted(self.fused), list(self.unfused))

    def miss(self, name: str, cause: str) -> None:
        self.unfused[f"its call of F.{name} stays torch's, because {cause}"] = None


def examine_own(module: nn.Module, fallback_reason: str | None) -> Findings:
    """`fallback_reason` is why `module` must keep its class, if it must.

    A method that no other one names may be called from outside, as `forward` is.
    """
    if not (methods := dict(own_methods(stock_class(module)))):
        return Findings()
    named = {
        use.path[1]
        for fn in methods.values()
        for inner in wrapped_functions(fn)
        if type(inner) is FunctionType
        for code in bytecode.with_nested(inner.__code__)
        for use in bytecode.uses(code)
        if use.path[0] == "self" and len(use.path) > 1
    }
    walk = _Walk(module, methods, fallback_reason)
    for name in dict.fromkeys(name for _, name in methods if name == "forward" or name not in named):
        walk.method(name)
    return walk.findings()
