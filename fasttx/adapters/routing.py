"""Copies of the user's functions whose calls of `torch.nn.functional` reach fasttx.

A copy shares the original's globals, closure and defaults, and differs only where it reads a name that leads to a
routed function. There it reads a hidden global, which looks the name up afresh in each call. So the function's other
ops cost what they did, any patch takes effect, and the original and all who call it are unchanged.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F

from fasttx import torch_internals
from fasttx.adapters import bytecode, functional
from fasttx.adapters.bytecode import Path
from fasttx.ops.recomputation import repeat_choice
from fasttx.runtime.provenance import LIBRARIES

_OURS = ("fasttx", "fasttx_kernels")
_KNOWN = {*LIBRARIES, *_OURS, *sys.stdlib_module_names} - {"builtins"}  # a class made by `exec` claims that one
_LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)  # from Python 3.15 on


def is_own(module_name: object) -> bool:
    """Whether a module is the user's: any that fasttx does not know as a library, and the benchmarks' model."""
    return str(module_name).partition(".")[0] not in _KNOWN or module_name == "fasttx.bench.ways_in"


def is_followed(fn: object) -> TypeGuard[FunctionType]:
    """Whether `fn` is a function of the user's, or a library's wrapper that may hold one."""
    if type(fn) is not FunctionType:
        return False
    home = str(fn.__globals__.get("__name__"))
    return is_own(home) or ("__wrapped__" in vars(fn) and home.partition(".")[0] not in _OURS)


def _cells(fn: FunctionType) -> dict[str, CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


def value_of(fn: FunctionType, path: Path, is_global: bool) -> object:
    """What a dotted name holds at this moment, or None if only running code could tell."""
    try:
        value = fn.__globals__[path[0]] if is_global else _cells(fn)[path[0]].cell_contents
    except (KeyError, ValueError):  # a local, a builtin or an empty cell
        return None
    if type(value) is _LAZY_IMPORT and "'torch" in repr(value):  # any other might load a module that is never used
        value = value.resolve()
    for name in path[1:]:
        owners = value.__mro__ if issubclass(type(value), type) else (value,) * issubclass(type(value), ModuleType)
        value = next((vars(owner)[name] for owner in owners if name in vars(owner)), None)
        value = value.__func__ if type(value) is staticmethod else value
    return value


def routed_name(fn: FunctionType, path: Path, is_global: bool) -> str | None:
    """Which of torch's three functions a dotted name stands for, even while that is patched."""
    if len(path) > 1 and path[-1] in functional.FUNCTIONS and value_of(fn, path[:-1], is_global) is F:
        return path[-1]
    return functional.name_in_torch(value_of(fn, path, is_global))


class Site(NamedTuple):
    path: Path
    is_global: bool  # or else a variable of the closure, as a decorator holds its function in


def _possible_sites(fn: FunctionType) -> Iterator[Site]:
    """The names that could be given a stand-in. torch's compilers know a function that they marked by its code."""
    if torch_internals.is_marked_for_compiler(fn):
        return
    uses = [use for code in bytecode.with_nested(fn.__code__) for use in bytecode.uses(code)]
    if is_own(fn.__globals__.get("__name__")):
        yield from dict.fromkeys(Site(use.path, True) for use in uses if use.is_global and not use.is_kept)
    for name in fn.__code__.co_freevars:
        only_called = all(len(use.path) == 1 and not use.is_kept for use in uses if use.path[0] == name)
        if only_called and not bytecode.is_assigned(fn.__code__, name):
            yield Site((name,), False)


def _leads_to_torch(fn: FunctionType, site: Site, seen: set[FunctionType]) -> bool:
    if routed_name(fn, *site) is not None:
        return True
    if not is_followed(helper := value_of(fn, *site)) or helper in seen:
        return False
    seen.add(helper)
    return any(_leads_to_torch(helper, inner, seen) for inner in _possible_sites(helper))


def sites_of(fn: object) -> list[Site]:
    """The names through which `fn` reaches one of torch's three functions."""
    if not is_followed(fn):
        return []
    sites = [site for site in _possible_sites(fn) if _leads_to_torch(fn, site, set())]
    return sites if bytecode.has_room(fn.__code__, len(sites)) else []


