"""The key-value cache that recordings read and write. Each sequence has `capacity` slots, and fills them from 0."""

import copy
import itertools
import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import autocast_dtype
from fasttx.torch_internals import disable_inference_mode

Entry = tuple[Tensor, Tensor]  # a layer's keys and values as transformers keeps them, [batch, kv_heads, seq, dim]
MIN_CAPACITY = 128
MAX_SCRATCH_BYTES = 2**26  # past this, one more copy of a cache costs a CPU more than running the layers from Python
WIDEST_TILE = 256  # a kernel may load so many slots before a window, and gives them a weight of 0


def capacity_for(tokens: int) -> int:
    return max(1 << (tokens - 1).bit_length(), MIN_CAPACITY)


def own_memory(entry: Entry) -> Entry:
    keys, values = (x.clone(memory_format=torch.contiguous_format) for x in entry)
    return keys, values


class _Lent(NamedTuple):
    shape: torch.Size
    batch: int
    length: int  # no view of the memory shows a later slot


_lent: "weakref.WeakKeyDictionary[torch.UntypedStorage, _Lent]" = weakref.WeakKeyDictionary()


class CacheScratch(threading.local):
    """Each thread's buffer for a model's continued calls. Fresh pages would cost a CPU more than the copy."""

    memory: Tensor | None = None

    def reserve_like(self, x: Tensor, size: int) -> Tensor:
        if (memory := self.memory) is None or memory.dtype != x.dtype or len(memory) < size:
            memory = self.memory = x.new_empty(size)
        return memory[:size]


