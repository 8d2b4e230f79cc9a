"""Whether the code that a method would run is still the code that its library defined.

A function is judged by its code object and by the file that defines it, never by the names that
`functools.wraps` copies, and never against a snapshot: a patch may be older than the import of fasttx.
"""

import dis
import functools
import inspect
import itertools
import linecache
import sys
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fasttx.torch_internals import CALL_METHODS, scripted_source

LIBRARIES = frozenset({"torch", "transformers", "peft", "bitsandbytes", "sentence_transformers"})
# Calls are followed into the code that the block restates, but not into logging, import checks and their like.
_FOLLOWED = ("torch.nn.modules.", "torch.nn.functional", "transformers.", "sentence_transformers.")
_NOT_FOLLOWED = ("torch.nn.modules.module", "transformers.utils.", "sentence_transformers.util")


_PARAMETRIZE = "torch.nn.utils.parametrize"  # makes a class for each module, which holds that module alive


class Bindings(NamedTuple):
    """The attributes of classes, modules and functions that a verdict rests on."""

    owners: list[object]
    names: list[str]
    values: list[object]

    def hold(self) -> bool:
        try:
            return list(map(getattr, self.owners, self.names, itertools.repeat(None))) == self.values
        except Exception:  # a new value whose == raises
            return False


class Verdict(NamedTuple):
    origin: str  # where the entry is defined, such as "torch.nn.modules.linear.Linear.forward"
    patched: str | None  # the first name on the way whose code is not its library's
    methods: frozenset[str]  # those reached through `self`, which an instance could shadow
    strings: frozenset[str]  # the constants in all the code that was reached
    bindings: Bindings


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_library(module_name: object) -> bool:
    return _package(module_name) in LIBRARIES or _package(module_name).lstrip("_") in sys.stdlib_module_names


def defining_module(fn: object) -> str:
    """The module whose file holds the code of `fn`, or "" for anything else, such as the result of an `exec`."""
    if type(fn) is not FunctionType:
        return ""
    name, file = fn.__globals__.get("__name__", ""), fn.__code__.co_filename
    return name if file == fn.__globals__.get("__file__") or file.startswith("<frozen ") else ""


def origin(fn: Any) -> str:
    return f"{defining_module(fn)}.{getattr(fn.__code__, 'co_qualname', fn.__qualname__)}"


def _is_own_wrapper(wrapper: FunctionType, fn: FunctionType) -> bool:
    """Users wrap functions in torch's `no_grad` or `compile` too, so for those the source of `fn` must agree."""
    module, own = defining_module(wrapper), _package(defining_module(fn))
    is_hub_switch = module.startswith("kernels.") and wrapper.__code__.co_name == "new_forward"
    if is_hub_switch or _package(module) in ("fasttx", "transformers") or _package(module) == own != "torch":
        return True
    lines = linecache.getlines(fn.__code__.co_filename, fn.__globals__)[fn.__code__.co_firstlineno - 1 :]
    decorators = "".join(itertools.takewhile(lambda line: not line.lstrip().startswith("def "), lines))
    expected = "@torch." if _package(module) == "torch" != own else "@"
    return expected in decorators and (_is_library(module) or module == "typing_extensions")


def unwrap(value: object) -> list[FunctionType]:
    """The wrappers around a function and then the function, or nothing if a wrapper is not its library's own."""
    if isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name") and "forward" not in vars(value):
        # With the `kernels` package installed, transformers turns some functions into modules.
        value = inspect.getclosurevars(type(value).forward).nonlocals.get("func", value)
    value = scripted_source(value)
    chain: list[FunctionType] = []
    while len(chain) < 16:
        if type(value) is FunctionType:
            chain.append(value)
        elif type(value) is not type(_source):  # what `lru_cache` makes
            return []
        if (value := getattr(value, "__wrapped__", None)) is None:
            break
    return chain if all(_is_own_wrapper(wrapper, chain[-1]) for wrapper in chain[:-1]) else []


