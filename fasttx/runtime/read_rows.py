"""The last layer computes only the rows that are read."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.attention import constant_bounds
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.runtime.packing import Packing
from fasttx.runtime.plan import Batch, Needs
from fasttx.runtime.stack import Layer, Stack

STATIC_NONZERO_DEVICES = ("cpu", "cuda")  # torch 2.11 has no `nonzero_static` kernel for MPS


def find_true_indices(flags: Tensor, count: int) -> Tensor:
    """Return the flat indices of the first `count` True elements of `flags`, without a synchronization on CUDA."""
    if flags.device.type in STATIC_NONZERO_DEVICES:
        return torch.nonzero_static(flags.flatten(), size=count)[:, 0]
    return flags.flatten().nonzero()[:count, 0]


class ReadRows(NamedTuple):
    """Flat indices into the layers' tokens. With `key_range` there is one in each sequence, which alone is a query."""

    rows: Tensor
    key_range: Tensor | None = None  # what that query sees
    bounds: Tensor | None = None  # of the queries, if they are packed
    positions: Tensor | None = None  # for a layer that rotates

    def options(self, o: Options) -> Options:
        """The layer's options, for those queries."""
        cu_q = None if self.bounds is None else constant_bounds(self.bounds)
        return o._replace(left=UNBOUNDED, right=UNBOUNDED, key_range=self.key_range, cu_q=cu_q, longest_q=1)


def _window(stack: Stack, batch: Batch) -> tuple[int, int] | None:
    """The last layer's, if a range of keys tells a query all that depends on where it stands."""
    layer, has_documents = stack.layers[-1], batch.document_starts is not None
    if batch.summary is not None:
        has_documents = batch.summary.document_starts is not None
    is_usual = not has_documents and batch.padded_queries == "zeros" and batch.past is None
    if not isinstance(layer, Layer) or layer.attention.relative or not is_usual:
        return None
    own, v = layer.attention.options, batch.visibility
    return min(own.left, v.left), min(own.right, v.right)


def _narrowed(key_range: Tensor, columns: Tensor, left: int, right: int) -> Tensor:
    first, end, rest = key_range.tensor_split([1, 2], 3)
    at = columns.view(-1, 1, 1, 1).int()
    return torch.cat([first.maximum(at - left), end.minimum(at + right + 1).clamp(min=0), rest], 3)


def pooled_rows(
    stack: Stack, batch: Batch, pooled: int | Tensor, packing: Packing | None, positions: Tensor | None
) -> ReadRows:
    """`positions` is packed if the tokens are."""
    (size, seq), device = batch.tokens.shape[:2], batch.tokens.device
    rows = torch.arange(size, device=device) * seq + pooled if packing is None else packing.rows_at(pooled)
    if (window := _window(stack, batch)) is None:
        return ReadRows(rows)
    if packing is None:
        key_range, bounds = rows.new_zeros((size, 1, 1, 4), dtype=torch.int32), None
        key_range[..., 1], key_range[..., 2] = seq, batch.mask is None
        key_range = _narrowed(key_range, rows % seq, *window)
    else:
        key_range, starts = packing.sequences()
        bounds = torch.arange(len(starts), dtype=torch.int32, device=device)
        if min(window) < UNBOUNDED:
            key_range = _narrowed(key_range, rows - starts[:-1], *window)
    rotates = positions is not None and stack.rotaries[-1] is not None
    return ReadRows(rows, key_range, bounds, positions.flatten()[rows] if rotates else None)  # type: ignore[union-attr]


class LabelledRows(NamedTuple):
    """The rows with a label, and then any of column 0."""

    labelled: Tensor
    first: Tensor | None

    @staticmethod
    def of(batch: Batch, needs: Needs, packing: Packing | None) -> "LabelledRows | None":
        """None unless they are all that is read, and few enough to be worth gathering."""
        summary, flags = batch.summary, needs.labelled
        if not needs.only_labelled or summary is None or flags is None or not 0 < 2 * summary.labels <= summary.tokens:
            return None
        labelled = find_true_indices(flags if packing is None else packing.pack(flags), summary.labels)
        if not needs.first:
            return LabelledRows(labelled, None)
        size, seq = flags.shape
        first = torch.arange(size, device=flags.device) * seq if packing is None else packing.rows_at(0)[:size]
        return LabelledRows(labelled, first.long())

    def read(self) -> ReadRows:
        return ReadRows(self.labelled if self.first is None else torch.cat([self.labelled, self.first]))

    def scatter(self, x: Tensor, shape: torch.Size) -> Tensor:
        """The states of `read` in their places among zeros. A row that is in both lists gets its gradient once."""
        out = x.new_zeros((shape.numel(), x.shape[1])).index_copy_(0, self.labelled, x[: len(self.labelled)])
        if self.first is not None:
            out.index_copy_(0, self.first, x[len(self.labelled) :])
        return out.unflatten(0, shape)
