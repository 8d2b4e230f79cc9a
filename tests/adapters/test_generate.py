"""`generate` on the fast loop against the stock loop."""

import concurrent.futures

import pytest
import torch
import transformers
from cache_cases import CACHE, Collector, assert_fast_loop, contents, stock_loops
from helpers import DTYPES, assert_within_bound, dtype_name, ops
from tiny_models import assert_fused, batch, run_all, tiny, trio

import fasttx
from fasttx.ops.backends import Backend
from fasttx.ops.tokens import Sampling
from fasttx.reference.tokens import Progress
from fasttx.runtime import generation, session
from fasttx.runtime.cache import KVCache

TWO_KINDS = ["GPT2LMHeadModel", "LlamaForCausalLM"]


def pair(name, device, **overrides):
    return trio(tiny(name, device, **overrides))[:2]


def prompts(device):
    return batch(device, "left", (9, 3, 6))


def assert_same_text(models, inputs, **options):
    texts = []
    for model in models:
        torch.manual_seed(3)
        texts.append(model.generate(**inputs, **{"max_new_tokens": 12, "eos_token_id": None, **options}))
    assert torch.equal(*texts)
    return texts[0]


@pytest.mark.parametrize("name", [*TWO_KINDS, "Qwen2ForCausalLM"])
def test_greedy(device, name):
    models = pair(name, device)
    assert_same_text(models, prompts(device), max_new_tokens=6)
    assert_same_text(models, {"input_ids": prompts(device)["input_ids"][:1]}, max_new_tokens=1)
    assert_fast_loop(models[0])


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.7},
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.6, "top_k": 9, "top_p": 0.8, "repetition_penalty": 1.2},
        {"do_sample": True, "top_k": 0, "top_p": 0.5, "num_return_sequences": 2},
        {"do_sample": True, "top_k": 0, "min_p": 0.3},
        {"use_cache": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", TWO_KINDS)
def test_options_give_stocks_tokens_under_one_seed(cpu, name, options):
    models = pair(name, cpu)
    assert_same_text(models, prompts(cpu), **options)
    assert_fast_loop(models[0])


def ends_at_different_times(stock, inputs):
    free = stock.generate(**inputs, max_new_tokens=6, eos_token_id=None)[:, 9:]
    return [int(free[0, 1]), int(free[1, 4]), int(free[2, 2])]


@pytest.mark.parametrize("minimum", [{}, {"min_new_tokens": 4}, {"min_length": 12}], ids=str)
def test_rows_end_at_different_times_and_are_streamed(device, minimum):
    models, inputs = pair("LlamaForCausalLM", device), prompts(device)
    options = {"eos_token_id": ends_at_different_times(models[1], inputs), "max_new_tokens": 8, **minimum}
    streamers = Collector(), Collector()
    ours, stock = (model.generate(**inputs, **options, streamer=s) for model, s in zip(models, streamers, strict=True))
    assert torch.equal(ours, stock) and (minimum or ours.shape[1] < 17)
    assert vars(streamers[0]) == vars(streamers[1])
    assert_fast_loop(models[0])


class NoSevens(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(scores.shape[1], device=scores.device) % 7 < 5, -torch.inf)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 3}, "does not know beam search"),
        ({"logits_processor": [NoSevens()]}, "NoSevens"),
        ({"no_repeat_ngram_size": 1}, "NoRepeatNGram"),
        ({"prompt_lookup_num_tokens": 2, "rows": 1}, "assisted decoding"),
        ({"stopping_criteria": [lambda ids, scores: ids[:, -1] < 20]}, "function"),
    ],
)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Gemma3ForCausalLM"])
def test_other_options_run_the_stock_loop_over_fused_calls(cpu, name, options, reason):
    models = pair(name, cpu)
    options = dict(options)
    rows = options.pop("rows", None)
    assert_same_text(models, {name: x[:rows] for name, x in prompts(cpu).items()}, **options)
    assert any(reason in line for line in stock_loops(models[0]))
    assert_fused(models[0])


