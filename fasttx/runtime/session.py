"""The buffers and recordings of one generation, and the steps that work on them."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import autocast_dtype
from fasttx.ops.tokens import Sampling, processed_scores
from fasttx.reference.loss import soft_cap
from fasttx.reference.tokens import Progress
from fasttx.runtime import graphs, runner
from fasttx.runtime.cache import Entry, KVCache
from fasttx.runtime.cuda_step import CudaStep
from fasttx.runtime.follower import Criteria
from fasttx.runtime.plan import Batch, Needs, plan
from fasttx.runtime.programs import ProgramCache
from fasttx.runtime.screening import ScreenedHead
from fasttx.runtime.stack import Layer, Linear, Stack, as_projection
from fasttx.runtime.summary import BatchSummary
from fasttx.torch_internals import disable_inference_mode
from fasttx_kernels.cpu import Workspace

# A kept session's capacity is rounded up, so that its recordings serve similar lengths. That adds fewer than
# SESSION_STEP slots a row, and at most SPARE_CACHE_BYTES or a quarter of the cache, whichever is more.
SESSION_STEP, SPARE_CACHE_BYTES = 256, 2**24
KEPT_SESSIONS, KEPT_GPU_BYTES, KEPT_CPU_BYTES = 4, 2**32, 2**29


class Decoder(NamedTuple):
    stack: Stack  # its embedding and layers are data, and all layers have the same heads
    head: Linear
    classes: int
    backend: Backend
    sessions: "dict[Any, Session] | None"  # where buffers and their recordings are kept; None for no recordings
    uses_graphs: bool
    softcap: float | None = None  # of the logits
    frequencies: Hashable = None  # tells apart the rotary frequencies of a model that has several sets
    workspace: Workspace | None = None  # of the model's CPU programs


class Prefilled(NamedTuple):
    """A prompt that the caller has run, into a cache of its own."""

    entries: Sequence[Entry]
    logits: Tensor  # [batch, classes], after any soft cap
    extend: Callable[[Sequence[Entry]], None]  # takes those of the new tokens but the last


class Request(NamedTuple):
    ids: Tensor  # [batch, seq], padded on the left
    mask: Tensor | None  # with `prefilled` it may have holes, and start before the ids
    summary: BatchSummary
    new_tokens: int
    sampling: Sampling
    unpenalised: Tensor  # [batch or 1, 1]: the columns of the prompt that the repetition penalty passes over
    end_tokens: Tensor  # the padding token, then those that end a row
    criteria: Criteria | None
    is_streamed: bool
    keeps: tuple[Literal["logits", "scores"], ...] = ()  # of each token, in fp32
    prefilled: Prefilled | None = None
    has_user_code: bool = False  # in the streamer. It may edit weights through `data`, which no check can detect.


def _iterate_tensors(part: object) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, tuple):
        for field in part:
            yield from _iterate_tensors(field)


class Session:
    """The buffers of one generation. They outlive it only where recordings have their addresses."""

    def __init__(self, d: Decoder, batch: int, capacity: int, end_tokens: int) -> None:
        like, layer = d.stack.like, d.stack.layers[0]
        assert isinstance(layer, Layer)
        self.stack = d.stack  # recordings read its frequencies, which may be one call's
        self._weights = list(_iterate_tensors((d.stack, d.head)))
        self._weight_addresses = list(map(Tensor.data_ptr, self._weights))
        self._pinned_storages: list[torch.UntypedStorage] = []
        heads = (layer.attention.kv_heads, layer.attention.head_dim)
        self.cache = KVCache.empty(like, len(d.stack.layers), batch, capacity, *heads)
        self.graphs = graphs.GraphCache() if d.uses_graphs else None
        records = d.sessions is not None and d.backend.records(like, batch)
        self.programs = ProgramCache(self._weights, d.workspace) if records else None
        self.calls_without_screen = 0
        self.seen = like.new_empty((batch, d.classes), dtype=torch.bool)
        self.progress = Progress(
            tokens=like.new_zeros((batch, capacity), dtype=torch.int64),
            made=like.new_zeros(batch, dtype=torch.int32),
            current=like.new_zeros(batch, dtype=torch.int64),
            lengths=self.cache.lengths,
            ended_at=like.new_zeros(batch, dtype=torch.int32),
            end_tokens=like.new_zeros(end_tokens, dtype=torch.int64),
        )
        self.cuda = CudaStep(d.stack, d.head, self.cache) if CudaStep.serves(d.stack, d.head, batch) else None

    @property
    def nbytes(self) -> int:
        return self.cache.memory.nbytes + self.seen.nbytes + (0 if self.cuda is None else self.cuda.nbytes)

    def pin_weights(self) -> None:
        """Keep the weights' storages alive: another thread may replace a parameter's `data` while a kernel reads it."""
        self._pinned_storages = list(map(Tensor.untyped_storage, self._weights))

    def unpin_weights(self) -> None:
        self._pinned_storages = []

    def have_weights_moved(self) -> bool:
        """Return whether an address in a recording is stale. This takes a seventh of the time of a fingerprint."""
        return list(map(Tensor.data_ptr, self._weights)) != self._weight_addresses

    def continue_from(self, smaller: "Session") -> None:
        self.cache.continue_from(smaller.cache)
        self.progress.tokens[:, : smaller.cache.capacity] = smaller.progress.tokens
        self.seen.copy_(smaller.seen)
        for name in ("made", "current", "ended_at", "end_tokens"):
            getattr(self.progress, name).copy_(getattr(smaller.progress, name))

    def prefill(self, d: Decoder, request: Request) -> tuple[Tensor, ...]:
        """Fills the cache from the prompts, and chooses the first token."""
        ids, p, seq = request.ids, self.progress, request.ids.shape[1]
        p.made.zero_()
        p.ended_at.zero_()
        p.lengths.copy_(torch.from_numpy(request.summary.keys), non_blocking=ids.is_cuda)
        p.end_tokens.copy_(request.end_tokens)
        columns = torch.arange(seq, device=ids.device)
        if request.sampling.repetition_penalty != 1:
            counts = (columns >= request.unpenalised.to(ids.device)).int().expand_as(ids)
            self.seen.copy_(torch.zeros_like(self.seen, dtype=torch.int32).scatter_add_(1, ids.long(), counts))
        logits = self._fill_cache(d, request)
        with contextlib.nullcontext() if self.graphs is None else self.graphs.take_turn(ids).between_captures():
            return self._choose(d, request, logits)

    def _fill_cache(self, d: Decoder, request: Request) -> Tensor:
        """Gives the logits that follow the prompts."""
        summary, mask, seq = request.summary, request.mask, request.summary.seq
        if request.prefilled is not None:
            attended = mask.bool() if mask is not None and summary.has_padding else None
            self.cache.load(request.prefilled.entries, seq, attended)
            return request.prefilled.logits
        positions = torch.arange(seq, device=request.ids.device) - (seq - self.cache.lengths[:, None])
        batch = Batch(request.ids, mask, positions=positions, summary=summary)
        stack = self.stack._replace(graphs=self.graphs, programs=self.programs)
        packed = plan(stack, batch, Needs("unread", pooled=seq - 1), d.backend, always_pack=True)
        return soft_cap(_head_logits(d, runner.run(stack, batch, packed, d.backend, self.cache).last), d.softcap)

    def _choose(self, d: Decoder, request: Request, logits: Tensor) -> tuple[Tensor, ...]:
        """Appends a token to each row, and gives what the request keeps of it."""
        sampling, kept = request.sampling, {}
        if request.keeps:
            kept["logits"] = logits = logits.to(torch.float32, copy=True)
        if "scores" in request.keeps:
            kept["scores"] = logits = processed_scores(logits, sampling, self.progress, self.seen)
            sampling = Sampling(sample=sampling.sample)
        d.backend.next_token(logits, sampling, self.progress, self.seen)
        if sampling.repetition_penalty != request.sampling.repetition_penalty:
            self.seen.scatter_(1, self.progress.current[:, None], True)
        return tuple(kept[name] for name in request.keeps)

    def screened_head(self, d: Decoder, request: Request) -> ScreenedHead | None:
        """For the rest of this call, if one serves. A soft cap would make ties of logits that lie far apart.

        After user code, validating the 8-bit copy would read the whole head, which costs as much as all logits do.
        """
        if self.programs is None or request.keeps or request.has_user_code or d.softcap is not None:
            return None
        if self.calls_without_screen:
            self.calls_without_screen -= 1
            return None
        return ScreenedHead.of(as_projection(d.head), len(request.ids), request.sampling, len(request.end_tokens) - 1)

    def _logits(self, d: Decoder, screened: ScreenedHead | None) -> Tensor:
        """Those that follow each row's newest token."""
        if self.cuda is not None:
            return self.cuda(self.progress.current, d.backend)

        def step(ids: Tensor, positions: Tensor, slots: Tensor) -> tuple[Tensor]:
            states = runner.step(self.stack, ids, positions, slots, d.backend, self.cache)
            return (_head_logits(d, states) if screened is None else states,)

        positions = self.cache.lengths - 1
        inputs = (self.progress.current, positions, self.cache.slots(positions))
        if self.programs is None:
            return step(*inputs)[0]
        (result,) = self.programs.run("logits" if screened is None else "states", step, inputs, fixed_lengths=True)
        return result if screened is None else screened(result, self.seen)

    def advance(self, d: Decoder, request: Request, steps: int, screened: ScreenedHead | None) -> tuple[Tensor, ...]:
        """Makes so many tokens, and gives what the request keeps of each in turn."""

        def run() -> tuple[Tensor, ...]:
            logits = (soft_cap(self._logits(d, screened), d.softcap) for _ in range(steps))
            return tuple(x for step in logits for x in self._choose(d, request, step))

        key = (steps, request.sampling, request.keeps)
        return run() if self.graphs is None else self.graphs.run(key, run, (), d.stack.like)

    def copy_entries(self, prompt: BatchSummary, start: int, end: int) -> list[Entry]:
        """Return copies of the keys and values of columns `start` to `end`, where 0 is the first new token.

        A column in a row's left padding gets those of the row's first token.
        """
        positions = (torch.from_numpy(prompt.keys)[:, None] + torch.arange(start, end, device="cpu")).clamp(min=0)
        taken = self.cache.take(self.cache.slots(positions.to(self.seen.device))).transpose(3, 4)
        return [(keys, values) for keys, values in taken]


