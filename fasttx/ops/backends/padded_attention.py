"""Attention on a padded batch in plain PyTorch, through torch's fused kernels wherever they can do it."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fasttx.ops.attention import with_checked_biases
from fasttx.ops.dispatch import autocast_dtype, is_eager, is_plain, is_traced, needs_grad
from fasttx.ops.op import Context, Tensors, differentiate
from fasttx.reference import attention as reference
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.torch_internals import is_dual_level_open

Attended = tuple[Tensor, Tensor | None]  # the output, and if asked the log-sum-exp, [batch, q, heads, 1]


class _TwiceDifferentiable(torch.autograd.Function):
    """torch's fused attention has no double backward. With create_graph=True the gradient goes around it."""

    @staticmethod
    def forward(ctx: Context, out: Tensor, q: Tensor, k: Tensor, v: Tensor, terms: Tensor | None, o: Options) -> Tensor:
        ctx.save_for_backward(q, k, v, terms)  # the fused kernel holds them too
        ctx.options = o
        return out.detach()

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> Tensors:
        if not torch.is_grad_enabled():
            return grad, None, None, None, None, None
        saved = dict(zip(("q", "k", "v", "terms"), ctx.saved_tensors, strict=True))

        def attention(**inputs: Tensor) -> Tensors:
            q, k, v, terms = (saved | inputs).values()
            if terms is None:
                terms = reference.score_terms(q, k, ctx.options, first_query=0)
            return (_explicit(q, k, v, terms, ctx.options)[0],)

        wanted = {name: x for name, x in saved.items() if x is not None and x.requires_grad}
        gradients = differentiate(attention, wanted, (grad,))
        return None, *(gradients.get(name) for name in saved), None


def _explicit(q: Tensor, k: Tensor, v: Tensor, terms: Tensor | None, o: Options) -> tuple[Tensor, Tensor]:
    p, lse = reference.softmax(q, k, terms, o)
    out = reference.weigh(F.dropout(p, o.dropout_p), v.to(p.dtype), Options(o.scale))
    return out.to(q.dtype), lse.transpose(1, 2)


def _fused(q: Tensor, k: Tensor, v: Tensor, terms: Tensor | None, o: Options, causal: bool = False) -> Tensor:
    """`causal` is torch's rule: the first query stands at the first key."""
    if o.scale <= 0:  # torch hides scores with -inf before it scales them
        q, o = (-q, o._replace(scale=-o.scale)) if o.scale else (q * 0, o._replace(scale=1.0))
    grouped = bool(q.shape[2] != k.shape[2])
    if grouped and is_traced():  # the TorchScript exporter to ONNX lacks `enable_gqa`
        k, v, grouped = *(x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)), False
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=terms,
        dropout_p=o.dropout_p,
        is_causal=causal,
        scale=o.scale,
        enable_gqa=grouped,
    ).transpose(1, 2)
    # With dropout a CPU runs torch's unfused ops, which have a double backward. A GPU's mask cannot be had.
    if out.requires_grad and not o.dropout_p and is_eager() and is_plain(out):
        return _TwiceDifferentiable.apply(out, q, k, v, terms, Options(o.scale, right=0 if causal else UNBOUNDED))
    return out


def _torch_fuses(q: Tensor, k: Tensor, o: Options, lse: bool) -> bool:
    """torch's fused kernels have no forward-mode derivative."""
    return not lse and o.softcap is None and q.numel() > 0 and k.numel() > 0 and not is_dual_level_open()


def _with_terms(q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool, first_query: int) -> Attended:
    terms = reference.score_terms(q, k, o, first_query)
    rounds_relative_bias = o.buckets is not None and autocast_dtype(q) == torch.float16  # autocast casts attn_mask too
    if rounds_relative_bias or not _torch_fuses(q, k, o, lse):
        out, log = _explicit(q, k, v, terms, o)
        return out, log if lse else None
    return _fused(q, k, v, terms, o), None


