"""Rotary and sinusoidal positions."""

import math
from typing import NamedTuple

from torch import Tensor

from fasttx.ops.dispatch import HAS_TRITON, needs_grad
from fasttx.ops.fused.launchers import launchers
from fasttx.ops.op import Gradients, Op, Tensors, Wanted
from fasttx.reference import positions as reference
from fasttx.reference.norm import NO_NORM, Norm
from fasttx_kernels.interface import HeadGroup, Rotation

if HAS_TRITON:
    from fasttx_kernels.positions import sinusoid as sinusoid_kernel


class RotaryArgs(NamedTuple):
    x: Tensor  # [batch, seq, heads, dim]
    positions: Tensor  # [batch or 1, seq]
    inv_freq: Tensor
    scale: float
    interleaved: bool
    by_head: bool
    train: bool
    # The fields of each `HeadGroup`.
    heads0: int
    weight0: Tensor | None
    eps0: float
    offset0: float
    heads1: int
    weight1: Tensor | None
    eps1: float
    offset1: float


def _rotation(a: RotaryArgs) -> Rotation:
    groups = HeadGroup(a.heads0, a.weight0, a.eps0, a.offset0), HeadGroup(a.heads1, a.weight1, a.eps1, a.offset1)
    return Rotation(a.positions, a.inv_freq, groups, a.scale, a.interleaved, a.by_head)


class RotaryOp(Op[RotaryArgs, tuple[Tensor]]):
    """Without a norm it is linear in x, which is then not kept."""

    Args = RotaryArgs
    unsaved = ("x",)

    def allocate(self, a: RotaryArgs) -> tuple[Tensor]:
        return (a.x.new_empty(a.x.shape),)

    def forward(self, a: RotaryArgs, outputs: tuple[Tensor]) -> None:
        launchers(a.x).rotary.forward(a.x, _rotation(a), outputs[0])

    def keep(self, a: RotaryArgs, outputs: tuple[Tensor]) -> Tensors:
        return (None if a.weight0 is None and a.weight1 is None else a.x,)

    def backward(self, a: RotaryArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (x,), (dout,), dweights = kept, grads, (want.new("weight0"), want.new("weight1"))
        assert dout is not None
        dx = want.new("x") if "x" in want else dout.new_empty(dout.shape)
        launchers(dout).rotary.backward(x, _rotation(a), dout, dx, dweights)
        return {"x": dx, "weight0": dweights[0], "weight1": dweights[1]}

    def reference(self, a: RotaryArgs, kept: Tensors) -> Tensors:
        x = a.x.float() if kept[0] is None else a.x.float() + kept[0]
        norms = [
            (g.heads, NO_NORM if g.weight is None else Norm("rms", g.weight, eps=g.eps, offset=g.offset))
            for g in _rotation(a).groups
        ]
        y = reference.rotate_heads(
            x, norms, a.positions, a.inv_freq, scale=a.scale, interleaved=a.interleaved, by_head=a.by_head
        )
        return (y,)


class SinusoidArgs(NamedTuple):
    positions: Tensor
    inv_freq: Tensor
    dim: int
    train: bool = False


class SinusoidOp(Op[SinusoidArgs, tuple[Tensor]]):
    Args = SinusoidArgs

    def allocate(self, a: SinusoidArgs) -> tuple[Tensor]:
        return (a.inv_freq.new_empty((*a.positions.shape, a.dim)),)

    def forward(self, a: SinusoidArgs, outputs: tuple[Tensor]) -> None:
        sinusoid_kernel(a.positions, a.inv_freq, outputs[0])


rotary_op, sinusoid_op = RotaryOp("rotary"), SinusoidOp("sinusoid")


def rotate(x: Tensor, r: Rotation) -> Tensor:
    """`x` is [..., seq, heads, dim], and the positions broadcast to [..., seq]."""
    positions, shape = r.positions, x.shape
    if len(shape) == 3 and positions.shape == shape[:1]:  # a layer's usual shapes need fewer views
        x, positions = x[None], positions[None]
    elif len(shape) != 4 or positions.shape != shape[:2]:
        leading = shape[:-2] if math.prod(positions.shape[:-1]) > 1 else shape[-3:-2]
        positions = positions.expand(*(1,) * (positions.dim() - len(leading)), *leading)
        x, positions = x.reshape(-1, *shape[-3:]), positions.reshape(-1, shape[-3])
    first, second = r.groups
    options = (float(r.scale), r.interleaved, r.by_head, needs_grad(x, first.weight, second.weight))
    args = RotaryArgs(x, positions.contiguous(), r.inv_freq.contiguous(), *options, *first, *second)
    (y,) = rotary_op(args)
    return y if len(shape) == 4 else y.view(shape)


def sinusoid(positions: Tensor, inv_freq: Tensor, dim: int) -> Tensor:
    return sinusoid_op(SinusoidArgs(positions=positions.contiguous(), inv_freq=inv_freq, dim=dim))[0]
