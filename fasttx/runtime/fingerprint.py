"""Tells whether a model is still as it was, at a tenth of the cost of reading it again.

Every model call pays for this, so each comparison is one pass of C code over a flat list. Where the CPU
extension is built, its `Snapshot` of the same lists answers first, and these passes run only if it sees a difference.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from fasttx import torch_internals
from fasttx.ops.dispatch import is_plain
from fasttx.runtime.provenance import Bindings
from fasttx_kernels.cpu import library

STATE = "_fasttx"  # the attribute that holds a module's state, and in that its fingerprint
_MODULE_TABLES = frozenset(vars(nn.Module()))
_describe = operator.attrgetter("shape", "dtype", "requires_grad")


def descendants(root: nn.Module, without: nn.Module | None = None) -> list[nn.Module]:
    modules = [root]
    for module in modules:
        modules.extend(x for x in torch_internals.children(module).values() if x is not None and x is not without)
    return modules


def has_borrowed_weights(root: nn.Module) -> bool:
    """Whether `functional_call` has put tensors in place of parameters. Nothing may hold them after the call."""
    tables = (torch_internals.tensor_tables(module)[0] for module in descendants(root))
    return any(x is not None and not isinstance(x, nn.Parameter) for table in tables for x in table.values())


def _unsettled_names(module: nn.Module) -> frozenset[str]:
    """Its tensors, which a hook such as pruning's makes anew in each call, and its state.

    That holds the fingerprint, and a cycle would keep a deleted model's weights until the next collection.
    """
    return frozenset([STATE, *(name for name, x in vars(module).items() if isinstance(x, Tensor))])


def _layouts(tensors: list[Tensor]) -> tuple[list[Any], ...]:
    return list(map(Tensor.data_ptr, tensors)), list(map(Tensor.stride, tensors)), list(map(_describe, tensors))


class Fingerprint:
    """The class, attributes, children and hooks of every module, where each weight lies, and the code. No values.

    `settings` are further tables that the model reads, such as its config's attributes. The fingerprint keeps no
    submodule alive, and calls `on_deletion` when one is freed.
    """

    def __init__(
        self,
        root: nn.Module,
        without: nn.Module | None,
        settings: Iterable[dict[Any, Any]],
        code: Iterable[Bindings],
        on_deletion: Callable[[], None] = lambda: None,
    ) -> None:
        modules = descendants(root, without)
        submodules, self._root_class = modules[1:], type(root)
        self._classes = list(map(type, submodules))
        hooked = [m for m in submodules if torch_internals.hook_tables(m)[0]]
        self._hooked_attributes = list(map(vars, hooked))
        self._unsettled = list(map(_unsettled_names, [root, *hooked]))
        self._settled = self._settled_values(root)

        deleted_modules: list[object] = []

        def record_deletion(reference: object) -> None:
            """Another module may get the freed one's address. A reference to `self` would be a cycle."""
            deleted_modules.append(reference)
            on_deletion()

        self._deleted_modules = deleted_modules
        self._references = [weakref.ref(m, record_deletion) for m in (*submodules, without) if m is not None]
        child_tables = list(map(torch_internals.children, modules))
        self._child_views = [table.values() for table in child_tables if table]
        self._child_ids = list(map(id, itertools.chain.from_iterable(self._child_views)))

        tables: list[Any] = [*(vars(m) for m in submodules if not torch_internals.hook_tables(m)[0]), *settings]
        tables += [
            value
            for table in (vars(root), *self._hooked_attributes, *tables)
            for name, value in table.items()
            if type(value) in (dict, list) and name not in _MODULE_TABLES
        ]
        for module in modules:
            tables += (*torch_internals.tensor_tables(module), *torch_internals.hook_tables(module))
        value_views = [x.values() for x in tables if x and isinstance(x, dict)]
        tables += child_tables
        self._empty = [table for table in tables if not table]
        self._views: list[Collection[object]] = [x for x in tables if x]  # a dict iterates over its keys
        self._lengths = list(map(len, self._views))
        self._views += value_views
        self._values = list(itertools.chain.from_iterable(self._views))

        tensors = {id(x): x for x in self._values if isinstance(x, Tensor) and is_plain(x)}
        self.tensors = list(tensors.values())
        self._layouts = _layouts(self.tensors)
        self.part_ids = {*self._child_ids, *(id(x) for x in self._values if isinstance(x, Tensor))}

        unique = {
            (id(owner), name): (owner, name, value) for part in code for owner, name, value in zip(*part, strict=True)
        }
        self._code = Bindings(*([binding[i] for binding in unique.values()] for i in range(3)))  # type: ignore[arg-type]

        self._snapshot = None  # it borrows all that the lists above hold, and the submodules
        if library.native is not None:
            watched = tables, submodules, *self._code, self.tensors
            self._snapshot = library.native.Snapshot(library.EXCHANGE_API, *watched)

    def _settled_values(self, root: nn.Module) -> list[object]:
        """The names and values of the attributes, in alternation."""
        values: list[object] = []
        for attributes, unsettled in zip([vars(root), *self._hooked_attributes], self._unsettled, strict=True):
            for item in attributes.items():
                if item[0] not in unsettled:
                    values += item
        return values

    def matches(self, root: nn.Module) -> bool:
        own = self._settled_values(root)
        return (
            type(root) is self._root_class
            and not self._deleted_modules
            and len(own) == len(self._settled)
            and all(map(operator.is_, own, self._settled))
            and ((self._snapshot is not None and self._snapshot.holds()) or self._lists_match())
        )

    def _lists_match(self) -> bool:
        return (
            not any(self._empty)
            and all(map(operator.eq, map(len, self._views), self._lengths))
            and all(map(operator.is_, itertools.chain.from_iterable(self._views), self._values))
            and list(map(id, itertools.chain.from_iterable(self._child_views))) == self._child_ids
            and list(map(type, map(operator.call, self._references[: len(self._classes)]))) == self._classes
            and _layouts(self.tensors) == self._layouts
            and self._code.hold()
        )