class _Reading(NamedTuple):
    original: Any
    replacement: Any  # None if the original runs as it is
    code: object = None  # the original's, if the replacement is a copy; a notebook's autoreload exchanges it
    inner: dict[Site, "Route"] = {}  # noqa: RUF012
    heads: frozenset[str] = frozenset()  # the hidden globals that the copy reads


_routes: "weakref.WeakValueDictionary[str, Route]" = weakref.WeakValueDictionary()


class Route:
    """What to call in place of the function that a name holds."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.read, self.reading = read, _Reading(None, None)
        self.key = str(id(self))  # Dynamo would make a symbol of an integer that differs between two routes
        _routes[self.key] = self

    def updated(self, fn: Any) -> _Reading:
        original, copy, code, _, heads = reading = self.reading
        if fn is not original or not (
            code is None
            or (
                fn.__code__ is code
                and fn.__defaults__ is copy.__defaults__
                and fn.__kwdefaults__ is copy.__kwdefaults__
                and fn.__globals__.keys() >= heads
            )
        ):
            self.reading = reading = _read(fn)
        return reading

    def replacement(self, fn: object) -> Any:
        """For what `read` has just given. None if that is to be called itself."""
        if not torch.compiler.is_compiling():
            return repeat_choice(self, self.updated(fn).replacement)
        _update(self.key)
        return self.reading.replacement if fn is self.reading.original else None


@torch_internals.assume_constant_result
def _update(key: str) -> None:
    """Dynamo cannot trace the copying. It then guards the name, and so compiles again after a patch."""
    route = _routes[key]
    route.updated(route.read())


def disguised(wrapper: Any, original: object) -> Any:
    """With the original's name and signature, and a code object of its own, to which Dynamo's cache belongs."""
    wrapper.__code__ = wrapper.__code__.replace()
    return functools.update_wrapper(wrapper, original, updated=())  # type: ignore[arg-type]


def caller(route: Route) -> Any:
    """A function that calls what the route leads to at that moment."""

    def call(*args: object, **kwargs: object) -> object:
        fn = route.read()
        replacement = route.replacement(fn)
        return (fn if replacement is None else replacement)(*args, **kwargs)

    vars(call)["route"] = route
    return disguised(call, route.read())


def _hidden_global(namespace: dict[str, Any], path: Path) -> tuple[str, Route]:
    """A global that has the attributes of `path`, with a `caller` at their end. All copies in a module share it."""
    head = "_fasttx_" + "__".join(path)
    if head not in namespace:
        value = caller(Route(eval(f"lambda: {'.'.join(path)}", namespace)))
        for name in reversed(path[1:]):
            value = SimpleNamespace(**{name: value})
        namespace[head] = value
    return head, functools.reduce(getattr, path[1:], namespace[head]).route


def _cell_reader(cell: CellType, contents: object = None) -> FunctionType:
    """Dynamo can follow a closure, but not `cell_contents`."""
    return FunctionType((lambda: contents).__code__, globals(), closure=(cell,))


def _read(fn: Any) -> _Reading:
    if (name := functional.name_in_torch(fn)) is not None:
        return _Reading(fn, functional.stand_in(fn, name))
    if not (sites := sites_of(fn)):
        return _Reading(fn, None)
    heads, inner, cells = {}, {}, _cells(fn)
    for site in sites:
        if site.is_global:
            heads[site.path], inner[site] = _hidden_global(fn.__globals__, site.path)
        else:
            inner[site] = Route(_cell_reader(cells[site.path[0]]))
            cells[site.path[0]] = CellType(caller(inner[site]))
    code = bytecode.redirected(fn.__code__, heads)
    copy = FunctionType(code, fn.__globals__, fn.__name__, fn.__defaults__, tuple(cells.values()))
    copy.__kwdefaults__ = fn.__kwdefaults__
    return _Reading(fn, copy, fn.__code__, inner, frozenset(heads.values()))
