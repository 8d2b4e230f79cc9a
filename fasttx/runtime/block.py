"""The one transformer block: pre-norm, post-norm or parallel, with any norm, activation and positions."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import autocast_dtype
from fasttx.ops.linear import Branch
from fasttx.ops.norm import autocast_norm_dtype
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime.attention import Context, Observed, cross_attention, self_attention
from fasttx.runtime.stack import Attention, FeedForward, Layer, NormPart, as_projection


class Stream(NamedTuple):
    """The residual stream, with work that is left for the next kernel to fuse."""

    x: Tensor
    pending: Branch | None = None  # pre-norm: the last sublayer's result, which is yet to be added
    cast: Tensor | None = None  # post-norm under autocast: x in the dtype of the matmuls
    dtype: torch.dtype | None = None  # the model's, where x is kept wider


def apply_pending_residual(stream: Stream, backend: Backend, norm: NormPart = NO_NORM) -> Tensor:
    """The stream's value, through `norm`."""
    if not isinstance(norm, Norm):
        return norm(apply_pending_residual(stream, backend))
    if stream.pending is None and stream.dtype is None and norm.kind == "none":
        return stream.x
    return _add_norm(stream, norm, backend, stream.dtype or autocast_norm_dtype(stream.x, norm))[0]


def _widened(stream: Stream, backend: Backend) -> Stream:
    """A pre-norm stream stays in fp32. GPT-2's holds thousands, beside which bf16 would lose most of each branch."""
    x = stream.x
    if x.element_size() > 2 or autocast_dtype(x) is not None:
        return stream
    return Stream(_add_norm(stream, NO_NORM, backend, torch.float32)[0], dtype=x.dtype)


def _add_norm(
    stream: Stream,
    norm: Norm,
    backend: Backend,
    dtype: torch.dtype | None,
    cast_dtype: torch.dtype | None = None,
    keep_total: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The norm of the stream's value in `dtype`, again in `cast_dtype`, and with `keep_total` the value itself."""
    if (branch := stream.pending) is None:
        y, cast, _ = backend.add_norm(stream.x, None, norm, dtype=dtype, cast_dtype=cast_dtype)
        return y, cast, stream.x
    return backend.add_norm(
        branch.value,
        stream.x,
        norm,
        shift=branch.shift,
        dropout_p=branch.dropout_p,
        dtype=dtype,
        cast_dtype=cast_dtype,
        keep_total=keep_total,
    )


def _enter(stream: Stream, norm: NormPart, pre_norm: bool, backend: Backend) -> tuple[Tensor, Tensor]:
    """A sublayer's input, and the residual that its result is added to."""
    if pre_norm and isinstance(norm, Norm) and norm.kind != "none":
        normed, _, residual = _add_norm(
            stream, norm, backend, stream.dtype or autocast_dtype(stream.x), keep_total=True
        )
        assert residual is not None
        return normed, residual
    residual = apply_pending_residual(stream, backend)
    if pre_norm:
        return residual if isinstance(norm, Norm) else norm(residual), residual
    return residual if stream.cast is None else stream.cast, residual


def _leave(stream: Stream, norm: NormPart, pre_norm: bool, backend: Backend) -> Stream:
    if pre_norm:
        return stream
    if not isinstance(norm, Norm):
        return Stream(apply_pending_residual(stream, backend, norm))
    x, cast, _ = _add_norm(stream, norm, backend, autocast_norm_dtype(stream.x, norm), autocast_dtype(stream.x))
    return Stream(x, cast=cast)


def _normed(branch: Branch, norm: NormPart, x: Tensor, backend: Backend) -> Branch:
    """A sublayer's result through a norm of its own. `x` is the sublayer's input."""
    if isinstance(norm, Norm) and norm.kind == "none":
        return branch
    value = branch.value if branch.value.dim() == x.dim() else branch.value.sum(0).to(x.dtype)  # partial sums
    inner = norm if isinstance(norm, Norm) else NO_NORM
    value = backend.add_norm(value, None, inner, shift=branch.shift).y
    return Branch(value if isinstance(norm, Norm) else norm(value), dropout_p=branch.dropout_p)


def _project_out(attended: Tensor, attention: Attention, backend: Backend) -> Branch:
    branch = backend.project_branch(attended, as_projection(attention.out), attention.out_dropout_p)
    return _normed(branch, attention.out_norm, attended, backend)


def _feed_forward(x: Tensor, f: FeedForward, backend: Backend) -> Branch:
    up = [as_projection(linear) for linear in f.up]
    branch = backend.feed_forward(x, up, f.activation, f.gated, as_projection(f.down), f.dropout_p)
    return _normed(branch, f.out_norm, x, backend)


def transformer_block(stream: Stream, layer: Layer, c: Context) -> tuple[Stream, Observed]:
    backend, pre_norm, attention = c.backend, layer.pre_norm, layer.attention
    stream = _widened(stream, backend) if pre_norm else stream

    def leave(residual: Tensor, branch: Branch, norm: NormPart) -> Stream:
        return _leave(Stream(residual, branch, dtype=stream.dtype), norm, pre_norm, backend)

    x, residual = _enter(stream, attention.norm, pre_norm, backend)
    attended, observed = self_attention(x, attention, c)
    if c.read is not None:  # from here on no token looks at another
        residual = backend.gather_rows(residual, c.read.rows)
    stream = leave(residual, _project_out(attended, attention, backend), attention.norm)

    if (cross := layer.cross_attention) is not None:
        x, residual = _enter(stream, cross.norm, pre_norm, backend)
        attended = cross_attention(x, cross, c)
        stream = leave(residual, _project_out(attended, cross, backend), cross.norm)

    norm = layer.feed_forward.norm
    x, residual = _enter(Stream(residual, dtype=stream.dtype) if layer.parallel else stream, norm, pre_norm, backend)
    residual = _add_norm(stream, NO_NORM, backend, None)[0] if layer.parallel else residual
    return leave(residual, _feed_forward(x, layer.feed_forward, backend), norm), observed
