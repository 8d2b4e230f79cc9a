"""Reads and writes transformers' key-value caches, and leaves them as their own `update` would."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from fasttx.ops.dispatch import autocast_dtype, is_plain
from fasttx.reference.attention import UNBOUNDED
from fasttx.runtime.cache import Entry, KVCache, own_memory
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.plan import Past
from fasttx.runtime.stack import Attention, Stack
from fasttx.runtime.summary import can_wait
from fasttx.runtime.unsupported import Unsupported

_LAYERS = {
    DynamicCache: (DynamicLayer, DynamicSlidingWindowLayer),
    StaticCache: (StaticLayer, StaticSlidingWindowLayer),
}


def require_stock_classes(inspector: Inspector, kind: type[Cache] = DynamicCache) -> None:
    for cls in (kind, *_LAYERS[kind]):
        for method in ("update", "get_seq_length", "get_mask_sizes", "reorder_cache"):
            inspector.class_origin(cls, "its key-value cache", method)


def require_known(cache: Cache) -> None:
    kinds = _LAYERS.get(type(cache), ())
    if not kinds or not all(type(layer) in kinds for layer in cache.layers) or cache.offloading:
        raise Unsupported(
            f"a call's {type(cache).__name__} was offloaded or of a kind that fasttx does not know; "
            "pass a DynamicCache or a StaticCache to fuse it"
        )
    if any("update" in vars(part) for part in (cache, *cache.layers)):
        raise Unsupported("a call's cache had an update of its own; delete that attribute to fuse it")
    if type(cache) is StaticCache:
        require_stock_classes(Inspector(), StaticCache)


def is_fresh(cache: Cache) -> bool:
    """Whether a call can treat it as if it had brought no cache."""
    return type(cache) is DynamicCache and not any(layer.get_seq_length() for layer in cache.layers)


def _window(layer: Any) -> int:
    """How many keys before a query the layer keeps."""
    if not layer.is_sliding:
        return UNBOUNDED
    return layer.sliding_window - 1 if isinstance(layer, DynamicLayer) else layer.max_cache_len - 1


def _has_fitting_windows(cache: Cache, attentions: Sequence[Attention], columns: int) -> bool:
    """For a text of so many columns. Stock sizes all sliding layers' masks by one, and sees no key that was dropped."""
    if not any(layer.is_sliding for layer in cache.layers):
        return True
    windows = [_window(layer) for layer in cache.layers[: len(attentions)]]
    kept = [min(window, columns - 1) for window in windows]
    return kept == [min(a.options.left, columns - 1) for a in attentions] and 0 not in windows


def require_fitting_windows(cache: Cache, attentions: Sequence[Attention], columns: int = UNBOUNDED) -> None:
    if not _has_fitting_windows(cache, attentions, columns):
        raise Unsupported("a call's cache had other windows than the model; make it from the model's config to fuse it")


def exposes_padding(cache: Cache | None, attentions: Sequence[Attention]) -> bool:
    """Return whether stock code that continues `cache`, or a default cache if it is None, may attend to padded keys.

    A layer with `sliding_window=1` keeps every key but gets the mask of the newest one. Stock's mask is misaligned too
    if the windows of the cache differ from those of `attentions`.
    """
    if any(attention.options.left == 0 for attention in attentions):
        return True
    return type(cache) is DynamicCache and not _has_fitting_windows(cache, attentions, UNBOUNDED)


def stream_dtype(stack: Stack, tokens: Tensor) -> torch.dtype:
    return tokens.dtype if tokens.is_floating_point() else stack.like.dtype


def _in_stock_dtype(stack: Stack, stream: torch.dtype, layer: int, keys: Tensor) -> Tensor:
    """Under autocast, stock rotates keys in the dtype of the residual stream."""
    if stack.rotaries[layer] is None or keys.dtype == stream:
        return keys
    return keys.to(torch.promote_types(keys.dtype, stream))


def extend(cache: Cache, stack: Stack, stream: torch.dtype, layer: int, keys: Tensor, values: Tensor) -> Entry:
    """Appends to a layer, and gives all that the new tokens may attend to."""
    return cache.update(_in_stock_dtype(stack, stream, layer, keys), values, layer)