def _block_options(o: Options, queries: slice, keys: slice, first_query: int) -> Options:
    """For a block of the scores: its part of each mask, and no window that hides nothing in it."""

    def part(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return x[:, queries if x.shape[1] > 1 else slice(None), :, keys if x.shape[3] > 1 else slice(None)]

    def rows(x: Tensor | None, own: slice) -> Tensor | None:
        return x if x is None or x.shape[1] == 1 else x[:, own]

    last_query, last_key = first_query + queries.stop - queries.start - 1, keys.stop - keys.start - 1
    return o._replace(
        left=o.left if last_query > o.left else UNBOUNDED,
        right=o.right if last_key > first_query + o.right else UNBOUNDED,
        key_mask=part(o.key_mask),
        mask=part(o.mask),
        bias=part(o.bias),
        query_bias=rows(o.query_bias, queries),
        key_bias=rows(o.key_bias, keys),
    )


def _in_blocks(q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool, shift: int) -> Attended:
    """Blocks of queries keep masks linear in tokens, and keep a window from reading every key."""
    n_q, n_k = q.shape[1], k.shape[1]
    step = 128 if max(o.left, o.right) < 512 else 1024
    # The backward would keep each block's relative-position bias and weights, which together are quadratic.
    inputs = [x for x in (q, k, v, *o.biases) if x is not None]
    recomputes = o.buckets is not None and n_q > 1024 and needs_grad(*inputs) and all(map(is_plain, inputs))
    attend = functools.partial(checkpoint, _with_terms, use_reentrant=False) if recomputes else _with_terms
    outs, logs = [], []
    for start in range(0, max(n_q, 1), step):
        queries = slice(start, min(start + step, n_q))
        first = min(max(start + shift - o.left, 0), n_k)
        keys = slice(first, max(min(queries.stop + shift + o.right, n_k), first))
        first_query = start + shift - first
        own = _block_options(o, queries, keys, first_query)
        out, log = attend(q[:, queries], k[:, keys], v[:, keys], own, lse, first_query)
        outs.append(out)
        if log is not None:
            logs.append(log)
    return outs[0] if len(outs) == 1 else torch.cat(outs, 1), torch.cat(logs, 1) if lse else None


def attend_padded(q: Tensor, k: Tensor, v: Tensor, o: Options, lse: bool, first_query: int | None = None) -> Attended:
    """Query 0 stands at the key `first_query`. By default the last query stands at the last key."""
    shift = k.shape[1] - q.shape[1] if first_query is None else first_query
    o = reference.key_range_as_mask(with_checked_biases(o, q, k.shape[1]), k)
    unmasked = o.left >= UNBOUNDED and o.slopes is o.key_mask is o.mask is o.bias is o.buckets is None
    if unmasked and _torch_fuses(q, k, o, lse):
        if o.right >= UNBOUNDED:
            return _fused(q, k, v, None, o), None
        if not is_traced() and shift + o.right == 0:  # a trace may meet other lengths later
            return _fused(q, k, v, None, o, causal=True), None
    k, v = reference.zero_dropped_keys(k, o), reference.zero_dropped_keys(v, o)
    return _in_blocks(q, k, v, o, lse, shift) if is_eager() else _with_terms(q, k, v, o, lse, shift)


def attend_up_to_lengths(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options, lse: bool) -> Attended:
    """One query a row on a cache. A length that does not fit gives NaN in its row."""
    lengths = lengths.reshape(-1, 1, 1, 1)
    behind = lengths - 1 - torch.arange(k.shape[1], device=k.device)
    sees = (behind >= max(-o.right, 0)) & (behind <= o.left)
    o, exact = with_checked_biases(o, q, k.shape[1]), torch.promote_types(q.dtype, torch.float32)
    bias = o.bias if o.slopes is None else reference.add_terms(o.bias, -o.slopes.to(exact) * behind)
    if (relative := reference.relative_bias(o, -behind, exact)) is not None:
        bias = reference.add_terms(bias, relative.transpose(1, 2))
    key_mask = sees if o.key_mask is None else sees & o.key_mask
    own = o._replace(
        left=UNBOUNDED, right=UNBOUNDED, slopes=None, key_mask=key_mask, bias=bias, query_bias=None, key_bias=None
    )
    out, log = attend_padded(q, k, v, own, lse)
    invalid = (lengths < 0) | (lengths > k.shape[1])
    return out.masked_fill(invalid, torch.nan), None if log is None else log.masked_fill(invalid, torch.nan)
