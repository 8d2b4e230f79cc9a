"""Plain PyTorch in eager mode on a CPU, where reading a tensor is free and a fresh buffer is not."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.backends.packed_attention import attend_by_sequence
from fasttx.ops.backends.padded_attention import Attended, attend_padded
from fasttx.ops.backends.plain import Backend
from fasttx.ops.dispatch import autocast_dtype, is_plain
from fasttx.ops.linear import Projection, Weights, apply_projection, as_weights, is_trained
from fasttx.ops.rows import as_rows
from fasttx.reference.attention import Options

MIN_ELEMENTS_TO_JOIN = 2**16  # below this, `torch.cat` is cheaper than writing products side by side

_IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_tanh": functools.partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "silu": functools.partial(F.silu, inplace=True),
    "relu": F.relu_,
    "identity": lambda x: x,
}


def _private_products(x: Tensor, projections: Sequence[Projection]) -> list[Weights] | None:
    """The weights, if no module, subclass or backward will see their products, which may then be overwritten."""
    weights = as_weights(projections)
    if weights is None or not x.is_cpu or is_trained(x, weights):
        return None
    return weights if is_plain(x) and all(is_plain(w.weight) for w in weights) else None


def _extent(flags: np.ndarray) -> list[np.ndarray]:
    some, seq = flags.any(1), flags.shape[1]
    return [np.where(some, flags.argmax(1), seq), np.where(some, seq - flags[:, ::-1].argmax(1), 0)]


class PlainCpuBackend(Backend):
    """Saves the page faults of large buffers, reads lengths to skip work, and raises on bad ones."""

    def project(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        large = len(projections) > 1 and x.numel() > MIN_ELEMENTS_TO_JOIN and x.dtype == torch.float32
        if not large or autocast_dtype(x) or (weights := _private_products(x, projections)) is None:
            return super().project(x, projections)
        widths = [w.weight.shape[0] for w in weights]
        rows, out = as_rows(x), x.new_empty((*x.shape[:-1], sum(widths)))
        for w, part in zip(weights, as_rows(out).split_with_sizes(widths, 1), strict=True):
            if w.bias is None:
                torch.mm(rows, w.weight.T, out=part)
            else:
                torch.addmm(w.bias, rows, w.weight.T, out=part)
        return out

    def expand(self, x: Tensor, up: Sequence[Projection], kind: str, gated: bool, dropout_p: float) -> Tensor:
        if dropout_p or len(up) != 1 + gated or _private_products(x, up) is None:
            return super().expand(x, up, kind, gated, dropout_p)
        hidden = _IN_PLACE[kind](apply_projection(x, up[0]))
        return hidden.mul_(apply_projection(x, up[1])) if gated else hidden

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool = False, heads_first: bool = False
    ) -> Attended:
        if o.cu_q is None or not q.is_cpu:
            return super().attend(q, k, v, o, lse, heads_first)
        return attend_by_sequence(q, k, v, o, lse)

    def check_lengths(self, lengths: Tensor, slots: int) -> tuple[int, int]:
        """The shortest and the longest."""
        counts = lengths.tolist()
        if min(counts) < 0 or max(counts) > slots:
            raise ValueError(f"lengths must lie between 0 and the cache's {slots} slots; got {lengths}")
        return min(counts), max(counts)

    def attend_cache(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options, lse: bool = False) -> Attended:
        if lengths.is_cpu and lengths.numel():
            shortest, longest = self.check_lengths(lengths, k.shape[1])
            if o.key_mask is o.mask is o.bias is o.key_bias is None:  # these span the whole cache
                k, v = k[:, :longest], v[:, :longest]
                if shortest == longest:
                    return attend_padded(q, k, v, o, lse)
        return super().attend_cache(q, k, v, lengths, o, lse)

    def summarize_batch(
        self, flags: tuple[Tensor | None, ...], indices: list[tuple[Tensor, int]], like: Tensor
    ) -> Tensor:
        """In NumPy, whose calls on small arrays cost less than torch's."""
        mask, read, labelled = (None if x is None else (x != 0).numpy(force=True) for x in flags)
        summary = np.zeros((like.shape[0], 7), np.int64)
        if mask is None or mask.all():
            summary[:, 1] = summary[:, 2] = summary[:, 4] = like.shape[1]
        else:
            needed = functools.reduce(np.logical_or, [x for x in (read, labelled) if x is not None], mask)
            summary[:, :5] = np.array([*_extent(mask), mask.sum(1), *_extent(needed)]).T
        if labelled is not None:
            summary[:, 5] = labelled.sum(1)
        for index, size in indices:
            if (values := index.numpy(force=True).astype(np.uint64)).max(initial=0) >= size:
                summary[:, 6] |= (values >= size).any(1)
        return torch.from_numpy(summary)
