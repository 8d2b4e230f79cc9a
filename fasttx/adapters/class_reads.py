"""Finds user-defined code whose result would change if a module were an instance of a subclass of its class.

Such code reads the class, through `type(x)`, `x.__class__`, a class method's `cls` or a descriptor's `owner`, and then
does anything but what `_is_harmless` lists. It is searched for in a module's methods, attributes and hooks, and in
the functions that those name.
"""

import builtins
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from fasttx import torch_internals
from fasttx.adapters import bytecode, routing
from fasttx.adapters.bytecode import Consumer, Path, Use

_COPIED_ATTRIBUTES = ("__name__", "__qualname__", "__module__", "__doc__")  # of the subclass and of its methods
_CONSTRUCTION_METHODS = ("__new__", "__init__", "__post_init__", "__init_subclass__", "__class_getitem__")
_WRAPPER_ATTRIBUTES = ("__func__", "__wrapped__", "func", "fget", "fset", "fdel")
_COMPARISONS = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_CONTAINERS = ("BUILD_TUPLE", "BUILD_LIST", "BUILD_SET")
_FORMATTING = ("FORMAT_", "CONVERT_VALUE")


class ClassRead(NamedTuple):
    is_own_class: bool  # it is known to be the class of `self`
    attributes: Path  # that are read from the class
    consumer: Consumer


class ClassDependencies(NamedTuple):
    """The modules that must keep their class, each with the qualified name of a function that depends on it."""

    own_class: str | None
    submodule_classes: str | None
    compared_classes: dict[type, str]  # every instance of these, anywhere in the model


def get_static_attribute(value: object, path: Path) -> object:
    """Return the attribute at `path`, or None if it cannot be read without running code."""
    for name in path:
        children = torch_internals.children(value) if isinstance(value, nn.Module) else {}
        value = children[name] if name in children else inspect.getattr_static(value, name, None)
    return value


def _get_operands(code: CodeType, consumer: Consumer) -> list[Use]:
    return [use for use in bytecode.uses(code) if use.consumer.instruction_index == consumer.instruction_index]


def _iter_class_reads(code: CodeType, class_variable: str | None) -> Iterator[ClassRead]:
    uses = bytecode.uses(code)
    for use in uses:
        if not use.is_global and use.path[0] == class_variable:
            yield ClassRead(True, use.path[1:], use.consumer)
        elif use.is_global and use.path == ("type",) and use.consumer.calls_value:
            call_index = use.consumer.instruction_index
            if arguments := [other for other in uses if use.end <= other.first < call_index]:  # none for a constant
                attributes, _, consumer = bytecode.read_attributes(code, call_index + 1)
                is_self = [(x.path, x.consumer.instruction_index) for x in arguments] == [(("self",), call_index)]
                yield ClassRead(is_self, attributes, consumer)
        elif use.is_global and use.path in (("type",), ("eval",), ("exec",)):
            callee = _get_operands(code, use.consumer)[0]
            if callee.path not in (("isinstance",), ("issubclass",)):
                yield ClassRead(False, ("__class__",), use.consumer)  # the use that is made of the class is unknown
    for index in bytecode.find_attribute_loads(code, "__class__"):
        attributes, _, consumer = bytecode.read_attributes(code, index + 1)
        is_self = any(use.path[:2] == ("self", "__class__") and use.first < index < use.end for use in uses)
        yield ClassRead(is_self, attributes, consumer)


def _is_only_raised(code: CodeType, consumer: Consumer) -> bool:
    """Whether the value is part of the expression of a `raise` statement, as in an error message."""
    while consumer.opname.startswith(("CALL", "BUILD_", "BINARY_OP", *_FORMATTING)):
        consumer = bytecode.find_consumer(code, consumer.instruction_index + 1)
    return consumer.opname == "RAISE_VARARGS"


