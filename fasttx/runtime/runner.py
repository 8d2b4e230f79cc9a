"""The one layer loop, for Hugging Face models, `fasttx.nn` and generation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx.ops.attention import constant_bounds
from fasttx.ops.backends import Backend, fp32_backend
from fasttx.ops.dispatch import needs_grad
from fasttx.reference.attention import Options
from fasttx.reference.norm import NO_NORM
from fasttx.runtime.attention import Context, Observed, cache_entries
from fasttx.runtime.block import Stream, apply_pending_residual, transformer_block
from fasttx.runtime.cache import KVCache
from fasttx.runtime.embedding import embed, with_default_indices
from fasttx.runtime.packing import Packing, packed_visibility, split_table
from fasttx.runtime.plan import EVERYONE, Batch, Memory, Plan
from fasttx.runtime.read_rows import LabelledRows, ReadRows, pooled_rows
from fasttx.runtime.stack import Layer, LayerModule, Stack, with_tensors


class Result(NamedTuple):
    last: Tensor  # [batch, seq, width], or [batch, width] if a position is pooled
    hidden_states: tuple[Tensor, ...] = ()  # each layer's input
    observed: tuple[Observed, ...] = ()  # one for each layer
    projected: Tensor | None = None  # column 0 through the stack's `pooler`, if a recording has done that


class _Rows(NamedTuple):
    """A packed batch: all that a recording reads beside the weights and the sequences' bounds."""

    tokens: Tensor
    types: Tensor | None
    positions: Tensor
    slots: Tensor | None
    read: ReadRows | None

    def flat(self) -> tuple[Tensor | None, ...]:
        return *self[:-1], *(self.read or [None] * len(ReadRows._fields))

    @staticmethod
    def of(tokens: Tensor, types: Tensor | None, positions: Tensor, slots: Tensor | None, *read: Any) -> "_Rows":
        """The reverse of `flat`."""
        return _Rows(tokens, types, positions, slots, None if read[0] is None else ReadRows(*read))


def _whole_block(context: Context, x: Tensor, layer: Layer) -> tuple[Tensor | None, ...]:
    """With nothing left pending, because checkpointing and FSDP look at what passes between layers."""
    stream, observed = transformer_block(Stream(x), layer, context)
    return apply_pending_residual(stream, context.backend), *observed


def _hidden_state(stream: Stream, c: Context) -> tuple[Tensor, Stream]:
    """The state that the caller gets, and a stream whose gradient passes through it, but which keeps its precision."""
    x = apply_pending_residual(stream._replace(dtype=None), c.backend)
    state = c.layout.output(x if stream.dtype is None else x.to(stream.dtype))
    if x.requires_grad:
        rounded = c.layout.pack(state)
        x = rounded if stream.dtype is None else rounded + (x - rounded).detach()
    return state, Stream(x, dtype=stream.dtype)


def _in_fp32(stack: Stack, x: Tensor, c: Context) -> Backend | None:
    """The back end, if a 16-bit model's layers round nothing. That needs every activation to be the runner's own."""
    if not stack.may_widen or (backend := fp32_backend(c.backend, stack.like)) is None or x.dtype != stack.like.dtype:
        return None
    shares_heads = c.wants_keys or c.wants_qkv or c.wants_weights or c.cache is not None or c.past is not None
    trains = needs_grad(x, c.visibility.bias, *stack.trained)
    return None if shares_heads or trains or c.memory is not None else backend


def run_layers(stack: Stack, x: Tensor, c: Context, read: ReadRows | None = None, keep_states: bool = False) -> Result:
    """`last` is in the layers' layout, or has only the rows `read`. The other results are as the caller gets them."""
    dtype = None
    if (backend := _in_fp32(stack, x, c)) is not None:
        dtype, c = x.dtype, c._replace(backend=backend)
        x = backend.add_norm(x, None, NO_NORM, dtype=torch.float32).y
    embedded, stream, states, observed = x, Stream(x), [], []
    for index, (layer, rotary) in enumerate(zip(stack.layers, stack.rotaries, strict=True)):
        if keep_states:
            state, stream = _hidden_state(stream, c)
            states.append(state if dtype is None else state.to(dtype))
        context = c._replace(layer=index, rotary=rotary, read=read if index == len(stack.layers) - 1 else None)
        if isinstance(layer, LayerModule):
            y, *tensors = layer.call(
                apply_pending_residual(stream, c.backend), functools.partial(_whole_block, context)
            )
            assert y is not None
            stream, seen = Stream(y), Observed(*tensors)
        else:
            stream, seen = transformer_block(stream, layer, context)
        observed.append(seen)
        if index == 0 and stack.convolution is not None:
            padded = c.layout.unpack(embedded), c.layout.unpack(apply_pending_residual(stream, c.backend))
            stream = Stream(c.layout.pack(stack.convolution(*padded, c.mask)))
    last = apply_pending_residual(stream._replace(dtype=dtype or stream.dtype), c.backend, stack.final_norm)
    return Result(last, tuple(states), tuple(observed))


