"""BERT, and the sentence models of its shape such as MiniLM and E5."""

from dataclasses import replace

from fasttx.adapters.family import Embeddings, Family, Head, LanguageHead, Layers, NextSentence, Pooler, task_heads

PREDICTIONS = {"cls.predictions": "{}LMPredictionHead", "cls.predictions.transform": "{}PredictionHeadTransform"}
MASKED = LanguageHead(
    decoder="cls.predictions.decoder",
    transform=("cls.predictions.transform",),
    classes={"cls": "{}OnlyMLMHead", **PREDICTIONS},
)

BERT = Family(
    module="transformers.models.bert.modeling_bert",
    base="BertModel",
    layer="BertLayer",
    output="BaseModelOutputWithPoolingAndCrossAttentions",
    classes={"embeddings": "{}Embeddings", "encoder": "{}Encoder", "pooler": "{}Pooler"},
    causal=lambda config: bool(config.is_decoder),
    embeddings=Embeddings(
        module="embeddings",
        words="embeddings.word_embeddings",
        positions="embeddings.position_embeddings",
        types="embeddings.token_type_embeddings",
        norm="embeddings.LayerNorm",
        dropout="embeddings.dropout",
        position_ids="embeddings.position_ids",
        token_type_ids="embeddings.token_type_ids",
    ),
    stack="encoder.layer",
    layers=Layers(
        classes={
            "attention": "{}Attention",
            "attention.self": "{}SelfAttention",
            "attention.output": "{}SelfOutput",
            "intermediate": "{}Intermediate",
            "output": "{}Output",
        },
        unset=("attention.is_cross_attention",),
        pre_norm=False,
        attention="attention.self",
        qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
        head_size="attention.self.attention_head_size",
        scale="attention.self.scaling",
        attention_dropout="attention.self.dropout",
        out="attention.output.dense",
        out_dropout="attention.output.dropout",
        attention_norm="attention.output.LayerNorm",
        up=("intermediate.dense",),
        activation="intermediate.intermediate_act_fn",
        down="output.dense",
        down_dropout="output.dropout",
        feed_forward_norm="output.LayerNorm",
    ),
    pooler=Pooler(),
    heads={
        **task_heads("Bert", "first"),
        "BertForNextSentencePrediction": Head("first"),
        "BertForMaskedLM": MASKED,
        "BertForPreTraining": replace(
            MASKED,
            classes={"cls": "{}PreTrainingHeads", **PREDICTIONS},
            output="BertForPreTrainingOutput",
            logits="prediction_logits",
            next_sentence=NextSentence("cls.seq_relationship"),
        ),
        "BertLMHeadModel": replace(
            MASKED,
            causal=True,
            output="CausalLMOutputWithCrossAttentions",
            uses_loss_function=True,
            caches_with_labels=False,
        ),
    },
)
