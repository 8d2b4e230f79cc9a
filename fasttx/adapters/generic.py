"""Attention and norms for the Hugging Face models that have no family.

`accelerate` leaves the config's attention implementation at "sdpa", because transformers, the Trainer and TRL branch
on that name. It marks the attention modules instead, and the registry's "sdpa" entry dispatches on the mark.
"""

import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.findings import Findings
from fasttx.ops.attention_api import by_query, with_bool_mask
from fasttx.ops.attention_checks import default_scale
from fasttx.ops.backends import choose_backend
from fasttx.ops.checks import check_broadcast
from fasttx.ops.dispatch import autocast, is_plain, ops_are_observed
from fasttx.ops.norm_api import rms_norm
from fasttx.ops.recomputation import repeat_choice
from fasttx.ops.sdpa import is_left_to_torch
from fasttx.reference import attention as reference
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.runtime import provenance
from fasttx.runtime.inspector import patched_method
from fasttx.runtime.state import State, state_of
from fasttx.runtime.verdicts import judge_function

NAME = "fasttx"
CHOSEN = "_fasttx_attention"  # an attribute of a model, and so part of the format of its pickles
FUSED_SDPA = "_fasttx_sdpa"  # marks an attention module; likewise part of the pickle format
_SUPPORTED_KEYWORDS = ("dropout", "scaling", "is_causal", "position_bias")
_STOCK_SDPA = "transformers.integrations.sdpa_attention.sdpa_attention_forward"
_ATTENTION, _MASKS = internals.attention_registries("transformers.modeling_utils")


def sdpa_is_stock() -> bool:
    verdict = judge_function(internals.registered(_ATTENTION, "sdpa"))
    return verdict.origin == _STOCK_SDPA and verdict.patched is None


