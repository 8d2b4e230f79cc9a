"""Which calls the C++ kernels for x86 processors serve.

In inference on two-dimensional tokens, each method makes only kernel calls and views, so a whole model can be recorded.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx.ops.attention import split_heads
from fasttx.ops.backends.fused import FusedBackend
from fasttx.ops.backends.padded_attention import Attended
from fasttx.ops.backends.plain_cpu import PlainCpuBackend
from fasttx.ops.dispatch import KERNEL_DTYPES, autocast_dtype, is_plain, needs_grad
from fasttx.ops.fused import head_products, products
from fasttx.ops.fused.launchers import is_left_to_amx, repays_casting_weights
from fasttx.ops.linear import Branch, Opaque, Projection, Weights, is_trained
from fasttx.ops.norm import Normed, total_dtype
from fasttx.ops.rows import as_rows, contiguous
from fasttx.reference.attention import Options
from fasttx.reference.norm import Lookup, Norm
from fasttx.reference.positions import get_score_dtype
from fasttx_kernels import cpu
from fasttx_kernels.cpu import attention, program
from fasttx_kernels.interface import Addend, Problem, Rotation

_SHARED_OPTIONS = [name for name in Problem._fields if name in Options._fields]


def _are_floats(*tensors: Tensor | None) -> bool:
    """Whether the kernels can read these floating-point tensors."""
    for x in tensors:
        if x is not None and not (x.dtype in KERNEL_DTYPES and x.is_cpu and is_plain(x) and x.numel()):
            return False
    return True


def _are_constants(*tensors: Tensor | None) -> bool:
    """The same, in a call that no backward follows."""
    return _are_floats(*tensors) and not needs_grad(*tensors)


def _are_vectors(width: int, *tensors: Tensor | None) -> bool:
    return all(x is None or (x.shape == (width,) and x.is_contiguous()) for x in tensors)


def _are_indices(x: Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.is_cpu and is_plain(x)


def _rows(x: Tensor) -> Tensor:
    """[rows, width] with adjacent columns."""
    rows = as_rows(x)
    return rows if rows.stride(1) == 1 else rows.contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def _linear(x: Tensor, weights: Sequence[Weights], kind: str = "identity", gated: bool = False) -> Tensor:
    """In inference. Under autocast the weights are read as they are, and only the result takes autocast's dtype."""
    rows, cast = as_rows(x), autocast_dtype(x)
    rows = rows if cast is None else rows.to(weights[0].weight.dtype)
    return _like(cpu.linear(rows, weights, activation=kind, gated=gated, dtype=cast), x)


def _problem(q: Tensor, k: Tensor, v: Tensor, o: Options) -> Problem:
    return Problem(q, k, v, **{name: getattr(o, name) for name in _SHARED_OPTIONS})


