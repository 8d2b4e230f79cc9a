"""The accelerated base model: its entry point, and stock's outputs from the runner's result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache
from transformers.utils import ModelOutput, logging

from fasttx.adapters import caches, caller, new_releases
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.arguments import given_cache, padded_queries, read_batch
from fasttx.adapters.layer import FusedLayer as FusedLayer  # pickles of release 0.1.0 look for it here
from fasttx.adapters.member import FamilyMember
from fasttx.adapters.pooler import pool
from fasttx.adapters.reading import BaseDescription, read_base
from fasttx.adapters.swap import named_arguments
from fasttx.ops.backends import Backend, choose_backend
from fasttx.runtime import continuation, runner
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.plan import Batch, Needs, Plan, plan
from fasttx.runtime.state import (
    HoldsReading,
    State,
    note_fallback,
    require_unobserved_ops,
    set_state,
    state_of,
    with_description,
)
from fasttx.runtime.unsupported import Unsupported

_logger: Any = logging.get_logger("transformers.fasttx")  # follows transformers' verbosity, as stock's warning does


class BaseCall(NamedTuple):
    output: ModelOutput
    batch: Batch
    plan: Plan
    as_tuple: bool


class FusedBase(FamilyMember, HoldsReading):
    def forward(self, *args: object, **kwargs: object) -> Any:
        if (state := state_of(self)) is not None:
            needs = caller.needs_of(self) or Needs("zeros" if state.skip_padding else "stock")
            try:
                call = call_base(self, args, kwargs, needs)
                return _as_tuple(self, call.output) if call.as_tuple else call.output
            except Unsupported as reason:
                note_fallback(self, reason.args[0])
        return super().forward(*args, **kwargs)


def _as_tuple(base: FusedBase, output: ModelOutput) -> tuple[Any, ...]:
    family, values = base.fasttx_family, output.to_tuple()
    if family.is_self_contained and family.pooler is not None and output.pooler_output is None:
        return values[0], None, *values[1:]
    return values


def _option(base: PreTrainedModel, d: BaseDescription, arguments: dict[str, Any], name: str) -> Any:
    """The config's, unless the call gives one. To a self-contained model, None is none."""
    if name in arguments and not (arguments[name] is None and base.fasttx_family.is_self_contained):
        return arguments[name]
    return d.defaults[name]


def read(base: FusedBase, inspector: Inspector) -> BaseDescription:
    description = read_base(base, inspector)
    new_releases.require_same_answers(base, _switch_on)
    return description


def _switch_on(base: FusedBase) -> None:
    set_state(base, State())


def call_base(
    base: FusedBase, args: tuple[Any, ...], kwargs: dict[str, Any], needs: Needs, keeps_cache: bool = True
) -> BaseCall:
    """The fused `forward`. Without `keeps_cache`, no key-value cache is made that the caller did not bring."""
    require_unobserved_ops()
    return with_description(base, read, functools.partial(_call, base, args, kwargs, needs, keeps_cache))


def _has_attention_weights(base: PreTrainedModel) -> bool:
    """Whether the model's attention implementation returns weights to a call that requests them."""
    name = internals.attention_name(base.config)
    if name in ("flex_attention", "fasttx"):  # flex attention returns its log-sum-exp in their place on a GPU
        raise Unsupported(f"a call set output_attentions under {name!r}; set the attention implementation to 'eager'")
    if name != "eager" and not torch.compiler.is_compiling():
        _logger.warning_once(f"{name!r} attention returns no weights for output_attentions=True; set it to 'eager'")
    return name == "eager"


def _needs(base: PreTrainedModel, arguments: dict[str, Any], needs: Needs, d: BaseDescription) -> Needs:
    """The caller's, and those of the base model's own outputs."""
    hidden_states = _option(base, d, arguments, "output_hidden_states")
    if not isinstance(hidden_states, bool | None):
        raise Unsupported("a call selected hidden states by index; pass output_hidden_states=True to fuse it")
    if hidden_states and getattr(base.config, "tie_last_hidden_states", None) is False:
        raise Unsupported("its config unties the last hidden state; unset tie_last_hidden_states to fuse it")
    if d.padding_refusal is not None:
        needs = needs._replace(padding="stock", pooled=None, only_labelled=False)
    elif d.pooler is not None:
        needs = needs._replace(first=True)
    attentions = _option(base, d, arguments, "output_attentions") and _has_attention_weights(base)
    return needs._replace(hidden_states=bool(hidden_states), attentions=bool(attentions))