class KVCache:
    """The one place that knows where a token's keys and values lie."""

    def __init__(self, memory: Tensor, batch: int) -> None:
        """`memory` is [layers, 2, batch * capacity + 1, kv_heads, head_dim]."""
        self.spare_slot = memory.shape[2] - 1  # takes the rows that fill up a graph's bucket
        self.memory, self.batch, self.capacity = memory, batch, self.spare_slot // batch
        self.lengths = memory.new_zeros(batch, dtype=torch.int32)  # of each sequence, its newest token included
        self._first_slots = torch.arange(0, self.spare_slot, self.capacity, device=memory.device)

    @staticmethod
    def empty(
        like: Tensor,
        layers: int,
        batch: int,
        capacity: int,
        kv_heads: int,
        head_dim: int,
        scratch: CacheScratch | None = None,
    ) -> "KVCache":
        shape = (layers, 2, batch * capacity + 1, kv_heads, head_dim)
        with disable_inference_mode():  # a later call may write to it outside that mode
            if scratch is not None:
                return KVCache(scratch.reserve_like(like, math.prod(shape)).view(shape), batch)
            return KVCache(like.new_empty(shape, dtype=autocast_dtype(like) or like.dtype), batch)

    def on(self, memory: Tensor, lengths: Tensor) -> "KVCache":
        """The same cache in a recording's stand-ins for its tensors."""
        other = copy.copy(self)
        other.memory, other.lengths = memory, lengths
        return other

    @property
    def _sequences(self) -> Tensor:
        return self.memory[:, :, :-1].unflatten(2, (self.batch, self.capacity))

    def _heads_first(self, columns: int) -> Tensor:
        """[2 * layers, batch, kv_heads, columns, head_dim]: each layer's keys, and then its values."""
        return self._sequences[:, :, :, :columns].transpose(3, 4).flatten(0, 1)

    def slots(self, positions: Tensor) -> Tensor:
        """The slots of the tokens at `positions`, which is [batch] or [batch, seq]."""
        return positions + (self._first_slots if positions.dim() == 1 else self._first_slots[:, None])

    def append(self, layer: int, slots: Tensor, kv: Tensor, backend: Backend) -> None:
        """`kv` is [tokens, 2 * kv_heads, head_dim]."""
        backend.append_to_cache(self.memory[layer], slots, kv)

    def view(self, layer: int, packed: bool = False) -> tuple[Tensor, Tensor]:
        """Keys and values, [batch, capacity, kv_heads, head_dim]. Slots past `lengths` may hold anything.

        If `packed`, the first two dimensions are one.
        """
        both = self.memory[layer, :, :-1]
        keys, values = both if packed else both.unflatten(1, (self.batch, self.capacity))
        return keys, values

    def bounds(self) -> Tensor:
        """Of the packed view's sequences. The unused slots after each but the last count as a sequence too."""
        return torch.stack([self._first_slots, self.slots(self.lengths)], 1).flatten().int()

    def key_mask(self, mask: Tensor, packed: bool) -> Tensor:
        """A [batch, columns] mask as `Options` has it, for `view`."""
        return F.pad(mask.bool(), (0, self.capacity - mask.shape[1])).reshape(1 if packed else self.batch, 1, 1, -1)

    def take(self, slots: Tensor) -> Tensor:
        """[layers, 2, *slots.shape, kv_heads, head_dim]."""
        return self.memory[:, :, slots]

    def put(self, slots: Tensor, taken: Tensor) -> None:
        self.memory[:, :, slots] = taken

    def continue_from(self, smaller: "KVCache") -> None:
        self._sequences[:, :, :, : smaller.capacity] = smaller._sequences
        self.lengths.copy_(smaller.lengths)

    def load(self, entries: Sequence[Entry], columns: int, mask: Tensor | None = None) -> None:
        """Each entry holds the last of so many `columns`, or all. Those that `mask` drops are given no slot."""
        slots = None if mask is None else self.slots(mask.cumsum(1) - 1).masked_fill(~mask, self.spare_slot)
        targets, by_slot = self._heads_first(columns).unbind(), self.memory.flatten(0, 1)
        for index, x in enumerate(itertools.chain(*entries)):
            target = targets[index]
            if first := columns - x.shape[2]:
                target[:, :, max(first - WIDEST_TILE, 0) if slots is None else 0 : first] = 0
                target = target[:, :, first:]
            if slots is None:
                target.copy_(x)
            else:
                by_slot[index, slots[:, first:]] = x.transpose(1, 2).to(by_slot.dtype)

    def _last(self, columns: int, widths: Sequence[int]) -> list[Entry]:
        views = self._heads_first(columns).unbind()
        return [
            (k, v) if n == columns else (k[:, :, -n:], v[:, :, -n:])
            for k, v, n in zip(views[::2], views[1::2], widths, strict=True)
        ]

    def copies(self, columns: int, widths: Sequence[int]) -> list[Entry]:
        """Each layer's last `widths` of so many `columns`."""
        return [own_memory(entry) for entry in self._last(columns, widths)]

    def lend(self, columns: int, widths: Sequence[int]) -> list[Entry]:
        """The same as views, for a cache that no user sees. The memory lives for as long as they do."""
        _lent[self.memory.untyped_storage()] = _Lent(self.memory.shape, self.batch, columns)
        return self._last(columns, widths)

    def _holds(self, entries: Sequence[Entry], columns: int) -> bool:
        views = self._heads_first(columns)
        between, *strides = views.stride()
        start, size, expected = views.data_ptr(), views.element_size(), tuple(strides)
        return 2 * len(entries) == len(views) and all(
            x.data_ptr() == start + (i * between + (columns - x.shape[2]) * strides[2]) * size
            and x.stride() == expected
            for i, x in enumerate(itertools.chain(*entries))
        )

    @staticmethod
    def reclaim(entries: Sequence[Entry], columns: int) -> "KVCache | None":
        """The cache whose last `lend` gave all of `entries`. Only one caller gets it, until it is lent again.

        There is none once they have been cropped, reordered or continued by another call.
        """
        keys = entries[0][0]
        lent = _lent.pop(storage := keys.untyped_storage(), None)
        if lent is None or (lent.batch, lent.length) != (len(keys), columns):
            return None
        with disable_inference_mode():
            cache = KVCache(keys.new_empty(0).set_(storage).view(lent.shape), lent.batch)
        return cache if cache._holds(entries, columns) else None

    @staticmethod
    def continuing(
        entries: Sequence[Entry], columns: int, room: int, scratch: CacheScratch, *, lends: bool
    ) -> "KVCache":
        """A cache that holds `entries`, and has room for so many more tokens in slots that no other tensor shows.

        Unless it `lends` its memory, a CPU takes that from `scratch`.
        """
        if lends and (cache := KVCache.reclaim(entries, columns)) and columns + room <= cache.capacity:
            return cache
        keys, capacity = entries[0][0], capacity_for(columns + room)
        batch, kv_heads, _, head_dim = keys.shape
        reused = scratch if keys.is_cpu and not lends else None
        cache = KVCache.empty(keys, len(entries), batch, capacity, kv_heads, head_dim, reused)
        cache.load(entries, columns)
        return cache

    def reorder(self, order: Sequence[int], columns: int, widths: Sequence[int]) -> None:
        """Sequence i becomes what sequence `order[i]` was, in the slots that `lend` shows. Most stay where they are."""
        moves = [(target, source) for target, source in enumerate(order) if target != source]
        overwritten = {target for target, _ in moves} & {source for _, source in moves}
        for layer, n in zip(self._sequences if moves else (), widths, strict=False):
            rows = layer[:, :, columns - n : columns].unbind(1)
            saved = {row: rows[row].clone() for row in overwritten}
            for target, source in moves:
                rows[target].copy_(saved.get(source, rows[source]))
