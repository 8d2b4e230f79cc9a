"""ELECTRA: BERT's layers, on embeddings that may be narrower."""

from dataclasses import replace

from fasttx.adapters.families.bert import BERT
from fasttx.adapters.family import Head, LanguageHead, task_heads

_MASKED = LanguageHead(
    decoder="generator_lm_head",
    transform=("generator_predictions",),
    classes={"generator_predictions": "{}GeneratorPredictions"},
)

ELECTRA = replace(
    BERT,
    module="transformers.models.electra.modeling_electra",
    base="ElectraModel",
    layer="ElectraLayer",
    output="BaseModelOutputWithPastAndCrossAttentions",
    embeddings=replace(BERT.embeddings, projection="embeddings_project"),
    pooler=None,
    heads={
        **task_heads("Electra", "first"),
        "ElectraForMultipleChoice": Head(
            "first",
            classes={"sequence_summary": "{}SequenceSummary"},
            settings={"sequence_summary.summary_type": "first"},
        ),
        "ElectraForPreTraining": Head(
            "tokens", classes={"discriminator_predictions": "{}DiscriminatorPredictions"}, masks_loss=True
        ),
        "ElectraForMaskedLM": _MASKED,
        "ElectraForCausalLM": replace(
            _MASKED,
            causal=True,
            output="CausalLMOutputWithCrossAttentions",
            uses_loss_function=True,
            caches_with_labels=False,
        ),
    },
)
