"""From the arguments of a base model's `forward` to a batch for the runner."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from fasttx.adapters import caches, documents
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.family import at
from fasttx.adapters.reading import BaseDescription
from fasttx.ops.backends import Backend
from fasttx.ops.dispatch import autocast_dtype, is_plain, uses_kernels
from fasttx.reference.attention import UNBOUNDED
from fasttx.runtime.plan import Batch, Needs, PaddedQueries, Past
from fasttx.runtime.stack import Embedding
from fasttx.runtime.summary import Indices, can_wait, summarize_batch
from fasttx.runtime.unsupported import Unsupported

_TENSORS = ("input_ids", "inputs_embeds", "attention_mask", "token_type_ids", "position_ids")
_OPTIONS = ("use_cache", "return_dict", "output_hidden_states", "output_attentions", *internals.CACHE_NAMES)
# These reach a base model from losses, tokenizers, collators and `generate`, and stock does not read them either.
_UNREAD = (
    "num_items_in_batch",
    "shift_labels",
    "ignore_index",
    "labels",
    "special_tokens_mask",
    "offset_mapping",
    "length",
    "seq_idx",
    "tokenizer",
    "assistant_tokenizer",
)
_KNOWN = frozenset((*_TENSORS, *_OPTIONS, *_UNREAD, *documents.VARLEN_ARGUMENTS))


def tokens_of(arguments: dict[str, Any]) -> Any:
    ids = arguments.get("input_ids")
    return arguments.get("inputs_embeds") if ids is None else ids


def _check_tensors(arguments: dict[str, Any], d: BaseDescription, continues: bool) -> Tensor:
    """The ids or vectors. Stock code raises the errors for arguments that are wrong."""
    for name, value in arguments.items():
        if value is not None and name not in _KNOWN:
            raise Unsupported(f"a call passed {name}; only calls without it are fused")
    tokens, has_ids = tokens_of(arguments), arguments.get("input_ids") is not None
    if (
        not isinstance(tokens, Tensor)
        or (has_ids and arguments.get("inputs_embeds") is not None)
        or tokens.numel() == 0
    ):
        raise Unsupported("a call had no input, or an empty one")
    like = d.stack.like
    if (tokens.dim() != 2) if has_ids else (tokens.shape[2:] != (d.width,) or not tokens.is_floating_point()):
        raise Unsupported("a call's input was not [batch, seq] ids or their vectors; flatten it to that shape")
    if not has_ids and tokens.dtype != like.dtype and autocast_dtype(like) is None:
        raise Unsupported(f"a call's inputs_embeds were {tokens.dtype}; pass them as the model's {like.dtype}")
    if isinstance(mask := arguments.get("attention_mask"), dict) or getattr(mask, "ndim", 0) == 4:
        raise Unsupported(
            "a call's attention_mask was prepared, as `generate` with a static cache or a model for images does; "
            "call the text model with a [batch, seq] mask to fuse it"
        )
    for name in _TENSORS:
        if (x := arguments.get(name)) is None:
            continue
        rows = (tokens.shape[0], 1) if name in ("token_type_ids", "position_ids") else (tokens.shape[0],)
        any_length = continues and name == "attention_mask"  # it covers the cache too
        is_shaped = isinstance(x, Tensor) and (
            x is tokens or (x.dim() == 2 and x.shape[0] in rows and (any_length or x.shape[1] == tokens.shape[1]))
        )
        is_index = is_shaped and (not name.endswith("_ids") or x.dtype in (torch.int64, torch.int32))
        if not (is_index and is_plain(x) and x.device == like.device):
            raise Unsupported(f"a call's {name} was no plain [batch, seq] tensor on the model's device; pass it as one")
    return tokens


def given_cache(base: PreTrainedModel, arguments: dict[str, Any], d: BaseDescription) -> tuple[bool, Cache | None]:
    """Whether stock would return a key-value cache, and the one that the caller gave."""
    given = [arguments[name] for name in dict.fromkeys(internals.CACHE_NAMES) if arguments.get(name) is not None]
    use_cache = arguments.get("use_cache")
    use_cache = d.caches and bool(getattr(base.config, "use_cache", None) if use_cache is None else use_cache)
    if base.training and getattr(base, "gradient_checkpointing", False) and torch.is_grad_enabled():
        use_cache = False
    if given and not (use_cache and len(given) == 1):
        raise Unsupported("a call passed a cache that it does not return; pass one cache, and use_cache=True")
    if given:
        caches.require_known(given[0])
    if use_cache and (d.cache_refusal or d.checkpointed):
        raise Unsupported(d.cache_refusal or "a call wanted a cache from checkpointed layers; pass use_cache=False")
    return use_cache, given[0] if given else None


def _past(base: PreTrainedModel, cache: Cache, tokens: Tensor, mask: Tensor | None, d: BaseDescription) -> Past:
    if base.fasttx_family.embeddings.module is not None or not d.causal:
        raise Unsupported("a call continued the cache of an encoder; only decoder families are fused then")
    past = caches.read_past(cache, d.stack, d.attentions, tokens, mask)
    return past._replace(mask=None) if mask is not None and mask.is_cpu and mask.all() else past


def _documents(
    arguments: dict[str, Any], tokens: Tensor, d: BaseDescription, use_cache: bool, continues: bool
) -> documents.Documents:
    positions, mask = arguments.get("position_ids"), arguments.get("attention_mask")
    if d.implementation.startswith("flash"):
        return documents.under_flash_attention(arguments, tokens, mask, splits=d.causal and not continues)
    if positions is not None and mask is None and d.separates_documents and not use_cache:
        return documents.by_positions(positions, tokens.shape[:2])
    return documents.Documents()


def _refusals(base: PreTrainedModel, batch: Batch, irregular: Tensor | None) -> dict[str, Tensor]:
    """Reasons that only the device can tell, each with flags that are set if it holds."""
    refusals = {}
    if irregular is not None:
        reason = "a call packed documents in a way that is not fused under flash attention; use 'sdpa' to fuse it"
        refusals[reason] = irregular
    if batch.mask is not None and base.fasttx_family.blanks_padding:  # it multiplies its embeddings by the mask
        reason = "a call's attention_mask held more than 0 and 1; pass only those to fuse it"
        refusals[reason] = batch.mask != batch.mask.bool()
    return refusals


def read_batch(
    base: PreTrainedModel,
    arguments: dict[str, Any],
    d: BaseDescription,
    needs: Needs,
    backend: Backend,
    *,
    use_cache: bool,
    cache: Cache | None,
) -> Batch:
    """This is where the call waits for the device, and where indices past their tables raise."""
    continues = cache is not None and not caches.is_fresh(cache)
    tokens, mask = _check_tensors(arguments, d, continues), arguments.get("attention_mask")
    types, positions = arguments.get("token_type_ids"), arguments.get("position_ids")
    shape, paths = tokens.shape[:2], base.fasttx_family.embeddings
    past = _past(base, cache, tokens, mask, d) if continues else None
    starts, irregular = _documents(arguments, tokens, d, use_cache, continues)

    positions_name = "position_ids"
    if past is not None:
        mask = None if past.mask is None else past.mask[:, past.length :]
        if positions is None:
            positions = torch.arange(past.length, past.length + shape[1], device=tokens.device)[None]
            positions_name = "the cache and the input are too long: their positions"
    elif positions is None:
        if d.sizes.columns is not None and shape[1] > d.sizes.columns:
            raise IndexError(
                f"the input has {shape[1]} tokens, but the model has {d.sizes.columns} positions: truncate it"
            )
        if paths.default_positions is not None:
            positions = paths.default_positions(at(base, paths.module), tokens)
            positions_name = "the input is too long: its positions"
    batch = Batch(tokens, mask, None if d.sizes.types is None else types, positions, starts, past=past)
    if not can_wait(tokens):
        if irregular is not None:
            raise Unsupported("a compiled call may have packed documents under flash attention; use 'sdpa' to fuse it")
        return batch

    indices, embedding = list(needs.indices), d.stack.embedding
    if isinstance(embedding, Embedding) and uses_kernels(d.stack.like):  # elsewhere the lookup itself raises
        if positions is None and embedding.position_ids is not None:
            positions, positions_name = embedding.position_ids[:, : shape[1]], "its buffer position_ids"
        if types is None and embedding.token_type_ids is not None and embedding.token_type_ids.shape[1] >= shape[1]:
            types = embedding.token_type_ids[:, : shape[1]]
    for name, values, size in (
        ("input_ids", arguments.get("input_ids"), d.sizes.words),
        ("token_type_ids", types, d.sizes.types),
        (positions_name, positions, d.sizes.positions),
    ):
        if values is not None and size is not None:
            indices.append(Indices(name, values if values.shape == shape else values.expand(shape), size))
    refusals = _refusals(base, batch, irregular)
    indices += [Indices(reason, flags.int().expand(shape), 1) for reason, flags in refusals.items()]
    try:
        summary = summarize_batch(
            backend, tokens, mask, read=needs.read, labelled=needs.labelled, indices=indices, document_starts=starts
        )
    except IndexError:
        for reason, flags in refusals.items():
            if flags.any():
                raise Unsupported(reason) from None
        raise
    return batch._replace(summary=summary)


def padded_queries(base: PreTrainedModel, batch: Batch, needs: Needs, d: BaseDescription) -> PaddedQueries:
    """How queries in the padding must be treated. Where none that is read can tell, it is as "sdpa" treats them.

    "eager" spreads a query that sees no key over all keys, and flash attention gives every padded query zeros.
    """
    s, blanks = batch.summary, base.fasttx_family.blanks_padding
    if batch.mask is None or d.implementation in ("sdpa", "flex_attention") or (s is not None and not s.has_padding):
        return "zeros"
    if s is not None:
        first, end = (0, s.seq) if needs.padding == "stock" else (0 if needs.first else s.first, s.end)
        before, after = (first < s.key_first).any(), (end > s.key_end).any()
        in_holes = s.has_holes and (needs.padding == "stock" or needs.read is not None or needs.labelled is not None)
        if d.implementation != "eager" or d.narrowest_window < UNBOUNDED or blanks:
            differs = before or after or in_holes
        else:
            differs = before if d.causal else not s.keys.all()
        if not differs:
            return "zeros"
    if d.implementation == "eager":
        return "blank" if blanks else "spread"
    raise Unsupported(
        f"a call read padded positions, which {d.implementation} attention fills in its own way; "
        "set the attention implementation to 'sdpa' to fuse it"
    )
