"""Rotary and sinusoidal positions. Angles are fp32 whatever the dtype of the data.

A tile of heads is held in three parts: the first of each pair of features, the second, and the features that do not
rotate. Heads are counted as they lie in the output.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from fasttx_kernels.interface import HeadGroup, Rotation
from fasttx_kernels.launch import Pointer, cdiv, hardware, launch, new_tuple, power_of_two
from fasttx_kernels.rows import finish_sums, partial_sums

Parts: TypeAlias = tl.tuple  # of three tiles; a kernel may not refer to an alias of Python's `tuple[...]`


class Heads(NamedTuple):
    """[batch, seq, heads, dim] with its strides."""

    ptr: Pointer
    batch: int
    row: int
    head: int
    col: int


class Angles(NamedTuple):
    positions: Pointer
    inv_freq: Pointer
    scale: float


class HeadNorm(NamedTuple):
    weight: Pointer
    eps: float
    offset: float


class Shape(NamedTuple):
    heads: int
    first_heads: int  # those of the first group
    rotated_heads: int  # the heads after these are copied: the values in a fused q, k, v
    dim: int
    pairs: int
    interleaved: bool
    by_head: bool
    head_block: int
    pair_block: int
    rest_block: int


@triton.jit
def _load(start: tl.tensor, stride: tl.tensor, there: tl.tensor, S: tl.constexpr) -> Parts:
    """The heads that begin at `start`, [heads, 1], as fp32. Those that are not `there` are zeros."""
    if S.interleaved:
        col = tl.arange(0, 2 * S.pair_block)[None, :].to(tl.int64)
        both = tl.load(start + col * stride, there & (col < 2 * S.pairs), 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(both, both.shape[0], S.pair_block, 2))
    else:
        col = tl.arange(0, S.pair_block)[None, :].to(tl.int64)
        a = tl.load(start + col * stride, there & (col < S.pairs), 0.0).to(tl.float32)
        b = tl.load(start + (col + S.pairs) * stride, there & (col < S.pairs), 0.0).to(tl.float32)
    if 2 * S.pairs < S.dim:
        rest_col = 2 * S.pairs + tl.arange(0, S.rest_block)[None, :].to(tl.int64)
        rest = tl.load(start + rest_col * stride, there & (rest_col < S.dim), 0.0).to(tl.float32)
    else:
        rest = tl.zeros(start.shape, tl.float32)
    return a, b, rest


@triton.jit
def _store(start: tl.tensor, x: Parts, there: tl.tensor, S: tl.constexpr) -> None:
    if S.interleaved:
        col = tl.arange(0, 2 * S.pair_block)[None, :]
        both = tl.reshape(tl.join(x[0], x[1]), start.shape[0], 2 * S.pair_block)
        tl.store(start + col, both, there & (col < 2 * S.pairs))
    else:
        col = tl.arange(0, S.pair_block)[None, :]
        tl.store(start + col, x[0], there & (col < S.pairs))
        tl.store(start + col + S.pairs, x[1], there & (col < S.pairs))
    if 2 * S.pairs < S.dim:
        rest_col = 2 * S.pairs + tl.arange(0, S.rest_block)[None, :]
        tl.store(start + rest_col, x[2], there & (rest_col < S.dim))


@triton.jit
def _load_heads(
    x: Heads, token: tl.tensor, n_seq: tl.tensor, head: tl.tensor, there: tl.tensor, S: tl.constexpr
) -> Parts:
    return _load(x.ptr + token // n_seq * x.batch + token % n_seq * x.row + head * x.head, x.col, there, S)


@triton.jit
def _place(head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """Where a head lies in the input."""
    if S.by_head:
        head = head % (S.heads // 3) * 3 + head // (S.heads // 3)
    return head


@triton.jit
def _cos_sin(
    angles: Angles, token: tl.tensor, n_seq: tl.tensor, position_batch: tl.tensor, S: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    pair = tl.arange(0, S.pair_block)[None, :]
    position = tl.load(angles.positions + token // n_seq * position_batch + token % n_seq).to(tl.float32)
    angle = position * tl.load(angles.inv_freq + pair, pair < S.pairs, 0.0).to(tl.float32)
    return tl.cos(angle) * angles.scale, tl.sin(angle) * angles.scale


@triton.jit
def _turn(x: Parts, cos: tl.tensor, sin: tl.tensor, rotated: tl.tensor) -> Parts:
    a, b, rest = x
    return tl.where(rotated, a * cos - b * sin, a), tl.where(rotated, b * cos + a * sin, b), rest


@triton.jit
def _times(x: Parts, y: Parts) -> Parts:
    return x[0] * y[0], x[1] * y[1], x[2] * y[2]


@triton.jit
def _scaled(x: Parts, factor: tl.tensor) -> Parts:
    return x[0] * factor, x[1] * factor, x[2] * factor


@triton.jit
def _plus(x: Parts, y: Parts) -> Parts:
    return x[0] + y[0], x[1] + y[1], x[2] + y[2]


@triton.jit
def _where(condition: tl.tensor, x: Parts, y: Parts) -> Parts:
    return tl.where(condition, x[0], y[0]), tl.where(condition, x[1], y[1]), tl.where(condition, x[2], y[2])


@triton.jit
def _mean(x: Parts, S: tl.constexpr) -> tl.tensor:
    """Over each head."""
    return (tl.sum(x[0] + x[1], 1) + tl.sum(x[2], 1))[:, None] * (1 / S.dim)


@triton.jit
def _gain(norm: HeadNorm, S: tl.constexpr) -> Parts:
    zero = tl.zeros([1, 1], tl.int32)
    a, b, rest = _load(norm.weight + zero, 1, zero == 0, S)
    return a + norm.offset, b + norm.offset, rest + norm.offset


@triton.jit
def _normalize(x: Parts, squares: tl.tensor, norm: HeadNorm, member: tl.tensor, S: tl.constexpr) -> Parts:
    """The heads that are a `member` of the norm's group."""
    if norm is not None:
        x = _where(member, _times(_scaled(x, tl.rsqrt(squares + norm.eps)), _gain(norm, S)), x)
    return x


