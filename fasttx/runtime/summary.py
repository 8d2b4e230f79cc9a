"""What the host learns of a padded batch in the call's one wait for the device."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import has_kernels
from fasttx_kernels.cpu.small_calls import all_within

MAX_SMALL_BATCH = 512  # tokens; a small batch on a CPU that has no padding is described once for each shape


class Indices(NamedTuple):
    """Values that must lie inside a table."""

    name: str
    values: Tensor  # [batch, seq]
    size: int


class BatchSummary(NamedTuple):
    """Each array has an entry for each row of the batch."""

    seq: int
    key_first: np.ndarray  # the first position that the mask attends
    key_end: np.ndarray
    keys: np.ndarray  # how many it attends
    first: np.ndarray  # the first position that is attended, read or labelled
    end: np.ndarray
    tokens: int  # the sum of `keys`
    labels: int
    document_starts: np.ndarray | None  # flat positions, where a row holds several documents

    @property
    def has_padding(self) -> bool:
        return self.tokens < len(self.keys) * self.seq

    @property
    def has_holes(self) -> bool:
        return self.has_padding and bool((self.keys < self.key_end - self.key_first).any())


def can_wait(x: Tensor) -> bool:
    """False where the host must not read the device: under torch.compile, or in a capture of the caller's."""
    return not (torch.compiler.is_compiling() or x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing()))


@functools.lru_cache(MAX_SMALL_BATCH)
def full_summary(batch: int, seq: int) -> BatchSummary:
    """Of a batch with no padding, no labels and one document a row."""
    first, end = np.zeros(batch, np.int64), np.full(batch, seq, np.int64)
    return BatchSummary(seq, first, end, end, first, end, batch * seq, 0, None)


def _is_full_and_valid(mask: Tensor | None, indices: Sequence[Indices]) -> bool:
    is_full = mask is None or all_within(mask, 1, 1)
    return is_full and all(all_within(values, 0, size - 1) for _, values, size in indices)


def summarize_batch(
    backend: Backend,
    like: Tensor,
    mask: Tensor | None,
    *,
    read: Tensor | None = None,
    labelled: Tensor | None = None,
    indices: Sequence[Indices] = (),
    document_starts: Tensor | None = None,
) -> BatchSummary:
    """All tensors are [batch, seq], as the first two dimensions of `like` are. Raises for an index past its table."""
    batch, seq = like.shape[:2]
    is_small = 0 < batch * seq <= MAX_SMALL_BATCH and like.is_cpu and not has_kernels(like)
    if is_small and labelled is None and document_starts is None and _is_full_and_valid(mask, indices):
        return full_summary(batch, seq)
    table = backend.summarize_batch((mask, read, labelled), [(x.values, x.size) for x in indices], like)
    if document_starts is not None:
        table = torch.cat([table, document_starts.to(table)], 1)
    rows = table.cpu().numpy().astype(np.int64)
    key_first, key_end, keys, first, end = rows.T[:5]
    _, _, tokens, _, _, labels, any_outside = rows[:, :7].sum(0).tolist()
    if any_outside:
        for name, values, size in indices:
            if (outside := values[(values < 0) | (values >= size)]).numel():
                raise IndexError(f"{name} must lie between 0 and {size - 1} for this model; got {int(outside[0])}")
    starts = None if document_starts is None else np.flatnonzero(rows[:, 7:])
    several = starts is not None and len(starts) > batch
    return BatchSummary(seq, key_first, key_end, keys, first, end, tokens, labels, starts if several else None)
