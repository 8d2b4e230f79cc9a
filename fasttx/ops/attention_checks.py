"""The arguments of the public attention functions, checked and turned into `Options`."""

import math
import numbers
from typing import TypedDict

import torch
from torch import Tensor

from fasttx.ops.checks import (
    ArgumentError,
    check_device,
    check_floating,
    check_probability,
    check_shape,
)
from fasttx.ops.dispatch import autocast, is_eager, is_traced
from fasttx.reference.attention import UNBOUNDED, Options

Window = tuple[int | None, int | None]


class DecodeKeywords(TypedDict, total=False):
    window: Window | None
    alibi_slopes: Tensor | None
    softcap: float | None
    scale: float | None


class PackedKeywords(DecodeKeywords, total=False):
    causal: bool
    dropout_p: float


class PaddedKeywords(PackedKeywords, total=False):
    key_mask: Tensor | None
    bias: Tensor | None


def checked_operands(q: Tensor, k: Tensor, v: Tensor, layout: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Checked, autocast, and as [batch, row, head, dim]."""
    q, k, v = autocast(q), autocast(k), autocast(v)
    check_floating("q", q)
    check_device("q", q, k=k, v=v)
    if not q.dtype == k.dtype == v.dtype:
        raise ArgumentError(f"q, k and v must have one dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    ranks = q.dim() == k.dim() == v.dim() == len(layout)
    if not ranks or q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1] or k.shape[:-1] != v.shape[:-1]:
        raise ArgumentError(
            f"q, k and v must be [{', '.join(layout)}], with one batch, one dim for q and k, and the same rows and "
            f"heads for k and v; got {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if k.shape[-2] == 0 or q.shape[-2] % k.shape[-2]:
        raise ArgumentError(f"the {q.shape[-2]} query heads must be a multiple of the {k.shape[-2]} key heads")
    if is_eager() and max(q.shape[-3], k.shape[-3]) >= UNBOUNDED:
        raise ArgumentError(
            f"attention takes fewer than {UNBOUNDED} rows; got {q.shape[-3]} queries and {k.shape[-3]} keys"
        )
    return (q, k, v) if len(layout) == 4 else (q[None], k[None], v[None])


def default_scale(scale: float | None, dim: int) -> float:
    return 1 / math.sqrt(max(dim, 1)) if scale is None else float(scale)


def checked_options(
    q: Tensor,
    sequences: int,
    *,
    causal: bool = False,
    window: Window | None,
    alibi_slopes: Tensor | None,
    softcap: float | None,
    dropout_p: float = 0.0,
    scale: float | None,
) -> Options:
    check_probability("dropout_p", dropout_p)
    sides = (None, None) if window is None else window
    if not isinstance(sides, tuple | list) or len(sides) != 2 or any(side is not None and side < 0 for side in sides):
        raise ArgumentError(f"window must be (left, right), each at least 0 or None for unbounded; got {window}")
    left, right = (UNBOUNDED if side is None else min(_builtin(side), UNBOUNDED) for side in sides)
    if softcap is not None and not 0 < softcap < math.inf:
        raise ArgumentError(f"softcap must be positive and finite, or None; got {softcap}")
    if alibi_slopes is not None:
        check_shape("alibi_slopes", alibi_slopes, (q.shape[2],), (sequences, q.shape[2]))
        check_device("q", q, alibi_slopes=alibi_slopes)
        if alibi_slopes.requires_grad and torch.is_grad_enabled():
            raise ArgumentError("alibi_slopes gets no gradient: detach it, or pass the learned distances as bias")
        alibi_slopes = alibi_slopes.reshape(-1, 1, q.shape[2], 1)
    return Options(
        scale=default_scale(scale, q.shape[3]),
        left=left,
        right=0 if causal else right,
        softcap=None if softcap is None else float(softcap),
        slopes=alibi_slopes,
        dropout_p=float(dropout_p),
    )


def _builtin(n: int) -> int:
    """A kernel takes none of NumPy's integers. A symbolic size stays as it is."""
    return n if isinstance(n, int | torch.SymInt) or is_traced() else int(n)


def _check_counts(name: str, x: Tensor, q: Tensor) -> None:
    if not isinstance(x, Tensor):
        raise ArgumentError(f"{name} must be a vector of int32 or int64; got a {type(x).__name__}")
    check_device("q", q, **{name: x})
    if x.dim() != 1 or x.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{name} must be a vector of int32 or int64; got {x.dtype} of shape {list(x.shape)}")


def _checked_longest(name: str, length: int | Tensor) -> int:
    if isinstance(length, Tensor):
        if is_traced():  # its value would become a constant of the trace
            return UNBOUNDED
        length = int(length)
    if length < 0:
        raise ArgumentError(f"{name} must be at least 0; got {length}")
    return length if is_traced() else min(_builtin(length), UNBOUNDED)


def checked_sequences(q: Tensor, cu_q: Tensor, cu_k: Tensor) -> int:
    """How many sequences these bounds describe."""
    _check_counts("cu_seqlens_q", cu_q, q)
    _check_counts("cu_seqlens_k", cu_k, q)
    if cu_q.shape != cu_k.shape or cu_q.shape[0] == 0:
        raise ArgumentError(
            "cu_seqlens_q and cu_seqlens_k must both have one entry more than there are sequences; "
            f"got {cu_q.shape[0]} and {cu_k.shape[0]}"
        )
    return cu_q.shape[0] - 1


def with_bounds(o: Options, cu_q: Tensor, cu_k: Tensor, longest_q: int, longest_k: int) -> Options:
    return o._replace(
        cu_q=cu_q.contiguous(),
        cu_k=cu_k.contiguous(),
        longest_q=_checked_longest("max_seqlen_q", longest_q),
        longest_k=_checked_longest("max_seqlen_k", longest_k),
    )


def checked_lengths(lengths: Tensor | int, q: Tensor, slots: int) -> Tensor:
    """One for each row of a cache. A number is filled in on the device, with no copy to wait for."""
    if isinstance(lengths, Tensor) and lengths.dim() == 0:  # as a size is under torch.jit.trace
        lengths = lengths.to(q.device).repeat(q.shape[0])
    elif not isinstance(lengths, Tensor):
        if isinstance(lengths, bool) or not isinstance(lengths, int | numbers.Integral | torch.SymInt):
            raise ArgumentError(f"lengths must be an integer, or a tensor of them; got a {type(lengths).__name__}")
        if not is_traced() and (lengths < 0 or lengths > slots):
            raise ArgumentError(f"lengths must lie between 0 and the cache's {slots} slots; got {lengths}")
        return torch.full(q.shape[:1], lengths, dtype=torch.int32, device=q.device)
    _check_counts("lengths", lengths, q)
    check_shape("lengths", lengths, q.shape[:1])
    return lengths
