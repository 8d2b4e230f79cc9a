"""ModernBERT: rotary positions, a window on two layers in three, and a gated feed-forward network."""

from fasttx.adapters.family import Embeddings, Family, LanguageHead, Layers, task_heads

MODERNBERT = Family(
    module="transformers.models.modernbert.modeling_modernbert",
    base="ModernBertModel",
    layer="ModernBertEncoderLayer",
    output="BaseModelOutput",
    classes={"embeddings": "{}Embeddings", "rotary_emb": "{}RotaryEmbedding"},
    embeddings=Embeddings(
        module="embeddings", words="embeddings.tok_embeddings", norm="embeddings.norm", dropout="embeddings.drop"
    ),
    stack="layers",
    layers=Layers(
        classes={"attn": "{}Attention", "mlp": "{}MLP"},
        pre_norm=True,
        attention_norm="attn_norm",
        attention="attn",
        qkv=("attn.Wqkv",),
        head_size="attn.head_dim",
        attention_dropout="attn.attention_dropout",
        window=lambda config, layer, _: config.sliding_window if layer.attention_type == "sliding_attention" else None,
        out="attn.Wo",
        out_dropout="attn.out_drop",
        feed_forward_norm="mlp_norm",
        up=("mlp.Wi",),
        gated=True,
        activation="mlp.act",
        inner_dropout="mlp.drop",
        down="mlp.Wo",
    ),
    final_norm="final_norm",
    rotary="rotary_emb",
    rotary_kind=lambda config, layer, _: layer.attention_type,
    heads={
        **task_heads("ModernBert", "masked"),
        "ModernBertForMaskedLM": LanguageHead(
            decoder="decoder",
            transform=("head",),
            classes={"head": "{}PredictionHead"},
            uses_loss_function=True,
            settings={"sparse_prediction": False},
        ),
    },
)