@functools.cache
def _references(code: CodeType) -> tuple[frozenset[tuple[str, ...]], frozenset[str]]:
    """The dotted names in `code` that start at a global or at `self`, and its string constants."""
    chains: list[list[str]] = []
    is_open = False
    for op in dis.get_instructions(code):
        loaded = op.argval[-1] if isinstance(op.argval, tuple) and op.argval else op.argval
        if op.opname == "LOAD_ATTR" and is_open:
            chains[-1].append(op.argval)
        elif op.opname == "LOAD_GLOBAL" or (
            ("LOAD_FAST" in op.opname or op.opname == "LOAD_DEREF") and loaded == "self"
        ):
            chains.append([loaded])
            is_open = True
        elif op.opname != "EXTENDED_ARG":
            is_open = False
    names = set(map(tuple, chains))
    strings: set[str] = set()
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names, strings = names | _references(constant)[0], strings | _references(constant)[1]
        else:
            strings.update(
                x for x in (constant if isinstance(constant, tuple | frozenset) else [constant]) if type(x) is str
            )
    return frozenset(names), frozenset(strings)


@functools.cache
def _source(file: str) -> str:
    return "".join(linecache.getlines(file))


def _assignment(source: str, name: str) -> str:
    """The start of the statement that assigns a global."""
    return source.partition(f"\n{name} = ")[2][:80]


def _function_of(attribute: object) -> object:
    if isinstance(attribute, property):
        return attribute.fget
    return attribute.__func__ if isinstance(attribute, staticmethod | classmethod) else attribute


class _Walk:
    """Follows a method through the methods, globals and attributes of modules that it names."""

    def __init__(self) -> None:
        self.patched: list[str] = []
        self.methods: dict[type, set[str]] = {}
        self.strings: set[str] = set()
        self.bound: dict[tuple[int, str], tuple[object, str, object]] = {}
        self.visited: set[tuple[CodeType, type | None]] = set()

    def bind(self, owner: object, name: str) -> bool:
        """Whether this is the first time."""
        is_new = (id(owner), name) not in self.bound
        self.bound[id(owner), name] = (owner, name, getattr(owner, name, None))
        return is_new

    def function(self, chain: list[FunctionType], cls: type | None) -> None:
        fn, module = chain[-1], defining_module(chain[-1])
        if (fn.__code__, cls) in self.visited:
            return
        self.visited.add((fn.__code__, cls))
        self.bind(fn, "__code__")
        if _is_library(module) and (not module.startswith(_FOLLOWED) or module.startswith(_NOT_FOLLOWED)):
            return
        names, strings = _references(fn.__code__)
        self.strings |= strings
        home = sys.modules.get(fn.__globals__.get("__name__", ""))
        for first, *rest in sorted(names):
            if first == "self" and cls is not None and rest:
                self.method(cls, rest[0])
            elif home is not None and first in fn.__globals__:
                self.dotted_name(home, [first, *rest])

    def method(self, cls: type, name: str, classes: tuple[type, ...] | None = None) -> str:
        """Judges every definition of `name` in `classes`, and says where the first one that is not ours comes from."""
        if name in CALL_METHODS and issubclass(cls, nn.Module):  # libraries override these, under any name
            if self.bind(cls, name) and not _is_library(defining_module(getattr(cls, name))):
                self.patched.append(f"{cls.__name__}.{name}")
            return ""
        classes = cls.__mro__ if classes is None else classes
        definitions = [(base, vars(base)[name]) for base in classes if name in vars(base)]
        if name in self.methods.setdefault(cls, set()) or not any(
            callable(x) or isinstance(x, property | classmethod) for _, x in definitions
        ):
            return ""
        self.methods[cls].add(name)
        expected = {f"{base.__module__}.{base.__qualname__}.{name}" for base in cls.__mro__}
        for base in classes[: classes.index(definitions[0][0]) + 1]:
            self.bind(base, name)
        origins = []
        for base, attribute in definitions:
            if base is nn.Module and name == "forward":
                continue
            self.bind(base, name)
            chain = unwrap(_function_of(attribute))
            module = defining_module(chain[-1]) if chain else ""
            if _package(module) == "fasttx":
                continue
            if not (_is_library(module) and (origin(chain[-1]) in expected or module == _PARAMETRIZE)):
                self.patched.append(f"{base.__name__}.{name}")
            if chain:
                origins.append(origin(chain[-1]))
                self.function(chain, cls)
        return origins[0] if origins else ""

    def dotted_name(self, module: ModuleType, names: list[str]) -> None:
        for name in names:
            if name not in vars(module):
                return
            value, is_new = vars(module)[name], self.bind(module, name)
            if not isinstance(value, ModuleType):
                if is_new and callable(value) and not self.is_original(module, name, value):
                    self.patched.append(f"{module.__name__}.{name}")
                return
            if _package(value.__name__) not in LIBRARIES:
                return
            module = value

    def is_original(self, module: ModuleType, name: str, value: object) -> bool:
        source = _source(vars(module).get("__file__") or "")
        is_defined_here = f"\ndef {name}(" in source
        if isinstance(value, type):
            if issubclass(value, nn.Module) and value is not nn.Module and _is_library(value.__module__):
                self.method(value, "forward")  # a loss that is made and called on the spot
            return _is_library(value.__module__) or not _is_library(module.__name__)
        if isinstance(value, BuiltinFunctionType):
            return not is_defined_here and (
                value.__name__.lstrip("_") == name.lstrip("_") or f".{value.__name__}" in _assignment(source, name)
            )
        if not (chain := unwrap(value)):
            return (
                not is_defined_here
                and type(value) is not FunctionType
                and _package(type(value).__module__) in LIBRARIES
            )
        self.function(chain, None)
        own_name = chain[-1].__code__.co_name
        if is_defined_here:
            return origin(chain[-1]) == f"{module.__name__}.{name}"
        is_alias = f"{own_name} as {name}" in source or own_name in _assignment(source, name)
        is_generated = chain[-1].__closure__ is not None and chain[-1].__name__ == name  # as torch.unique is
        return _is_library(defining_module(chain[-1])) and (own_name == name or is_alias or is_generated)

    def verdict(self, where: str, cls: type | None) -> Verdict:
        owners, names, values = map(list, zip(*self.bound.values(), strict=True)) if self.bound else ([], [], [])
        methods = frozenset(self.methods.get(cls, ())) if cls else frozenset()
        patched = self.patched[0] if self.patched else None
        return Verdict(where, patched, methods, frozenset(self.strings), Bindings(owners, names, values))


