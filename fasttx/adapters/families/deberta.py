"""DeBERTa-v2 and v3: BERT's layers, in which queries and keys also meet the embeddings of their distance."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fasttx.adapters.families.bert import BERT
from fasttx.adapters.family import Head, LanguageHead, task_heads
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.stack import Disentangled, Linear
from fasttx.runtime.unsupported import Unsupported

_MODULE = "transformers.models.deberta_v2.modeling_deberta_v2"


def _scale(layer: Any) -> float:
    attention = layer.attention.self
    terms = 1 + ("c2p" in attention.pos_att_type) + ("p2c" in attention.pos_att_type)
    return (attention.attention_head_size * terms) ** -0.5


def _buckets(encoder: Any, span: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first two fields of `Disentangled`. Every distance past `furthest` has the embedding at the table's end."""
    size, furthest = encoder.position_buckets, encoder.max_relative_positions
    if size > 0 and (size % 2 or not 4 <= size <= furthest):
        raise Unsupported("its position_buckets is odd, or not between 4 and max_relative_positions")
    reach = max(furthest, span) + 1
    behind = torch.arange(reach, -reach - 1, -1, device=device)
    behind = sys.modules[_MODULE].make_log_bucket_position(behind, size, furthest) if size > 0 else behind
    near = min(size // 2 if size > 0 else furthest, span - 1)
    return (behind.int() + span).clamp(0, 2 * span - 1), torch.arange(2 * near, -1, -1, device=device).int()


def _relative(base: Any, layer: Any, inspector: Inspector, path: str) -> Disentangled | None:
    encoder, attention, path = base.encoder, layer.attention.self, f"{path}.attention.self"
    if base.z_steps > 1:
        raise Unsupported("it has z_steps, which fasttx does not fuse")
    if not attention.relative_attention:
        return None
    span, width = attention.pos_ebd_size, layer.output.LayerNorm.normalized_shape[0]
    embeddings = inspector.matrix(encoder.rel_embeddings, "encoder.rel_embeddings", (2 * span, width))

    def projection(term: str, name: str) -> Linear | None:
        name = name if attention.share_att_key else f"pos_{name}"
        return inspector.linear(getattr(attention, name), f"{path}.{name}") if term in attention.pos_att_type else None

    keys, queries = projection("c2p", "key_proj"), projection("p2c", "query_proj")
    if inspector.scaled_by_batch is not None:
        raise Unsupported(f"{inspector.scaled_by_batch} is quantised by its whole input; use float weights to fuse it")
    if keys is None and queries is None:
        return None
    norm = encoder.LayerNorm if "layer_norm" in encoder.norm_rel_ebd else None
    return Disentangled(
        *_buckets(encoder, span, embeddings.device),
        embeddings=embeddings,
        norm=inspector.norm(norm, "encoder.LayerNorm", width),
        dropout_p=inspector.dropout(attention.pos_dropout, f"{path}.pos_dropout"),
        keys=keys,
        queries=queries,
    )


def _convolve(module: nn.Module, embedded: Tensor, states: Tensor, mask: Tensor | None) -> Tensor:
    mask = embedded.new_ones(embedded.shape[:2]) if mask is None else mask
    return module(embedded * (mask != 0)[..., None], states, mask)


def _convolution(base: Any, inspector: Inspector) -> Callable[..., Tensor] | None:
    """The released v2 models have one. It sees zeros in the padding, so that need not be computed for it."""
    if (module := base.encoder.conv) is None:
        return None
    inspector.require(module, "encoder.conv", f"{_MODULE}.ConvLayer.forward")
    inspector.require(module.conv, "encoder.conv.conv", "torch.nn.modules.conv.Conv1d.forward")
    for name in ("LayerNorm", "dropout"):
        inspector.require_token_wise(getattr(module, name), f"encoder.conv.{name}")
    if len(base.encoder.layer) < 2:
        raise Unsupported("it has a convolution after its only layer, which fasttx does not fuse")
    return functools.partial(_convolve, inspector.calls(module))


_POOLED = Head("first", classes={"pooler": "ContextPooler"})
_MASKED = LanguageHead(
    decoder="cls.predictions.decoder",
    transform=("cls.predictions.transform",),
    classes={
        "cls": "Legacy{}OnlyMLMHead",
        "cls.predictions": "Legacy{}LMPredictionHead",
        "cls.predictions.transform": "Legacy{}PredictionHeadTransform",
    },
)
_ON_WORD_EMBEDDINGS = Head(
    "tokens", classes={"lm_predictions": "{}OnlyMLMHead", "lm_predictions.lm_head": "{}LMPredictionHead"}
)

DEBERTA = replace(
    BERT,
    module=_MODULE,
    base="DebertaV2Model",
    layer="DebertaV2Layer",
    output="BaseModelOutput",
    is_self_contained=True,
    blanks_padding=True,
    causal=lambda config: False,
    embeddings=replace(
        BERT.embeddings,
        token_type_ids=None,
        types_are_zero=True,
        adds_positions="embeddings.position_biased_input",
        inner_projection="embeddings.embed_proj",
    ),
    layers=replace(
        BERT.layers,
        classes={**BERT.layers.classes, "attention.self": "DisentangledSelfAttention"},
        unset=(),
        qkv=("attention.self.query_proj", "attention.self.key_proj", "attention.self.value_proj"),
        sizes={"attention.self.num_attention_heads": "heads"},
        scale=_scale,
        relative=_relative,
    ),
    convolution=_convolution,
    pooler=None,
    heads={
        **task_heads("DebertaV2", "first"),
        "DebertaV2ForSequenceClassification": _POOLED,
        "DebertaV2ForMultipleChoice": _POOLED,
        "DebertaV2ForMaskedLM": lambda model: _MASKED if model.legacy else _ON_WORD_EMBEDDINGS,
    },
)
