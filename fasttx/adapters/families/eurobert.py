"""EuroBERT: Llama's layers, attending in both directions."""

from dataclasses import replace

from fasttx.adapters.families.llama import decoder
from fasttx.adapters.family import Head, LanguageHead

EUROBERT = replace(
    decoder("EuroBert"),
    output="BaseModelOutput",
    causal=lambda config: False,
    heads={
        "EuroBertForSequenceClassification": Head("masked", before_pooling=("dense", "activation", "classifier")),
        "EuroBertForTokenClassification": Head("tokens"),
        "EuroBertForMaskedLM": LanguageHead(uses_loss_function=True),
    },
)
