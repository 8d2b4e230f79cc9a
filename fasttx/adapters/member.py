"""Which family a class of transformers belongs to."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import ClassVar

from torch import nn
from transformers import PreTrainedModel

from fasttx.adapters.families import FAMILIES
from fasttx.adapters.family import Family
from fasttx.adapters.swap import stock_class
from fasttx.runtime.provenance import has_own_forward


def identify(cls: type) -> tuple[Family, str] | tuple[None, None]:
    """The family and the name of the transformers class whose `forward` this class inherits."""
    origin = next((base for base in cls.__mro__ if base.__module__ in FAMILIES), None)
    if origin is None or origin.__name__ in FAMILIES[origin.__module__].others or has_own_forward(cls, origin):
        return None, None
    return FAMILIES[origin.__module__], origin.__name__


def is_base_model(module: nn.Module) -> bool:
    family, name = identify(stock_class(module))
    return family is not None and name == family.base


def iter_modules_outside_bases(module: nn.Module) -> Iterator[nn.Module]:
    """Yield `module` and its descendants, except each family's base model and its submodules."""
    if not is_base_model(module):
        yield module
        for child in module.children():
            yield from iter_modules_outside_bases(child)


def is_task_model(module: nn.Module) -> bool:
    """Whether `module` is, or derives from, one of transformers' own models around a family's base model."""
    own = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("transformers.models."))
    is_concrete = any(not name.endswith("PreTrainedModel") for name in own)
    return isinstance(module, PreTrainedModel) and is_concrete and any(map(is_base_model, module.modules()))


class FamilyMember(nn.Module):
    fasttx_family: ClassVar[Family]
    fasttx_name: ClassVar[str]  # of its class in transformers
    fasttx_definitions: ClassVar[ModuleType]  # the family's module in transformers

    def __init_subclass__(cls, **kwargs: object) -> None:
        family, name = identify(vars(cls).get("fasttx_stock", object))
        if family is not None and name is not None:
            cls.fasttx_family, cls.fasttx_name, cls.fasttx_definitions = family, name, sys.modules[family.module]
        super().__init_subclass__(**kwargs)
