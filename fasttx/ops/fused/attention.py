"""Attention on whole sequences, and on a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.attention import split_heads, with_checked_biases
from fasttx.ops.dispatch import needs_grad
from fasttx.ops.fused.dropout import draw_seed, replay_dropout
from fasttx.ops.fused.launchers import launchers
from fasttx.ops.op import Gradients, Op, Tensors, Wanted, zeros_like
from fasttx.reference import attention as reference
from fasttx.reference.attention import Options
from fasttx_kernels.interface import Operands, Problem, dropout


class AttentionArgs(NamedTuple):
    """Fields that `Options` has too mean the same."""

    q: Tensor  # without k and v, all three side by side, whose gradient is then one tensor too
    k: Tensor | None
    v: Tensor | None
    kv_heads: int
    scale: float
    left: int
    right: int
    softcap: float | None
    slopes: Tensor | None
    key_mask: Tensor | None
    mask: Tensor | None
    bias: Tensor | None
    key_range: Tensor | None
    cu_q: Tensor | None
    cu_k: Tensor | None
    longest_k: int
    buckets: Tensor | None
    query_bias: Tensor | None
    key_bias: Tensor | None
    dropout_p: float
    seed: Tensor | None
    heads_first: bool  # the output's order in memory
    lse: bool
    train: bool


_BIASES = ("bias", "query_bias", "key_bias")
AttentionOutputs = tuple[Tensor, Tensor | None, Tensor | None]  # the output, the backward's statistics, the lse


def _operands(a: AttentionArgs) -> tuple[Tensor, ...]:
    return split_heads(a.q, a.kv_heads) if a.k is None or a.v is None else (a.q, a.k, a.v)


def _problem(a: AttentionArgs) -> Problem:
    q, k, v = _operands(a)
    return Problem(
        q=q,
        k=k,
        v=v,
        scale=a.scale,
        left=a.left,
        right=a.right,
        softcap=a.softcap,
        slopes=a.slopes,
        key_mask=a.key_mask,
        mask=a.mask,
        bias=a.bias,
        key_range=a.key_range,
        cu_q=a.cu_q,
        cu_k=a.cu_k,
        longest_k=a.longest_k,
        drop=dropout(a.seed, a.dropout_p),
        buckets=a.buckets,
        query_bias=a.query_bias,
        key_bias=a.key_bias,
    )


def _rows_last(like: Tensor, planes: int, multiple: int) -> Tensor:
    """fp32 [batch, q, heads, planes], stored with the queries adjacent."""
    batch, n_q, heads, _ = like.shape
    stored = (n_q + multiple - 1) // multiple * multiple
    strides = (heads * planes * stored, 1, planes * stored, stored)
    return torch.empty_strided((batch, n_q, heads, planes), strides, dtype=torch.float32, device=like.device)


class AttentionOp(Op[AttentionArgs, AttentionOutputs]):
    Args = AttentionArgs
    n_outputs = 3

    def allocate(self, a: AttentionArgs) -> AttentionOutputs:
        batch, n_q, heads, dim = a.q.shape
        heads, dim = (heads - 2 * a.kv_heads, dim) if a.v is None else (heads, a.v.shape[3])
        strides = (n_q * heads * dim, *((dim, n_q * dim) if a.heads_first else (heads * dim, dim)), 1)
        out = a.q.new_empty_strided((batch, n_q, heads, dim), strides)
        # Strides of whole 16s, so that no length compiles a kernel of its own.
        return out, _rows_last(out, 2, 16) if a.train else None, _rows_last(out, 1, 1) if a.lse else None

    def forward(self, a: AttentionArgs, outputs: AttentionOutputs) -> None:
        out, stats, lse = outputs
        launchers(a.q).attention.forward(_problem(a), out, stats, lse)

    def keep(self, a: AttentionArgs, outputs: AttentionOutputs) -> Tensors:
        out, stats, _ = outputs
        return out, stats

    def backward(self, a: AttentionArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (out, stats), (dout, _, dlse) = kept, grads
        assert out is not None and stats is not None
        gradients = {name: want.new(name) for name in ("q", "k", "v", *_BIASES)}
        dq, dk, dv = gradients["q"], gradients["k"], gradients["v"]
        if a.k is None and dq is not None:
            dq, dk, dv = split_heads(dq, a.kv_heads)
        dout = zeros_like(out) if dout is None else dout
        operands = Operands(q=dq, k=dk, v=dv, out=dout, lse=dlse if a.lse else None)
        launchers(a.q).attention.backward(_problem(a), out, stats, operands, *(gradients[name] for name in _BIASES))
        return gradients

    def reference(self, a: AttentionArgs, kept: Tensors) -> Tensors:
        def drop(weights: Tensor, first_sequence: int) -> Tensor:
            return replay_dropout(weights, a.seed, a.dropout_p, first_stream=first_sequence * weights.shape[1])

        q, k, v = _operands(a)
        options = Options(**{name: value for name, value in a._asdict().items() if name in Options._fields})
        out, lse = reference.attention(q, k, v, options, drop)
        return out, None, lse if a.lse else None


class DecodeArgs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    lengths: Tensor
    slopes: Tensor | None
    scale: float
    left: int
    softcap: float | None
    train: bool = False


class DecodeOp(Op[DecodeArgs, tuple[Tensor, Tensor]]):
    Args = DecodeArgs
    n_outputs = 2

    def allocate(self, a: DecodeArgs) -> tuple[Tensor, Tensor]:
        return a.q.new_empty((*a.q.shape[:3], a.v.shape[3])), a.q.new_empty((*a.q.shape[:3], 1), dtype=torch.float32)

    def forward(self, a: DecodeArgs, outputs: tuple[Tensor, Tensor]) -> None:
        out, lse = outputs
        problem = Problem(q=a.q, k=a.k, v=a.v, scale=a.scale, left=a.left, softcap=a.softcap, slopes=a.slopes)
        launchers(a.q).attention.decode(problem, a.lengths, out, lse)


attention_op, decode_op = AttentionOp("attention"), DecodeOp("decode_attention")


def _with_positive_scale(q: Tensor, scale: float) -> tuple[Tensor, float]:
    """The kernels take the highest product for the highest score."""
    if scale > 0:
        return q, scale
    return (-q, -scale) if scale < 0 else (q * 0, 1.0)


def attend(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    o: Options,
    *,
    kv_heads: int = 0,
    lse: bool = False,
    heads_first: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Without k and v, `q` holds them as its last 2 * `kv_heads` heads, and the scale must be positive."""
    if not (o.buckets is o.query_bias is o.key_bias is None):
        queries, keys = split_heads(q, kv_heads)[:2] if k is None else (q, k)
        o = with_checked_biases(o, queries, keys.shape[1])
    q, scale = _with_positive_scale(q, o.scale)
    args = AttentionArgs(
        q=q,
        k=k,
        v=v,
        kv_heads=kv_heads,
        scale=scale,
        left=o.left,
        right=o.right,
        softcap=o.softcap,
        slopes=o.slopes,
        key_mask=o.key_mask,
        mask=o.mask,
        bias=o.bias,
        key_range=o.key_range,
        cu_q=o.cu_q,
        cu_k=o.cu_k,
        longest_k=o.longest_k,
        buckets=o.buckets,
        query_bias=o.query_bias,
        key_bias=o.key_bias,
        dropout_p=o.dropout_p,
        seed=draw_seed(q, o.dropout_p),
        heads_first=heads_first,
        lse=lse,
        train=needs_grad(q, k, v, *o.biases),
    )
    out, _, log = attention_op(args)
    return out, log


def attend_cache(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options) -> tuple[Tensor, Tensor]:
    q, scale = _with_positive_scale(q, o.scale)
    return decode_op(
        DecodeArgs(
            q=q, k=k, v=v, lengths=lengths.contiguous(), slopes=o.slopes, scale=scale, left=o.left, softcap=o.softcap
        )
    )
