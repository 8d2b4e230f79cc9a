"""The accelerated task model: it tells its base model which positions it will read."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from fasttx.adapters import caller
from fasttx.adapters.arguments import tokens_of
from fasttx.adapters.family import Head, LanguageHead
from fasttx.adapters.head_reading import describe_head
from fasttx.adapters.language_head import language_forward
from fasttx.adapters.member import FamilyMember
from fasttx.adapters.swap import named_arguments
from fasttx.ops.dispatch import is_plain, ops_are_observed
from fasttx.reference.loss import Labels
from fasttx.runtime.known_modules import hooks_on
from fasttx.runtime.plan import Needs, shown_positions
from fasttx.runtime.state import HoldsReading, State, note_fallback, state_of
from fasttx.runtime.unsupported import Unsupported


def _columns(tokens: Tensor) -> Tensor:
    return torch.arange(tokens.shape[1], device=tokens.device).expand(tokens.shape[:2])


def _last_token(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The column that a decoder's classifier pools in each row: the last whose id is not the padding's."""
    padding = model.config.pad_token_id
    by_id = padding is not None and not tokens.is_floating_point()
    return (_columns(tokens) * (tokens != padding)).amax(1) if by_id else _columns(tokens)[:, -1]


def _labels(head: Head, arguments: dict[str, Any], tokens: Tensor) -> Labels | None:
    """Each flat position's label, after any shift."""
    if arguments.get("labels") is None or head.masks_loss:
        return None
    language = head if isinstance(head, LanguageHead) else None
    causal, shifted = language is not None and language.causal, arguments.get("shift_labels")
    ignore_index = arguments.get("ignore_index", -100) if language and language.uses_loss_function else -100
    target = shifted if causal and shifted is not None else arguments["labels"]
    fits = isinstance(target, Tensor) and is_plain(target) and target.numel() == tokens.shape[0] * tokens.shape[1]
    if not fits or target.dtype != torch.int64 or (language is None and "ignore_index" in arguments):
        raise Unsupported("a call's labels were not one int64 class for each position")
    if causal and shifted is None:
        target = F.pad(target[..., 1:], (0, 1), value=ignore_index)
    return Labels(target.to(tokens.device).flatten(), ignore_index=ignore_index)


def _kept_columns(kept: object, tokens: Tensor) -> Tensor | None:
    """The positions that `logits_to_keep` selects, unless that is all of them."""
    if isinstance(kept, int):
        return None if kept == 0 else _columns(tokens) >= (tokens.shape[1] - kept if kept > 0 else -kept)
    raise Unsupported("a call passed a tensor as logits_to_keep; pass a number to let it skip padding")


def _zero_unread(logits: Tensor, shown: Tensor) -> Tensor:
    """Out of autograd's sight, so that the tensor stays the one that the loss was computed from."""
    shown = shown if logits.dim() == 2 else shown[..., None]
    if torch.compiler.is_compiling():
        return torch.where(shown, logits, 0)
    logits.data.masked_fill_(~shown, 0)
    return logits


class FusedHead(FamilyMember, HoldsReading):
    fasttx_heads: ClassVar[tuple[Head | Callable[[Any], Head]]]  # in a tuple, so that a function is no method
    base_model: PreTrainedModel
    config: PreTrainedConfig

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        if "fasttx_stock" in vars(cls):
            cls.fasttx_heads = (cls.fasttx_family.heads.get(cls.fasttx_name, Head("all")),)

    @property
    def fasttx_head(self) -> Head:
        (head,) = self.fasttx_heads
        return head if isinstance(head, Head) else head(self)

    def forward(self, *args: object, **kwargs: object) -> Any:
        if (state := state_of(self)) is None or ops_are_observed():
            return super().forward(*args, **kwargs)
        if self.fasttx_head.reads != "all":
            try:
                return _fused_forward(self, state, super().forward, args, kwargs)
            except Unsupported as reason:
                note_fallback(self, reason.args[0])
        return caller.call_with_needs(self.base_model, Needs(), functools.partial(super().forward, *args, **kwargs))


def _fused_forward(model: FusedHead, state: State, stock: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    head, d = model.fasttx_head, describe_head(model)
    arguments = named_arguments(d.parameters, args, kwargs)
    tokens, needs = tokens_of(arguments), Needs("zeros" if state.skip_padding else "unread")
    if head.reads in ("first", "masked"):
        needs = needs._replace(first=True, pooled=0 if head.reads == "first" else None)
        return caller.call_with_needs(model.base_model, needs, lambda: stock(*args, **kwargs))

    if not isinstance(tokens, Tensor) or tokens.dim() != 2 + tokens.is_floating_point() or tokens.numel() == 0:
        raise Unsupported("a call's input was not [batch, seq] ids or their vectors; flatten it to that shape")
    if head.reads == "last":
        pooled = _last_token(model, tokens)
        needs = needs._replace(read=_columns(tokens) == pooled[:, None], pooled=pooled)
        return caller.call_with_needs(model.base_model, needs, lambda: stock(*args, **kwargs))

    if "logits_to_keep" in arguments and "logits_to_keep" not in d.parameters:
        raise Unsupported("a call passed logits_to_keep, which this head does not read; leave it out to fuse it")
    labels, kept = _labels(head, arguments, tokens), _kept_columns(arguments.get("logits_to_keep", 0), tokens)
    labelled = None if labels is None else (labels.target != labels.ignore_index).view(tokens.shape[:2])
    needs = Needs(
        "zeros" if state.skip_padding else "stock" if kept is None else "unread", read=kept, labelled=labelled
    )
    if arguments.get("logits_to_keep") == 1 and labels is None:
        needs = needs._replace(pooled=tokens.shape[1] - 1)
    as_dict = arguments.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict

    # An unknown hook gets here only in a checkpoint's recomputation, whose forward it did not see.
    output, may_bypass_base = None, hooks_on(model.base_model) in ("none", "unknown")
    if isinstance(head, LanguageHead) and (kept is None or labels is None) and may_bypass_base:
        with contextlib.suppress(Unsupported):  # the base model says why, when stock code calls it
            output = language_forward(model, d, arguments, needs, labels, state.loss_only and model.training)
    if output is None:
        output = caller.call_with_needs(model.base_model, needs, lambda: stock(*args, **kwargs | {"return_dict": True}))
        name, mask = head.logits if isinstance(head, LanguageHead) else "logits", arguments.get("attention_mask")
        if state.skip_padding and kept is None and isinstance(mask, Tensor) and mask.shape == output[name].shape[:2]:
            output[name] = _zero_unread(output[name], shown_positions(mask.to(tokens.device), needs))
    return output if as_dict else output.to_tuple()
