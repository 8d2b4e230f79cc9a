"""TMA descriptors for attention's operands, where their layout allows one."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx_kernels.attention.hopper.gluon_api import TensorDescriptor, gl
from fasttx_kernels.attention.hopper.ring import Steps


class Flat(NamedTuple):
    """[batch, row, head, dim] as one matrix."""

    x: Tensor
    shape: list[int]
    steps: Steps

    def descriptor(self, rows: int) -> TensorDescriptor:
        return describe(self.x, self.shape, self.x.stride(1), (rows, self.x.shape[3]))


def describe(x: Tensor, shape: list[int], pitch: int, block: tuple[int, int]) -> TensorDescriptor:
    return TensorDescriptor(x, shape, [pitch, 1], list(block), _layout(block, x.dtype))


@functools.cache
def _layout(block: tuple[int, int], dtype: torch.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for(list(block), getattr(gl, str(dtype).removeprefix("torch.")))


def flatten(x: Tensor) -> Flat | None:
    """None unless a batch and a head each lie a whole number of rows on, or further along the same row."""
    (batch, n_rows, heads, dim), strides = x.shape, x.stride()
    pitch = strides[1]
    if strides[3] != 1 or pitch < dim or pitch % 8 or x.data_ptr() % 16:
        return None
    (batch_down, batch_across), (head_down, head_across) = (
        divmod(strides[i] * (x.shape[i] > 1), pitch) for i in (0, 2)
    )
    shape = [
        (batch - 1) * batch_down + (heads - 1) * head_down + n_rows,
        (batch - 1) * batch_across + (heads - 1) * head_across + dim,
    ]
    if batch_across % 8 or head_across % 8 or shape[1] > pitch or max(shape) >= 2**30:
        return None
    return Flat(x, shape, Steps(batch_down, batch_across, head_down, head_across))
