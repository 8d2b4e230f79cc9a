"""Replays a recording for a call that continues the caller's cache.

The cache's tensors move into a `KVCache`, each column to the slot of its number, and are copied out again. Only a
cache that no user sees stays there, as views. That memory is an input of the recording, so one recording serves every
cache of its batch size and capacity.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.attention import constant_bounds
from fasttx.ops.backends import Backend
from fasttx.reference.attention import Options
from fasttx.runtime.attention import Context, Observed
from fasttx.runtime.cache import KVCache
from fasttx.runtime.embedding import embed
from fasttx.runtime.plan import Batch, Plan
from fasttx.runtime.read_rows import ReadRows
from fasttx.runtime.runner import Result, run_layers
from fasttx.runtime.stack import Stack


class _Inputs(NamedTuple):
    memory: Tensor  # the cache's, as one row
    lengths: Tensor
    tokens: Tensor
    types: Tensor | None
    positions: Tensor
    slots: Tensor
    read: Tensor | None
    key_mask: Tensor | None
    cu_q: Tensor | None = None  # without these two, each sequence has one new token
    cu_k: Tensor | None = None


def _inputs(batch: Batch, plan: Plan, cache: KVCache) -> _Inputs:
    past, (size, seq), device = batch.past, batch.tokens.shape[:2], batch.tokens.device
    assert past is not None and batch.positions is not None
    # On a GPU the kernel for one token takes no mask.
    packed = seq > 1 or (past.mask is not None and plan.recording == "graph")
    pooled = None if seq == 1 else plan.needs.pooled
    inputs = _Inputs(
        memory=cache.memory[None],
        lengths=cache.lengths.fill_(past.length + seq),
        tokens=batch.tokens.flatten(0, 1),
        types=None if batch.types is None else batch.types.expand(size, seq).flatten(),
        positions=batch.positions.expand(size, seq).flatten(),
        slots=cache.slots(torch.arange(past.length, past.length + seq, device=device)[None]).flatten(),
        read=None if pooled is None else torch.arange(0, size * seq, seq, device=device) + pooled,
        key_mask=None if past.mask is None else cache.key_mask(past.mask, packed),
    )
    if not packed:
        return inputs
    cu_q = torch.arange(1, 2 * size + 1, dtype=torch.int32, device=device) // 2 * seq  # unused slots have no query
    return inputs._replace(cu_q=cu_q, cu_k=cache.bounds())


def _last_states(stack: Stack, x: _Inputs, cache: KVCache, backend: Backend) -> Tensor:
    visibility = Options(1.0, key_mask=x.key_mask)
    if x.cu_q is not None:
        visibility = visibility._replace(cu_q=constant_bounds(x.cu_q[:]), cu_k=x.cu_k, longest_k=cache.capacity)
    context = Context(backend, visibility, x.positions, cache=cache, slots=x.slots, reads_cache=True)
    embedded = embed(stack, backend, x.tokens, x.types, x.positions)
    return run_layers(stack, embedded, context, None if x.read is None else ReadRows(x.read)).last


def replay(stack: Stack, batch: Batch, plan: Plan, backend: Backend) -> Result:
    """What is observed of each layer is all that `batch.past` held, followed by the new tokens."""
    past, (size, seq) = batch.past, batch.tokens.shape[:2]
    assert past is not None and past.entries is not None and stack.programs is not None
    cache = KVCache.continuing(past.entries, past.length, seq, stack.programs.cache_scratch, lends=past.is_private)
    inputs = _inputs(batch, plan, cache)

    def forward(*tensors: Any) -> tuple[Tensor, ...]:
        x = _Inputs(*tensors)
        own = cache.on(x.memory[0], x.lengths)
        last = _last_states(stack, x, own, backend)
        return (last, own.take(x.slots)) if plan.recording == "graph" else (last,)  # a graph works on a copy

    key = ("continued", size, cache.capacity)
    if plan.recording == "graph":
        assert stack.graphs is not None
        last, appended = stack.graphs.run(key, forward, inputs, stack.like)
        cache.put(inputs.slots, appended)
    else:
        (last,) = stack.programs.run(key, forward, inputs, fixed_lengths=True)
    widths = [keys.shape[2] + seq for keys, _ in past.entries]
    entries = (cache.lend if past.is_private else cache.copies)(past.length + seq, widths)
    last = plan.layout.output(last.unflatten(0, (size, seq))) if plan.needs.pooled is None else last
    return Result(last, observed=tuple(Observed(*entry) for entry in entries))