@triton.jit(do_not_specialize=["n_seq", "position_batch"])
def _rotary(
    x: Heads,
    out: tl.tensor,
    angles: Angles,
    first_norm: HeadNorm,
    second_norm: HeadNorm,
    n_seq: tl.tensor,
    position_batch: tl.tensor,
    S: tl.constexpr,
) -> None:
    """One token a program, so that its heads share the sines and cosines."""
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _cos_sin(angles, token, n_seq, position_batch, S)
    for first in range(0, S.heads, S.head_block):
        head = first + tl.arange(0, S.head_block)[:, None].to(tl.int64)
        in_first, rotated, there = head < S.first_heads, head < S.rotated_heads, head < S.heads
        y = _load_heads(x, token, n_seq, _place(head, S), there, S)
        squares = _mean(_times(y, y), S)
        y = _normalize(y, squares, first_norm, in_first, S)
        y = _normalize(y, squares, second_norm, rotated & ~in_first, S)
        _store(out + (token * S.heads + head) * S.dim, _turn(y, cos, sin, rotated), there, S)


@triton.jit
def _normalize_backward(
    dy: Parts, dweight: Parts, x: Parts, norm: HeadNorm, member: tl.tensor, S: tl.constexpr
) -> tuple[Parts, Parts]:
    """For the heads that are a `member`: dy becomes their gradient, and their share is added to `dweight`."""
    if norm is not None:
        rstd = tl.rsqrt(_mean(_times(x, x), S) + norm.eps)
        normed, weighted = _scaled(x, rstd), _times(dy, _gain(norm, S))
        dweight = _where(member, _plus(dweight, _times(dy, normed)), dweight)
        along = _mean(_times(weighted, normed), S)
        dy = _where(member, _scaled(_plus(weighted, _scaled(normed, -along)), rstd), dy)
    return dy, dweight


@triton.jit
def _store_partial(ptr: tl.tensor, x: Parts, S: tl.constexpr) -> None:
    """This program's sums over the heads, as its row of fp32 [programs, dim]."""
    if ptr is not None:
        zero = tl.zeros([1, 1], tl.int64)
        sums = tl.sum(x[0], 0)[None, :], tl.sum(x[1], 0)[None, :], tl.sum(x[2], 0)[None, :]
        _store(ptr + (zero + tl.program_id(0)) * S.dim, sums, zero == 0, S)


