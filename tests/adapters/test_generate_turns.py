"""What a chat asks of the fast loop: stop strings, a time limit, scores, and a cache that the user keeps."""

import itertools
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from cache_cases import CACHE, DECODERS, Collector, assert_fast_loop, contents, stock_loops
from tiny_models import assert_fused, batch, tiny, trio

import fasttx
from fasttx.runtime import generation

DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


@pytest.fixture(autouse=True)
def trust_streamers(monkeypatch):
    """The streamers of this file change nothing, and stand in for transformers' own, which need a tokenizer."""
    monkeypatch.setattr("fasttx.adapters.generation_request.runs_user_code", lambda streamer: False)


def generate(model, inputs, **options):
    """All that a call gives and streams."""
    torch.manual_seed(3)
    streamer = Collector()
    output = model.generate(**inputs, **{"max_new_tokens": 7, "eos_token_id": None, **options}, streamer=streamer)
    output = {"sequences": output} if torch.is_tensor(output) else dict(output)
    cache = output.pop(CACHE, options.get(CACHE))
    return output | {"streamed": vars(streamer), "cache": None if cache is None else contents(cache)}


def assert_like_stock(models, call):
    ours, stock = map(call, models[:2])
    torch.testing.assert_close(ours, stock, atol=1e-4, rtol=1e-4)
    assert_fast_loop(models[0])
    return ours


def two_turns(first, second, only_new=False, **options):
    def call(model):
        cache = {CACHE: transformers.DynamicCache(config=model.config)}
        answer = generate(model, first, **cache, **options)
        ids = torch.cat([answer["sequences"], second["input_ids"]], 1)
        mask = F.pad(first["attention_mask"], (0, answer["sequences"].shape[1] - first["input_ids"].shape[1]), value=1)
        inputs = {
            "input_ids": ids[:, cache[CACHE].get_seq_length() if only_new else 0 :],
            "attention_mask": torch.cat([mask, second["attention_mask"]], 1),
        }
        return answer, generate(model, inputs, **cache, **options)

    return call


@pytest.mark.parametrize("name", DECODERS)
def test_every_family_with_and_without_a_kept_cache(cpu, name, poisoned_memory):
    models, first = trio(tiny(name)), batch(cpu, "left", (9, 3, 6))
    assert_like_stock(models, lambda model: generate(model, first))
    assert_like_stock(models, two_turns(first, batch(cpu, "none", (3, 3, 3)), **DETAILS))


@pytest.mark.parametrize("only_new", [False, True])
@pytest.mark.parametrize("lengths", [(4,), (4, 2, 3)])
def test_a_second_turn_with_padding_of_its_own(cpu, lengths, only_new):
    turns = two_turns(batch(cpu, "left", lengths[::-1]), batch(cpu, "left", lengths), only_new, repetition_penalty=1.5)
    assert_like_stock(trio(tiny("LlamaForCausalLM")), turns)


def test_a_window_counts_the_padding_between_turns(cpu):
    models = trio(tiny("MistralForCausalLM"))
    turns = two_turns(batch(cpu, "left", (4, 2)), batch(cpu, "left", (4, 2)))
    torch.testing.assert_close(turns(models[0]), turns(models[1]), atol=1e-4, rtol=1e-4)
    assert "padding between its turns" in stock_loops(models[0])[0]
    assert_fused(models[0])
    assert_like_stock(trio(tiny("MistralForCausalLM", sliding_window=40)), turns)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_loop_stands_in_for_a_cache_that_nobody_sees(cpu, kind):
    inputs = batch(cpu, "left", (9, 3))
    assert_like_stock(trio(tiny("Gemma3ForCausalLM")), lambda model: generate(model, inputs, cache_implementation=kind))


def test_a_generation_that_is_cut_short_leaves_what_it_has_streamed_in_the_cache(cpu):
    class Impatient(Collector):
        def put(self, value):
            super().put(value)
            if len(self.pieces) == 5:
                raise KeyboardInterrupt

    def call(model):
        cache = transformers.DynamicCache(config=model.config)
        with pytest.raises(KeyboardInterrupt):
            model.generate(**inputs, **{CACHE: cache}, max_new_tokens=9, eos_token_id=None, streamer=Impatient())
        assert cache.get_seq_length() == 8 + 3
        return contents(cache)

    inputs = batch(cpu, "left", (8,))
    assert_like_stock(trio(tiny("LlamaForCausalLM")), call)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.3},
        {"output_scores": False, "max_new_tokens": 1},
        {"output_logits": False, "use_cache": False},
        {"eos_token_id": list(range(30)), "min_new_tokens": 2},
    ],
    ids=str,
)
def test_scores_logits_and_the_returned_cache(cpu, options):
    inputs = batch(cpu, "left", (9, 3, 6))
    assert_like_stock(trio(tiny("Gemma2ForCausalLM")), lambda model: generate(model, inputs, **DETAILS | options))