def _is_harmless(cls: type, code: CodeType, read: ClassRead) -> bool:
    """Whether the class is only instantiated or formatted, or has an attribute read that a subclass inherits."""
    if not read.attributes:
        operand_paths = [use.path for use in _get_operands(code, read.consumer)]
        is_plain_super = operand_paths[:2] == [("super",), ("__class__",)]  # `super()` in a class method loads `cls`
        is_formatted = read.consumer.opname.startswith(_FORMATTING) or _is_only_raised(code, read.consumer)
        return read.consumer.calls_value or is_formatted or is_plain_super
    name = read.attributes[0]
    if name.endswith("__") or name == "mro":
        return name in _COPIED_ATTRIBUTES
    return not _is_method(cls, name) or (len(read.attributes) == 1 and read.consumer.calls_value)


def _is_method(cls: type, name: str) -> bool:
    return type(inspect.getattr_static(cls, name, None)) in (FunctionType, staticmethod)


def _get_compared_classes(fn: FunctionType, code: CodeType, comparison: Consumer) -> list[type] | None:
    """Return the classes that a class is compared with, or None unless all of them are named by constants."""
    operands: list[Any] = []
    for use in bytecode.uses(code):
        consumer = use.consumer
        if consumer.opname in _CONTAINERS:
            consumer = bytecode.find_consumer(code, consumer.instruction_index + 1)
        if consumer.instruction_index == comparison.instruction_index and "__class__" not in use.path[1:]:
            is_builtin = use.is_global and use.path[0] not in fn.__globals__
            value = get_static_attribute(builtins, use.path) if is_builtin else routing.value_of(fn, *use[:2])
            operands += value if type(value) in (tuple, list, set, frozenset) else [value]  # type: ignore[arg-type]
    return operands if operands and all(isinstance(x, type) for x in operands) else None


def _iter_functions(value: Any) -> Iterator[FunctionType]:
    """Yield the user-defined functions that calling or binding `value` runs first."""
    if isinstance(value, ModuleType | nn.Module):  # a submodule is searched by itself
        return
    if isinstance(value, type) or type(value).__module__ not in ("builtins", "functools"):
        owner, name = (value, "__init__") if isinstance(value, type) else (type(value), "__call__")
        if not issubclass(owner, nn.Module) and type(fn := inspect.getattr_static(owner, name, None)) is FunctionType:
            yield from _iter_functions(fn)
        return
    if type(value) is FunctionType and routing.is_own(value.__globals__.get("__name__")):
        yield value
    for name in _WRAPPER_ATTRIBUTES:
        if (wrapped := getattr(value, name, None)) is not None:
            yield from _iter_functions(wrapped)


