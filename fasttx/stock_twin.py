"""A copy of a model that runs only stock code, with the user's hooks and patches acting on the copy."""

import copy
import functools
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fasttx.adapters import hugging_face_adapter
from fasttx.models import restore
from fasttx.nn import STAND_INS


def stock_copy[Model: nn.Module](model: Model) -> Model:
    """A stock twin on the same weights."""
    copies: dict[int, Any] = dict(_shared_tensors(model))  # deepcopy's memo: the id of an original, and its copy
    try:
        twin = copy.deepcopy(model, copies)
    except TypeError as error:
        raise TypeError(
            f"cannot make a stock copy of {type(model).__name__}, which holds something that deepcopy refuses, as an "
            f"attribute or through a hook: {error}"
        ) from error
    restore(twin)
    if (generic := hugging_face_adapter(twin, "generic")) is not None:
        generic.restore_attention(list(twin.modules()), even_if_chosen=True)
    for module in twin.modules():
        module.__class__ = _torch_class(type(module))
    originals = copies.pop(id(copies))  # held, so that their ids stay theirs
    _Rebinder(model, copies).rebind_copies()
    del originals
    return twin


def to_float64[Model: nn.Module](twin: Model) -> Model:
    """In place. torch's dynamically quantised linears become plain ones, on the weights that they stand for."""
    for module in list(twin.modules()):
        if isinstance(module, torch.ao.nn.quantized.dynamic.Linear):
            weight, bias = module.weight().dequantize(), module.bias()
            for name, _ in list(module.named_children()):
                delattr(module, name)
            module.__class__ = nn.Linear  # type: ignore[assignment]
            module.register_parameter("weight", nn.Parameter(weight))
            module.register_parameter("bias", None if bias is None else nn.Parameter(bias))
    return twin.double()


def _shared_tensors(model: nn.Module) -> Iterator[tuple[int, Tensor]]:
    for p in model.parameters():
        if type(p) is nn.Parameter or not issubclass(type(p), nn.Parameter):  # a subclass knows how to copy itself
            yield id(p), nn.Parameter(p.detach(), p.requires_grad)
    for module in model.modules():
        for x in vars(module).values():
            if isinstance(x, Tensor) and not x.is_leaf:  # deepcopy refuses these, which pruning and weight norm leave
                yield id(x), x.detach()


def _overridden_methods(ours: type, stock: type) -> Iterator[tuple[str, types.FunctionType]]:
    for cls in ours.__mro__:
        if cls not in stock.__mro__:
            for name, method in vars(cls).items():
                if isinstance(method, types.FunctionType) and not name.startswith("__") and hasattr(stock, name):
                    yield name, method


def _torch_class(cls: type[nn.Module]) -> type[nn.Module]:
    """In a user's subclass of a `fasttx.nn` module, torch's methods go between the user's and ours."""
    torch_classes = {ours: theirs for theirs, ours in STAND_INS.items()}
    ours = next((base for base in cls.__mro__ if base in torch_classes), None)
    if ours is None or ours is cls:
        return torch_classes.get(cls, cls)
    theirs = torch_classes[ours]
    between = type(
        ours.__name__, (ours,), {name: getattr(theirs, name) for name, _ in _overridden_methods(ours, theirs)}
    )
    return type(cls.__name__, (cls, between), {"__module__": cls.__module__})


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


class _Rebinder:
    """Points at the twin what deepcopy left pointing at the original.

    deepcopy does not copy functions, so a hook or patch would still reach the original through its closure,
    defaults or globals. And a copied bound method keeps its function, which may be fasttx's `forward`.
    """

    def __init__(self, model: nn.Module, copies: dict[int, Any]) -> None:
        # Those that cannot be changed in place are rebuilt wherever they are met.
        copies = {
            key: x for key, x in copies.items() if not isinstance(x, types.MethodType | functools.partial | tuple)
        }
        self.copies = list(copies.values())
        self.replacements = {id(x): x for x in self.copies} | copies
        self.seen: list[Any] = []  # held, so that no id in `replacements` is used again
        for module in model.modules():
            stock = type(copies.get(id(module), module))
            for name, method in _overridden_methods(type(module), stock):
                self.replacements[id(method)] = getattr(stock, name)

    def rebind_copies(self) -> None:
        for x in self.copies:
            holder = x if isinstance(x, dict | list) else getattr(x, "__dict__", None)
            if isinstance(holder, dict | list):
                for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
                    if (rebound := self.rebind(value)) is not value:
                        holder[key] = rebound

    def rebind(self, x: object) -> Any:
        """`x` itself, unless it leads to the original."""
        if id(x) not in self.replacements:
            self.seen.append(x)
            self.replacements[id(x)] = x  # ends a cycle
            self.replacements[id(x)] = self._rebuilt(x)
        return self.replacements[id(x)]

    def _rebuilt(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            items = [self.rebind(item) for item in x]
            return x if all(new is old for new, old in zip(items, x, strict=True)) else type(x)(items)
        if type(x) is dict:
            values = list(x.values())
            return x if (rebound := self.rebind(values)) is values else dict(zip(x, rebound, strict=True))
        if isinstance(x, types.MethodType):
            parts: tuple[Any, ...] = (x.__func__, x.__self__)
            return x if (rebound := self.rebind(parts)) is parts else types.MethodType(*rebound)
        if isinstance(x, functools.partial):
            parts = (x.func, x.args, x.keywords)
            if (rebound := self.rebind(parts)) is not parts:
                partial = functools.partial(rebound[0], *rebound[1], **rebound[2])
                vars(partial).update(vars(x))
                return partial
        return self._rebuilt_function(x) if isinstance(x, types.FunctionType) else x

    def _rebuilt_function(self, fn: types.FunctionType) -> types.FunctionType:
        cells = tuple(map(self._rebuilt_cell, fn.__closure__ or ()))
        used = {name: fn.__globals__[name] for name in _global_names(fn.__code__) if name in fn.__globals__}
        used = {name: x for name, x in used.items() if not self._is_imported_function(x, fn)}
        parts = (used, fn.__defaults__, fn.__kwdefaults__)
        rebound = self.rebind(parts)
        if rebound is parts and all(new is old for new, old in zip(cells, fn.__closure__ or (), strict=True)):
            return fn
        namespace = fn.__globals__ if rebound[0] is used else fn.__globals__ | rebound[0]
        new = types.FunctionType(fn.__code__, namespace, fn.__name__, rebound[1], cells)
        new.__kwdefaults__ = rebound[2]
        vars(new).update(vars(fn))
        return new

    def _is_imported_function(self, x: object, user: types.FunctionType) -> bool:
        """Following these would walk through all of torch."""
        if not isinstance(x, types.FunctionType) or id(x) in self.replacements:
            return False
        return x.__globals__ is not user.__globals__ and not x.__closure__

    def _rebuilt_cell(self, cell: types.CellType) -> types.CellType:
        try:
            contents = cell.cell_contents
        except ValueError:  # not yet assigned
            return cell
        return cell if (rebound := self.rebind(contents)) is contents else types.CellType(rebound)
