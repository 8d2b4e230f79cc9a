"""Reads a task model, to show that nothing in it looks at positions which its table says go unread."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import nn
from transformers import PreTrainedModel

from fasttx import torch_internals
from fasttx.adapters import new_releases
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.base_model import FusedBase
from fasttx.adapters.family import Head, LanguageHead, at
from fasttx.adapters.swap import parameter_names, swap
from fasttx.runtime.inspector import Inspector, features, is_observed
from fasttx.runtime.programs import ProgramCache
from fasttx.runtime.session import Session
from fasttx.runtime.stack import Linear
from fasttx.runtime.state import State, describe, set_state, state_of
from fasttx.runtime.unsupported import Unsupported

_PEFT_WRAPPER = "peft.utils.other.AuxiliaryTrainingWrapper.forward"
Sessions = WeakKeyDictionary[ProgramCache, dict[object, Session]]


class HeadDescription(NamedTuple):
    parameters: tuple[str, ...]  # of the stock `forward`
    decoder: Linear | None = None
    classes: int = 0
    called: tuple[str, ...] = ()
    # Generation's buffers and recordings, which go when this description or the base model's does.
    sessions: Sessions | None = None
    softcap: float | None = None  # of the logits


def _containers(model: PreTrainedModel) -> dict[str, str]:
    family = model.fasttx_family
    return {
        path: family.origin(template)
        for path, template in model.fasttx_head.classes.items()
        if hasattr(model.fasttx_definitions, family.class_name(template))
    }


def _require_pooling_heads(model: PreTrainedModel, inspector: Inspector) -> None:
    """All else sees only the pooled state, and may be anything. PEFT trains a copy of a head beside the original."""
    for path, origin in _containers(model).items():
        module = at(model, path)
        copies = [module]
        if inspector.origin(module, path) == _PEFT_WRAPPER:
            inspector.require(module, path, _PEFT_WRAPPER, may_be_sharded=True)
            copies = [module.original_module, *getattr(module, "modules_to_save", {}).values()]
        for head in copies:
            inspector.require(head, path, origin, may_be_sharded=True)


def _require_stock_loss(model: PreTrainedModel, head: Head, inspector: Inspector) -> None:
    """A loss of the user's own gets the logits of every position."""
    if isinstance(head, LanguageHead) and head.loss_module is not None:
        loss = at(model, head.loss_module)
        inspector.require(loss, head.loss_module, "torch.nn.modules.loss.CrossEntropyLoss.forward")
        if loss.weight is not None or (loss.ignore_index, loss.reduction, loss.label_smoothing) != (-100, "mean", 0):
            raise Unsupported(f"{head.loss_module} has settings of its own; only the default loss is fused")
    if "loss_function" in inspector.methods(model):
        origin = inspector.function(internals.loss_function(model, inspector), "its loss")
        expected = "ForCausalLMLoss" if isinstance(head, LanguageHead) and head.causal else "ForMaskedLMLoss"
        if not origin.startswith("transformers.loss.") or (
            isinstance(head, LanguageHead) and not origin.endswith(expected)
        ):
            raise Unsupported("it has a loss_function of its own; only the default loss is fused")


def _read(model: PreTrainedModel, inspector: Inspector) -> HeadDescription:
    head, base, containers = model.fasttx_head, model.base_model, _containers(model)
    inspector.origin(model, "it", entered=True)
    _require_stock_loss(model, head, inspector)
    for path, value in head.settings.items():
        if at(model, path) != value:
            raise Unsupported(f"{path} is {at(model, path)!r}; set it to {value!r} to fuse the head")
    if head.reads in ("first", "masked"):
        _require_pooling_heads(model, inspector)
        for path in head.before_pooling:
            inspector.require_token_wise(at(model, path), path)
            inspector.require_independent_tokens()
        return HeadDescription(parameter_names(type(model)))

    for path, child in torch_internals.children(model).items():
        if child is not None and child is not base and path != getattr(head, "loss_module", None):
            inspector.require_token_wise(child, path, tuple(containers.values()))
    if not isinstance(head, LanguageHead):
        inspector.require_independent_tokens()
        return HeadDescription(parameter_names(type(model)))

    for path, origin in containers.items():
        inspector.require(at(model, path), path, origin, may_be_sharded=path in head.transform)
    decoder = inspector.linear(at(model, head.decoder), head.decoder)
    inspector.require_independent_tokens()
    inspector.settings.append(vars(model.config))
    if (classes := features(decoder)[1]) != model.config.vocab_size:
        raise Unsupported(f"{head.decoder} has {classes} outputs; set config.vocab_size to that to fuse it")
    sessions: Sessions | None = None if inspector.is_for_one_call else WeakKeyDictionary()
    return HeadDescription(
        parameter_names(type(model)),
        decoder,
        model.config.vocab_size,
        tuple(inspector.called),
        sessions,
        at(model, head.softcap),
    )


def _switch_on(model: PreTrainedModel) -> None:
    swap(model.base_model, FusedBase)
    for module in (model, model.base_model):
        set_state(module, State())


def _read_head(model: nn.Module, inspector: Inspector) -> HeadDescription:
    description = _read(model, inspector)
    new_releases.require_same_answers(model, _switch_on)
    return description


def describe_head(model: PreTrainedModel) -> HeadDescription:
    """Raises Unsupported if the model, or a hook between it and its base model, may read any position."""
    base, name = model.base_model, model.base_model_prefix
    if not isinstance(base, FusedBase) or state_of(base) is None or base.fasttx_family is not model.fasttx_family:
        raise Unsupported(
            f"{name} is not an accelerated {model.fasttx_family.base}; put one there and call accelerate again"
        )

    def require_unobserved() -> None:
        if is_observed(base):
            raise Unsupported(
                f"{name} is hooked, wrapped or patched, and so shows its padding; remove that to fuse the head"
            )

    return describe(model, _read_head, base, require_unobserved)