def store(cache: Cache, stack: Stack, stream: torch.dtype, entries: Sequence[Entry], length: int) -> None:
    """A dynamic cache comes to hold these very tensors, as after `update` it holds those that attention reads."""
    for index, (keys, values) in enumerate(entries):
        if index >= len(cache.layers) or not cache.layers[index].get_seq_length():
            blank = extend(cache, stack, stream, index, keys[:, :, :0], values[:, :, :0])
            keys, values = keys.to(blank[0].dtype), values.to(blank[1].dtype)
        layer = cache.layers[index]
        if layer.is_sliding:
            layer.cumulative_length = length
            if not layer.record_past:
                keys, values = keys[:, :, 1 - layer.sliding_window :], values[:, :, 1 - layer.sliding_window :]
        layer.keys, layer.values = keys, values


def entries_of(cache: Cache) -> list[Entry]:
    """Return the keys and values of each initialized layer. The config may list more layers than the model has."""
    return [(layer.keys, layer.values) for layer in cache.layers if layer.keys is not None]


def _reorder_in_place(cache: Cache, order: Tensor) -> None:
    entries, length = entries_of(cache), cache.get_seq_length()
    if not (length and order.is_cpu and (memory := KVCache.reclaim(entries, length))):
        return type(cache).reorder_cache(cache, order)
    widths = [keys.shape[2] for keys, _ in entries]
    memory.reorder(order.tolist(), length, widths)
    memory.lend(length, widths)
    return None


@contextlib.contextmanager
def updating_in_place(cache: Cache) -> Iterator[None]:
    """While nobody else can see the cache. Stock's beam search copies all of it twice for each token."""
    cache.reorder_cache = functools.partial(_reorder_in_place, cache)
    try:
        yield
    finally:
        del cache.reorder_cache
        for layer in cache.layers:
            if layer.get_seq_length():
                layer.keys, layer.values = own_memory((layer.keys, layer.values))


def checked_length(cache: Cache, attentions: Sequence[Attention], like: Tensor, batch: int, new_tokens: int) -> int:
    """How many tokens the cache has seen. Stock code raises the errors for one that does not fit the call."""
    length, device = int(cache.get_seq_length()), like.device
    require_fitting_windows(cache, attentions, length + new_tokens)
    fits = len(cache.layers) >= len(attentions) and all(x.keys is None for x in cache.layers[len(attentions) :])
    for layer, a in zip(cache.layers, attentions, strict=False):
        if isinstance(layer, StaticLayer):  # each layer's own length lies on the device
            held = layer.max_cache_len
            fits = fits and (layer.is_sliding or length + new_tokens <= held)
            if not layer.is_initialized:
                fits = fits and length == 0
                continue
        else:
            fits = fits and layer.get_seq_length() == length > 0
            held = layer.keys.shape[-2] if fits else 0
            fits = fits and min(length, a.options.left if layer.is_sliding else length) <= held <= length
        shape = (batch, a.kv_heads, held, a.head_dim)
        for x in (layer.keys, layer.values):
            fits = fits and x.shape == shape and x.device == device and is_plain(x)
    if not fits:
        raise Unsupported("a call's cache did not fit its input or the model; give it the same batch, heads and device")
    return length


def read_past(cache: Cache, stack: Stack, attentions: Sequence[Attention], tokens: Tensor, mask: Any) -> Past:
    if not can_wait(tokens):
        raise Unsupported("a call continued a cache under torch.compile or in a capture; other such calls are fused")
    like, (batch, seq) = stack.like, tokens.shape[:2]
    length = checked_length(cache, attentions, like, batch, seq)
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == (batch, length + seq)):
        raise Unsupported("a call's attention_mask was not [batch, cached + new tokens]; pass it in that shape")
    entries = None
    if type(cache) is DynamicCache and autocast_dtype(like) is None:
        entries = entries_of(cache)
        tracked = torch.is_grad_enabled()
        is_constant = all(x.dtype == like.dtype and not (tracked and x.requires_grad) for e in entries for x in e)
        entries = entries if is_constant and len({(a.kv_heads, a.head_dim) for a in attentions}) == 1 else None
    is_private = getattr(cache.reorder_cache, "func", None) is _reorder_in_place
    return Past(length, mask, functools.partial(extend, cache, stack, stream_dtype(stack, tokens)), entries, is_private)