@triton.jit(do_not_specialize=["n_tokens", "n_seq", "position_batch"])
def _rotary_backward(
    x: Heads,
    dout: Heads,
    dx: tl.tensor,
    first_partial: tl.tensor,
    second_partial: tl.tensor,
    n_tokens: tl.tensor,
    angles: Angles,
    first_norm: HeadNorm,
    second_norm: HeadNorm,
    n_seq: tl.tensor,
    position_batch: tl.tensor,
    S: tl.constexpr,
) -> None:
    HEADS: tl.constexpr = S.head_block
    PAIRS: tl.constexpr = S.pair_block
    REST: tl.constexpr = S.rest_block
    zeros = tl.zeros([HEADS, PAIRS], tl.float32)
    dfirst = zeros, zeros, tl.zeros([HEADS, REST], tl.float32)
    dsecond = dfirst
    for index in range(tl.program_id(0), n_tokens, tl.num_programs(0)):
        token = tl.cast(index, tl.int64)
        cos, sin = _cos_sin(angles, token, n_seq, position_batch, S)
        for first in range(0, S.heads, S.head_block):
            head = first + tl.arange(0, S.head_block)[:, None].to(tl.int64)
            in_first, rotated, there = head < S.first_heads, head < S.rotated_heads, head < S.heads
            dy = _turn(_load_heads(dout, token, n_seq, head, there, S), cos, -sin, rotated)
            if x is not None:
                given = _load_heads(x, token, n_seq, _place(head, S), rotated, S)
                dy, dfirst = _normalize_backward(dy, dfirst, given, first_norm, in_first, S)
                dy, dsecond = _normalize_backward(dy, dsecond, given, second_norm, rotated & ~in_first, S)
            _store(dx + (token * S.heads + _place(head, S)) * S.dim, dy, there, S)
    _store_partial(first_partial, dfirst, S)
    _store_partial(second_partial, dsecond, S)


def _heads(x: Tensor | None) -> Heads | None:
    return None if x is None else new_tuple(Heads, (x, *x.stride()))


def _norm(group: HeadGroup) -> HeadNorm | None:
    return None if group.weight is None else HeadNorm(group.weight, group.eps, group.offset)


@functools.lru_cache
def _shape(
    heads: int, first: int, second: int, dim: int, pairs: int, interleaved: bool, by_head: bool, per_thread: int
) -> tuple[Shape, int]:
    """With the warps at which a thread holds up to `per_thread` pairs."""
    pair_block, rest_block = power_of_two(pairs), power_of_two(dim - 2 * pairs)
    cols = max(pair_block, rest_block // 2)
    head_block = min(power_of_two(heads), max(128 * per_thread // cols, 1))
    counts = (heads, first, min(first + second, heads), dim, pairs)
    warps = min(max(head_block * cols // 256, 1), 4)
    return Shape(*counts, interleaved, by_head, head_block, pair_block, rest_block), warps


def _describe(r: Rotation, like: Tensor, per_thread: int) -> tuple[tuple[object, ...], int]:
    """The arguments that both kernels end with, and the warps."""
    (_, n_seq, heads, dim), (first, second), pairs = like.shape, r.groups, r.inv_freq.numel()
    shape, warps = _shape(heads, first.heads, second.heads, dim, pairs, r.interleaved, r.by_head, per_thread)
    angles, position_batch = new_tuple(Angles, (r.positions, r.inv_freq, r.scale)), n_seq * (r.positions.shape[0] > 1)
    return (angles, _norm(first), _norm(second), n_seq, position_batch, shape), warps


def forward(x: Tensor, r: Rotation, out: Tensor) -> None:
    """`x` is [batch, seq, heads, dim], `out` its contiguous like, and the positions [batch or 1, seq]."""
    args, warps = _describe(r, x, per_thread=16)
    launch(_rotary, (x.shape[0] * x.shape[1],), x, _heads(x), out, *args, num_warps=warps)


def backward(x: Tensor | None, r: Rotation, dout: Tensor, dx: Tensor, dweights: Sequence[Tensor | None]) -> None:
    """Only a norm reads `x`. `dweights` has room for the gradient of each of two groups' weights, or None."""
    args, warps = _describe(r, dx, per_thread=16 if x is None else 8)
    n_tokens = programs = dx.shape[0] * dx.shape[1]
    if any(dweight is not None for dweight in dweights):
        # Registers allow 8 or 12 warps on a multiprocessor, and 24 fill whole waves of either.
        programs = min(n_tokens, hardware(dx).multiprocessors * 24 // warps)
    partials = partial_sums(dweights, programs)
    launch(_rotary_backward, (programs,), dx, _heads(x), _heads(dout), dx, *partials, n_tokens, *args, num_warps=warps)
    finish_sums(partials, dweights)


@triton.jit
def _sinusoid(positions: tl.tensor, inv_freq: tl.tensor, out: tl.tensor, DIM: tl.constexpr, COLS: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    pair = tl.program_id(1) * (COLS // 2) + tl.arange(0, COLS // 2)
    col = tl.program_id(1) * COLS + tl.arange(0, COLS)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(inv_freq + pair, 2 * pair < DIM, 0.0)
    tl.store(out + row * DIM + col, tl.reshape(tl.join(tl.sin(angle), tl.cos(angle)), COLS), col < DIM)


def sinusoid(positions: Tensor, inv_freq: Tensor, out: Tensor) -> None:
    dim = out.shape[-1]
    cols = min(max(power_of_two(dim), 2), 1024)
    launch(_sinusoid, (positions.numel(), cdiv(dim, cols)), out, positions, inv_freq, out, dim, cols)
