"""Calls that continue one of transformers' key-value caches."""

import copy

import peft
import pytest
import torch
import transformers
from cache_cases import CACHE, DECODERS, contents, stock_loops
from tiny_models import (
    assert_fused,
    assert_same_gradients,
    assert_same_outputs,
    batch,
    computed_tokens,
    run_all,
    tiny,
    trio,
)

import fasttx
from fasttx.runtime import cache as kv_cache
from fasttx_kernels.cpu import why_unavailable

WINDOWED = "Gemma3ForCausalLM"  # a full layer, and then one with a window of 6


def in_pieces(sizes=(4, 1, 3, 1, 1, 5), make_cache=lambda model: None, between=lambda cache: None, **options):
    """A step for `run_all`, which gives the outputs and the cache after each piece of the input."""

    def step(model, inputs):
        cache, results, end = make_cache(model), [], 0
        for size in sizes:
            start, end = end, end + size
            piece = {name: x[:, 0 if name == "attention_mask" else start : end] for name, x in inputs.items()}
            output = model(**piece, **{CACHE: cache}, use_cache=True, **options)
            assert cache is None or output[CACHE] is cache
            results.append({**output, CACHE: contents(cache := output[CACHE])})
            between(cache)
        return results

    return step


def text(device, padding="left", length=15):
    inputs = batch(device, padding or "none", (length, length - 6, length - 2))
    return inputs if padding else {"input_ids": inputs["input_ids"][:1]}


def assert_like_stock(models, inputs, step):
    assert_same_outputs(run_all(models, inputs, step))
    assert_fused(models[0])


@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_every_family(cpu, name, poisoned_memory):
    models = trio(tiny(name))
    assert_like_stock(models, text(cpu, None), in_pieces())
    assert_like_stock(models, text(cpu, "left"), in_pieces())


@pytest.mark.parametrize("padding", ["right", "holes"])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_padding_among_the_new_tokens(cpu, padding, implementation):
    models = trio(tiny(WINDOWED, attn_implementation=implementation, sliding_window=3))
    assert_like_stock(models, text(cpu, padding), in_pieces())


@torch.no_grad()
def test_each_back_end(device):
    assert_like_stock(trio(tiny(WINDOWED, device)), text(device, length=11), in_pieces((7, 1, 3)))


@pytest.mark.parametrize(
    "options",
    [{"logits_to_keep": 1}, {"logits_to_keep": 2}, {"output_hidden_states": True}, {"output_attentions": True}],
    ids=str,
)
@torch.no_grad()
def test_other_outputs(cpu, options):
    implementation = "eager" if "output_attentions" in options else "sdpa"
    assert_like_stock(trio(tiny(WINDOWED, attn_implementation=implementation)), text(cpu), in_pieces(**options))


@torch.no_grad()
def test_vectors_types_and_positions(cpu):
    inputs = {
        "inputs_embeds": torch.randn(2, 15, 64),
        "token_type_ids": torch.randint(9, (2, 15)),
        "position_ids": torch.randint(80, (1, 15)),
    }
    assert_like_stock(trio(tiny("GPT2Model")), inputs, in_pieces())


def recording_past(model):
    cache = transformers.DynamicCache(config=model.config)
    cache.activate_past_recording()
    return cache


@pytest.mark.parametrize(
    "options",
    [
        {"make_cache": lambda model: transformers.DynamicCache()},
        {"make_cache": lambda model: transformers.StaticCache(model.config, max_cache_len=20)},
        {"make_cache": recording_past, "between": lambda cache: cache.crop(0)},
        {"between": lambda cache: cache.reorder_cache(torch.tensor([2, 0, 0]))},
        {"between": lambda cache: cache.layers[0].values.mul_(2)},
    ],
    ids=["no windows", "static", "recording its past", "reordered", "edited"],
)
@torch.no_grad()
def test_kinds_of_cache(cpu, options):
    assert_like_stock(trio(tiny(WINDOWED)), text(cpu, "none"), in_pieces(**options))


@torch.no_grad()
def test_a_static_cache_that_is_shorter_than_the_window(cpu):
    step = in_pieces(make_cache=lambda model: transformers.StaticCache(model.config, max_cache_len=15))
    assert_like_stock(trio(tiny(WINDOWED, sliding_window=40)), text(cpu), step)


@torch.no_grad()
def test_a_head_that_does_not_read_logits_to_keep_gives_all_its_logits(cpu):
    assert_same_outputs(run_all(trio(tiny("BertForMaskedLM")), batch(cpu) | {"logits_to_keep": 1}))


