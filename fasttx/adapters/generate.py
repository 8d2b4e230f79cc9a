"""Puts the fast generation loop behind `generate`, for the calls whose every option it knows."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)
from transformers.generation import BaseStreamer, GenerateDecoderOnlyOutput

from fasttx.adapters import base_model, caches
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.change_detection import ChangeDetector
from fasttx.adapters.family import LanguageHead
from fasttx.adapters.generation_request import Call, check_options, read_request
from fasttx.adapters.head_reading import describe_head
from fasttx.adapters.heads import FusedHead
from fasttx.adapters.reading import BaseDescription
from fasttx.adapters.resumed_generation import resume_generation
from fasttx.ops.backends import choose_backend
from fasttx.runtime import graphs
from fasttx.runtime.cache import Entry
from fasttx.runtime.forward_wrappers import ForwardAutocast
from fasttx.runtime.generation import Generated, Generation
from fasttx.runtime.inspector import Inspector, is_observed
from fasttx.runtime.interrupts import call_with_autocast_restored
from fasttx.runtime.known_modules import hooks_on
from fasttx.runtime.move_locks import StepLock, call_with_step_lock
from fasttx.runtime.session import Decoder, Prefilled, Request
from fasttx.runtime.stack import Embedding, Layer, Stack
from fasttx.runtime.state import describe, note_fallback, require_unobserved_ops, state_of
from fasttx.runtime.unsupported import Unsupported

STOCK_LOOP = "generate takes the stock loop"


def has_generation_loop(model: FusedHead) -> bool:
    head = model.fasttx_head
    return isinstance(head, LanguageHead) and head.causal and not head.transform


def read_decoder(model: PreTrainedModel) -> tuple[Decoder, BaseDescription]:
    """The loop stands in for the stock loop, the model's `forward` and its base model's, all at once."""
    if not has_generation_loop(model):
        raise Unsupported("the fast loop does not know this head")
    head, base = describe_head(model), describe(model.base_model, base_model.read)
    Inspector().origin(model, "it", internals.GENERATION_STEPS, entered=True, allow_autocast=True)
    if is_observed(model, allow_autocast=True) or hooks_on(model) != "none" or hooks_on(model.base_model) != "none":
        raise Unsupported("the model is hooked, wrapped or sharded; generate with a plain one to get the fast loop")
    stack, layers = base.stack, [layer for layer in base.stack.layers if isinstance(layer, Layer)]
    if len(layers) < len(stack.layers) or not isinstance(stack.embedding, Embedding):
        raise Unsupported(
            "its layers are checkpointed or sharded, or its embeddings wrapped; call eval(), or unwrap them"
        )
    if len({(layer.attention.kv_heads, layer.attention.head_dim) for layer in layers}) > 1:
        raise Unsupported("its layers differ in their heads")
    if not base.causal:
        raise Unsupported("its attention is bidirectional")
    if refusal := base.cache_refusal or base.padding_refusal:
        raise Unsupported(refusal)
    if not base.has_one_dtype:
        raise Unsupported("its weights have several dtypes; cast the model to one")
    assert head.decoder is not None
    backend, sessions = choose_backend(stack.like), None
    uses_graphs = stack.graphs is not None and graphs.available(stack.like)
    if stack.programs is not None and head.sessions is not None and not head.called:
        sessions = (
            head.sessions.setdefault(stack.programs, {}) if uses_graphs or backend.records(stack.like, 1) else None
        )
    workspace = None if stack.programs is None else stack.programs.workspace
    stack = stack._replace(graphs=None, programs=None)  # those of a session read its own cache
    uses_graphs = uses_graphs and sessions is not None
    decoder = Decoder(stack, head.decoder, head.classes, backend, sessions, uses_graphs, head.softcap)
    return decoder._replace(workspace=workspace), base


def _with_frequencies(d: Decoder, base: BaseDescription, request: Request) -> Decoder:
    """Those that the model chooses for this prompt."""
    if base.changing_rotaries is None:
        return d
    rotaries = base.changing_rotaries(request.ids.new_full((1, 1), int(request.summary.keys.max()) - 1))
    distinct = {id(rotary): rotary for rotary in rotaries if rotary is not None}.values()
    frequencies = tuple((rotary.scale, *rotary.inv_freq.tolist()) for rotary in distinct)
    return d._replace(stack=d.stack._replace(rotaries=rotaries), frequencies=frequencies)


def _extend(cache: Cache, stack: Stack, entries: Sequence[Entry]) -> None:
    for layer, entry in enumerate(entries):
        caches.extend(cache, stack, stack.like.dtype, layer, *entry)


def _prefill_users_cache(model: PreTrainedModel, call: Call, d: Decoder) -> Prefilled | None:
    """A cache that the caller sees takes the prompt in a call of the model, and the new tokens when the loop ends."""
    if call.users_cache is None:
        return None
    output = internals.prefill(model, call.ids, call.config, {**call.inputs, "logits_to_keep": 1})
    cache = call.inputs[internals.CACHE] = output[internals.CACHE]  # Phi-3 may replace an empty cache
    entries = caches.entries_of(cache)[: len(d.stack.layers)]
    return Prefilled(entries, output.logits[:, -1], functools.partial(_extend, cache, d.stack))


def _run_fast_loop(model: PreTrainedModel, call: Call, synced_gpus: bool, step_lock: StepLock) -> Generated | str:
    """Return the new tokens or, before any side effect, the reason why the stock loop must run."""
    autocast = ForwardAutocast(model)
    with step_lock:
        try:
            require_unobserved_ops()
            check_options(call, synced_gpus)
            with autocast:  # the back end depends on it
                d, base = read_decoder(model)
            request = read_request(model, call, d, base)
        except Unsupported as unsupported:
            return str(unsupported)
        request = request._replace(prefilled=_prefill_users_cache(model, call, d))
        d = _with_frequencies(d, base, request)
        with autocast:
            rules = [*call.processors, *call.criteria]
            detector = ChangeDetector(model, rules, read_decoder) if request.has_user_code else None
            generation = Generation(d, request)
    on_token = autocast.exclude_callback(None if call.streamer is None else call.streamer.put)
    with autocast:
        generated = generation.run(step_lock, on_token, None if detector is None else detector.is_unchanged)
    if generated.suspension is not None and (cache := call.inputs.get(internals.CACHE)) is not None:
        _extend(cache, d.stack, generated.suspension.entries)
        generated.suspension.entries.clear()
    return generated


def _build_output(model: PreTrainedModel, call: Call, generated: Generated) -> Any:
    text, outputs = torch.cat([call.ids, generated.tokens], 1), generated.outputs
    if generated.suspension is not None:
        note_fallback(
            model, f"{STOCK_LOOP}: the model changed during a call; change it between calls for the fast loop"
        )
        text, outputs = resume_generation(model, call, text, outputs, generated.suspension.ended_rows)
    if call.streamer is not None:
        call.streamer.end()
    if not call.config.return_dict_in_generate:
        return text
    return GenerateDecoderOnlyOutput(sequences=text, **outputs, **{internals.CACHE: call.users_cache})


def _is_private(model: PreTrainedModel, cache: object) -> bool:
    """Whether only stock code sees this cache's tensors until `generate` returns."""
    if state_of(model) is None or type(cache) is not DynamicCache or internals.is_users_cache(cache):
        return False
    try:
        require_unobserved_ops()
        read_decoder(model)
    except Unsupported:
        return False
    return True


