"""The model families that run on the shared block. None of these files imports a model of transformers."""

from fasttx.adapters.families import (
    albert,
    bert,
    deberta,
    distilbert,
    electra,
    eurobert,
    gemma,
    gpt2,
    gpt_neox,
    llama,
    modernbert,
    mpnet,
    nomic,
    phi3,
    roberta,
)
from fasttx.adapters.family import Family
from fasttx.runtime.known_modules import READERS

FAMILIES: dict[str, Family] = {}


def register(family: Family) -> None:
    FAMILIES[family.module] = family
    READERS.update({family.origin(template): reader for template, reader in family.readers.items()})


for _family in (
    albert.ALBERT,
    bert.BERT,
    deberta.DEBERTA,
    distilbert.DISTILBERT,
    electra.ELECTRA,
    eurobert.EUROBERT,
    *gemma.FAMILIES,
    gpt2.GPT2,
    gpt_neox.GPT_NEOX,
    *llama.FAMILIES,
    modernbert.MODERNBERT,
    mpnet.MPNET,
    *nomic.FAMILIES,
    phi3.PHI3,
    *roberta.FAMILIES,
):
    register(_family)
