"""Under a release of transformers newer than the tested ones, each class is first compared with stock."""

import dataclasses

import pytest
import torch
import transformers
from tiny_models import assert_fused, batch, computed_tokens, tiny

import fasttx
from fasttx.adapters import new_releases, transformers_internals
from fasttx.adapters.families import FAMILIES

NAMES = [name for family in FAMILIES.values() for name in (family.base, *family.heads) if hasattr(transformers, name)]


@pytest.fixture(autouse=True)
def untested_release(monkeypatch):
    monkeypatch.setattr(transformers_internals, "NEWEST_TESTED", (5, 0))
    monkeypatch.setattr(new_releases, "_agrees", {})


@pytest.mark.parametrize("name", NAMES)
def test_a_release_that_changes_nothing_is_trusted(cpu, name):
    model = tiny(name, is_decoder=name == "BertLMHeadModel")
    random_state = torch.get_rng_state()
    assert_fused(fasttx.accelerate(model))
    assert new_releases._agrees and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.filterwarnings("ignore:fasttx fused nothing")
def test_a_release_whose_forward_differs_from_the_table_runs_stock(cpu, monkeypatch):
    cls = type(fasttx.accelerate(tiny("GPT2Model")))
    layers = dataclasses.replace(cls.fasttx_family.layers, pre_norm=False)
    monkeypatch.setattr(cls, "fasttx_family", dataclasses.replace(cls.fasttx_family, layers=layers))
    new_releases._agrees.clear()
    model, inputs = tiny("GPT2Model"), batch()
    expected = model(**inputs).last_hidden_state
    assert torch.equal(fasttx.accelerate(model)(**inputs).last_hidden_state, expected) and computed_tokens(model) == 0
    assert "did not give stock's answers" in str(fasttx.explain(model))


@torch.no_grad()
def test_the_comparison_holds_under_torch_compile(cpu):
    torch._dynamo.reset()
    model = fasttx.accelerate(tiny("GPT2Model", num_hidden_layers=1, use_cache=False))
    torch.compile(model, fullgraph=True, backend="eager")(**batch())
    assert_fused(model)


@pytest.mark.parametrize("name", ["Gemma3TextModel", "SmolLM3Model", "Phi3Model", "ModernBertModel", "AlbertModel"])
def test_a_full_size_config_can_be_compared(cpu, name):
    cls = getattr(transformers, name)
    with torch.device("meta"):
        assert_fused(fasttx.accelerate(cls(cls.config_class())))
