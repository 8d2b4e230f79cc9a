"""GPT-NeoX and Pythia: parallel sublayers, and rotary positions on some of each head."""

from fasttx.adapters.families.llama import CAUSAL
from fasttx.adapters.family import Embeddings, Family, Layers, task_heads

GPT_NEOX = Family(
    module="transformers.models.gpt_neox.modeling_gpt_neox",
    base="GPTNeoXModel",
    layer="GPTNeoXLayer",
    output="BaseModelOutputWithPast",
    classes={"rotary_emb": "{}RotaryEmbedding"},
    causal=lambda config: True,
    embeddings=Embeddings(words="embed_in", dropout="emb_dropout"),
    stack="layers",
    layers=Layers(
        classes={"attention": "{}Attention", "mlp": "{}MLP"},
        pre_norm=True,
        parallel="use_parallel_residual",
        attention_norm="input_layernorm",
        attention="attention",
        qkv=("attention.query_key_value",),
        by_head=True,
        head_size="attention.head_size",
        scale="attention.scaling",
        attention_dropout="attention.attention_dropout",
        out="attention.dense",
        out_dropout="post_attention_dropout",
        feed_forward_norm="post_attention_layernorm",
        up=("mlp.dense_h_to_4h",),
        activation="mlp.act",
        down="mlp.dense_4h_to_h",
        down_dropout="post_mlp_dropout",
    ),
    final_norm="final_layer_norm",
    rotary="rotary_emb",
    partial_rotary=True,
    heads={**task_heads("GPTNeoX", "last"), "GPTNeoXForCausalLM": CAUSAL},
)
