"""MPNet: RoBERTa's layers, with one relative-position bias for all of them."""

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fasttx.adapters.families import roberta
from fasttx.adapters.families.bert import BERT
from fasttx.adapters.family import task_heads
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.stack import RelativeBias

_MODULE = "transformers.models.mpnet.modeling_mpnet"
_BUCKETS, _FURTHEST = 32, 128  # stock's code has these, whatever the config says


def _positions(embeddings: Any, tokens: Tensor) -> Tensor:
    if tokens.is_floating_point():
        return embeddings.create_position_ids_from_inputs_embeds(tokens)
    return sys.modules[_MODULE].create_position_ids_from_input_ids(tokens, embeddings.padding_idx)


def _relative(base: Any, layer: Any, inspector: Inspector, path: str) -> RelativeBias:
    encoder, attention = base.encoder, layer.attention.attn
    shape = (_BUCKETS, attention.all_head_size // attention.attention_head_size)
    table = inspector.matrix(encoder.relative_attention_bias, "encoder.relative_attention_bias", shape)
    distances = torch.arange(-_FURTHEST, _FURTHEST + 1, device=table.device)
    return RelativeBias(encoder.relative_position_bucket(distances).int(), table)


MPNET = replace(
    BERT,
    module=_MODULE,
    base="MPNetModel",
    layer="MPNetLayer",
    output="BaseModelOutputWithPooling",
    is_self_contained=True,
    causal=lambda config: False,
    embeddings=replace(
        BERT.embeddings, types=None, position_ids=None, token_type_ids=None, default_positions=_positions
    ),
    layers=replace(
        BERT.layers,
        classes={
            "attention": "{}Attention",
            "attention.attn": "{}SelfAttention",
            "intermediate": "{}Intermediate",
            "output": "{}Output",
        },
        unset=(),
        attention="attention.attn",
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        head_size="attention.attn.attention_head_size",
        sizes={"attention.attn.all_head_size": "query width"},
        scale=None,
        relative=_relative,
        attention_dropout="attention.attn.dropout",
        out="attention.attn.o",
        out_dropout="attention.dropout",
        attention_norm="attention.LayerNorm",
    ),
    heads={**task_heads("MPNet", "first"), "MPNetForMaskedLM": roberta.MASKED},
)
