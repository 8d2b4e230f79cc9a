"""Attention on packed sequences in plain PyTorch: by reading their lengths, or without doing so."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.attention import with_checked_biases
from fasttx.ops.backends.padded_attention import Attended, attend_padded
from fasttx.ops.dispatch import is_eager, is_traced
from fasttx.reference.attention import UNBOUNDED, Options, no_rows, split_bias, stretches

MAX_SLOTS_A_TOKEN = 4  # in one padded batch


def _bounds(o: Options) -> tuple[Tensor, Tensor]:
    if o.cu_q is None or o.cu_k is None or o.mask is not None or o.bias is not None:
        raise ValueError("packed attention needs the bounds of both queries and keys, and takes no mask or bias")
    return o.cu_q, o.cu_k


class _Shape(NamedTuple):
    """Of one sequence."""

    n_q: int
    n_k: int
    first_key: int
    end_key: int
    solid: int  # 1 if the key mask has no holes between them


def _bias_of_run(bias: Tensor | None, count: int, length: int, rows: slice) -> Tensor | None:
    """From a run's part of a relative-position bias to the `rows` of each of its `count` sequences."""
    return bias if bias is None or bias.shape[1] == 1 else bias[0].unflatten(0, (count, length))[:, rows]


def attend_by_sequence(q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool) -> Attended:
    """A call for each run of sequences of one shape. It computes no padding, but reads the bounds."""
    (cu_q, cu_k), o = _bounds(o), with_checked_biases(o, q, k.shape[1])
    n_q, n_k = stretches(cu_q, q.shape[1], "cu_seqlens_q"), stretches(cu_k, k.shape[1], "cu_seqlens_k")
    ranges = [(0, n, o.key_mask is None) for n in n_k[1:-1]] if o.key_range is None else o.key_range[:, 0, 0].tolist()
    shapes = (_Shape(a, b, r[0], r[1], r[2]) for a, b, r in zip(n_q[1:-1], n_k[1:-1], ranges, strict=True))
    runs = [(shape, len(list(run))) for shape, run in itertools.groupby(shapes)]
    runs = [(_Shape(n_q[0], n_k[0], 0, 0, 1), 1), *runs, (_Shape(n_q[-1], n_k[-1], 0, 0, 1), 1)]  # rows outside

    rows_q, rows_k = [shape.n_q * count for shape, count in runs], [shape.n_k * count for shape, count in runs]
    masks = [None] * len(runs) if o.key_mask is None else o.key_mask.split(rows_k, 3)
    biases = split_bias(o.query_bias, rows_q), split_bias(o.key_bias, rows_k)
    pieces = zip(runs, q.split(rows_q, 1), k.split(rows_k, 1), v.split(rows_k, 1), masks, *biases, strict=True)
    unpacked = o._replace(cu_q=None, cu_k=None, key_range=None, key_mask=None)
    outs: list[Tensor] = []
    logs, end_sequence = [], -1
    for (shape, count), q_run, k_run, v_run, mask, query_bias, key_bias in pieces:
        end_sequence += count
        if shape.n_q == 0 and (outs or q.shape[1]):
            continue
        own, keys = unpacked, slice(shape.first_key, shape.end_key)
        if o.slopes is not None and o.slopes.shape[0] > 1:
            blind = shape.end_key <= shape.first_key
            own = own._replace(slopes=o.slopes[:1] if blind else o.slopes[end_sequence - count : end_sequence])
        if mask is not None and not shape.solid:
            own = own._replace(key_mask=mask.view(count, 1, 1, shape.n_k)[..., keys])
        if o.buckets is not None:
            own = own._replace(
                query_bias=_bias_of_run(query_bias, count, shape.n_q, slice(None)),
                key_bias=_bias_of_run(key_bias, count, shape.n_k, keys),
            )
        q_run = q_run.view(count, shape.n_q, *q.shape[2:])
        k_run, v_run = k_run.view(count, shape.n_k, *k.shape[2:]), v_run.view(count, shape.n_k, *v.shape[2:])
        if shape.end_key - shape.first_key < shape.n_k:
            k_run, v_run = k_run[:, keys], v_run[:, keys]
        out, log = attend_padded(q_run, k_run, v_run, own, lse, first_query=shape.n_k - shape.n_q - shape.first_key)
        outs.append(out.flatten(0, 1))
        if log is not None:
            logs.append(log.flatten(0, 1))
    return (outs[0] if len(outs) == 1 else torch.cat(outs))[None], torch.cat(logs)[None] if lse else None