def test_beams_change_places_in_one_piece_of_memory(cpu, monkeypatch):
    loads, load = [], KVCache.load
    monkeypatch.setattr(KVCache, "load", lambda *args: (loads.append(None), load(*args)))
    options = prompts(cpu) | {
        "num_beams": 4,
        "max_new_tokens": 12,
        "return_dict_in_generate": True,
        "output_scores": True,
    }
    ours, stock = (model.generate(**options) for model in pair("Gemma3ForCausalLM", cpu))
    results = ({**output, CACHE: contents(output[CACHE])} for output in (ours, stock))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert len(loads) <= 1 and vars(ours[CACHE]).keys() == vars(stock[CACHE]).keys()


def test_an_assistant_and_its_model_are_fused(cpu):
    models, assistants = pair("Gemma3ForCausalLM", cpu), pair("LlamaForCausalLM", cpu)
    ids = prompts(cpu)["input_ids"][:1]
    ours, stock = (models[i].generate(ids, assistant_model=assistants[i], max_new_tokens=8) for i in (0, 1))
    assert torch.equal(ours, stock)
    assert_fused(models[0])
    assert_fused(assistants[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"is_causal": False}, "is_causal"), ({"cache_implementation": "static", "num_beams": 2}, "a static cache")],
)
def test_some_options_run_stock_code_throughout(cpu, options, reason):
    models = pair("GPT2LMHeadModel", cpu)
    assert_same_text(models, prompts(cpu), **options)
    assert stock_loops(models[0]) and any(reason in line for line in fasttx.explain(models[0]).fallbacks)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"use_cache": False}, {"logits_to_keep": 0}], ids=str)
@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("padding", ["right", "holes"])
def test_other_padding_runs_the_stock_loop_which_reads_the_last_position(cpu, padding, skip_padding, options):
    models = trio(tiny("LlamaForCausalLM"), skip_padding=skip_padding)[:2]
    assert_same_text(models, batch(cpu, padding), max_new_tokens=3, **options)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_sampling_from_logits_that_are_not_finite_raises(cpu, fault):
    for model in pair("LlamaForCausalLM", cpu):
        model.lm_head.weight.data[7] = fault
        with pytest.raises(RuntimeError, match="probability tensor contains"):
            model.generate(**prompts(cpu), max_new_tokens=3, do_sample=True)


def test_greedy_search_takes_nan_for_the_highest_as_stock_does(device):
    models = pair("LlamaForCausalLM", device, num_hidden_layers=1)
    for model in models:
        model.lm_head.weight.data[[40, 7]] = torch.nan
    assert (assert_same_text(models, prompts(device), max_new_tokens=2)[:, -2:] == 7).all()


def test_the_end_of_the_context(cpu):
    models, ids = pair("GPT2LMHeadModel", cpu), torch.randint(5, 100, (1, 81))
    with pytest.raises(IndexError, match="the prompt has 81 tokens, but the model has 80 positions"):
        models[0].generate(ids, max_new_tokens=1)
    with pytest.raises(IndexError, match="Pass max_new_tokens=6 or fewer"):
        models[0].generate(ids[:, :75], max_new_tokens=7, eos_token_id=None)
    text = assert_same_text(models, {"input_ids": ids[:, :75]}, max_new_tokens=6)
    assert_same_text(models, {"input_ids": ids[:, :75]}, max_new_tokens=10**6, eos_token_id=int(text[0, 77]))


def test_the_cache_grows(cpu, monkeypatch):
    monkeypatch.setattr(generation, "FIRST_ROOM", 2)
    assert_same_text(pair("LlamaForCausalLM", cpu), prompts(cpu), max_new_tokens=40, repetition_penalty=1.3)


def test_a_generation_that_outgrows_its_cache_records_nothing_the_second_time(graphs, monkeypatch, layer_calls):
    monkeypatch.setattr(generation, "FIRST_ROOM", 2)
    monkeypatch.setattr(session, "SESSION_STEP", 4)
    models, inputs = pair("LlamaForCausalLM", graphs, num_hidden_layers=1), batch(graphs, "left", (2,))
    assert_same_text(models, inputs, max_new_tokens=4)
    layer_calls.clear()
    assert_same_text(models, inputs, max_new_tokens=4)
    assert layer_calls == []


