"""From padded batches to packed tokens and back.

A row contributes one stretch of tokens: from the first position that anything needs to the last.
Inside it, tokens keep their places, so positions, causality and windows need no translation. Those
that the mask drops are queries only.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fasttx.ops.attention import constant_bounds
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.runtime.summary import MAX_SMALL_BATCH, BatchSummary, full_summary
from fasttx.torch_internals import disable_inference_mode


def bucket(tokens: int) -> int:
    """Eight sizes to each doubling: a few graphs serve all batches, and under an eighth of a graph is filler."""
    step = max(1 << max(tokens.bit_length() - 4, 0), 32)
    return -(-tokens // step) * step


class PackedShape(NamedTuple):
    """What the launches for a packing depend on, beside its number of rows."""

    sequences: int
    longest: int  # no sequence is longer


class Packing:
    """Which positions of a [batch, seq] input are computed, and in which rows.

    `skip` leaves out the padding before and after a row's stretch, and `keep_first` starts each stretch at
    column 0. With `bucketed`, the rows and the sequences are filled up to sizes that a graph can serve again.
    """

    def __init__(
        self, s: BatchSummary, device: torch.device, *, skip: bool, keep_first: bool = False, bucketed: bool = False
    ) -> None:
        batch = len(s.first)
        first, end = (s.first, s.end) if skip else (np.zeros_like(s.first), np.full_like(s.end, s.seq))
        if keep_first:
            first, end = np.zeros_like(first), np.maximum(end, 1)
        lengths = np.maximum(end - first, 0)
        lengths[0] += not lengths.any()  # kernels want at least one row
        first = np.minimum(first, s.seq - 1)
        starts = np.arange(batch) * s.seq + first
        first_rows = np.cumsum(lengths) - lengths
        column_zero = first_rows - first
        key_range = (
            np.minimum(s.key_first - first, lengths),
            np.maximum(s.key_end - first, 0),
            s.keys >= s.key_end - s.key_first,
        )
        if s.document_starts is not None:
            first_rows = starts = s.document_starts
            lengths = np.diff(starts, append=batch * s.seq)
            key_range = (lengths * 0, lengths, lengths > 0)

        self.batch_shape = (batch, s.seq)
        self.tokens = int(first_rows[-1] + lengths[-1])
        self.only_attended = self.tokens == s.tokens
        self.has_holes = not key_range[2].all()
        self.rows = bucket(self.tokens) if bucketed else self.tokens
        n = 1 << (len(lengths) - 1).bit_length() if bucketed else len(lengths)
        self.shape = PackedShape(n, int(lengths.max()))

        # One upload, in parts of whole 16 bytes: see the attributes at the end.
        sizes = [-(-size // 4) * 4 for size in (5 * n + 1, self.rows, self.rows, n)]
        data = np.zeros(sum(sizes), np.int32)
        at_columns, at_places, at_zeros = sizes[0], sizes[0] + sizes[1], sum(sizes[:3])
        data[: 4 * n].reshape(n, 4)[: len(lengths), :3] = np.stack(key_range, 1)
        data[4 * n : 4 * n + len(lengths)] = first_rows
        data[4 * n + len(lengths) : at_columns] = self.tokens
        places = data[at_places:at_zeros]
        places[: self.tokens] = np.repeat(starts - first_rows, lengths) + np.arange(self.tokens)
        places[self.tokens :] = places[0]
        np.remainder(places, s.seq, out=data[at_columns:at_places])
        data[at_zeros : at_zeros + batch] = column_zero
        self._uploaded = torch.from_numpy(data).to(device, non_blocking=device.type == "cuda")
        self._at_zeros = at_zeros
        self.table = self._uploaded[:at_columns]  # each sequence's range of keys, then the sequences' bounds
        self.columns = self._uploaded[at_columns : at_columns + self.rows]
        is_whole = self.rows == self.tokens == batch * s.seq
        self.index = None if is_whole else self._uploaded[at_places : at_places + self.rows]  # into the flat batch

    def sequences(self) -> tuple[Tensor, Tensor]:
        """Each sequence's range of keys, and the sequences' bounds."""
        return split_table(self.table, self.shape)

    def pack(self, x: Tensor) -> Tensor:
        """[batch, seq, ...] to [rows, ...]."""
        x = x.flatten(0, 1)
        return x if self.index is None else x.index_select(0, self.index)

    def unpack(self, x: Tensor) -> Tensor:
        """[rows, ...] to [batch, seq, ...], with zeros where nothing was computed."""
        size = self.batch_shape[0] * self.batch_shape[1]
        if x.shape[0] > self.tokens:
            x = x[: self.tokens]
        if self.index is not None and self.tokens < size:
            x = x.new_zeros((size, *x.shape[1:])).index_put_((self.index[: self.tokens],), x)
        return torch.unflatten(x, 0, self.batch_shape)

    def rows_at(self, columns: int | Tensor) -> Tensor:
        """The row of one computed position in each row of the batch. A bucket's further entries are row 0."""
        batch = self.batch_shape[0]
        rows = self._uploaded[self._at_zeros : self._at_zeros + self.shape.sequences]
        if isinstance(columns, int) and columns == 0:
            return rows
        return torch.nn.functional.pad(rows[:batch] + columns, (0, len(rows) - batch))

    def key_mask(self, mask: Tensor | None) -> Tensor | None:
        """The packed mask, where a sequence's range of keys does not say it all."""
        return self.pack(mask).bool() if self.has_holes and mask is not None else None

    def recorded_shape(self, bounded: bool) -> PackedShape:
        """If `bounded`, with a loose bound on short lengths, such as lets them take the single-pass backward."""
        longest = self.shape.longest
        bound = max(1 << (longest - 1).bit_length(), 32) if bounded and longest <= 128 else UNBOUNDED
        return self.shape._replace(longest=bound)


@functools.lru_cache(MAX_SMALL_BATCH)
def full_packing(batch: int, seq: int) -> Packing:
    """Of a small batch on the CPU that has no padding, such as a single text. It depends on the shape alone."""
    with disable_inference_mode():
        return Packing(full_summary(batch, seq), torch.device("cpu"), skip=False)


def split_table(table: Tensor, shape: PackedShape) -> tuple[Tensor, Tensor]:
    """A packing's `table` as each sequence's range of keys, and the sequences' bounds."""
    n = shape.sequences
    return table[: 4 * n].view(n, 1, 1, 4), table[4 * n : 5 * n + 1]


def packed_visibility(key_range: Tensor, bounds: Tensor, longest: int, key_mask: Tensor | None = None) -> Options:
    bounds = constant_bounds(bounds)
    return Options(
        1.0,
        key_mask=None if key_mask is None else key_mask.view(1, 1, 1, -1),
        key_range=key_range,
        cu_q=bounds,
        cu_k=bounds,
        longest_k=longest,
        longest_q=longest,
    )


class Layout(NamedTuple):
    """How the layers' tokens relate to the [batch, seq] tensors that the caller gets."""

    packing: Packing | None = None
    shown: Tensor | None = None  # [batch, seq]; outputs at other positions are zeros

    def pack(self, x: Tensor) -> Tensor:
        return x if self.packing is None else self.packing.pack(x)

    def unpack(self, x: Tensor) -> Tensor:
        return x if self.packing is None else self.packing.unpack(x)

    def output(self, x: Tensor) -> Tensor:
        """Features of the layers' tokens, as [batch, seq, features]."""
        x = self.unpack(x)
        return x if self.shown is None else torch.where(self.shown[..., None], x, 0)
