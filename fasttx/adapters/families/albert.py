"""ALBERT: a few post-norm layers that each run several times."""

from dataclasses import replace
from typing import Any

from fasttx.adapters.families.bert import BERT
from fasttx.adapters.family import Family, LanguageHead, Layers, NextSentence, Pooler, task_heads

_GROUPS = "encoder.albert_layer_groups"


def _order(base: Any) -> list[str]:
    steps, groups = base.encoder.config.num_hidden_layers, base.encoder.config.num_hidden_groups
    return [
        f"{_GROUPS}.{group}.albert_layers.{index}"
        for group in (int(step / (steps / groups)) for step in range(steps))
        for index in range(len(base.encoder.albert_layer_groups[group].albert_layers))
    ]


_MASKED = LanguageHead(
    decoder="predictions.decoder",
    transform=("predictions.dense", "predictions.activation", "predictions.LayerNorm"),
    classes={"predictions": "{}MLMHead"},
)

ALBERT = Family(
    module="transformers.models.albert.modeling_albert",
    base="AlbertModel",
    layer="AlbertLayer",
    output="BaseModelOutputWithPooling",
    classes={"embeddings": "{}Embeddings", "encoder": "{}Transformer", f"{_GROUPS}.*": "{}LayerGroup"},
    embeddings=replace(BERT.embeddings, projection="encoder.embedding_hidden_mapping_in"),
    stack=_GROUPS,
    order=_order,
    layers=Layers(
        classes={"attention": "{}Attention"},
        pre_norm=False,
        attention="attention",
        qkv=("attention.query", "attention.key", "attention.value"),
        head_size="attention.attention_head_size",
        scale="attention.scaling",
        attention_dropout="attention.attention_dropout",
        out="attention.dense",
        out_dropout="attention.output_dropout",
        attention_norm="attention.LayerNorm",
        up=("ffn",),
        activation="activation",
        down="ffn_output",
        feed_forward_norm="full_layer_layer_norm",
    ),
    pooler=Pooler(module=None, dense="pooler", activation="pooler_activation"),
    heads={
        **task_heads("Albert", "first"),
        "AlbertForMaskedLM": _MASKED,
        "AlbertForPreTraining": replace(
            _MASKED,
            classes={**_MASKED.classes, "sop_classifier": "{}SOPHead"},
            output="AlbertForPreTrainingOutput",
            logits="prediction_logits",
            next_sentence=NextSentence("sop_classifier", label="sentence_order_label", logits="sop_logits"),
        ),
    },
)