class FusedGenerator(internals.DecodingMethods, FusedHead):
    def fasttx_sample(
        self,
        stock: Callable[..., Any],
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        synced_gpus: bool = False,
        streamer: BaseStreamer | None = None,
        **inputs: Any,
    ) -> Any:
        rules = (logits_processor, stopping_criteria, generation_config)
        if state_of(self) is None:
            return stock(input_ids, *rules, synced_gpus=synced_gpus, streamer=streamer, **inputs)
        call = Call(input_ids, *rules, streamer, inputs)
        run_loop = functools.partial(_run_fast_loop, self, call, synced_gpus)
        result = call_with_autocast_restored(lambda: call_with_step_lock((self, self.base_model), run_loop))
        if isinstance(result, Generated):
            return _build_output(self, call, result)
        return self._fasttx_stock_loop(
            result, stock, input_ids, *rules, synced_gpus=synced_gpus, streamer=streamer, **inputs
        )

    def fasttx_other_method(self, name: str, stock: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        reason = f"the fast loop does not know {name}; greedy search and sampling get it"
        cache = kwargs.get(internals.CACHE)
        with caches.updating_in_place(cache) if _is_private(self, cache) else contextlib.nullcontext():
            return self._fasttx_stock_loop(reason, stock, *args, **kwargs)

    def _fasttx_stock_loop(self, reason: str, stock: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if (state := state_of(self)) is not None:
            note_fallback(self, f"{STOCK_LOOP}: {reason}")
            if state.skip_padding and kwargs.get("logits_to_keep", 1) in (0, None):
                kwargs["logits_to_keep"] = 1  # says that the last position is read, even if it is padding
        return stock(*args, **kwargs)