def _padded(stack: Stack, batch: Batch, plan: Plan, backend: Backend, read: ReadRows | None) -> Result:
    x, needs, (size, seq) = batch.tokens, plan.needs, batch.tokens.shape[:2]
    positions = batch.positions
    if positions is None and (stack.embedding is not None or any(stack.rotaries)):
        positions = torch.arange(seq, device=x.device).expand(size, seq)
    if stack.embedding is not None and positions is not None:
        types = None if batch.types is None else batch.types.flatten()
        indices = with_default_indices(stack.embedding, types, positions.flatten(), batch.positions is None)
        x = embed(stack, backend, x.flatten(0, 1), *indices).unflatten(0, (size, seq))
    if batch.padded_queries == "blank" and batch.mask is not None:
        x = x * batch.mask[..., None].to(x.dtype)

    visibility, memory = batch.visibility, batch.memory
    mask = batch.past.mask if batch.past is not None else batch.mask if plan.masked else None
    if mask is not None:
        visibility = visibility._replace(key_mask=mask.bool()[:, None, None])
    if batch.document_starts is not None and (batch.summary is None or batch.summary.document_starts is not None):
        document = batch.document_starts.cumsum(1)
        visibility = visibility._replace(mask=(document[:, :, None] == document[:, None])[:, :, None])
    context = Context(
        backend,
        visibility,
        positions,
        plan.layout,
        batch.mask,
        memory=None if memory is None else memory.states,
        memory_visibility=None if memory is None else memory.visibility,
        past=batch.past,
        wants_keys=needs.keys,
        wants_weights=needs.attentions,
        padded_queries=batch.padded_queries if plan.masked else "zeros",
    )
    read = read if needs.pooled is None else pooled_rows(stack, batch, needs.pooled, None, positions)
    return run_layers(stack, x.contiguous(), context, read, needs.hidden_states)


def _pack(stack: Stack, batch: Batch, plan: Plan, packing: Packing, cache: KVCache | None) -> _Rows:
    slots = None
    if cache is not None and batch.positions is not None:
        slots = packing.pack(cache.slots(batch.positions))
        slots[packing.tokens :] = cache.spare_slot
    positions, pooled = packing.columns if batch.positions is None else packing.pack(batch.positions), plan.needs.pooled
    return _Rows(
        tokens=packing.pack(batch.tokens),
        types=None if batch.types is None else packing.pack(batch.types),
        positions=positions,
        slots=slots,
        read=None if pooled is None else pooled_rows(stack, batch, pooled, packing, positions),
    )


def _with_defaults(stack: Stack, batch: Batch, rows: _Rows) -> _Rows:
    types, positions = with_default_indices(stack.embedding, rows.types, rows.positions, batch.positions is None)
    return _Rows(rows.tokens, types, positions, rows.slots, rows.read)


def _with_packed_memory(c: Context, memory: Memory, queries: Options) -> Context:
    assert memory.summary is not None and queries.cu_q is not None
    packing = Packing(memory.summary, memory.states.device, skip=True)
    keys = packed_visibility(*packing.sequences(), packing.shape.longest, packing.key_mask(memory.mask))
    visibility = keys._replace(cu_q=constant_bounds(queries.cu_q[:]), longest_q=queries.longest_q)
    return c._replace(memory=packing.pack(memory.states), memory_visibility=visibility)


def _packed(
    stack: Stack, batch: Batch, rows: _Rows, sequences: Options, c: Context, keep_states: bool = False
) -> Result:
    x = embed(stack, c.backend, rows.tokens, rows.types, rows.positions)
    visibility = sequences._replace(left=batch.visibility.left, right=batch.visibility.right)
    c = c._replace(visibility=visibility, positions=rows.positions, slots=rows.slots)
    c = c if batch.memory is None else _with_packed_memory(c, batch.memory, visibility)
    return run_layers(stack, x, c, rows.read, keep_states)


def _flat(result: Result) -> tuple[Tensor, ...]:
    """A result as a recording hands it out."""
    return result.last, *(seen.qkv for seen in result.observed if seen.qkv is not None)


def _from_graph(
    stack: Stack, batch: Batch, rows: _Rows, plan: Plan, c: Context, confirm: Callable[[], None]
) -> Sequence[Tensor]:
    packing, graphs = plan.layout.packing, stack.graphs
    assert packing is not None and graphs is not None
    shape = packing.recorded_shape(plan.trains or stack.reads_longest)
    key = (shape, batch.visibility.left, batch.visibility.right, batch.positions is None, c.wants_qkv)
    inputs = (packing.table, packing.key_mask(batch.mask), *rows.flat())

    def forward(stack: Stack, table: Tensor, key_mask: Tensor | None, *rows: Any) -> tuple[Tensor, ...]:
        sequences = packed_visibility(*split_table(table, shape), shape.longest, key_mask)
        return _flat(_packed(stack, batch, _with_defaults(stack, batch, _Rows.of(*rows)), sequences, c))

    def forward_on(weights: Sequence[Tensor], *inputs: Any) -> Tensor:
        return forward(with_tensors(stack, dict(zip(map(id, stack.trained), weights, strict=True))), *inputs)[0]

    if plan.trains:
        confirm()
        return (graphs.train(key, forward_on, stack.trained, inputs, stack.like),)
    outputs = graphs.replay(key, inputs, stack.like)
    confirm()  # while the device works
    return outputs or graphs.run(key, functools.partial(forward, stack), inputs, stack.like)