@torch.no_grad()
def test_a_cropped_or_forked_cache_overwrites_nothing(cpu):
    def step(model, inputs):
        ids, cache = inputs["input_ids"], recording_past(model)
        for piece in ids[:, :7], ids[:, 7:10]:
            model(piece, **{CACHE: cache})
            cache.crop(0)
        fork = copy.copy(cache)
        fork.layers = [copy.copy(layer) for layer in cache.layers]
        logits = [model(ids[:, 10:13], **{CACHE: cache}).logits, model(ids[:, 13:], **{CACHE: fork}).logits]
        held = [layer.keys for layer in cache.layers]
        cache.crop(-2)
        logits.append(model(ids[:, :2], **{CACHE: cache}).logits)
        return logits, held, contents(cache), contents(fork)

    assert_like_stock(trio(tiny(WINDOWED)), text(cpu, None), step)


@pytest.mark.skipif(why_unavailable() is not None, reason="needs the CPU kernels")
@pytest.mark.parametrize("padding", [None, "left"])
@torch.inference_mode()
def test_a_step_runs_no_layer_from_python_unless_the_cache_is_large(cpu, padding, layer_calls, monkeypatch):
    models, inputs = trio(tiny(WINDOWED)), text(cpu, padding)
    in_pieces((8, 1, 2))(models[0], inputs)
    layer_calls.clear()
    in_pieces((8, 1, 3, 1))(models[0], inputs)
    assert layer_calls == []
    monkeypatch.setattr("fasttx.runtime.plan.MAX_SCRATCH_BYTES", 1000)
    assert_like_stock(models, inputs, in_pieces((8, 1, 3)))
    assert len(layer_calls) == 4


def after_steps(model, ids):
    cache = transformers.DynamicCache(config=model.config)
    for piece in ids.split([8, 1, 1], 1):
        model(piece, **{CACHE: cache})
    return cache


def after_beams(model, ids):
    return model.generate(ids, num_beams=2, min_new_tokens=4, max_new_tokens=4, return_dict_in_generate=True)[CACHE]


@pytest.mark.parametrize("fill", [after_steps, after_beams])
@torch.no_grad()
def test_a_caches_tensors_have_memory_of_their_own_as_stocks_do(cpu, fill):
    """So a saved cache holds nothing else, and an edit of one tensor reaches no other."""
    model, ids = fasttx.accelerate(tiny("LlamaForCausalLM")), text(cpu, None, 10)["input_ids"]
    cache = fill(model, ids)
    earlier = [x for layer in cache.layers for x in (layer.keys, layer.values)]
    assert all(x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes for x in earlier)
    model(ids[:, :1].expand(len(earlier[0]), 1), **{CACHE: cache})
    expected = contents(cache)
    for x in earlier:
        x.zero_()
    torch.testing.assert_close(contents(cache), expected, rtol=0, atol=0)


@torch.no_grad()
def test_the_recordings_of_many_batch_sizes_are_bounded(cpu, monkeypatch):
    monkeypatch.setattr("fasttx.runtime.programs.MAX_PROGRAMS", 3)
    model = fasttx.accelerate(tiny("GPT2Model", num_hidden_layers=1))
    for size in range(1, 6):
        after_steps(model, torch.randint(5, 100, (size, 10)))
    assert len(model._fasttx.reading.description().stack.programs) <= 3


@torch.no_grad()
def test_the_cache_outgrows_its_memory(cpu, monkeypatch, poisoned_memory):
    monkeypatch.setattr(kv_cache, "MIN_CAPACITY", 2)
    assert_like_stock(trio(tiny(WINDOWED)), text(cpu, length=18), in_pieces((3, 1, 1, 3, 1, 7, 1, 1)))


@pytest.mark.parametrize("padding", [None, pytest.param("left", marks=pytest.mark.slow)])
@torch.no_grad()
def test_graphs(graphs, padding, layer_calls):
    models = trio(tiny("MistralForCausalLM", graphs, num_hidden_layers=1))
    assert_like_stock(
        models, {name: x[:2] for name, x in text(graphs, padding, 13).items()}, in_pieces((7, 1, 2, 1, 2))
    )
    assert len(models[0].model._fasttx.reading.graphs) == 3 and len(layer_calls) == 6


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", WINDOWED])
def test_gradients_pass_through_the_cache(cpu, name):
    def step(model, inputs):
        results = in_pieces((8, 1, 6))(model, inputs)
        results[-1]["logits"].square().mean().backward()
        return results

    models = trio(tiny(name))
    assert_like_stock(models, text(cpu), step)
    assert_same_gradients(models)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "SmolLM3ForCausalLM", WINDOWED])
@torch.no_grad()
def test_dtypes_under_autocast(cpu, name):
    with torch.autocast("cpu", torch.bfloat16):
        assert_like_stock(trio(tiny(name)), text(cpu), in_pieces((8, 1, 6)))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 8,
            "long_factor": [3.0] * 8,
            "original_max_position_embeddings": 8,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