_verdicts: dict[tuple[object, str, bool], Verdict] = {}
_MAX_VERDICTS = 1024  # classes can be made on the fly, as FSDP does


def _cached(key: tuple[object, str, bool]) -> Verdict | None:
    if len(_verdicts) > _MAX_VERDICTS:
        _verdicts.clear()
    verdict = _verdicts.get(key)
    return verdict if verdict is not None and verdict.bindings.hold() else None


def judge_method(cls: type, name: str = "forward", entered: bool = False) -> Verdict:
    """The verdict on calling `name` on an instance of `cls`.

    `entered` says that the call has reached fasttx's definition of it, so that what wraps that has had its turn.
    """
    if (verdict := _cached((cls, name, entered))) is None:
        walk, classes = _Walk(), cls.__mro__
        if entered:
            classes = tuple(itertools.dropwhile(lambda base: _package(base.__module__) != "fasttx", classes)) or classes
        where = walk.method(cls, name, classes)
        for call in CALL_METHODS if name == "forward" and not entered else ():
            walk.method(cls, call)
        if entered:
            walk.methods[cls].discard(name)
        verdict = walk.verdict(where, cls)
        if cls.__module__ != _PARAMETRIZE:
            _verdicts[cls, name, entered] = verdict
    return verdict


def judge_function(fn: object) -> Verdict:
    """The verdict on an entry of a registry, or on a function that a module holds as an attribute."""
    if (verdict := _cached((fn, "", False))) is None:
        walk, chain = _Walk(), unwrap(fn)
        if not chain or not _is_library(defining_module(chain[-1])):
            walk.patched.append(getattr(fn, "__name__", type(fn).__name__))
        if chain:
            walk.function(chain, None)
        verdict = walk.verdict(origin(chain[-1]) if chain else "", None)
        if verdict.patched is None:  # someone else's function may hold a model alive
            _verdicts[fn, "", False] = verdict
    return verdict


def is_shadowed(instance: object, name: str) -> bool:
    """Whether an attribute of the instance takes the place of a method. Unwrapping often leaves the method itself."""
    if name not in vars(instance):
        return False
    value = vars(instance)[name]
    return not (
        inspect.ismethod(value) and value.__self__ is instance and value.__func__ is getattr(type(instance), name)
    )


def has_own_forward(cls: type, library_class: type) -> bool:
    """Whether a subclass defines a `forward`. A library's rewrapping of the inherited one does not count."""
    for base in cls.__mro__[: cls.__mro__.index(library_class)]:
        if "forward" in vars(base):
            chain = unwrap(vars(base)["forward"])
            if not (chain and _package(defining_module(chain[-1])) in ("transformers", "fasttx")):
                return True
    return False
