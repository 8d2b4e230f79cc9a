"""Generation on a CPU that computes only the highest logits, against the stock loop."""

import pytest
import torch
from cache_cases import assert_fast_loop
from tiny_models import batch, tiny, trio

from fasttx.runtime import screening
from fasttx_kernels.cpu import why_unavailable
from fasttx_kernels.cpu.screen import Screen

pytestmark = [pytest.mark.usefixtures("cpu"), pytest.mark.skipif(bool(why_unavailable()), reason="needs the kernels")]
TOKENS = 12


@pytest.fixture
def screened(monkeypatch):
    """The logits of each step that was screened."""
    steps, top_logits = [], Screen.top_logits
    monkeypatch.setattr(screening, "MIN_HEAD_BYTES", 0)
    monkeypatch.setattr(Screen, "top_logits", lambda *args: (steps.append(top_logits(*args)), steps[-1])[1])
    return steps


def pair(name="LlamaForCausalLM", **overrides):
    return trio(tiny(name, vocab_size=3001, tie_word_embeddings=False, **overrides))[:2]


def generate_alike(models, **options):
    texts = []
    for model in models:
        torch.manual_seed(3)
        options = {"max_new_tokens": TOKENS, "eos_token_id": None, **options}
        result = model.generate(**batch("cpu", "left", (9, 3)), **options)
        texts.append(getattr(result, "sequences", result))
    assert torch.equal(*texts)
    assert_fast_loop(models[0])
    return texts[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.1},
        {"do_sample": True, "top_k": 20, "temperature": 3.0, "top_p": 0.8, "repetition_penalty": 1.2},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_the_tokens_are_stocks(screened, name, options):
    generate_alike(pair(name), **options)
    assert len(screened) == TOKENS - screening.FIRST_TOKEN
    assert all(logits.isneginf().float().mean() > 0.9 for logits in screened)


def test_end_tokens_that_are_held_back_leave_the_next_best(screened):
    models = pair()
    best = generate_alike(models)[:, -2].tolist()
    for model in models:
        model.lm_head.weight.data[best] *= 10
    generate_alike(models, eos_token_id=best, min_new_tokens=TOKENS)


def test_an_edit_of_the_head_between_calls_counts(screened):
    models = pair()
    before = generate_alike(models)
    for model in models:
        model.lm_head.weight.data.neg_()
    assert not torch.equal(generate_alike(models), before)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {"do_sample": True, "top_k": 0}),
        ("LlamaForCausalLM", {"do_sample": True, "temperature": float("inf")}),
        ("LlamaForCausalLM", {"return_dict_in_generate": True, "output_scores": True}),
        ("Gemma2ForCausalLM", {}),
    ],
)
def test_calls_that_read_every_logit_are_not_screened(screened, name, options):
    generate_alike(pair(name), **options)
    assert not screened


def test_a_head_whose_classes_all_pass_is_not_screened_for_some_calls(screened, monkeypatch):
    monkeypatch.setattr(screening, "PAUSED_CALLS", 1)
    models = pair()
    for model in models:
        model.lm_head.weight.data.zero_()
    for steps_so_far in (1, 1, 2):
        generate_alike(models)
        assert len(screened) == steps_so_far