@torch.no_grad()
def test_frequencies_that_change_on_the_way(cpu, rope):
    model = tiny("LlamaForCausalLM", rope_parameters={"rope_theta": 10000.0, **rope}, max_position_embeddings=9)
    assert_like_stock(trio(model), text(cpu), in_pieces())


@torch.no_grad()
def test_bfloat16_and_modules_that_are_called(cpu):
    assert_like_stock(trio(tiny(WINDOWED).bfloat16()), text(cpu), in_pieces((8, 1, 6)))
    lora = peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False)
    models = trio(peft.get_peft_model(tiny(WINDOWED), lora).eval())
    assert_same_outputs(run_all(models, text(cpu), in_pieces((8, 1, 6))))
    assert all("is called as it is" in line for line in fasttx.explain(models[0]).fallbacks)


@torch.no_grad()
def test_skipped_padding_shows_zeros_and_changes_no_other_position(cpu):
    def step(model, inputs):
        return torch.cat([result["logits"] for result in in_pieces()(model, inputs)], 1)

    models, inputs = trio(tiny(WINDOWED), skip_padding=True), text(cpu, "holes")
    outputs, attended = run_all(models, inputs, step), inputs["attention_mask"].bool()
    assert_same_outputs(outputs, rows=attended)
    assert not outputs[0][~attended].any()
    assert_fused(models[0])


class Halved(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(keys / 2, values, *args, **kwargs)


@pytest.mark.parametrize(
    ("make_cache", "reason"),
    [
        (lambda model: Halved(), "Halved was offloaded or of a kind"),
        (lambda model: transformers.DynamicCache(config=tiny("MistralModel").config), "other windows than the model"),
    ],
)
@torch.no_grad()
def test_other_caches_run_stock_code(cpu, make_cache, reason):
    models = trio(tiny("LlamaForCausalLM"))
    assert_same_outputs(run_all(models, text(cpu), in_pieces(make_cache=make_cache)))
    assert any(reason in line for line in fasttx.explain(models[0]).fallbacks)


@torch.no_grad()
def test_bad_calls_raise_and_leave_the_cache_alone(cpu):
    model, ids = fasttx.accelerate(tiny("GPT2LMHeadModel")), torch.randint(5, 100, (2, 79))
    cache = model(ids)[CACHE]
    with pytest.raises(IndexError, match="the cache and the input are too long"):
        model(ids[:, :2], **{CACHE: cache})
    with pytest.raises(IndexError, match="input_ids must lie between"):
        model(ids[:, :1] + 101, **{CACHE: cache})
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(ids[:1, :1], **{CACHE: cache})
    assert [layer.get_seq_length() for layer in cache.layers] == [79, 79]


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_fills_sliding_layers_and_continues_them_in_stock_code(cpu):
    models, inputs = trio(tiny("MistralForCausalLM", num_hidden_layers=1)), text(cpu, None, 10)
    models[0].compile(backend="eager", fullgraph=True)
    assert_same_outputs(run_all(models, inputs, in_pieces((9, 1), logits_to_keep=1)))
    (line,) = fasttx.explain(models[0]).fallbacks
    assert "continued a cache under torch.compile" in line


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "MistralForCausalLM", WINDOWED])
@torch.no_grad()
def test_cache_with_more_layers_than_the_model(cpu, name):
    model = tiny(name)
    del (model.transformer.h if "GPT2" in name else model.model.layers)[-1]
    models, inputs = trio(model), text(cpu)
    for options in ({}, {"num_beams": 2}):
        options = {"max_new_tokens": 5, "return_dict_in_generate": True, **options}
        actual, expected = (x.generate(**inputs, **options) for x in models[:2])
        assert torch.equal(actual.sequences, expected.sequences)
        torch.testing.assert_close(contents(actual[CACHE]), contents(expected[CACHE]), atol=1e-4, rtol=1e-4)
        assert options.get("num_beams") or not stock_loops(models[0])
    assert_like_stock(models, inputs, in_pieces())


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_window_of_one_with_skipped_padding(device, implementation):
    """Stock's cache then keeps every key, and its mask no longer hides the padded ones."""
    model = tiny(WINDOWED, device, sliding_window=1, attn_implementation=implementation)
    models, inputs = trio(model, skip_padding=True), batch(device, "right", (6, 3))
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def continue_cache(model):
        return model(inputs["input_ids"][:, :1], attention_mask=mask, **{CACHE: model(**inputs)[CACHE]}).logits

    torch.testing.assert_close(*map(continue_cache, models[:2]), atol=1e-4, rtol=1e-4)
    assert computed_tokens(models[0]) == 12
