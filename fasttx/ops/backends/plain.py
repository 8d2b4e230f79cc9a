"""What a back end does, and how plain PyTorch does it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fasttx.ops.attention import split_heads
from fasttx.ops.backends.packed_attention import attend_in_slots
from fasttx.ops.backends.padded_attention import Attended, attend_padded, attend_up_to_lengths
from fasttx.ops.dispatch import is_traced
from fasttx.ops.linear import Branch, Opaque, Projection, apply_projection
from fasttx.ops.norm import Normed, autocast_norm_dtype, has_partial_sums, total_dtype
from fasttx.ops.rows import rows_a_chunk
from fasttx.ops.tokens import Sampling, token_scores
from fasttx.reference import norm as reference_norm
from fasttx.reference import positions as reference_positions
from fasttx.reference import tokens as reference_tokens
from fasttx.reference.activation import activation as reference_activation
from fasttx.reference.attention import Options
from fasttx.reference.loss import Labels, cross_entropy
from fasttx.reference.norm import Lookup, Norm
from fasttx.reference.tokens import Progress


class Backend:
    """Plain PyTorch: it serves every device, dtype and tracer, and never waits for the device.

    Every other back end is a subclass. It overrides what it does better, and passes each call that it
    cannot serve in full to `super()`. Arguments are already checked. No method writes into a tensor
    that it was given, or that an `Opaque` module was given or returned, but for the cache
    and the state of generation.
    """

    @property
    def name(self) -> str:
        return "plain PyTorch"

    def records(self, like: Tensor, rows: int) -> bool:
        """Whether the kernel calls for so many tokens of this dtype can be recorded as a CPU program."""
        return False

    def project(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        """The projections of `x`, side by side."""
        if len(projections) == 1:
            return apply_projection(x, projections[0])
        return torch.cat([apply_projection(x, projection) for projection in projections], -1)

    def project_branch(self, x: Tensor, projection: Projection, dropout_p: float) -> Branch:
        """A projection whose result goes to `add_norm`, which may be left to add its bias or partial sums."""
        return Branch(self.project(x, [projection]), dropout_p=dropout_p)

    def activation(
        self,
        x: Tensor,
        bias: Tensor | None,
        kind: str,
        gated: bool = False,
        dropout_p: float = 0.0,
        then: Tensor | None = None,
    ) -> Tensor:
        """dropout(activation(x + bias)), and if given, times `then`.T. `gated`: activation(first half) * second."""
        y = reference_activation(x, bias, kind, gated, dropout_p)
        return y if then is None else F.linear(y, then)

    def expand(self, x: Tensor, up: Sequence[Projection], kind: str, gated: bool, dropout_p: float) -> Tensor:
        """The first half of the feed-forward network: dropout(activation(up(x)))."""
        return self.activation(self.project(x, up), None, kind, gated, dropout_p)

    def feed_forward(
        self,
        x: Tensor,
        up: Sequence[Projection],
        kind: str | Opaque,
        gated: bool,
        down: Projection,
        dropout_p: tuple[float, float],
    ) -> Branch:
        """down(dropout(activation(up(x)))). `dropout_p` is for after the activation, and for the branch."""
        inner_p, outer_p = dropout_p
        if isinstance(kind, str):
            hidden = self.expand(x, up, kind, gated, inner_p)
        elif not gated:
            hidden = F.dropout(kind(self.project(x, up)), inner_p)
        elif len(up) == 2:  # a tensor of its own for the module, which may work in place
            hidden = F.dropout(kind(apply_projection(x, up[0])) * apply_projection(x, up[1]), inner_p)
        else:
            first, second = self.project(x, up).chunk(2, -1)
            hidden = F.dropout(kind(first) * second, inner_p)
        return self.project_branch(hidden, down, outer_p)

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
        """norm(dropout(x + shift) + residual). `x` may have one more leading dimension, of partial sums."""
        summed_dtype = total_dtype(x, residual)
        if has_partial_sums(x, residual):
            x = x.sum(0).to(summed_dtype)
        total = reference_norm.add(x, shift, dropout_p, residual)
        y, dtype = reference_norm.normalize(total, norm), dtype or summed_dtype
        y = y if y.dtype == dtype else y.to(dtype)
        return Normed(y, None if cast_dtype is None else y.to(cast_dtype), total)

    def embed(self, lookups: Sequence[Lookup], norm: Norm, dropout_p: float = 0.0) -> Tensor:
        """dropout(norm(sum of the lookups)), as [rows, width]. Indices are vectors."""
        return reference_norm.embed(lookups, norm, dropout_p, autocast_norm_dtype(lookups[0].table, norm))

    def rotary(
        self, x: Tensor, positions: Tensor, inv_freq: Tensor, *, interleaved: bool, heads: int, scale: float = 1.0
    ) -> Tensor:
        """Rotate the first `heads` heads of [..., seq, heads, dim], and copy the rest."""
        return reference_positions.rotary(x, positions, inv_freq, interleaved=interleaved, heads=heads, scale=scale)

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
        """What a layer does to its projected heads, [..., heads, dim], before they attend.

        Each of `norms` is a number of heads, from the first on, and the norm of each of them. Those heads are then
        rotated, and the rest are copied. With `by_head`, `x` holds each head's q, k and v together, and is first
        sorted into all q, all k and all v.
        """
        return reference_positions.rotate_heads(x, norms, positions, inv_freq, scale=scale, by_head=by_head)

    def project_heads(self, x: Tensor, table: Tensor, scale: float) -> Tensor:
        """[..., heads, n]: `scale` times the products of a head of [..., heads, dim] with that of [n, heads, dim].

        The result is fp32 for fp16 inputs.
        """
        return reference_positions.project_heads(x, table, scale)

    def sinusoid(self, positions: Tensor, inv_freq: Tensor, dim: int) -> Tensor:
        return reference_positions.sinusoid(positions, inv_freq, dim)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool = False, heads_first: bool = False
    ) -> Attended:
        """On [batch, row, head, dim]. `heads_first` is a wish for the output's order in memory."""
        return attend_padded(q, k, v, o, lse) if o.cu_q is None else attend_in_slots(q, k, v, o, lse)

    def attend_fused(self, qkv: Tensor, kv_heads: int, o: Options) -> Tensor:
        """Self-attention on the output of one projection, [batch, row, query heads + 2 * kv_heads, dim]."""
        q, k, v = split_heads(qkv, kv_heads)
        return self.attend(q, k, v, o)[0]

    def attend_packed(self, qkv: Tensor, kv_heads: int, o: Options) -> Tensor:
        """The same on packed sequences, [tokens, query heads + 2 * kv_heads, dim]."""
        return self.attend_fused(qkv[None], kv_heads, o)[0]

    def attend_packed_apart(self, q: Tensor, k: Tensor, v: Tensor, o: Options) -> Tensor:
        """`attend` on packed sequences, [tokens, heads, dim], where queries and keys may be different tokens."""
        return self.attend(q[None], k[None], v[None], o)[0][0]

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """Some of the vectors in `x`, by their flat index."""
        return x.flatten(0, -2).index_select(0, rows)

    def append_to_cache(self, cache: Tensor, slots: Tensor, kv: Tensor) -> None:
        """Writes `kv`, [tokens, 2 * kv_heads, dim], to `slots` of `cache`, [2, slots, kv_heads, dim]."""
        cache.index_copy_(1, slots, kv.unflatten(1, (2, -1)).transpose(0, 1))

    def attend_cache(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options, lse: bool = False) -> Attended:
        """One query a row, which stands at the last of that row's `lengths` keys."""
        return attend_up_to_lengths(q, k, v, lengths, o, lse)

    def cross_entropy(self, logits: Tensor, labels: Labels) -> Tensor:
        """Each row's loss in at least fp32."""
        return cross_entropy(logits, labels)

    def row_losses(self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Labels) -> Tensor:
        """The same from `F.linear(x, weight, bias)`, whose result never exists whole in fp32."""

        def losses(chunk: Tensor, target: Tensor) -> Tensor:
            return self.cross_entropy(self.vocabulary_logits(chunk, weight, bias), labels._replace(target=target))

        step = rows_a_chunk(4 * weight.shape[0])
        if is_traced() or x.shape[0] <= step:
            return losses(x, labels.target)
        chunks = zip(x.split(step), labels.target.split(step), strict=True)
        return torch.cat([checkpoint(losses, chunk, target, use_reentrant=False) for chunk, target in chunks])

    def vocabulary_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`F.linear` on rows, onto many columns. The result may be a strided view."""
        return F.linear(x, weight, bias)

    def summarize_batch(
        self, flags: tuple[Tensor | None, ...], indices: list[tuple[Tensor, int]], like: Tensor
    ) -> Tensor:
        """Integers, [batch, 7], for the [batch, seq] positions of `like`. Reading them is the caller's one wait.

        `flags` is the mask, the other positions that are read, and those with a label; each may be None.
        A row holds: the mask's first position, end and count; the first and end of all flags; the number
        of labels; and whether any of `indices` lies outside the size given with it.
        """
        return reference_tokens.summarize_batch(flags, indices, like)

    def append_best(self, scores: Tensor, progress: Progress) -> None:
        """Append the token with the highest score to each row."""
        reference_tokens.choose(scores, progress)

    def next_token(self, logits: Tensor, s: Sampling, progress: Progress, seen: Tensor) -> None:
        """Append a token to each row. `seen` is bool, shaped like `logits`."""
        self.append_best(token_scores(logits, s, progress, seen), progress)
        if s.repetition_penalty != 1:
            seen.scatter_(1, progress.current[:, None], True)