class _Search:
    """Visits the functions of one class, or of one `module` of that class."""

    def __init__(self, cls: type, module: nn.Module | None) -> None:
        self.cls, self.module = cls, module
        self.own_class: str | None = None
        self.submodule_classes: str | None = None
        self.compared_classes: dict[type, str] = {}
        self.visited: set[tuple[FunctionType, int | None, bool]] = set()

    def is_third_party(self, fn: FunctionType) -> bool:
        """Whether `fn` is from an installed package other than the class's, such as einops or Lightning."""
        package = str(fn.__globals__.get("__name__")).partition(".")[0]
        is_installed = any(name in fn.__code__.co_filename for name in ("site-packages", "dist-packages"))
        return is_installed and package != self.cls.__module__.partition(".")[0]

    def visit_class_attribute(self, name: str, is_called: bool) -> None:
        """Visit each definition of `name`. One from a third-party base class counts only if `is_called`."""
        for base in self.cls.__mro__:
            if name not in vars(base) or not routing.is_own(base.__module__):
                continue
            value = vars(base)[name]
            class_parameter_index = 0 if isinstance(value, classmethod) else None
            if type(getter := inspect.getattr_static(type(value), "__get__", None)) is FunctionType:
                for fn in _iter_functions(getter):
                    self.visit_function(fn, 2, is_method=False)
            for fn in () if isinstance(value, type) else _iter_functions(value):
                if is_called or not self.is_third_party(fn):
                    self.visit_function(fn, class_parameter_index, is_method=True)

    def visit_callable(self, value: object, receives_module: bool = False) -> None:
        for fn in _iter_functions(value):
            if receives_module or not self.is_third_party(fn):
                self.visit_function(fn, None, is_method=False)

    def visit_function(self, fn: FunctionType, class_parameter_index: int | None, is_method: bool) -> None:
        if (fn, class_parameter_index, is_method) in self.visited:
            return
        self.visited.add((fn, class_parameter_index, is_method))
        parameters = dict(enumerate(fn.__code__.co_varnames[: fn.__code__.co_argcount]))
        class_variable = None if class_parameter_index is None else parameters.get(class_parameter_index)
        # A third-party base class calls type() on batches and options, and does not know the user's submodules.
        only_own_class = is_method and self.is_third_party(fn)
        for code in bytecode.with_nested(fn.__code__):
            if "__subclasses__" in code.co_names or "__class__" in code.co_consts:
                self.own_class = self.submodule_classes = fn.__qualname__
            for read in _iter_class_reads(code, class_variable):
                if read.is_own_class or not only_own_class:
                    self.check_read(fn, code, read)
            for use in bytecode.uses(code):
                if use.path[0] == "self" and len(use.path) > 1:
                    self.visit_instance_attribute(fn, use.path[1:])
                elif not only_own_class:
                    value = routing.value_of(fn, use.path, use.is_global)
                    if value is None and len(use.path) > 1:  # a method of an object in a global or a closure
                        value = get_static_attribute(routing.value_of(fn, use.path[:1], use.is_global), use.path[1:])
                    if value is not None:
                        self.visit_callable(value, any(x.path == ("self",) for x in _get_operands(code, use.consumer)))

    def visit_instance_attribute(self, fn: FunctionType, path: Path) -> None:
        self.visit_class_attribute(path[0], is_called=True)
        if _is_method(self.cls, path[0]) and len(path) > 1 and path[1] not in _COPIED_ATTRIBUTES:
            self.own_class = fn.__qualname__  # it reads an attribute of a method, which the subclass overrides
        if len(path) > 1 and not isinstance(owner := get_static_attribute(self.module, path[:-1]), nn.Module):
            self.visit_callable(get_static_attribute(owner, path[-1:]))

    def check_read(self, fn: FunctionType, code: CodeType, read: ClassRead) -> None:
        is_compared = not read.attributes and read.consumer.opname in _COMPARISONS
        if _is_harmless(self.cls, code, read):
            if read.is_own_class and (read.attributes or read.consumer.calls_value):
                self.visit_class_attribute(read.attributes[0] if read.attributes else "__init__", is_called=True)
        elif is_compared and (classes := _get_compared_classes(fn, code, read.consumer)) is not None:
            self.compared_classes |= dict.fromkeys(classes, fn.__qualname__)
        else:
            self.own_class = fn.__qualname__
            if not read.is_own_class:
                self.submodule_classes = fn.__qualname__


def find_class_dependencies(cls: type, module: nn.Module | None = None) -> ClassDependencies:
    """Search the methods of `cls` and, if `module` is given, the attributes and hooks of that instance."""
    search = _Search(cls, module)
    for name in dict.fromkeys(name for base in cls.__mro__ if routing.is_own(base.__module__) for name in vars(base)):
        if name not in _CONSTRUCTION_METHODS:  # these have run, on the original class
            search.visit_class_attribute(name, is_called=name in ("forward", "__call__"))
    if module is not None:
        hooks = [hook for table in torch_internals.hook_tables(module) for hook in table.values()]
        for value in (*vars(module).values(), *hooks):
            search.visit_callable(value)
    own_class = search.own_class or search.compared_classes.get(cls)
    return ClassDependencies(own_class, search.submodule_classes, search.compared_classes)
