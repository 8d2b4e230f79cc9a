"""From a batch and what its caller will read, to the tokens that are computed."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import needs_grad
from fasttx.reference.attention import Options
from fasttx.runtime import graphs
from fasttx.runtime.cache import MAX_SCRATCH_BYTES, Entry, capacity_for
from fasttx.runtime.packing import Layout, Packing, full_packing
from fasttx.runtime.stack import Stack
from fasttx.runtime.summary import MAX_SMALL_BATCH, BatchSummary, Indices

EVERYONE = Options(1.0)
# "zeros": a query that sees no key gets zeros. "spread": it attends to all positions alike, as under an additive mask.
# "blank": every padded position attends so, and has no embedding. The last two need the padding, so nothing is packed.
PaddedQueries = Literal["zeros", "spread", "blank"]
Recording = Literal["graph", "program"] | None


class Memory(NamedTuple):
    """An encoder's output, for cross attention."""

    states: Tensor  # [batch, seq, width]
    visibility: Options = EVERYONE
    mask: Tensor | None = None  # with the summary, stands in for `visibility` where the queries are packed
    summary: BatchSummary | None = None


class Past(NamedTuple):
    """The caller's key-value cache, which the batch continues."""

    length: int  # the columns that it has seen
    mask: Tensor | None  # [batch, length + seq]
    # Appends to a layer. Its result starts with the keys that the layer kept and the new ones, and may have room left.
    extend: Callable[[int, Tensor, Tensor], Entry]
    entries: Sequence[Entry] | None  # what it holds, if other tensors may take their place
    is_private: bool  # no user sees its tensors, so they may share memory with earlier ones


class Batch(NamedTuple):
    """A padded batch. Tensors are [batch, seq]; types and positions may have one row for all."""

    tokens: Tensor  # ids, or vectors with a third dimension
    mask: Tensor | None = None  # nonzero where a key is attended
    types: Tensor | None = None
    positions: Tensor | None = None
    document_starts: Tensor | None = None  # True at the first token of each document, if rows may hold several
    visibility: Options = EVERYONE  # on top of `mask`. Tokens can be packed only if it holds no tensor.
    memory: Memory | None = None
    summary: BatchSummary | None = None  # None where the host has not waited for the device
    padded_queries: PaddedQueries = "zeros"
    past: Past | None = None  # nothing is packed then, and `positions` is given


class Needs(NamedTuple):
    """Which positions and outputs the caller will read."""

    # What outputs hold where the mask has padding: stock's values, anything, or zeros. In the last two
    # cases, the positions that the next four fields name get stock's values all the same.
    padding: Literal["stock", "unread", "zeros"] = "stock"
    first: bool = False  # column 0
    read: Tensor | None = None  # bool [batch, seq]
    labelled: Tensor | None = None  # bool [batch, seq]
    pooled: int | Tensor | None = None  # a column, or one for each row, beside which no last state is read
    only_labelled: bool = False  # no last state is read beside those of `labelled` and `first`
    hidden_states: bool = False
    attentions: bool = False
    keys: bool = False
    indices: tuple[Indices, ...] = ()  # to be checked in the call's one wait


class Plan(NamedTuple):
    needs: Needs
    layout: Layout
    masked: bool  # False where the mask is known to drop nothing
    recording: Recording = None
    trains: bool = False


def shown_positions(mask: Tensor, needs: Needs) -> Tensor:
    """Bool [batch, seq]: the positions that get stock's values although padding is given up."""
    shown = mask != 0
    for flags in (needs.read, needs.labelled):
        shown = shown if flags is None else shown | flags
    return shown | (torch.arange(mask.shape[1], device=mask.device) == 0) if needs.first else shown


def _graph_limit(stack: Stack, batch: Batch, needs: Needs, trains: bool) -> int:
    """The most rows for which a graph serves this call."""
    if stack.graphs is None or not graphs.available(stack.like):
        return 0
    if not trains:
        return graphs.MAX_INFERENCE_TOKENS
    suits = stack.training and not needs.keys and not batch.tokens.requires_grad and graphs.suits_training()
    return graphs.MAX_TRAINING_TOKENS if suits else 0


def _continued_recording(stack: Stack, batch: Batch, needs: Needs, backend: Backend) -> Recording:
    past, (size, seq) = batch.past, batch.tokens.shape[:2]
    shows_more = needs.hidden_states or needs.attentions or batch.padded_queries != "zeros"
    if past is None or past.entries is None or stack.training or shows_more:
        return None
    keys = past.entries[0][0]
    buffer_bytes = 2 * len(past.entries) * keys.nbytes // keys.shape[2] * capacity_for(past.length + seq)
    if seq <= graphs.MAX_CONTINUED_TOKENS and _graph_limit(stack, batch, needs, trains=False):
        return "graph" if buffer_bytes <= graphs.MAX_CONTINUED_BYTES else None
    # The buffer has a slot for every column, also in a layer whose window has dropped it.
    fits = buffer_bytes <= MAX_SCRATCH_BYTES or (
        past.is_private and buffer_bytes <= 8 * sum(keys.nbytes for keys, _ in past.entries)
    )
    return "program" if fits and stack.programs is not None and backend.records(stack.like, size * seq) else None


def plan(stack: Stack, batch: Batch, needs: Needs, backend: Backend, *, always_pack: bool = False) -> Plan:
    """Changes nothing, and waits for nothing."""
    summary, mask, device = batch.summary, batch.mask, batch.tokens.device
    if needs.padding == "unread" and (needs.hidden_states or needs.attentions or needs.keys):  # these show it
        needs = needs._replace(padding="stock")
    if needs.hidden_states or needs.attentions:
        needs = needs._replace(pooled=None, only_labelled=False)
    masked = mask is not None and (summary is None or summary.has_padding)
    trains = torch.is_grad_enabled() and (bool(stack.trained) or needs_grad(batch.tokens))

    packing: Packing | None = None
    recording: Recording = None
    if batch.past is not None:
        recording = None if trains else _continued_recording(stack, batch, needs, backend)
    elif summary is not None and not needs.attentions and batch.padded_queries == "zeros":
        pack = functools.partial(Packing, summary, device, skip=needs.padding != "stock", keep_first=needs.first)
        if not needs.hidden_states and batch.memory is None:
            limit = _graph_limit(stack, batch, needs, trains)
            if 0 < summary.tokens <= limit and (bucketed := pack(bucketed=True)).rows <= limit:
                packing, recording = bucketed, "graph"
            elif stack.programs is not None and not trains and backend.records(stack.like, summary.tokens):
                is_full = (
                    summary.tokens <= MAX_SMALL_BATCH and not summary.has_padding and summary.document_starts is None
                )
                packing = full_packing(len(summary.keys), summary.seq) if is_full else pack()
                recording = None if summary.has_holes else "program"
        if packing is None and (masked or always_pack or summary.document_starts is not None):
            packing = pack()

    shown = None
    if mask is not None and masked and needs.padding == "zeros" and not (packing and packing.only_attended):
        shown = shown_positions(mask, needs)
    return Plan(needs, Layout(packing, shown), masked, recording, trains)
