"""Importing this lets transformers take `attn_implementation="fasttx"`.

transformers gives any registered name to any model, even one whose code would misread it and compute something else.
So its check of the name is extended: such a model keeps its default attention, with a warning.
"""

import functools
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from fasttx.adapters import generic
from fasttx.adapters import transformers_internals as internals
from fasttx.runtime import provenance

__all__: list[str] = []

_stock_check = PreTrainedModel.get_correct_attn_implementation


def _names_sdpa(x: object) -> bool:
    """Of a global in a model's file: a table of classes, or a module that branches on the name."""
    if isinstance(x, dict):
        return "sdpa" in x
    constants = getattr(getattr(vars(x).get("__init__"), "__code__", None), "co_consts", ())
    return "sdpa" in constants or "sdpa" in provenance.judge_method(x).strings  # type: ignore[arg-type]


def _obstacle(cls: type, has_sdpa: bool) -> str | None:
    """Judged by the files that define the model, since it has no layers yet when it is asked."""
    files = {base.__module__ for base in cls.__mro__ if base not in PreTrainedModel.__mro__} & sys.modules.keys()
    values = [x for file in files for x in vars(sys.modules[file]).values()]
    classes = [x for x in values if isinstance(x, type) and issubclass(x, nn.Module) and x.__module__ in files]
    verdicts = [provenance.judge_method(x) for x in classes]
    if any("Attention" in x.__name__ for x in classes) and not any(map(generic.uses_registry, verdicts)):
        return "its attention does not go through transformers' AttentionInterface"
    if any(map(_names_sdpa, [*classes, *(x for x in values if type(x) is dict)])):
        return "its code tests for 'sdpa' by name"
    keywords = {string for verdict in verdicts if generic.uses_registry(verdict) for string in verdict.strings}
    if not has_sdpa and ("softcap" not in keywords or "s_aux" in keywords):  # s_aux holds attention sinks
        return "it needs more than sdpa and a softcap"
    return None


def _own_sub_configs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Those for other parts of the same file, which may be plain modules that are never asked."""
    for name in config.sub_configs:
        if type(sub_config := getattr(config, name, None)).__module__ == type(config).__module__:
            yield from (sub_config, *_own_sub_configs(sub_config))


@functools.wraps(_stock_check)
def _check(self: PreTrainedModel, requested_attention: str | None, *args: Any, **kwargs: Any) -> str:
    vars(self).pop(generic.CHOSEN, None)
    if requested_attention != generic.NAME:
        return _stock_check(self, requested_attention, *args, **kwargs)
    default = _stock_check(self, None, *args, **kwargs)
    if (obstacle := _obstacle(type(self), default == "sdpa")) is None:
        vars(self)[generic.CHOSEN] = True
        return generic.NAME
    warnings.warn(f"{type(self).__name__} runs {default} attention, and not fasttx's, because {obstacle}", stacklevel=2)
    for config in _own_sub_configs(self.config):
        if internals.attention_name(config) == generic.NAME:
            internals.set_attention_name(config, default)
    return default


PreTrainedModel.get_correct_attn_implementation = _check