def test_the_cache_is_returned_in_stocks_dtypes_under_autocast(cpu):
    inputs, dtypes = batch(cpu, "left", (4, 2)), []
    for model in (models := trio(tiny("SmolLM3ForCausalLM")))[:2]:
        with torch.autocast("cpu", torch.bfloat16):
            cache = generate(model, inputs, max_new_tokens=3, **DETAILS)["cache"]
        dtypes.append({name: [x.dtype for x in entry] for name, entry in cache.items()})
    assert dtypes[0] == dtypes[1]
    assert_fast_loop(models[0])


def stop_strings(folders, device, rows, **overrides):
    """Models and prompts, with strings of two tokens that end the rows at different times."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["gpt2"])
    models = trio(tiny("LlamaForCausalLM", device, vocab_size=len(tokenizer), **overrides))
    for model in models:
        model.lm_head.weight.data[[not tokenizer.decode(i).strip().isalpha() for i in range(len(tokenizer))]] = 0
    inputs = batch(device, "left", (5, 3)[:rows])
    free = generate(models[1], inputs)["sequences"][:, 5:]
    strings = [tokenizer.decode(row[2 * i : 2 * i + 2]) for i, row in enumerate(free.tolist())]
    return models, inputs, {"stop_strings": strings, "tokenizer": tokenizer}


@pytest.mark.parametrize("end_token", [None, 2])
def test_stop_strings_pad_the_rows_that_ended_only_if_there_is_an_end_token(cpu, folders, end_token):
    models, inputs, options = stop_strings(folders, cpu, rows=2)
    ours = assert_like_stock(models, lambda m: generate(m, inputs, eos_token_id=end_token, **options, **DETAILS))
    assert ours["sequences"].shape[1] < 12 and (ours["sequences"][0, -1] == 1) == (end_token is not None)
    assert_like_stock(models, lambda model: generate(model, inputs, tokenizer=options["tokenizer"]))


@pytest.mark.parametrize("rows", [1, 2])
def test_graphs_run_ahead_of_a_stop_string_and_leave_no_trace(graphs, folders, monkeypatch, rows):
    monkeypatch.setattr(generation, "TOKENS_PER_GRAPH", 2)
    models, inputs, options = stop_strings(folders, graphs, rows, num_hidden_layers=1)
    assert_like_stock(models, lambda model: generate(model, inputs, eos_token_id=2, **options, **DETAILS))


def test_max_time(cpu, monkeypatch):
    def call(model):
        clock = types.SimpleNamespace(time=itertools.count().__next__)  # a second passes at each look
        monkeypatch.setattr(transformers.generation.stopping_criteria, "time", clock)
        return generate(model, inputs, max_time=3.5)

    inputs = batch(cpu, "left", (5, 3))
    assert assert_like_stock(trio(tiny("GPT2LMHeadModel")), call)["sequences"].shape[1] == 9


def test_longrope_gets_the_fast_loop_on_either_side_of_its_switch(cpu):
    rope = {"rope_type": "longrope", "rope_theta": 10000.0, "short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    models = trio(tiny("Phi3ForCausalLM", rope_parameters=rope, original_max_position_embeddings=12))
    for length, options in itertools.product((6, 13, 4), ({}, DETAILS)):
        inputs = batch(cpu, "left", (length, 3))
        assert_like_stock(models, lambda model: generate(model, inputs, **options))  # noqa: B023
    inputs = batch(cpu, "none", (7, 7))
    torch.testing.assert_close(*(generate(model, inputs) for model in models[:2]))
    assert "may pass 12 tokens" in stock_loops(models[0])[0]


def test_dynamic_scaling_gets_the_fast_loop_below_its_limit(cpu):
    rope = {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 8.0}
    models = trio(tiny("LlamaForCausalLM", rope_parameters=rope, max_position_embeddings=12))
    short, long = batch(cpu, "left", (5, 3)), batch(cpu, "left", (11, 3))
    assert_like_stock(models, lambda model: generate(model, short, **DETAILS))
    for inputs in (long, short):
        torch.testing.assert_close(*(generate(model, inputs, **DETAILS) for model in models[:2]), atol=1e-4, rtol=1e-4)
    assert "may pass 12 tokens" in stock_loops(models[0])[0]


@pytest.mark.checkpoint
def test_a_chat_of_three_turns(fast_device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(fast_device)

    def chat(model):
        cache, messages, turns = transformers.DynamicCache(config=model.config), [], []
        for question in ("What is the capital of France?", "And of Italy?", "Which is larger?"):
            messages.append({"role": "user", "content": question})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
            options = {"max_new_tokens": 10, "stop_strings": [".", ","], "tokenizer": tokenizer, CACHE: cache}
            text = model.generate(**inputs.to(fast_device), streamer=streamer, **options)
            messages.append({"role": "assistant", "content": "".join(streamer)})
            turns.append((text.tolist(), messages[-1]["content"], cache.get_seq_length()))
        return turns

    expected = chat(stock)
    assert chat(fasttx.accelerate(stock)) == expected and expected[0][1].endswith("Paris.")
    assert_fast_loop(stock)