def test_two_threads_at_once(fast_device, switch_on):
    if fast_device == "cuda":
        switch_on("graphs", "cuda")
    models, inputs = pair("GPT2LMHeadModel", fast_device), [prompts(fast_device) for _ in range(6)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        ours, stock = (
            list(pool.map(lambda x, m=m: m.generate(**x, max_new_tokens=20).tolist(), inputs)) for m in models
        )
    assert ours == stock


def edit_weights(models):
    for model in models:
        for name, p in model.named_parameters():
            if "c_fc" in name or "up_proj" in name:
                p.data.neg_()


@pytest.mark.parametrize("step", ["block", "cuda"])
@pytest.mark.parametrize("name", TWO_KINDS)
def test_graphs_of_several_tokens(request, graphs, monkeypatch, name, step):
    monkeypatch.setattr(generation, "TOKENS_PER_GRAPH", 2)
    launched = request.getfixturevalue("cuda_kernels")[1] if step == "cuda" else ["project"]
    models, inputs = pair(name, graphs, num_hidden_layers=1), prompts(graphs)
    first = assert_same_text(models, inputs, max_new_tokens=6)
    edit_weights(models)
    assert not torch.equal(first, assert_same_text(models, inputs, max_new_tokens=6))
    inputs = prompts(graphs)
    assert_same_text(models, inputs, eos_token_id=ends_at_different_times(models[1], inputs))
    (sessions,) = models[0]._fasttx.reading.description().sessions.values()
    assert [len(kept.graphs) for kept in sessions.values()] == [3, 2] and "project" in launched
    assert_fast_loop(models[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("step", ["block", "cuda"])
@pytest.mark.parametrize("name", TWO_KINDS)
@torch.no_grad()
def test_each_steps_logits_under_forced_tokens(request, kernels, monkeypatch, name, step, dtype):
    """A few residual channels are near 3000, as in the real GPT-2."""
    launched = request.getfixturevalue("cuda_kernels")[1] if step == "cuda" else ["project"]
    model = tiny(name, kernels, tie_word_embeddings=False)
    model.get_input_embeddings().weight[:, [5, 40]] += 3000 if "GPT2" in name else 3
    models, inputs = trio(model.to(dtype)), prompts(kernels)
    forced, seen = torch.randint(5, 100, (3, 5), device=kernels), []

    def force(backend, logits, *rest, next_token=Backend.next_token):
        seen.append(logits.clone())
        next_token(backend, torch.nn.functional.one_hot(forced[:, len(seen) - 1], 101).float(), *rest)

    monkeypatch.setattr(Backend, "next_token", force)
    models[0].generate(**inputs, max_new_tokens=5, eos_token_id=None)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    whole = {
        "input_ids": torch.cat([inputs["input_ids"], forced[:, :4]], 1),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(0),
    }
    _, stock, exact = run_all((models[1], *models[1:]), whole)
    assert_within_bound(torch.stack([x.double() for x in seen], 1), stock.logits[:, 8:], exact.logits[:, 8:])
    assert "project" in launched


def test_sampled_tokens_follow_the_exact_distribution(fast_device):
    draws, logits = 40000, torch.randn(12, device=fast_device)
    counts = [torch.zeros(draws, dtype=torch.int32, device=fast_device) for _ in range(3)]
    tokens = torch.zeros(draws, 1, dtype=torch.int64, device=fast_device)
    progress = Progress(tokens, counts[0], tokens[:, 0].clone(), *counts[1:], tokens[0].clone())
    ops.next_token(logits.expand(draws, -1), Sampling(temperature=1.5, top_k=9, top_p=0.9, sample=True), progress, None)

    best, order = (logits.double() / 1.5).topk(9)
    p = best.softmax(0)
    p = p[p.cumsum(0) - p < 0.9]
    found, expected = tokens.flatten().bincount(minlength=12)[order[: len(p)]], p / p.sum() * draws
    assert found.sum() == draws and len(p) < 9
    assert ((found - expected).square() / expected).sum() < 26  # chi-squared: 99.9% at 8 degrees of freedom
