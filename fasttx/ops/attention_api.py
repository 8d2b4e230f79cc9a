"""The public attention functions and their layouts."""

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from fasttx.ops.attention_checks import (
    DecodeKeywords,
    PackedKeywords,
    PaddedKeywords,
    Window,
    checked_lengths,
    checked_operands,
    checked_options,
    checked_sequences,
    with_bounds,
)
from fasttx.ops.backends import choose_backend
from fasttx.ops.checks import (
    ArgumentError,
    check_broadcast,
    check_device,
    check_floating,
    check_shape,
)
from fasttx.ops.dispatch import is_eager
from fasttx.reference import attention as reference
from fasttx.reference.attention import Options

if TYPE_CHECKING:
    from typing import Unpack


def by_query(x: Tensor) -> Tensor:
    """[batch, query, head, key] from a mask or bias that broadcasts to [batch, head, query, key]."""
    x = x[(None,) * (4 - x.dim())]
    if not x.requires_grad and is_eager():  # an expanded mask is as good as a small one
        for axis in range(4):
            if x.stride(axis) == 0 and x.shape[axis] > 1:
                x = x.narrow(axis, 0, 1)
    return x.transpose(1, 2)


def with_bool_mask(o: Options, mask: Tensor) -> Options:
    """A mask that is the same for all queries and heads is the cheaper key mask."""
    return o._replace(key_mask=mask) if mask.shape[1] == mask.shape[2] == 1 else o._replace(mask=mask)


def _with_masks(o: Options, q: Tensor, k: Tensor, key_mask: Tensor | None, bias: Tensor | None) -> Options:
    check_device("q", q, key_mask=key_mask, bias=bias)
    if key_mask is not None:
        check_shape("key_mask", key_mask, k.shape[:2])
        if key_mask.is_floating_point() or key_mask.is_complex():
            raise ArgumentError(
                f"key_mask must be bool or integers, nonzero where a key is attended; got {key_mask.dtype}. "
                "Pass a mask that adds to the scores as bias"
            )
        o = o._replace(key_mask=key_mask.bool()[:, None, None])
    if bias is not None:
        check_floating("bias", bias)
        check_broadcast("bias", bias, (q.shape[0], q.shape[2], q.shape[1], k.shape[1]))
        o = o._replace(bias=by_query(bias))
    return o


@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: "Unpack[PaddedKeywords]"
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: "Unpack[PaddedKeywords]"
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool, **options: "Unpack[PaddedKeywords]"
) -> Tensor | tuple[Tensor, Tensor]: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Softmax attention on [batch, seq, heads, dim]. k and v may have fewer heads, and v its own dim.

    The last query stands at the last key, for `causal`, `window` and `alibi_slopes` alike.
    `key_mask` is [batch, keys], True or nonzero to attend. `bias` broadcasts to [batch, heads, q, k].
    `window` is (left, right), inclusive, with None for unbounded. A query that sees no key gives zeros.
    With `return_lse`, also the fp32 log-sum-exp of the scores, [batch, heads, q].
    """
    q, k, v = checked_operands(q, k, v, ("batch", "seq", "heads", "dim"))
    o = checked_options(
        q,
        q.shape[0],
        causal=causal,
        window=window,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        dropout_p=dropout_p,
        scale=scale,
    )
    out, lse = choose_backend(q).attend(q, k, v, _with_masks(o, q, k, key_mask, bias), lse=return_lse)
    return out if lse is None else (out, lse[..., 0].transpose(1, 2))


def attention_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    bias: Tensor | None = None,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
) -> Tensor:
    """The weights that `attention` gives the values, [batch, heads, q, k]."""
    q, k, _ = checked_operands(q, k, k, ("batch", "seq", "heads", "dim"))
    o = checked_options(
        q, q.shape[0], causal=causal, window=window, alibi_slopes=alibi_slopes, softcap=softcap, scale=scale
    )
    return reference.weights(q, k, _with_masks(o, q, k, key_mask, bias))


@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[PackedKeywords]",
) -> Tensor: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: Literal[True],
    **options: "Unpack[PackedKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    return_lse: bool,
    **options: "Unpack[PackedKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    dropout_p: float = 0.0,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`attention` on packed sequences, [tokens, heads, dim]; the log-sum-exp is [heads, tokens].

    Sequence i has the rows from `cu_seqlens[i]` to `cu_seqlens[i + 1]`. Rows outside every sequence
    give zeros. On a GPU, rows with bounds that fall or overrun, or more keys than `max_seqlen_k`, get NaN.
    """
    q, k, v = checked_operands(q, k, v, ("tokens", "heads", "dim"))
    o = checked_options(
        q,
        checked_sequences(q, cu_seqlens_q, cu_seqlens_k),
        causal=causal,
        window=window,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        dropout_p=dropout_p,
        scale=scale,
    )
    o = with_bounds(o, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    out, lse = choose_backend(q).attend(q, k, v, o, lse=return_lse)
    return out[0] if lse is None else (out[0], lse[0, :, :, 0].T)


@overload
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    return_lse: Literal[False] = False,
    **options: "Unpack[DecodeKeywords]",
) -> Tensor: ...
@overload
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    return_lse: Literal[True],
    **options: "Unpack[DecodeKeywords]",
) -> tuple[Tensor, Tensor]: ...
@overload
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    return_lse: bool,
    **options: "Unpack[DecodeKeywords]",
) -> Tensor | tuple[Tensor, Tensor]: ...
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor | int,
    *,
    window: Window | None = None,
    alibi_slopes: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One query a row, [batch, heads, dim] or [batch, 1, heads, dim], on caches [batch, max_seq, kv_heads, dim].

    `lengths` counts each row's keys, the current token's included; a number stands for every row.
    Slots past it may hold anything.
    """
    one_row = q.dim() == 3
    q, k, v = checked_operands(q[:, None] if one_row else q, k_cache, v_cache, ("batch", "seq", "heads", "dim"))
    if q.shape[1] != 1:
        raise ArgumentError(f"decode_attention takes one query a row; got {q.shape[1]}. Use attention for more")
    lengths = checked_lengths(lengths, q, k.shape[1])
    o = checked_options(q, q.shape[0], window=window, alibi_slopes=alibi_slopes, softcap=softcap, scale=scale)
    out, lse = choose_backend(q).attend_cache(q, k, v, lengths, o, lse=return_lse)
    out = out[:, 0] if one_row else out
    if lse is None:
        return out
    return out, lse[:, 0, :, 0] if one_row else lse[..., 0].transpose(1, 2)