def _can_fuse_call(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return not ops_are_observed() and all(map(is_plain, (query, key, value))) and repeat_choice(NAME, sdpa_is_stock())


def _has_sdpa_dispatcher() -> bool:
    return provenance.defining_module(internals.registered(_ATTENTION, "sdpa")) == __name__


def _register_sdpa_dispatcher() -> None:
    """Wrap the registry's stock "sdpa" entry. Modules without the `FUSED_SDPA` mark still run that entry."""
    if _has_sdpa_dispatcher() or not sdpa_is_stock():
        return
    stock_sdpa = internals.registered(_ATTENTION, "sdpa")
    assert callable(stock_sdpa)
    # Every keyword that the stock function may read and `_attention` does not, such as output_attentions.
    stock_keywords = {*inspect.signature(stock_sdpa).parameters, *provenance.judge_function(stock_sdpa).strings}
    unsupported_keywords = tuple(name for name in sorted(stock_keywords) if name not in _SUPPORTED_KEYWORDS)

    @functools.wraps(stock_sdpa)
    def dispatch_sdpa(
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if (
            not getattr(module, "__dict__", {}).get(FUSED_SDPA)
            or args
            or any(name in unsupported_keywords and x is not None and x is not False for name, x in kwargs.items())
            or not _can_fuse_call(query, key, value)
            or is_left_to_torch(query, key, value, attention_mask, kwargs.get("dropout", 0.0))
        ):
            return stock_sdpa(module, query, key, value, attention_mask, *args, **kwargs)
        options = {name: x for name, x in kwargs.items() if name in _SUPPORTED_KEYWORDS}
        return _attention(module, query, key, value, attention_mask, **options)

    AttentionInterface.register("sdpa", dispatch_sdpa)


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """The "fasttx" implementation: "sdpa" without its copies of grouped heads. That runs if patched, and in a trace.

    It has no softcap, so a call with one is always computed here, as "eager" defines it.
    """
    if args or not (_can_fuse_call(query, key, value) or kwargs.get("softcap") is not None):
        return _ATTENTION["sdpa"](module, query, key, value, attention_mask, *args, **kwargs)
    if getattr(getattr(module, "config", None), "output_attentions", False):
        kwargs["output_attentions"] = True
    return _attention(module, query, key, value, attention_mask, **kwargs)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    softcap: float | None = None,
    **_: object,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (autocast(x).transpose(1, 2) for x in (query, key, value))
    if k.shape[0] != q.shape[0] or q.shape[2] % k.shape[2]:
        q, k, v = (x.expand(max(q.shape[0], k.shape[0]), -1, max(q.shape[2], k.shape[2]), -1) for x in (q, k, v))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    right = q.shape[1] - k.shape[1] if causal and attention_mask is None and q.shape[1] > 1 else UNBOUNDED
    scale, softcap = default_scale(scaling, q.shape[3]), None if softcap is None else float(softcap)
    o = Options(scale, right=right, softcap=softcap, dropout_p=float(dropout))
    for name, x in (("attention_mask", attention_mask), ("position_bias", position_bias)):
        if x is not None:
            check_broadcast(name, x, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
    if attention_mask is not None and attention_mask.dtype != torch.bool:
        position_bias = attention_mask if position_bias is None else position_bias + attention_mask
    elif attention_mask is not None and position_bias is not None:  # as in stock, a query that sees no key sees all
        lowest = max(torch.finfo(k.dtype).min, torch.finfo(position_bias.dtype).min)
        position_bias = torch.where(attention_mask, position_bias, lowest)
    elif attention_mask is not None:
        o = with_bool_mask(o, by_query(attention_mask))
    if position_bias is not None:
        o = o._replace(bias=by_query(position_bias))
    if output_attentions:
        weights = reference.weights(q, k, o)
        return reference.weigh(weights, v, o._replace(key_mask=None)).contiguous(), weights
    return choose_backend(q, k, v).attend(q, k, v, o)[0].contiguous(), None


def _mask(*args: object, **kwargs: object) -> Any:
    return _MASKS["sdpa"](*args, **kwargs)


# Without the second entry, transformers builds no mask at all and padding is attended.
AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, _mask)


class GenericState(State):
    """Unpickling one registers the attention functions that the model needs in this process."""

    kind = "generic state"

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        _register_sdpa_dispatcher()


def is_chosen(module: nn.Module) -> bool:
    """Whether the user asked this model for fasttx's attention by name, as `fasttx.hf` lets them."""
    return CHOSEN in vars(module) and internals.attention_name(module.config) == NAME


def _has_softcap(module: nn.Module) -> bool:
    is_set = any("softcap" in name and value is not None for name, value in vars(module).items())
    return is_set and "softcap" in provenance.judge_method(type(module)).strings


def _configs(modules: list[nn.Module]) -> list[tuple[Any, list[nn.Module]]]:
    """Each config, with the modules that hold it."""
    holders: dict[int, tuple[Any, list[nn.Module]]] = {}
    for m in modules:
        if isinstance(config := vars(m).get("config"), PreTrainedConfig):
            holders.setdefault(id(config), (config, []))[1].append(m)
    return list(holders.values())


def uses_registry(verdict: provenance.Verdict) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in verdict.bindings.names


def _iter_attention_modules(modules: list[nn.Module]) -> Iterator[tuple[nn.Module, str | None]]:
    """Yield each module that takes its attention function from the registry, with its implementation's name."""
    for config, holders in _configs(modules):
        for module in holders:
            if uses_registry(provenance.judge_method(type(module))):
                yield module, internals.attention_name(config)


def fuse_attention(modules: list[nn.Module]) -> None:
    restore_attention(modules)  # in a pickle of an earlier release, `accelerate` has renamed the implementation
    for module, name in _iter_attention_modules(modules):
        if name == "sdpa" and not _has_softcap(module):
            vars(module)[FUSED_SDPA] = True
            _register_sdpa_dispatcher()


def restore_attention(modules: list[nn.Module], even_if_chosen: bool = False) -> None:
    """Back to the stock attention that gives the same answers."""
    for module in modules:
        vars(module).pop(FUSED_SDPA, None)
    for config, holders in _configs(modules):
        if internals.attention_name(config) == NAME and (even_if_chosen or not any(map(is_chosen, holders))):
            internals.set_attention_name(config, "eager" if any(map(_has_softcap, holders)) else "sdpa")


def _get_fallback_reason(module: nn.Module, name: str | None) -> str | None:
    """Return why `module`, whose implementation is `name`, runs stock attention, or None if it is fused."""
    if name != NAME and _has_softcap(module):
        cause = "it has a softcap, which sdpa lacks; import fasttx.hf and set it to 'fasttx'"
        return f"its attention stays on {name}, because {cause}"
    if name not in (NAME, "sdpa"):
        return f"its attention stays on {name}; set it to 'sdpa' and call accelerate again"
    if not sdpa_is_stock():
        return "transformers' sdpa attention is patched, and runs as it is; undo the patch to fuse it"
    if name == "sdpa" and not (FUSED_SDPA in vars(module) and _has_sdpa_dispatcher()):
        return "its attention has changed since accelerate; call accelerate again"
    return None


def describe_attention(modules: list[nn.Module]) -> tuple[bool, list[str]]:
    """Whether any attention is fused at this moment, and why the rest is not."""
    reasons = [_get_fallback_reason(module, name) for module, name in _iter_attention_modules(modules)]
    if not reasons and any("Attention" in type(m).__name__ for m in modules):
        reasons.append("its attention does not go through transformers' AttentionInterface, so fasttx cannot reach it")
    return None in reasons, [reason for reason in dict.fromkeys(reasons) if reason is not None]


def examine_chosen(module: nn.Module) -> dict[int, Findings]:
    """By `id`, the outermost models that have fasttx's attention by name, unless their state says as much."""
    if isinstance(state_of(module), GenericState):
        return {}
    if is_chosen(module):
        is_fused, reasons = describe_attention(list(module.modules()))
        return {id(module): Findings(["attention"] * is_fused, reasons)}
    return {key: findings for child in module.children() for key, findings in examine_chosen(child).items()}


def _instructions(cls: type) -> object:
    chain = provenance.unwrap(getattr(cls, "forward", None))
    if not chain or not provenance.defining_module(chain[-1]).startswith("transformers."):
        return cls
    return chain[-1].__code__.co_code, chain[-1].__code__.co_names, chain[-1].__code__.co_consts


def is_rms_norm(cls: type) -> bool:
    """transformers copies these two classes into each model's file, and others that differ share their names."""
    is_stock = "Norm" in cls.__name__ and provenance.judge_method(cls).patched is None
    return is_stock and _instructions(cls) in (_instructions(LlamaRMSNorm), _instructions(T5LayerNorm))


class FusedRMSNorm(nn.Module):
    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states
        if (
            ops_are_observed()
            or x.dtype != self.weight.dtype
            or self.weight.shape != x.shape[-1:]
            or repeat_choice(self, patched_method(self))
        ):
            return super().forward(x)
        return rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)
