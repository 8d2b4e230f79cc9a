"""SentenceTransformer objects: where the pooling is masked, nothing that `encode` returns can show the padding."""

import inspect
from typing import Any

from torch import nn

from fasttx.adapters import caller
from fasttx.adapters.base_model import FusedBase
from fasttx.runtime.inspector import Inspector, is_observed
from fasttx.runtime.plan import Needs
from fasttx.runtime.state import state_of
from fasttx.runtime.unsupported import Unsupported

_AFTER_POOLING = ("Dense", "Normalize", "LayerNorm", "Dropout")  # these treat each vector alone


def is_sentence_model(cls: type) -> bool:
    """Not a subclass with an `encode` of its own, which could read the token embeddings."""
    owner = next((base for base in cls.__mro__ if "encode" in vars(base)), cls)
    return owner.__name__ == "SentenceTransformer" and owner.__module__.startswith("sentence_transformers.")


def masked_base(model: Any) -> FusedBase:
    """The base model whose padded positions `encode` cannot show. Raises Unsupported if that is not certain."""
    inspector, names = Inspector(), []
    for path, module in (("it", model), *model.named_children()):
        origin = inspector.origin(module, path if module is model else f"its module {path}", allow_autocast=True)
        names.append(origin.split(".")[-2] if origin.startswith("sentence_transformers.") else "")
        if is_observed(module, allow_autocast=True):
            raise Unsupported("a hook or wrapper sees its token embeddings; remove that to skip the padding")
    if names[1:3] != ["Transformer", "Pooling"] or any(name not in _AFTER_POOLING for name in names[3:]):
        raise Unsupported("its modules may read padded positions; pass skip_padding=True if they do not")
    base = model[0].auto_model
    if type(base).__module__.startswith("peft.") and not is_observed(base):
        base = base.get_base_model()
    if not isinstance(base, FusedBase) or state_of(base) is None:
        raise Unsupported(f"fasttx has no family for {type(base).__name__}, so its padding is computed")
    if is_observed(base):
        raise Unsupported("a hook or wrapper sees its token embeddings; remove that to skip the padding")
    return base


class MaskedPooling(nn.Module):
    """Only `encode` skips padding: `forward` returns the token embeddings too."""

    def encode(self, *args: object, **kwargs: object) -> Any:
        stock = super().encode  # type: ignore[misc]
        try:
            base = masked_base(self)
        except Unsupported:
            return stock(*args, **kwargs)
        given = dict(zip(inspect.signature(stock).parameters, args, strict=False)) | kwargs if len(args) > 1 else kwargs
        state = state_of(base)
        if given.get("output_value", "sentence_embedding") is None or (state is not None and state.skip_padding):
            return stock(*args, **kwargs)
        modes = getattr(self[1], "pooling_mode", "cls")  # type: ignore[index]
        return caller.call_with_needs(base, Needs("unread", first="cls" in modes), lambda: stock(*args, **kwargs))