class _Slots(NamedTuple):
    """Where the queries, or the keys, lie in a buffer of padded batches with one spare slot at its end."""

    batches: list[tuple[int, int]]  # the sequences and the length of each
    of_token: Tensor  # the spare slot for a token outside every sequence

    def scatter(self, x: Tensor) -> list[Tensor]:
        """From [tokens, ...] to each batch's [sequences, length, ...], with zeros for padding."""
        sizes = [count * length for count, length in self.batches]
        buffer = x.new_zeros((sum(sizes) + 1, *x.shape[1:])).index_put((self.of_token,), x)
        parts = buffer.split([*sizes, 1]) if len(sizes) > 1 else [buffer[:-1]]
        return [part.view(*shape, *x.shape[1:]) for part, shape in zip(parts, self.batches, strict=False)]

    def scatter_bias(self, bias: Tensor | None) -> Sequence[Tensor | None]:
        """The same for a relative-position bias, [1, tokens, ...], unless all tokens share it."""
        return [bias] * len(self.batches) if bias is None or bias.shape[1] == 1 else self.scatter(bias[0])

    def gather(self, batches: list[Tensor], spare: Tensor) -> Tensor:
        """The reverse, to [1, tokens, ...]. `spare` is a scalar."""
        spare = spare.to(batches[0].dtype).expand(1, *batches[0].shape[2:])
        return torch.cat([*(x.flatten(0, 1) for x in batches), spare]).index_select(0, self.of_token)[None]


class _Layout(NamedTuple):
    queries: _Slots
    keys: _Slots
    key_masks: list[Tensor]  # one for each batch
    order: Tensor | None  # the sequences as the batches hold them, unless that is as they came
    outside: Tensor  # the output of a row outside every sequence: 0, or NaN if the bounds are bad