def _call(
    base: PreTrainedModel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    needs: Needs,
    keeps_cache: bool,
    d: BaseDescription,
    confirm: Callable[[], None],
) -> BaseCall:
    arguments, stack, backend = named_arguments(d.parameters, args, kwargs), d.stack, choose_backend(d.stack.like)
    use_cache, cache = given_cache(base, arguments, d)
    needs = _needs(base, arguments, needs, d)._replace(keys=use_cache and (keeps_cache or cache is not None))
    if needs.keys and needs.padding == "zeros" and caches.exposes_padding(cache, d.attentions):
        needs = needs._replace(padding="stock")
    batch = read_batch(base, arguments, d, needs, backend, use_cache=use_cache, cache=cache)
    if d.changing_rotaries is not None:
        stack = stack._replace(graphs=None, programs=None)
    planned = plan(stack, batch, needs, backend)
    if (treatment := padded_queries(base, batch, planned.needs, d)) != batch.padded_queries:
        batch = batch._replace(padded_queries=treatment)
        planned = plan(stack, batch, needs, backend)
    if isinstance(cache, StaticCache) and (needs.attentions or treatment != "zeros"):
        raise Unsupported("a call's result showed the unused slots of a StaticCache; pass a DynamicCache to fuse it")
    if d.changing_rotaries is not None:
        seq, device = batch.tokens.shape[1], batch.tokens.device
        last = (
            torch.full((1, 1), seq - 1, device=device) if batch.positions is None else batch.positions.amax().view(1, 1)
        )
        stack = stack._replace(rotaries=d.changing_rotaries(last))

    if batch.past is not None and planned.recording is not None:
        confirm()
        result = continuation.replay(stack, batch, planned, backend)
    else:
        result = runner.run(stack, batch, planned, backend, confirm=confirm)
    if batch.summary is not None and (state := state_of(base)) is not None:
        packing = planned.layout.packing
        state.tokens_attended += batch.summary.tokens
        state.tokens_computed += batch.tokens.shape[:2].numel() if packing is None else packing.tokens
    output = _output(base, d, result, batch, planned.needs, cache, backend)
    _add_layer_outputs(base, output, result, planned.needs, bool(_option(base, d, arguments, "output_attentions")))
    return BaseCall(output, batch, planned, _option(base, d, arguments, "return_dict") is False)


def _store(cache: Cache, d: BaseDescription, result: runner.Result, batch: Batch) -> None:
    """Layers that have extended the cache themselves observe no keys."""
    tokens = batch.tokens
    entries = [(keys, values) for keys, values, *_ in result.observed if keys is not None and values is not None]
    length = tokens.shape[1] + (0 if batch.past is None else batch.past.length)
    caches.store(cache, d.stack, caches.stream_dtype(d.stack, tokens), entries, length)


def _output(
    base: PreTrainedModel,
    d: BaseDescription,
    result: runner.Result,
    batch: Batch,
    needs: Needs,
    cache: Cache | None,
    backend: Backend,
) -> ModelOutput:
    # A head that pools one position finds its state wherever it looks.
    last = result.last if needs.pooled is None else result.last[:, None].expand(-1, batch.tokens.shape[1], -1)
    fields: dict[str, Any] = {"last_hidden_state": last}
    if d.pooler is not None:
        fields["pooler_output"] = pool(d.pooler, last, result.projected, backend)
    if needs.keys:
        fields[internals.CACHE] = cache = DynamicCache(config=base.config) if cache is None else cache
        _store(cache, d, result, batch)
    return internals.model_output(getattr(base.fasttx_definitions, base.fasttx_family.output), fields)


def _add_layer_outputs(
    base: PreTrainedModel, output: ModelOutput, result: runner.Result, needs: Needs, output_attentions: bool
) -> None:
    """As in stock, a requested field for which no layer returns a tensor is an empty tuple."""
    for name in internals.recorded_outputs(base) if needs.hidden_states or output_attentions else ():
        if name == "hidden_states" and needs.hidden_states:
            output[name] = (*result.hidden_states, output.last_hidden_state)
        elif name != "hidden_states" and output_attentions:
            has_weights = name == "attentions" and needs.attentions
            output[name] = tuple(seen.weights for seen in result.observed) if has_weights else ()
