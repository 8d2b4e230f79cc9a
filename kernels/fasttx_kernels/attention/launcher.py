"""Turns an attention problem into launches."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from triton.runtime import JITFunction

from fasttx_kernels import switches
from fasttx_kernels.attention import backward as passes
from fasttx_kernels.attention import decode as decoding
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.forward import forward as forward_kernel
from fasttx_kernels.attention.relative import BLOCK_BUCKETS, relative_pass
from fasttx_kernels.attention.rules import Rule, Shape, View
from fasttx_kernels.attention.schedule import scan_masks, work_for
from fasttx_kernels.attention.tiles import Tile
from fasttx_kernels.chain import is_chained
from fasttx_kernels.interface import UNBOUNDED, Operands, Problem
from fasttx_kernels.launch import cdiv, hardware, launch, new_tuple, power_of_two

if TYPE_CHECKING:  # Gluon is imported when it is first used
    from fasttx_kernels.attention.hopper.descriptors import Flat


def _view(x: Tensor) -> View:
    (batch, rows, heads, cols), s = x.shape, x.stride()
    return new_tuple(View, (x, s[0] * (batch > 1), s[1] * (rows > 1), s[2] * (heads > 1), s[3] * (cols > 1)))


def view(x: Tensor | None) -> View | None:
    return None if x is None else _view(x)


def _operands(q: Tensor | None, k: Tensor | None, v: Tensor | None, out: Tensor, lse: Tensor | None) -> Operands:
    return Operands(view(q), view(k), view(v), view(out), view(lse))


def _rule(p: Problem) -> Rule:
    rule = Rule(
        view(p.key_mask), view(p.mask), view(p.bias), view(p.key_range), view(p.slopes), p.drop, p.scale, p.softcap
    )
    if p.buckets is None:
        return rule
    return rule._replace(
        buckets=view(p.buckets[None, None, None]),
        query_bias=view(p.query_bias),
        key_bias=view(p.key_bias),
        farthest=p.buckets.shape[0] // 2,
        n_buckets=min(x.shape[3] for x in (p.query_bias, p.key_bias) if x is not None),
    )


@functools.cache
def _block(dim: int) -> int:
    return max(power_of_two(dim), 16)


def tile_key(p: Problem) -> tiles.Key:
    (_, n_k, _, dim), value_dim = p.k.shape, p.v.shape[3]
    mean_keys = n_k if p.cu_k is None else n_k // max(p.cu_k.numel() - 1, 1)
    return tiles.key(hardware(p.q), p.q.element_size(), _block(max(dim, value_dim)), mean_keys)


@functools.lru_cache(256)
def _compiled_shape(
    heads: int, kv_heads: int, dim: int, value_dim: int, tile: Tile, interior: bool, by_query: bool, single_pass: bool
) -> Shape:
    sizes = (heads, heads // kv_heads, dim, value_dim, _block(dim), _block(value_dim))
    return Shape(*sizes, tile.block_q, tile.block_k, tile.stages, interior, by_query, single_pass)


def _shape(p: Problem, tile: Tile, interior: bool, single_pass: bool = False) -> Shape:
    (_, _, heads, dim), (_, _, kv_heads, value_dim) = p.q.shape, p.v.shape
    by_query = p.key_range is not None and p.key_range.shape[1] > 1
    return _compiled_shape(heads, kv_heads, dim, value_dim, tile, interior, by_query, single_pass)


def _stages(p: Problem, tile: Tile) -> int:
    """Tiles of a mask or bias are staged in shared memory too."""
    return tile.stages if p.bias is p.mask is p.buckets is None else max(tile.stages - 1, 1)


def _has_plain_scores(p: Problem) -> bool:
    return p.bias is p.mask is p.buckets is p.slopes is p.softcap is None


def _register_cap(p: Problem, tile: Tile) -> dict[str, int]:
    """A cap is tuned on plain scores, and a loop that does more would spill under it. Dropout fits in 168."""
    if not (tile.registers and _has_plain_scores(p)):
        return {}
    return {"maxnreg": tile.registers if p.drop is None else max(tile.registers, 168)}


def _run(
    kernel: JITFunction,
    p: Problem,
    tile: Tile,
    tensors: tuple[object, ...],
    keys: bool = False,
    single_pass: bool = False,
    persistent: bool = False,
    chained: bool = False,
) -> None:
    """Launch a program for each tile of queries and head, or of `keys` and key head. `persistent` ones take many."""
    (_, n_q, q_heads, _), (_, n_k, kv_heads, _) = p.q.shape, p.k.shape
    if p.buckets is not None:  # each score has addresses of its own, which would spill from a wider tile
        tile = tile._replace(block_q=min(tile.block_q, 32)) if keys else tile._replace(block_k=min(tile.block_k, 32))
    block, heads = (tile.block_k, kv_heads) if keys else (tile.block_q, q_heads)
    work, slots = work_for(p, block, keys)
    shape = _shape(p, tile, not single_pass and max(tile.block_q, tile.block_k) > 16, single_pass)
    programs = slots * heads
    if persistent:
        tensors, shape = (*tensors, programs), shape._replace(persistent=True)
        programs = min(programs, hardware(p.q).multiprocessors)
    options: dict[str, Any] = {"num_warps": tile.warps, "num_stages": _stages(p, tile), **_register_cap(p, tile)}
    if chained:
        shape, options["launch_pdl"] = shape._replace(chained=True), True
    launch(kernel, (programs,), p.q, *tensors, _rule(p), work, n_q, n_k, p.left, p.right, shape, **options)


def _by_query(like: Tensor, batch: int, n_q: int, heads: int, dtype: torch.dtype) -> Tensor:
    """[batch, q, heads, 4]. Heads lie whole 16s apart, so that no length compiles a kernel of its own."""
    head = cdiv(n_q, 4) * 16
    return like.new_empty_strided((batch, n_q, heads, 4), (heads * head, 4, head, 1), dtype=dtype)


def with_key_range(p: Problem) -> Problem:
    """Summarise the masks of a padded problem, so that the tiles which they blank are skipped.

    A bias with values for each head is taken to be no mask, and is not read twice. With a window,
    the highest bias of a row may be out of sight, and then blanks nothing.
    """
    if p.key_mask is None and p.mask is None and p.bias is None:
        return p
    windowed = min(p.left, p.right) < UNBOUNDED
    bias = p.bias if p.bias is not None and p.bias.shape[2] == 1 and not windowed else None
    masks = [x for x in (p.key_mask, p.mask, bias) if x is not None]
    if not masks or p.key_range is not None or p.cu_q is not None or p.k.shape[1] <= 64:
        return p
    batch, n_q, heads = (max(x.shape[axis] for x in masks) for axis in range(3))
    key_range = _by_query(p.q, batch, n_q, heads, torch.int32)
    scan_masks(view(p.key_mask), view(p.mask), view(bias), _view(key_range), p.k.shape[1])
    return p._replace(key_range=key_range)


def _for_hopper(p: Problem, tile: Tile | None, *tensors: Tensor) -> "list[Flat] | None":
    """The tensors as TMA sees them, if the Gluon kernels serve this problem."""
    if tile is None or not switches.is_enabled("gluon", p.q) or hardware(p.q).arch != 90 or p.buckets is not None:
        return None
    summary_is_short = p.key_range is None or p.key_range.shape[1] == p.key_range.shape[2] == 1
    if not (p.q.shape[3] == p.v.shape[3] in (64, 128) and summary_is_short):
        return None
    from fasttx_kernels.attention.hopper.descriptors import flatten

    flats = [flat for x in tensors if (flat := flatten(x)) is not None]
    return flats if len(flats) == len(tensors) else None


def _tma(flats: "list[Flat]", rows: tuple[int, ...]) -> tuple[object, ...]:
    switches.used_paths.add("gluon")
    return *(flat.descriptor(n) for flat, n in zip(flats, rows, strict=True)), tuple(flat.steps for flat in flats)


def forward(p: Problem, out: Tensor, stats: Tensor | None, lse: Tensor | None) -> None:
    """`stats` is fp32 [batch, q, heads, 2] and `lse` fp32 [batch, q, heads, 1]."""
    p = with_key_range(p)
    table, chained = tiles.lookup(tile_key(p)), is_chained(p.q)
    persistent = "gluon_persistent_forward" in table
    tile = table.get("gluon_persistent_forward" if persistent else "gluon_forward")
    if tile is not None and (flats := _for_hopper(p, tile, p.q, p.k, p.v)):
        from fasttx_kernels.attention.hopper.forward import forward as by_tile
        from fasttx_kernels.attention.hopper.persistent import forward as by_multiprocessor

        tensors = (*_tma(flats, (16 * tile.warps, tile.block_k, tile.block_k)), view(out), view(stats), view(lse))
        _run(
            by_multiprocessor if persistent else by_tile,
            p,
            tile,
            tensors,
            persistent=persistent,
            chained=chained and not persistent,
        )
    else:
        _run(forward_kernel, p, table["forward"], (_operands(p.q, p.k, p.v, out, lse), view(stats)), chained=chained)


def _single_pass_tile(p: Problem, key: tiles.Key) -> Tile | None:
    longest = p.k.shape[1] if p.cu_k is None else p.longest_k
    if key.precision != "half" or longest * key.dim > 128 * 64 or key.dim > 128:
        return None
    block_k = max(power_of_two(longest), 32)
    tuned = tiles.lookup(key).get(f"single_pass_{block_k}")
    if tuned is not None and _has_plain_scores(p) and p.drop is None:
        assert tuned.block_k == block_k, "a single pass needs all keys in its tile"
        return tuned
    return Tile(16 if key.rows == "short" else 32, block_k, block_k * key.dim // 1024, 2)


def _two_passes(
    p: Problem, table: dict[str, Tile], saved: tuple[Any, ...], dout: Tensor, views: tuple[Any, ...]
) -> None:
    """`views` are of the output, the statistics and the records."""
    for name, keys in (("query_pass", False), ("key_pass", True)):
        pairs = (p.k, p.v, p.q, dout) if keys else (p.q, dout, p.k, p.v)
        if flats := _for_hopper(p, table.get(f"gluon_{name}"), *pairs):
            from fasttx_kernels.attention.hopper.backward import backward as gluon_kernel

            tile = table[f"gluon_{name}"]
            own, other = (tile.block_k, tile.block_q) if keys else (tile.block_q, tile.block_k)
            tensors = (*_tma(flats, (own, own, other, other)), saved[1], views, keys)
            _run(gluon_kernel, p, tile, tensors, keys)
        else:
            _run(getattr(passes, name), p, table[name], (*saved, views[2]), keys)


def _gluon_single_pass(p: Problem, tile: Tile | None, dx: Operands, dout: Tensor, views: tuple[Any, ...]) -> bool:
    """Fill the views `dx`, if that kernel serves the problem."""
    if tile is None or dx.q is None or p.drop is not None or not _has_plain_scores(p):
        return False
    if not (flats := _for_hopper(p, tile, p.k, p.v, p.q, dout)):
        return False
    from fasttx_kernels.attention.hopper import single_pass, sums

    total, counters = sums.allocate(p, tile)
    operands = _tma(flats, (tile.block_k, tile.block_k, tile.block_q, tile.block_q))
    order = (counters, len(counters) - 1, single_pass.heads_together(p, tile))
    _run(sums.prepare, p, tile, (dx, views, counters))
    _run(single_pass.backward, p, tile, (*operands, total, *order, dx, views[2]), keys=True)
    _run(sums.finish, p, tile, (dx.q, total.base, counters))
    return True


def _relative_backward(p: Problem, saved: tuple[object, ...], dbias: Tensor, keys: bool) -> None:
    """The gradient is formed for each token and head, and then summed over whatever the bias broadcasts to."""
    (batch, n_q, heads, _), n_k, n_buckets = p.q.shape, p.k.shape[1], dbias.shape[3]
    shape = (batch, n_k if keys else n_q, heads, n_buckets)
    by_token = dbias if dbias.shape == shape else dbias.new_empty(shape, dtype=torch.float32)
    key = tile_key(p)
    block = 32 if key.precision == "half" and key.dim <= 128 else 16
    work, slots = work_for(p, block, keys)
    tile = Tile(block, block, 4, 1)
    args = (*saved, view(by_token), keys, _rule(p), work, n_q, n_k, p.left, p.right, _shape(p, tile, False))
    grid = (slots * heads, cdiv(n_buckets, BLOCK_BUCKETS.value))
    launch(relative_pass, grid, dbias, *args, num_warps=tile.warps, num_stages=tile.stages)
    if by_token is not dbias:
        dbias.copy_(by_token.sum_to_size(dbias.shape))


def backward(
    p: Problem,
    out: Tensor,
    stats: Tensor,
    grads: Operands,
    dbias: Tensor | None,
    dquery_bias: Tensor | None = None,
    dkey_bias: Tensor | None = None,
) -> None:
    """`grads` holds tensors: those to fill for q, k and v, and those given for out and lse."""
    p = with_key_range(p)
    key = tile_key(p)
    table = tiles.lookup(key)
    saved = (_operands(p.q, p.k, p.v, out, None), _operands(*grads[:5]), view(stats))
    if tile := _single_pass_tile(p, key):
        _run(passes.key_pass, p, tile, (*saved, None), keys=True, single_pass=True)
    else:
        batch, n_q, heads, _ = p.q.shape
        records = view(_by_query(stats, batch, n_q, heads, torch.float32))
        views = (view(out), view(stats), records)
        if not _gluon_single_pass(p, table.get("gluon_single_pass"), saved[1], grads.out, views):
            _two_passes(p, table, saved, grads.out, views)
    if dbias is not None:
        tile = table["query_pass"]._replace(stages=1)
        batch, n_q, heads, n_k = dbias.shape
        programs = batch * heads * cdiv(n_q, tile.block_q) * cdiv(n_k, tile.block_k)
        sizes = (p.q.shape[0], p.q.shape[1], p.k.shape[1], p.left, p.right)
        args = (*saved, view(dbias), _rule(p), *sizes, _shape(p, tile, False), tuple(n == 1 for n in dbias.shape))
        launch(passes.bias_pass, (programs,), dbias, *args, num_warps=tile.warps, num_stages=2)
    for gradient, keys in ((dquery_bias, False), (dkey_bias, True)):
        if gradient is not None:
            _relative_backward(p, saved, gradient, keys)


def decode(p: Problem, lengths: Tensor, out: Tensor, lse: Tensor) -> None:
    """`p.q`, `out` and `lse` have one row; `p.k` and `p.v` are the caches."""
    batch, capacity, kv_heads, _ = p.k.shape
    bytes_a_key = _block(max(p.q.shape[3], p.v.shape[3])) * p.q.element_size()
    tile = Tile(16, min(max(8192 // bytes_a_key, 16), 64), 4, 2)
    shape = _shape(p, tile, False)
    programs = batch * kv_heads * cdiv(shape.group, tile.block_q)
    useful = min(2 * hardware(p.q).multiprocessors // max(programs, 1), min(capacity, p.left) // 256)
    parts = 1 if useful < 2 else 4 if useful < 16 else 32
    part_out, part_lse = out, lse
    if parts > 1:
        part_out, part_lse = (lse.new_empty((batch, parts, *x.shape[2:])) for x in (out, lse))
    args = (_operands(p.q, p.k, p.v, part_out, part_lse), lengths, _rule(p), capacity, p.left, shape)
    launch(decoding.decode, (programs, parts), out, *args, num_warps=tile.warps, num_stages=tile.stages)
    if parts > 1:
        launch(decoding.merge, (batch * shape.heads,), out, *map(view, (part_out, part_lse, out, lse)), parts, shape)