def _batches(sequences: int, tokens: int, longest: int) -> list[tuple[int, int]]:
    """Padded batches that hold the sequences, longest first, whatever their lengths are.

    The i-th longest has at most tokens / i rows. So one batch serves unless the mean length is under a
    quarter of the longest, and each further batch is five times shorter than the one before.
    """
    batches, placed = [], 0
    while placed < sequences:
        length = max(min(longest, tokens // (placed + 1)), 1)
        batches.append((min(max(MAX_SLOTS_A_TOKEN * tokens // length, 1), sequences - placed), length))
        placed += batches[-1][0]
    return batches


def _sequence_of_token(cu: Tensor, tokens: int) -> Tensor:
    """Counted from 1; 0 before the first sequence, and one more than their number after the last."""
    return cu.new_zeros(tokens + 1).scatter_add(0, cu.clamp(0, tokens), torch.ones_like(cu)).cumsum(0)[:-1]


def _slots(cu: Tensor, sequence: Tensor, batches: list[tuple[int, int]], rank: Tensor | None, bad: Tensor) -> _Slots:
    """Sequences lie at the end of their rows, so that the last query stands at the last key."""
    row_ends, spare = [], 0
    for count, length in batches:
        row_ends.append(spare + torch.arange(1, count + 1, device=cu.device) * length)
        spare = spare + count * length
    ends = row_ends[0] if rank is None else torch.cat(row_ends)[rank]
    slot = torch.arange(sequence.shape[0], device=cu.device) + F.pad(ends - cu[1:], (1, 1))[sequence]
    return _Slots(batches, slot.masked_fill((sequence == 0) | (sequence == cu.shape[0]) | bad, spare))


def _is_bad(cu: Tensor, tokens: int, longest: int) -> Tensor:
    lengths = cu[1:] - cu[:-1]
    return ((cu[:-1] < 0) | (cu[1:] > tokens) | (lengths < 0) | (lengths > longest)).any()


def _row_length(longest: int, tokens: int) -> int:
    if is_traced():  # torch.export cannot reason about the minimum of sizes that vary
        from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

        return tokens if statically_known_true(longest >= UNBOUNDED) else longest
    return max(min(longest, tokens), 1)


def _layout(o: Options, n_q: int, n_k: int) -> _Layout:
    same = o.cu_q is o.cu_k
    cu_q, cu_k = (cu.long() for cu in _bounds(o))
    longest_k = _row_length(o.longest_k, n_k)
    longest_q = longest_k if same else _row_length(o.longest_q or UNBOUNDED, n_q)
    bad = _is_bad(cu_q, n_q, longest_q) | _is_bad(cu_k, n_k, longest_k)
    sequences = cu_q.shape[0] - 1
    batches_q, batches_k = [(sequences, longest_q)], [(sequences, longest_k)]
    order = rank = None
    if is_eager() and len(batches := _batches(sequences, n_k if same else n_q + n_k, max(longest_q, longest_k))) > 1:
        batches_q = [(count, min(length, longest_q)) for count, length in batches]
        batches_k = [(count, min(length, longest_k)) for count, length in batches]
        order = torch.maximum(cu_q.diff(), cu_k.diff()).argsort(descending=True, stable=True)
        rank = order.argsort()

    sequence_q, sequence_k = _sequence_of_token(cu_q, n_q), _sequence_of_token(cu_k, n_k)
    queries, keys = _slots(cu_q, sequence_q, batches_q, rank, bad), _slots(cu_k, sequence_k, batches_k, rank, bad)
    seen = torch.ones_like(sequence_k, dtype=torch.bool) if o.key_mask is None else o.key_mask.reshape(-1)
    if o.key_range is not None:
        first, end = F.pad(o.key_range.flatten(1)[:, :2] + cu_k[:-1, None], (0, 0, 1, 1))[sequence_k].unbind(1)
        token = torch.arange(n_k, device=cu_k.device)
        seen = seen & (token >= first) & (token < end)
    key_masks = [mask[:, None, None] for mask in keys.scatter(seen)]
    outside = torch.zeros_like(bad, dtype=torch.float32).masked_fill(bad, torch.nan)
    return _Layout(queries=queries, keys=keys, key_masks=key_masks, order=order, outside=outside)


def _shared_layout(o: Options, n_q: int, n_k: int) -> _Layout:
    """Computed once for all layers, if the bounds were given to `constant_bounds`."""
    layouts = vars(o.cu_q).get("layouts") if is_eager() else None
    if layouts is None:
        return _layout(o, n_q, n_k)
    key = (n_q, n_k, o.longest_q, o.longest_k, id(o.cu_k), id(o.key_range), id(o.key_mask))
    if key not in layouts:  # the entry holds the tensors so that their ids stay theirs, but makes no cycle
        layouts[key] = _layout(o, n_q, n_k), (None if o.cu_k is o.cu_q else o.cu_k, o.key_range, o.key_mask)
    return layouts[key][0]


def attend_in_slots(q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool) -> Attended:
    """Scatter the tokens to padded batches, attend, and gather. The host reads nothing; bad bounds give NaN."""
    o = with_checked_biases(o, q, k.shape[1])
    unpacked = o._replace(cu_q=None, cu_k=None, key_range=None, key_mask=None)
    if _bounds(o)[0].shape[0] == 1:  # no sequence, so no row sees a key
        return attend_padded(q, k[:, :0], v[:, :0], unpacked._replace(slopes=None, key_bias=no_rows(o.key_bias)), lse)
    layout = _shared_layout(o, q.shape[1], k.shape[1])
    slopes = [o.slopes] * len(layout.key_masks)
    if o.slopes is not None and layout.order is not None and o.slopes.shape[0] > 1:
        slopes = list(o.slopes[layout.order].split([count for count, _ in layout.keys.batches]))
    operands = layout.queries.scatter(q[0]), layout.keys.scatter(k[0]), layout.keys.scatter(v[0])
    query_biases, key_biases = layout.queries.scatter_bias(o.query_bias), layout.keys.scatter_bias(o.key_bias)
    outs, logs = [], []
    for i, (q_batch, k_batch, v_batch) in enumerate(zip(*operands, strict=True)):
        own = unpacked._replace(
            key_mask=layout.key_masks[i], slopes=slopes[i], query_bias=query_biases[i], key_bias=key_biases[i]
        )
        out, log = attend_padded(q_batch, k_batch, v_batch, own, lse)
        outs.append(out)
        if log is not None:
            logs.append(log)
    out = layout.queries.gather(outs, layout.outside)
    return out, layout.queries.gather(logs, layout.outside - torch.inf) if lse else None