class CpuBackend(FusedBackend, PlainCpuBackend):
    """Inference calls the kernels directly. With a gradient or dropout, a call goes through the GPU's ops."""

    @property
    def name(self) -> str:
        return f"C++ kernels for {cpu.instruction_set().upper().replace('512', '-512')}"

    def records(self, like: Tensor, rows: int) -> bool:
        return not (is_left_to_amx(like.dtype, rows) or torch.is_autocast_enabled("cpu"))

    def reads(self, x: Tensor, *others: Tensor | None) -> bool:
        readable = (
            other is None or (other.is_cpu and other.dtype != torch.float64 and is_plain(other)) for other in others
        )
        return _are_floats(x) and all(readable)

    def serves_attention(self, q: Tensor, k: Tensor | None, v: Tensor | None, o: Options) -> bool:
        ranges_fit = o.key_range is None or o.key_range.dtype == torch.int32
        return ranges_fit and _are_floats(*o.biases, o.slopes) and super().serves_attention(q, k, v, o)

    def serves_norm(
        self, x: Tensor, residual: Tensor | None, vectors: Sequence[Tensor | None], dropout_p: float
    ) -> bool:
        alike = residual is None or residual.shape == x.shape
        return alike and _are_floats(x, residual, *vectors) and _are_vectors(x.shape[-1], *vectors)

    def serves_embedding(self, lookups: Sequence[Lookup], norm: Norm) -> bool:
        fits = all(_are_floats(x.table, x.scale) and (x.rows is None or _are_indices(x.rows)) for x in lookups)
        fits = fits and _are_vectors(lookups[0].table.shape[-1], norm.weight, norm.bias)
        return fits and super().serves_embedding(lookups, norm)

    def serves_rotary(self, x: Tensor, positions: Tensor, inv_freq: Tensor) -> bool:
        return _are_floats(x) and _are_constants(inv_freq) and _are_indices(positions) and inv_freq.is_contiguous()

    def serves_head_norm(self, x: Tensor, norm: Norm) -> bool:
        return _are_floats(norm.weight) and super().serves_head_norm(x, norm)

    def _multiplies(self, x: Tensor, weights: Sequence[Weights]) -> bool:
        """Whether the kernel takes a product in these dtypes, and is the faster way."""
        dtype, cast, rows = weights[0].weight.dtype, autocast_dtype(x), x.numel() // x.shape[-1]
        if cast is None:
            return dtype == x.dtype and not is_left_to_amx(dtype, rows)
        if is_trained(x, weights) or is_left_to_amx(cast, rows):
            return False
        return dtype == cast or (dtype == torch.float32 and not repays_casting_weights(cast, rows))

    def _readable_weights(
        self, x: Tensor, projections: Sequence[Projection], depth: int | None = None
    ) -> list[Weights] | None:
        """The projections, if the kernel multiplies them with `x`, or with rows like it that are `depth` wide."""
        weights = [p for p in projections if isinstance(p, Weights)]
        if len(weights) < len(projections) or len(weights) > products.MAX_PARTS:
            return None
        if not (_are_floats(x) and self._multiplies(x, weights)):
            return None
        for weight, bias in weights:
            if not _are_floats(weight, bias) or weight.shape[1:] != (depth or x.shape[-1],):
                return None
            if weight.dtype != weights[0].weight.dtype or not _are_vectors(weight.shape[0], bias):
                return None
        return weights

    def project(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        if (weights := self._readable_weights(x, projections)) is None:
            return super().project(x, projections)
        return _like(products.project(as_rows(x), weights), x) if is_trained(x, weights) else _linear(x, weights)

    def expand(self, x: Tensor, up: Sequence[Projection], kind: str, gated: bool, dropout_p: float) -> Tensor:
        if dropout_p or (weights := self._readable_weights(x, up)) is None or is_trained(x, weights):
            return super().expand(x, up, kind, gated, dropout_p)
        return _linear(x, weights, kind, gated)

    def feed_forward(
        self,
        x: Tensor,
        up: Sequence[Projection],
        kind: str | Opaque,
        gated: bool,
        down: Projection,
        dropout_p: tuple[float, float],
    ) -> Branch:
        is_direct = not dropout_p[0] and autocast_dtype(x) is None
        if is_direct and isinstance(kind, str) and (first := self._readable_weights(x, up)):
            inner = sum(w.weight.shape[0] for w in first) // (2 if gated else 1)
            if (second := self._readable_weights(x, [down], inner)) and not is_trained(x, first + second):
                value = cpu.feed_forward(as_rows(x), first, second[0], activation=kind, gated=gated)
                return Branch(_like(value, x), dropout_p=dropout_p[1])
        return super().feed_forward(x, up, kind, gated, down, dropout_p)

    def vocabulary_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.project(x, [Weights(weight, bias)])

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
        vectors = (shift, norm.weight, norm.bias)
        is_direct = not (dropout_p or needs_grad(x, residual, *vectors))
        if not (is_direct and self.serves_norm(x, residual, vectors, dropout_p)):
            return super().add_norm(
                x,
                residual,
                norm,
                shift=shift,
                dropout_p=dropout_p,
                dtype=dtype,
                cast_dtype=cast_dtype,
                keep_total=keep_total,
            )
        summed = total_dtype(x, residual)
        y, cast, total = cpu.add_norm(
            _rows(x),
            None if residual is None else _rows(residual),
            norm,
            shift=shift,
            dtype=dtype or summed,
            cast_dtype=cast_dtype,
            total_dtype=summed if keep_total else None,
        )
        return Normed(_like(y, x), None if cast is None else _like(cast, x), None if total is None else _like(total, x))

    def embed(self, lookups: Sequence[Lookup], norm: Norm, dropout_p: float = 0.0) -> Tensor:
        tables = [x.table for x in lookups]
        is_direct = (
            not dropout_p and not needs_grad(*tables, norm.weight, norm.bias) and len({x.dtype for x in tables}) == 1
        )
        if not (is_direct and self.serves_embedding(lookups, norm)):
            return super().embed(lookups, norm, dropout_p)
        return cpu.embed([Addend(x.table, contiguous(x.rows), x.scale) for x in lookups], norm)

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        if needs_grad(x, rotation.groups[0].weight, rotation.groups[1].weight):
            return super()._rotate(x, rotation)
        rows, positions = x.contiguous(), rotation.positions
        if x.dim() == 3 and positions.shape == x.shape[:1] and positions.is_contiguous():
            return cpu.rotary(rows, rotation)
        positions = positions.expand(x.shape[:-2]).flatten().contiguous()
        return cpu.rotary(rows.flatten(0, -3), rotation._replace(positions=positions)).view(x.shape)

    def project_heads(self, x: Tensor, table: Tensor, scale: float) -> Tensor:
        alike = table.dtype == x.dtype and table.dim() == 3 and table.shape[1:] == x.shape[-2:]
        if not (alike and _are_floats(x, table) and self.records(x, x.shape[:-2].numel())):
            return super().project_heads(x, table, scale)
        rows = x if x.dim() == 3 else x.reshape(-1, *x.shape[-2:])
        if needs_grad(x, table):
            y = head_products.project_heads(rows, table, scale)
        else:
            y = cpu.project_heads(rows, table, scale, dtype=get_score_dtype(x.dtype))
        return y if x.dim() == 3 else y.view(*x.shape[:-1], table.shape[0])

    def _attends_directly(self, q: Tensor, k: Tensor, v: Tensor, o: Options) -> bool:
        return not (o.dropout_p or needs_grad(q, k, v, *o.biases)) and self.serves_attention(q, k, v, o)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool = False, heads_first: bool = False
    ) -> Attended:
        if heads_first or not self._attends_directly(q, k, v, o):
            return super().attend(q, k, v, o, lse, heads_first)
        out = attention.new_output(problem := _problem(q, k, v, o))
        log = q.new_empty((*q.shape[:3], 1), dtype=torch.float32) if lse else None
        attention.forward(problem, out, lse=log)
        return out, log

    def attend_fused(self, qkv: Tensor, kv_heads: int, o: Options) -> Tensor:
        if o.dropout_p or needs_grad(qkv, *o.biases):
            return super().attend_fused(qkv, kv_heads, o)
        q, k, v = split_heads(qkv, kv_heads)
        return self.attend(q, k, v, o)[0]

    def attend_packed(self, qkv: Tensor, kv_heads: int, o: Options) -> Tensor:
        q, k, v = split_heads(qkv, kv_heads)
        if not self._attends_directly(q, k, v, o):
            return super().attend_packed(qkv, kv_heads, o)
        return self.attend_packed_apart(q, k, v, o)

    def attend_packed_apart(self, q: Tensor, k: Tensor, v: Tensor, o: Options) -> Tensor:
        if not self._attends_directly(q, k, v, o):
            return super().attend_packed_apart(q, k, v, o)
        out = attention.new_output(problem := _problem(q, k, v, o))
        attention.forward(problem, out)
        return out

    def attend_cache(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options, lse: bool = False) -> Attended:
        if not (self._attends_directly(q, k, v, o) and _are_indices(lengths)):
            return super().attend_cache(q, k, v, lengths, o, lse)
        if program.current.recorder is None:  # in a replay, a length that does not fit gives NaN
            self.check_lengths(lengths, k.shape[1])
        out = attention.new_output(problem := _problem(q, k, v, o))
        log = q.new_empty((*q.shape[:3], 1), dtype=torch.float32) if lse else None
        attention.decode(problem, lengths.contiguous(), out, log)
        return out, log

    def gather_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return (
            cpu.gather_rows(_rows(x), rows)
            if _are_constants(x) and _are_indices(rows)
            else super().gather_rows(x, rows)
        )

    def append_to_cache(self, cache: Tensor, slots: Tensor, kv: Tensor) -> None:
        if not (_are_constants(cache, kv) and _are_indices(slots)):
            return super().append_to_cache(cache, slots, kv)
        for target, source in zip(cache, kv.chunk(2, 1), strict=True):
            cpu.scatter_rows(target.flatten(1), slots, source.flatten(1))
        return None
