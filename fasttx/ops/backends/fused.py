"""What the two back ends with kernels share: which calls go to the ops of fasttx/ops/fused."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx.ops.backends.padded_attention import Attended
from fasttx.ops.backends.plain import Backend
from fasttx.ops.dispatch import autocast, needs_grad
from fasttx.ops.fused import activation, attention, embedding, head_products, loss
from fasttx.ops.fused.norm import add_norm
from fasttx.ops.fused.positions import rotate
from fasttx.ops.linear import Branch, Opaque, Projection, Weights, as_weights, is_trained, joined_bias
from fasttx.ops.norm import Normed, has_partial_sums
from fasttx.ops.rows import contiguous
from fasttx.reference.attention import Options
from fasttx.reference.loss import Labels
from fasttx.reference.norm import Lookup, Norm
from fasttx_kernels.interface import NO_HEADS, HeadGroup, Rotation


class FusedBackend(Backend):
    """The kernels take plain, non-empty tensors in fp32, fp16 and bf16.

    Each method looks at its own operands, because an `Opaque` module may return anything.
    """

    def reads(self, x: Tensor, *others: Tensor | None) -> bool:
        """Whether the kernels can compute in the dtype of `x`, and read the others."""
        raise NotImplementedError

    def serves_attention(self, q: Tensor, k: Tensor | None, v: Tensor | None, o: Options) -> bool:
        """Without k and v, `q` holds all three."""
        fits = q.numel() > 0 and (k is None or v is None or (q.dtype == k.dtype == v.dtype and v.numel() > 0))
        return fits and self.reads(q, k, v, *o.biases, o.mask, o.key_mask) and not needs_grad(o.slopes)

    def serves_norm(
        self, x: Tensor, residual: Tensor | None, vectors: Sequence[Tensor | None], dropout_p: float
    ) -> bool:
        if has_partial_sums(x, residual) and (dropout_p or needs_grad(x)):  # only the first would be dropped
            return False
        return self.reads(x, residual, *vectors) and x.numel() > 0

    def serves_embedding(self, lookups: Sequence[Lookup], norm: Norm) -> bool:
        first = lookups[0].table if lookups[0].rows is None else lookups[0].rows
        tables, rows = [x.table for x in lookups], [x.rows for x in lookups]
        fits = len(lookups) <= embedding.MAX_LOOKUPS and first.numel() > 0
        scales = [x.scale for x in lookups if x.scale is not None]
        fits = fits and all(x.numel() == 1 and x.device == first.device and not needs_grad(x) for x in scales)
        return fits and self.reads(*tables, *rows, *scales, norm.weight, norm.bias)

    def serves_rotary(self, x: Tensor, positions: Tensor, inv_freq: Tensor) -> bool:
        return self.reads(x, positions, inv_freq) and x.numel() > 0 and not needs_grad(positions, inv_freq)

    def serves_head_norm(self, x: Tensor, norm: Norm) -> bool:
        weight = norm.weight
        return norm.kind == "rms" and weight is not None and weight.shape == x.shape[-1:] and self.reads(x, weight)

    def _serves_loss(self, labels: Labels, x: Tensor, *others: Tensor | None) -> bool:
        if labels.softcap is not None and not labels.softcap > 0:
            return False
        return self.reads(x, *others, labels.target, labels.weight) and x.numel() > 0 and not needs_grad(labels.weight)

    def project_branch(self, x: Tensor, projection: Projection, dropout_p: float) -> Branch:
        """In training the bias goes to the norm, whose backward sums its gradient for free."""
        if isinstance(projection, Weights) and is_trained(x, [projection]) and self.reads(x, projection.weight):
            return Branch(
                self.project(x, [Weights(projection.weight, None)]), shift=projection.bias, dropout_p=dropout_p
            )
        return super().project_branch(x, projection, dropout_p)

    def activation(
        self,
        x: Tensor,
        bias: Tensor | None,
        kind: str,
        gated: bool = False,
        dropout_p: float = 0.0,
        then: Tensor | None = None,
    ) -> Tensor:
        if not self.reads(x, bias, then) or x.numel() == 0:
            return super().activation(x, bias, kind, gated, dropout_p, then)
        return activation.activate(x, bias, kind=kind, gated=gated, dropout_p=dropout_p, then=then)

    def feed_forward(
        self,
        x: Tensor,
        up: Sequence[Projection],
        kind: str | Opaque,
        gated: bool,
        down: Projection,
        dropout_p: tuple[float, float],
    ) -> Branch:
        """In training the biases go to the activation and the norm, whose backwards sum their gradients."""
        weights = as_weights(up) if torch.is_grad_enabled() else None
        if not (
            isinstance(kind, str) and weights and is_trained(x, weights) and self.reads(x, *[w.weight for w in weights])
        ):
            return super().feed_forward(x, up, kind, gated, down, dropout_p)
        (inner_p, outer_p), bias = dropout_p, joined_bias(weights)
        hidden = self.project(x, [Weights(w.weight, None) for w in weights])
        if isinstance(down, Weights):
            value = self.activation(hidden, bias, kind, gated, inner_p, then=autocast(down.weight))
            return Branch(value, shift=down.bias, dropout_p=outer_p)
        return self.project_branch(self.activation(hidden, bias, kind, gated, inner_p), down, outer_p)

    def add_norm(
        self,
        x: Tensor,
        residual: Tensor | None,
        norm: Norm,
        *,
        shift: Tensor | None = None,
        dropout_p: float = 0.0,
        dtype: torch.dtype | None = None,
        cast_dtype: torch.dtype | None = None,
        keep_total: bool = False,
    ) -> Normed:
        serves = self.serves_norm(x, residual, (shift, norm.weight, norm.bias), dropout_p)
        return (add_norm if serves else super().add_norm)(
            x,
            residual,
            norm,
            shift=shift,
            dropout_p=dropout_p,
            dtype=dtype,
            cast_dtype=cast_dtype,
            keep_total=keep_total,
        )

    def embed(self, lookups: Sequence[Lookup], norm: Norm, dropout_p: float = 0.0) -> Tensor:
        return (embedding.embed if self.serves_embedding(lookups, norm) else super().embed)(lookups, norm, dropout_p)

    def rotary(
        self, x: Tensor, positions: Tensor, inv_freq: Tensor, *, interleaved: bool, heads: int, scale: float = 1.0
    ) -> Tensor:
        if not self.serves_rotary(x, positions, inv_freq):
            return super().rotary(x, positions, inv_freq, interleaved=interleaved, heads=heads, scale=scale)
        groups = HeadGroup(heads), NO_HEADS
        return self._rotate(x, Rotation(positions, inv_freq, groups, scale, interleaved=interleaved))

    def rotate_heads(
        self,
        x: Tensor,
        norms: Sequence[tuple[int, Norm]],
        positions: Tensor,
        inv_freq: Tensor,
        *,
        scale: float,
        by_head: bool = False,
    ) -> Tensor:
        groups = self._head_groups(x, norms)
        if not (groups and self.serves_rotary(x, positions, inv_freq)) or (by_head and x.shape[-2] % 3):
            return super().rotate_heads(x, norms, positions, inv_freq, scale=scale, by_head=by_head)
        return self._rotate(x, Rotation(positions, inv_freq, groups, scale, by_head=by_head))

    def _head_groups(self, x: Tensor, norms: Sequence[tuple[int, Norm]]) -> tuple[HeadGroup, HeadGroup] | None:
        """`norms` as the kernels take them, if they do."""
        if len(norms) > 2:
            return None
        groups = [NO_HEADS, NO_HEADS]
        for i, (heads, norm) in enumerate(norms):
            if norm.kind == "none":
                groups[i] = HeadGroup(heads)
            elif self.serves_head_norm(x, norm):
                groups[i] = HeadGroup(heads, contiguous(norm.weight), float(norm.eps), float(norm.offset))
            else:
                return None
        return groups[0], groups[1]

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        return rotate(x, rotation)

    def project_heads(self, x: Tensor, table: Tensor, scale: float) -> Tensor:
        if not (x.dtype == table.dtype == torch.float16 and self.reads(x, table) and x.numel() > 0):
            return super().project_heads(x, table, scale)
        return head_products.project_fp16_heads(x.flatten(0, -3), table, scale).unflatten(0, x.shape[:-2])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool = False, heads_first: bool = False
    ) -> Attended:
        if not self.serves_attention(q, k, v, o):
            return super().attend(q, k, v, o, lse, heads_first)
        return attention.attend(q, k, v, o, lse=lse, heads_first=heads_first)

    def attend_fused(self, qkv: Tensor, kv_heads: int, o: Options) -> Tensor:
        if o.scale <= 0 or not self.serves_attention(qkv, None, None, o):
            return super().attend_fused(qkv, kv_heads, o)
        return attention.attend(qkv, None, None, o, kv_heads=kv_heads)[0]

    def cross_entropy(self, logits: Tensor, labels: Labels) -> Tensor:
        return (loss.cross_entropy if self._serves_loss(labels, logits) else super().cross_entropy)(logits, labels)

    def row_losses(self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Labels) -> Tensor:
        serves = self._serves_loss(labels, x, weight, bias)
        return (loss.row_losses if serves else super().row_losses)(x, weight, bias, labels)