def _pooler_rows(stack: Stack, plan: Plan, rows: _Rows) -> Tensor | None:
    """Which of the last states the pooler reads, if no gradient can pass through it. It is cheaper when recorded."""
    packing = plan.layout.packing
    if stack.pooler is None or packing is None or torch.is_grad_enabled():
        return None
    if not plan.needs.first or packing.shape.sequences != packing.batch_shape[0]:
        return None
    return packing.rows_at(0) if rows.read is None else torch.arange(packing.shape.sequences, device="cpu")


def _from_program(stack: Stack, batch: Batch, rows: _Rows, plan: Plan, c: Context) -> Sequence[Any]:
    """Gives `projected`, which may be None, first."""
    packing, programs = plan.layout.packing, stack.programs
    assert packing is not None and programs is not None
    longest, first = packing.recorded_shape(stack.reads_longest).longest, _pooler_rows(stack, plan, rows)

    def forward(key_range: Tensor, bounds: Tensor, first: Tensor | None, *rows: Any) -> tuple[Tensor, ...]:
        outputs = _flat(_packed(stack, batch, _Rows.of(*rows), packed_visibility(key_range, bounds, longest), c))
        if first is None or stack.pooler is None:
            return outputs
        return c.backend.project(c.backend.gather_rows(outputs[0], first), [stack.pooler]), *outputs

    inputs = (*packing.sequences(), first, *_with_defaults(stack, batch, rows).flat())
    outputs = programs.run((longest, batch.visibility.left, batch.visibility.right, c.wants_qkv), forward, inputs)
    return (None, *outputs) if first is None else tuple(outputs)


def _recorded(stack: Stack, batch: Batch, rows: _Rows, plan: Plan, c: Context, confirm: Callable[[], None]) -> Result:
    outputs: Sequence[Any]
    if plan.recording == "graph":
        outputs = None, *_from_graph(stack, batch, rows, plan, c, confirm)
    else:
        outputs = _from_program(stack, batch, rows, plan, c)
    projected, last, *qkvs = outputs
    layers = [layer for layer in stack.layers if isinstance(layer, Layer)] if qkvs else []
    entries = (
        cache_entries(qkv, layer.attention.kv_heads, plan.layout) for qkv, layer in zip(qkvs, layers, strict=True)
    )
    return Result(last, observed=tuple(Observed(keys, values) for keys, values in entries), projected=projected)


def run(
    stack: Stack,
    batch: Batch,
    plan: Plan,
    backend: Backend,
    cache: KVCache | None = None,
    confirm: Callable[[], None] = lambda: None,
) -> Result:
    """A pass over whole sequences. With `cache`, the keys and values of the packed tokens go there, by position.

    `confirm` raises if `stack` is out of date. It is called before any work but the replay of a graph.
    """
    needs, packing, shape = plan.needs, plan.layout.packing, batch.tokens.shape[:2]
    if plan.recording != "graph":
        confirm()
    if callable(stack.embedding):
        batch = batch._replace(tokens=stack.embedding(batch.tokens, batch.types, batch.positions), types=None)
    types, positions = (x if x is None or x.shape == shape else x.expand(shape) for x in (batch.types, batch.positions))
    batch = batch._replace(types=types, positions=positions)

    labelled = None if plan.recording else LabelledRows.of(batch, needs, packing)
    read = None if labelled is None else labelled.read()
    if packing is None:
        result = _padded(stack, batch, plan, backend, read)
    elif plan.recording is not None:
        context = Context(backend, EVERYONE, cache=cache, wants_qkv=needs.keys)
        result = _recorded(stack, batch, _pack(stack, batch, plan, packing, cache), plan, context, confirm)
    else:
        rows, key_mask = (
            _with_defaults(stack, batch, _pack(stack, batch, plan, packing, cache)),
            packing.key_mask(batch.mask),
        )
        sequences = packed_visibility(*packing.sequences(), packing.shape.longest, key_mask)
        context = Context(backend, EVERYONE, layout=plan.layout, mask=batch.mask, cache=cache, wants_keys=needs.keys)
        result = _packed(stack, batch, rows._replace(read=read or rows.read), sequences, context, needs.hidden_states)
    if labelled is not None:
        result = result._replace(
            last=labelled.scatter(result.last, shape if packing is None else packing.columns.shape)
        )
    return result._replace(last=plan.layout.output(result.last) if needs.pooled is None else result.last[: shape[0]])


def step(stack: Stack, ids: Tensor, positions: Tensor, slots: Tensor, backend: Backend, cache: KVCache) -> Tensor:
    """The last states, [batch, width], of each sequence's newest token. `cache.lengths` counts it already."""
    context = Context(backend, EVERYONE, positions, cache=cache, slots=slots, reads_cache=True)
    return run_layers(stack, embed(stack, backend, ids, None, positions), context).last
