"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT's layers, with positions that count the tokens that are not padding."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from fasttx.adapters.families.bert import BERT
from fasttx.adapters.family import Global, LanguageHead, task_heads


def _positions(embeddings: Any, tokens: Tensor) -> Tensor:
    if tokens.is_floating_point():
        return embeddings.create_position_ids_from_inputs_embeds(tokens, embeddings.padding_idx)
    return embeddings.create_position_ids_from_input_ids(tokens, embeddings.padding_idx)


MASKED = LanguageHead(
    decoder="lm_head.decoder",
    transform=("lm_head.dense", Global("gelu"), "lm_head.layer_norm"),
    classes={"lm_head": "{}LMHead"},
)

FAMILIES = [
    replace(
        BERT,
        module=f"transformers.models.{name}.modeling_{name}",
        base=f"{prefix}Model",
        layer=f"{prefix}Layer",
        embeddings=replace(BERT.embeddings, position_ids=None, default_positions=_positions),
        heads={**task_heads(prefix, "first"), f"{prefix}ForMaskedLM": MASKED},
    )
    for name, prefix in (("roberta", "Roberta"), ("xlm_roberta", "XLMRoberta"), ("camembert", "Camembert"))
]
