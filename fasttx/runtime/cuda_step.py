"""The decode step in CUDA C++: five kernels a layer, from the same description as the block."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import autocast_dtype
from fasttx.ops.linear import Weights
from fasttx.reference.attention import Options
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime.cache import KVCache
from fasttx.runtime.embedding import embed
from fasttx.runtime.stack import Layer, Linear, NormPart, Stack, as_projection
from fasttx_kernels import extension


def _layers(stack: Stack) -> list[Layer]:
    return [layer for layer in stack.layers if isinstance(layer, Layer)]


def _inner_norms(layer: Layer) -> tuple[NormPart, ...]:
    return layer.attention.q_norm, layer.attention.k_norm, layer.attention.out_norm, layer.feed_forward.out_norm


def _linears(stack: Stack, head: Linear) -> list[Linear]:
    sublayers = [(layer.attention, layer.feed_forward) for layer in _layers(stack)]
    return [linear for a, f in sublayers for linear in (*a.qkv, a.out, *f.up, f.down)] + [head]


def _weights(linear: Linear) -> Weights:
    projection = as_projection(linear)
    assert isinstance(projection, Weights)
    return projection


class CudaStep:
    """Buffers for one batch size. Weights that are not stored [out, in] are copied once a call."""

    @staticmethod
    def serves(stack: Stack, head: Linear, batch: int) -> bool:
        like, layers = stack.like, _layers(stack)
        if not extension.serves(like) or batch > extension.library().LARGEST_BATCH or autocast_dtype(like) is not None:
            return False
        for norm in (
            stack.final_norm,
            *(part.norm for layer in layers for part in (layer.attention, layer.feed_forward)),
        ):
            if not isinstance(norm, Norm) or norm.kind == "none" or norm.offset:
                return False
            if not (extension.fits(norm.weight, like) and extension.fits(norm.bias, like)):
                return False
        for p in map(as_projection, _linears(stack, head)):
            if not isinstance(p, Weights) or p.weight.dtype != like.dtype:
                return False
            if p.weight.shape[1] % 8 or not extension.fits(p.bias, like):
                return False
        return all(
            layer.pre_norm
            and not (layer.parallel or layer.attention.by_head)
            and all(norm is NO_NORM for norm in _inner_norms(layer))
            and isinstance(layer.feed_forward.activation, str)
            and layer.attention.options == Options(layer.attention.options.scale, right=0)  # causal, and no more
            and not (layer.attention.out_dropout_p or any(layer.feed_forward.dropout_p))
            and layer.attention.head_dim % 8 == 0
            and layer.attention.head_dim * like.element_size() <= 512
            and (rotary is None or 2 * rotary.inv_freq.numel() == layer.attention.head_dim)
            for layer, rotary in zip(layers, stack.rotaries, strict=True)
        )

    def __init__(self, stack: Stack, head: Linear, cache: KVCache) -> None:
        attention, like, batch = _layers(stack)[0].attention, stack.like, cache.batch
        width, attended = _weights(attention.out).weight.shape
        widest = max(_weights(linear).weight.shape[1] for linear in _linears(stack, head))
        self.stack, self.head, self.cache, self.heads = stack, head, cache, attended // attention.head_dim
        self.stream = like.new_empty((batch, width), dtype=torch.float32)
        self.q, self.attended = like.new_empty((batch, attended)), like.new_empty((batch, attended))
        self.hidden = like.new_empty(batch * widest)
        self.logits = like.new_empty((batch, _weights(head).weight.shape[0]), dtype=torch.float32)
        splits = min(max(256 // (batch * self.heads), 1), -(-cache.capacity // 256))
        self.partials = self.stream.new_empty((batch, self.heads, splits, attention.head_dim + 2))
        self.tickets = cache.lengths.new_zeros((batch, self.heads))
        self.copies: dict[tuple[int, torch.dtype], Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.copies.values())

    def refresh(self) -> None:
        """Copy this call's weights into the buffers that the graphs read."""
        weights = (_weights(linear).weight for linear in _linears(self.stack, self.head))
        awkward = [(weight, weight.dtype) for weight in weights if not extension.fits(weight, self.stack.like)]
        for x, dtype in awkward + [(r.inv_freq, torch.float32) for r in self.stack.rotaries if r is not None]:
            if (x.data_ptr(), dtype) not in self.copies:
                self.copies[x.data_ptr(), dtype] = x.new_empty(x.shape, dtype=dtype)
            self.copies[x.data_ptr(), dtype].copy_(x)

    def _project(self, x: Tensor, out: Tensor, linears: Sequence[Linear], epilogue: str, **options: Any) -> None:
        weights = [(self.copies.get((w.data_ptr(), w.dtype), w), bias) for w, bias in map(_weights, linears)]
        extension.project(x, out, weights, epilogue, **options)

    def __call__(self, ids: Tensor, backend: Backend) -> Tensor:
        """The logits that follow each sequence's newest token, `ids`."""
        stack, lengths, x = self.stack, self.cache.lengths, self.stream
        # In a graph, `copy_` of one dtype would be a memcpy node, and only a kernel may precede a dependent launch.
        torch.mul(embed(stack, backend, ids, None, lengths - 1), 1, out=x)
        for index, (layer, rotary) in enumerate(zip(_layers(stack), stack.rotaries, strict=True)):
            a, f, cache = (
                layer.attention,
                layer.feed_forward,
                extension.Cache(*self.cache.view(index), lengths, self.heads),
            )
            inv_freq = None if rotary is None else self.copies[rotary.inv_freq.data_ptr(), torch.float32]
            hidden = self.hidden[: len(x) * _weights(f.down).weight.shape[1]].view(len(x), -1)
            self._project(
                x, self.q, a.qkv, "qkv", norm=a.norm, cache=cache, rotary=(inv_freq, rotary.scale if rotary else 1.0)
            )
            extension.attend(self.q, self.attended, cache, a.options.scale, self.partials, self.tickets)
            self._project(self.attended, x, [a.out], "residual")
            self._project(x, hidden, f.up, "gated" if f.gated else "activation", norm=f.norm, activation=f.activation)
            self._project(hidden, x, [f.down], "residual")
        self._project(x, self.logits, [self.head], "logits", norm=stack.final_norm)
        return self.logits
