"""Nomic BERT and GTE: post-norm layers with rotary positions and a gated feed-forward network."""

from dataclasses import replace

from fasttx.adapters.families import bert, roberta
from fasttx.adapters.family import Embeddings, Family, Layers, Pooler, task_heads

_NOMIC = Family(
    module="transformers.models.nomic_bert.modeling_nomic_bert",
    base="NomicBertModel",
    layer="NomicBertLayer",
    output="BaseModelOutputWithPooling",
    classes={"embeddings": "{}Embeddings", "rotary_emb": "{}RotaryEmbedding", "pooler": "{}Pooler"},
    embeddings=Embeddings(
        module="embeddings",
        words="embeddings.word_embeddings",
        types="embeddings.token_type_embeddings",
        types_are_zero=True,
        norm="embeddings.LayerNorm",
        dropout="embeddings.dropout",
    ),
    stack="layers",
    layers=Layers(
        classes={"self_attn": "{}Attention", "mlp": "{}MLP"},
        pre_norm=False,
        attention="self_attn",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        head_size="self_attn.head_dim",
        scale="self_attn.scaling",
        attention_dropout="self_attn.attention_dropout",
        out="self_attn.o_proj",
        out_dropout="post_attention_dropout",
        attention_norm="post_attention_layernorm",
        up=("mlp.gate_proj", "mlp.up_proj"),
        gated=True,
        activation="mlp.act_fn",
        down="mlp.down_proj",
        down_dropout="post_mlp_dropout",
        feed_forward_norm="post_mlp_layernorm",
    ),
    rotary="rotary_emb",
    pooler=Pooler(),
    heads={**task_heads("NomicBert", "first"), "NomicBertForMaskedLM": bert.MASKED},
)

FAMILIES = [
    _NOMIC,
    replace(
        _NOMIC,
        module="transformers.models.gte.modeling_gte",
        base="GteModel",
        layer="GteLayer",
        layers=replace(_NOMIC.layers, inner_dropout="mlp.dropout"),
        heads={**task_heads("Gte", "first"), "GteForMaskedLM": roberta.MASKED},
    ),
]