def _head_logits(d: Decoder, states: Tensor) -> Tensor:
    return d.backend.project(states, [as_projection(d.head)])


def _get_session_settings(d: Decoder, request: Request) -> Hashable:
    return (
        request.ids.shape[0],
        request.end_tokens.numel(),
        autocast_dtype(d.stack.like),
        d.backend,
        d.uses_graphs,
        d.frequencies,
    )


def compute_slot_bytes(d: Decoder, request: Request) -> int:
    """Return the size of one cache slot for each row, over all layers."""
    like, layer = d.stack.like, d.stack.layers[0]
    assert isinstance(layer, Layer)
    element_count = 2 * len(d.stack.layers) * len(request.ids) * layer.attention.kv_heads * layer.attention.head_dim
    return element_count * (autocast_dtype(like) or like.dtype).itemsize


def _round_capacity(tokens: int, slot_bytes: int) -> int:
    max_step = max(SPARE_CACHE_BYTES // slot_bytes, tokens // 4, 1)
    step = min(1 << (max_step.bit_length() - 1), SESSION_STEP)
    return -(-tokens // step) * step


def _take_kept_session(d: Decoder, request: Request, tokens: int) -> Session | None:
    """Remove and return the smallest kept session with a capacity of at least `tokens`."""
    sessions, settings = d.sessions or {}, _get_session_settings(d, request)
    capacities = [capacity for other, capacity in list(sessions) if other == settings and capacity >= tokens]
    return sessions.pop((settings, min(capacities)), None) if capacities else None


def open_session(d: Decoder, request: Request, tokens: int) -> Session:
    """A kept session is taken out while in use, so that another thread makes its own."""
    capacity = tokens if d.sessions is None else _round_capacity(tokens, compute_slot_bytes(d, request))
    session = _take_kept_session(d, request, tokens)
    with disable_inference_mode(), torch.no_grad():
        session = session or Session(d, request.ids.shape[0], capacity, request.end_tokens.numel())
        session.pin_weights()
        if session.graphs is not None:
            session.graphs.take_turn(d.stack.like)
        if session.cuda is not None:
            session.cuda.refresh()
    return session


def keep_session(d: Decoder, request: Request, session: Session) -> None:
    """One that is full of graphs for earlier sampling options makes way for a fresh one."""
    if (sessions := d.sessions) is None or (session.graphs is not None and session.graphs.is_full):
        return
    limit = KEPT_CPU_BYTES if d.stack.like.is_cpu else KEPT_GPU_BYTES
    if session.nbytes > limit:
        return
    session.unpin_weights()  # the fingerprint is checked before the session is used again
    sessions[_get_session_settings(d, request), session.cache.capacity] = session
    while len(kept := list(sessions.items())) > KEPT_SESSIONS or sum(s.nbytes for _, s in kept) > limit:
        sessions.pop(kept[0][0], None)
