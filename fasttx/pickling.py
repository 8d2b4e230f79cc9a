"""The one name of fasttx that a pickle of an accelerated model holds. It must stay where it is."""

import importlib
from typing import Any

# The keys are part of the format. What they point to may move.
OWN_MODULE = "own module"
_CLASSES = {
    "state": "fasttx.runtime.state:State",
    "generic state": "fasttx.adapters.generic:GenericState",
    "base": "fasttx.adapters.base_model:FusedBase",
    "layer": "fasttx.adapters.layer:FusedLayer",
    "head": "fasttx.adapters.heads:FusedHead",
    "generator": "fasttx.adapters.generate:FusedGenerator",
    "rms norm": "fasttx.adapters.generic:FusedRMSNorm",
    "sentence model": "fasttx.adapters.sentence:MaskedPooling",
    **{
        f"nn.{name}": f"fasttx.nn:{name}"
        for name in (
            *("LayerNorm", "RMSNorm", "MultiheadAttention", "Transformer"),
            *("TransformerEncoder", "TransformerDecoder", "TransformerEncoderLayer", "TransformerDecoderLayer"),
        )
    },
}


def _load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def kind_of(mixin: type) -> str:
    return next(kind for kind, path in _CLASSES.items() if path.endswith(f":{mixin.__name__}"))


def rebuild(kind: str, stock: type | None = None) -> Any:
    """An empty state, or an empty module of the class that `accelerate` gives a `stock` one."""
    if kind == OWN_MODULE:
        return object.__new__(_load("fasttx.adapters.own_modules:routed_class")(stock))
    cls = _load(_CLASSES[kind])
    return object.__new__(cls if stock is None else _load("fasttx.adapters.swap:accelerated_class")(stock, cls))
