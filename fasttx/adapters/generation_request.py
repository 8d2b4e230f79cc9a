"""From the arguments of `generate`'s decoding method to a request for the fast loop."""

from typing import Any, NamedTuple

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
from transformers.generation import BaseStreamer

from fasttx.adapters import caches, rotary_switches
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.change_detection import runs_user_code
from fasttx.adapters.reading import BaseDescription
from fasttx.adapters.sampling_rules import read_sampling, read_stopping
from fasttx.runtime.generation import context_length
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.session import Decoder, Request
from fasttx.runtime.summary import BatchSummary, Indices, summarize_batch
from fasttx.runtime.unsupported import Unsupported

_KNOWN_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", "tokenizer", internals.CACHE)
_OUTPUTS_BY_LAYER = ("output_attentions", "output_hidden_states")


class Call(NamedTuple):
    """What stock's decoding method is given."""

    ids: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    inputs: dict[str, Any]

    @property
    def users_cache(self) -> Cache | None:
        """The key-value cache, if the caller keeps it or gets it back."""
        cache = self.inputs.get(internals.CACHE)
        return cache if self.config.return_dict_in_generate or internals.is_users_cache(cache) else None


def check_options(call: Call, synced_gpus: bool) -> None:
    config = call.config
    if synced_gpus:
        raise Unsupported("a call set synced_gpus; leave it out to get the fast loop")
    # The kind of cache makes no difference to the tokens, so the loop's own may stand in for one that nobody sees.
    if config.cache_implementation not in (None, "dynamic", "static"):
        raise Unsupported("a call set cache_implementation; leave it out to get the fast loop")
    for name in ("prefill_chunk_size", *(_OUTPUTS_BY_LAYER if config.return_dict_in_generate else ())):
        if getattr(config, name, None):
            raise Unsupported(f"a call set {name}; leave it out to get the fast loop")
    for name, value in call.inputs.items():
        if value is None or (value is False and name in _OUTPUTS_BY_LAYER):
            continue
        if name not in _KNOWN_INPUTS or (name == "logits_to_keep" and not isinstance(value, int)):
            raise Unsupported(f"a call passed {name}; leave it out to get the fast loop")


def _cached_columns(call: Call, base: BaseDescription) -> int:
    cache = call.inputs.get(internals.CACHE)
    if cache is None and call.inputs.get("use_cache"):
        raise Unsupported("a call set use_cache, but `generate` made no cache; pass a DynamicCache")
    if cache is None or (call.config.cache_implementation == "static" and call.users_cache is None):
        return 0
    if type(cache) is not DynamicCache or not call.inputs.get("use_cache"):
        raise Unsupported("a call's cache was no DynamicCache, or went with use_cache=False")
    caches.require_known(cache)
    caches.require_fitting_windows(cache, base.attentions)
    if caches.is_fresh(cache):
        return 0
    if call.users_cache is None:
        raise Unsupported("a call continued a cache that `generate` was not given")
    return caches.checked_length(cache, base.attentions, base.stack.like, len(call.ids), 0)


def _summarize_prompt(call: Call, d: Decoder, base: BaseDescription, cached: int, new_tokens: int) -> BatchSummary:
    """Of the cached columns and the new ones. The ids may leave out those that are cached, if a mask covers both."""
    ids, mask, positions = call.ids, call.inputs.get("attention_mask"), call.inputs.get("position_ids")
    given = [x for x in (mask, positions) if x is not None]
    if ids.numel() == 0 or any(x.device != d.stack.like.device or x.dim() != 2 for x in (ids, *given)):
        raise Unsupported("the prompt was empty, or not [batch, seq] on the model's device; move it there")
    columns = internals.mask_length(call.config, ids) if mask is None else mask.shape[1]
    if (
        columns <= cached
        or columns not in (ids.shape[1], cached + ids.shape[1])
        or any(x.shape[1] != columns for x in given)
    ):
        raise Unsupported("the prompt, its mask and its cache did not fit each other; pass the whole text and its mask")

    attended = ids.new_ones((len(ids), columns), dtype=torch.bool) if mask is None else mask.bool()
    unusual = None if positions is None else (positions != attended.cumsum(1) - 1) & attended
    words = [Indices("input_ids", ids, base.sizes.words)] if columns == ids.shape[1] and base.sizes.words else []
    prompt = summarize_batch(d.backend, attended, mask, labelled=unusual, indices=words)
    # The loop's cache closes up the holes that an earlier turn's padding has left, but a window counts them.
    closes_holes = call.users_cache is not None and positions is not None
    if prompt.labels or (prompt.key_end < columns).any() or (prompt.has_holes and not closes_holes):
        raise Unsupported("the prompts had positions of their own, or padding on the right; set padding_side='left'")
    if prompt.has_holes and columns + new_tokens > base.narrowest_window:
        raise Unsupported("a call's text had padding between its turns, and may outgrow the model's sliding window")
    if (context := context_length(d.stack)) is not None and prompt.keys.max() > context:
        raise IndexError(
            f"the prompt has {prompt.keys.max()} tokens, but the model has {context} positions: truncate it"
        )
    return prompt


def _padding_token(call: Call, classes: int) -> int:
    """A row that has ended reads it, as in stock. A single row never shows it."""
    if len(call.ids) == 1:
        return 0
    padding = internals.padding_token(call.config)
    if padding is None or not 0 <= (token := int(padding.flatten()[0])) < classes:
        raise Unsupported("there is no padding token in the vocabulary; pass pad_token_id")
    return token


def read_request(model: PreTrainedModel, call: Call, d: Decoder, base: BaseDescription) -> Request:
    inspector, config, has_user_code = Inspector(), call.config, runs_user_code(call.streamer)
    if has_user_code and not call.inputs.get("use_cache"):  # stock applies an edited weight to all earlier tokens too
        raise Unsupported("a call had a user-defined streamer and use_cache=False; pass use_cache=True")
    if has_user_code and internals.is_users_cache(call.users_cache):  # the loop updates that cache only at its end
        raise Unsupported(
            "a call had a user-defined streamer, which may use the cache that you passed; use TextStreamer"
        )
    for rules in (call.processors, call.criteria):
        inspector.class_origin(type(rules), type(rules).__name__, "__call__")
    stopping = read_stopping(call.criteria, inspector)
    sampling, unpenalised = read_sampling(call.processors, config.do_sample, call.ids, stopping, inspector)
    padding = _padding_token(call, base.sizes.words or 0) if stopping.end_tokens else 0
    cached = _cached_columns(call, base)
    new_tokens = max(stopping.max_length - call.ids.shape[1], 1)
    prompt = _summarize_prompt(call, d, base, cached, new_tokens)
    rotary_switches.require_one_context(model, cached, prompt.seq, new_tokens)
    if base.changing_rotaries is not None:
        rotary_switches.require_constant_frequencies(model.base_model, int(prompt.keys.max()), new_tokens)
    return Request(
        ids=call.ids,
        mask=call.inputs.get("attention_mask"),
        summary=prompt,
        new_tokens=new_tokens,
        sampling=sampling,
        unpenalised=unpenalised,
        end_tokens=torch.tensor([padding, *stopping.end_tokens], device="cpu"),
        criteria=stopping.on_host,
        is_streamed=call.streamer is not None,
        has_user_code=has_user_code,
        keeps=tuple(
            name
            for name in ("logits", "scores")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        ),
    )
