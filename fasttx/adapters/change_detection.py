"""Detects what a user-defined streamer changes while the generation loop runs."""

import asyncio
import operator
import queue
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation import BaseStreamer

from fasttx.adapters.family import at
from fasttx.adapters.head_reading import describe_head
from fasttx.adapters.reading import BaseDescription
from fasttx.ops.dispatch import autocast_dtype
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.session import Decoder
from fasttx.runtime.state import require_unobserved_ops, state_of
from fasttx.runtime.unsupported import Unsupported

type DecoderReader = Callable[[PreTrainedModel], tuple[Decoder, BaseDescription]]

_QUEUE_TYPES = {
    transformers.TextStreamer: type(None),
    transformers.TextIteratorStreamer: queue.Queue,
    transformers.AsyncTextIteratorStreamer: asyncio.Queue,
}


def runs_user_code(streamer: BaseStreamer | None) -> bool:
    """Return False if there is no streamer, or if it and its tokenizer are transformers' own and unpatched."""
    if streamer is None:
        return False
    if _QUEUE_TYPES.get(type(streamer)) is not type(getattr(streamer, "text_queue", None)):
        return True
    inspector = Inspector()
    try:
        inspector.origin(streamer, "the streamer", "put")
        return not inspector.origin(streamer.tokenizer, "the tokenizer", "decode").startswith("transformers.")
    except Unsupported:
        return True


class ChangeDetector:
    """Compares the model, torch's modes and the call's `rules` (processors and criteria) with their initial state.

    Weights are read in place, so their values need no check.
    """

    def __init__(self, model: PreTrainedModel, rules: list[object], read_decoder: DecoderReader) -> None:
        self._model, self._rules, self._read_decoder = model, rules, read_decoder
        self._frequencies: list[tuple[Tensor, Tensor]] = []  # a rotary buffer that the loop copied, and its values
        self._snapshot = self._take_snapshot()
        if self._snapshot is not None and self._snapshot[0].changing_rotaries is not None:
            rotary = at(model.base_model, model.base_model.fasttx_family.rotary)
            self._frequencies = [(buffer, buffer.clone()) for buffer in rotary.buffers()]

    def _take_snapshot(self) -> list[Any] | None:
        """Return objects whose identity changes with that state, or None if the loop cannot run the model."""
        if state_of(self._model) is None:
            return None
        try:
            require_unobserved_ops()
            decoder, base = self._read_decoder(self._model)
            head = describe_head(self._model)
        except Unsupported:
            return None
        modes = decoder.backend, autocast_dtype(decoder.stack.like), torch.is_grad_enabled()
        return [base, head, *modes, *(value for rule in self._rules for value in vars(rule).values())]

    def is_unchanged(self) -> bool:
        if self._snapshot is None or (current := self._take_snapshot()) is None:
            return False
        is_same = len(current) == len(self._snapshot) and all(map(operator.is_, current, self._snapshot))
        return is_same and all(torch.equal(buffer, values) for buffer, values in self._frequencies)
