"""GPT-2, in every size."""

from fasttx.adapters.family import Embeddings, Family, LanguageHead, Layers, task_heads

GPT2 = Family(
    module="transformers.models.gpt2.modeling_gpt2",
    base="GPT2Model",
    layer="GPT2Block",
    output="BaseModelOutputWithPastAndCrossAttentions",
    causal=lambda config: True,
    embeddings=Embeddings(words="wte", positions="wpe", types="wte", dropout="drop"),
    stack="h",
    layers=Layers(
        classes={"attn": "{}Attention", "mlp": "{}MLP"},
        pre_norm=True,
        attention_norm="ln_1",
        attention="attn",
        qkv=("attn.c_attn",),
        sizes={"attn.split_size": "query width"},
        head_size="attn.head_dim",
        scale="attn.scaling",
        attention_dropout="attn.attn_dropout",
        out="attn.c_proj",
        out_dropout="attn.resid_dropout",
        feed_forward_norm="ln_2",
        up=("mlp.c_fc",),
        activation="mlp.act",
        down="mlp.c_proj",
        down_dropout="mlp.dropout",
    ),
    final_norm="ln_f",
    heads={
        **task_heads("GPT2", "last"),
        "GPT2LMHeadModel": LanguageHead(
            causal=True, output="CausalLMOutputWithCrossAttentions", uses_loss_function=True
        ),
    },
)
