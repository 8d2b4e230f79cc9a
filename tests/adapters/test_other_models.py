"""Hugging Face models without a family get fused attention and norms."""

import copy
import pickle

import changes
import pytest
import torch
import transformers
from tiny_models import assert_same_outputs, batch, computed_tokens, run_all, tiny, trio
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import fasttx
from fasttx.adapters import generic
from fasttx.ops import break_even

SEQ2SEQ = {"vocab_size": 101, "d_model": 32, "decoder_start_token_id": 0, "pad_token_id": 1}
BART = {
    f"{side}_{key}": n
    for side in ("encoder", "decoder")
    for key, n in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
}
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.2,
}
MODELS = {
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(**SEQ2SEQ, d_kv=16, d_ff=48, num_layers=2, num_heads=2)
    ),
    "bart": lambda: transformers.BartForConditionalGeneration(transformers.BartConfig(**SEQ2SEQ, **BART, init_std=0.2)),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(**SHAPE, image_size=16, patch_size=4, num_labels=40)
    ),
    "gemma": lambda: transformers.GemmaForCausalLM(
        transformers.GemmaConfig(**SHAPE, vocab_size=101, num_key_value_heads=1, head_dim=16)
    ),
}


@pytest.fixture(autouse=True)
def fused_calls(monkeypatch):
    """The modules whose attention fasttx computed, one entry a call. No call is too small for the C++ kernels."""
    modules, attention = [], generic._attention

    def record_call(module, *args, **kwargs):
        modules.append(module)
        return attention(module, *args, **kwargs)

    monkeypatch.setattr(generic, "_attention", record_call)
    monkeypatch.setattr(break_even, "MIN_WORK", dict.fromkeys(break_even.MIN_WORK, 0))
    monkeypatch.setattr(break_even, "MIN_FLOAT32_QUERIES", 0)
    return modules


def has_attention_kernels(device):
    return fasttx.ops.dispatch.uses_kernels(torch.empty(1, device=device)) or not fasttx.ops.backends.why_unavailable()


def inputs_for(name, device):
    if name == "vit":
        return {"pixel_values": torch.randn(4, 3, 16, 16, device=device)}
    return batch(device, "left" if name == "gemma" else "right") | (
        {} if name == "gemma" else {"decoder_input_ids": batch(device)["input_ids"][:, :6]}
    )


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(device, launches, fused_calls, name):
    models = trio(MODELS[name]().to(device).eval())
    outputs = run_all(models, inputs_for(name, device))
    assert_same_outputs(outputs)
    for output in outputs[:2]:
        output.logits.square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in models[:2]))
    explanation = fasttx.explain(models[0])
    assert explanation.fallbacks == [] and "attention" in explanation.fused[0]
    assert ("Norm" in "".join(explanation.fused)) == (name != "gemma")  # Gemma's norm adds one to its weight
    assert ("forward.forward" in launches) == fasttx.ops.dispatch.uses_kernels(outputs[0].logits)
    assert bool(fused_calls) == has_attention_kernels(device) and set(fused_calls) <= set(models[0].modules())
    assert {m.config._attn_implementation for m in models[0].modules() if hasattr(m, "config")} == {"sdpa"}
    restored = fasttx.restore(models[0])
    assert [vars(m).keys() for m in restored.modules()] == [vars(m).keys() for m in models[1].modules()]


@pytest.mark.parametrize("name", ["t5", "bart", "gemma"])
def test_generation(cpu, name):
    inputs = {key: x for key, x in inputs_for(name, cpu).items() if key != "decoder_input_ids"}
    assert torch.equal(
        *(model.generate(**inputs, max_new_tokens=8, num_beams=2) for model in trio(MODELS[name]().eval())[:2])
    )


@torch.no_grad()
def test_output_attentions_under_sdpa_returns_no_weights(device):
    ours, stock, _ = trio(MODELS["bart"]().to(device).eval())
    inputs = inputs_for("bart", device) | {"output_attentions": True}
    actual, expected = ours(**inputs), stock(**inputs)
    for key in ("encoder_attentions", "decoder_attentions", "cross_attentions"):
        assert actual.get(key) == expected.get(key)


def run_generate_batch(model):
    results = model.generate_batch(
        [[5, 9, 17, 30], [44, 8], [7, 7, 21, 90, 13, 6]],
        generation_config=transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1, pad_token_id=1),
        continuous_batching_config=transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=16),
        progress_bar=False,
    )
    return [result.generated_tokens for _, result in sorted(results.items())]


@pytest.mark.parametrize("name", ["gemma", "LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel"])
def test_generate_batch_returns_stock_tokens(device, fused_calls, name):
    stock = (MODELS[name]() if name in MODELS else tiny(name)).to(device).eval()
    model, expected = fasttx.accelerate(copy.deepcopy(stock)), run_generate_batch(stock)
    assert run_generate_batch(model) == expected and list(map(len, expected)) == [3, 3, 3]
    fused_calls.clear()
    model(**batch(device))
    assert computed_tokens(model) > 0 or bool(fused_calls) == has_attention_kernels(device)


def test_a_model_that_shares_the_config_stays_stock(cpu, fused_calls):
    model = MODELS["gemma"]().eval()
    other = transformers.GemmaForCausalLM(model.config).eval()
    fasttx.accelerate(model)
    other(**batch())
    assert fused_calls == [] and not fasttx.explain(other).fused


def test_a_call_below_the_break_even_size_runs_stock_attention(cpu, fused_calls, monkeypatch):
    monkeypatch.setitem(break_even.MIN_WORK, "attention", 2**21)
    fasttx.accelerate(MODELS["gemma"]().eval())(**batch())
    assert fused_calls == []


def test_a_replaced_registry_entry_is_reported_and_unpickling_registers_it(cpu, fused_calls):
    model = fasttx.accelerate(MODELS["gemma"]().eval())
    transformers.AttentionInterface.register("sdpa", sdpa_attention_forward)  # as in a new process
    assert "call accelerate again" in fasttx.explain(model).fallbacks[0]
    model = pickle.loads(pickle.dumps(model))
    model(**batch())
    assert fasttx.explain(model).fallbacks == [] and bool(fused_calls) == has_attention_kernels(cpu)


def test_accelerate_undoes_the_rename_of_an_earlier_release():
    model = fasttx.accelerate(MODELS["gemma"]())
    model.config._attn_implementation = "fasttx"
    assert fasttx.accelerate(model).config._attn_implementation == "sdpa" and not fasttx.explain(model).fallbacks


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_torch_compile_traces_the_dispatcher(kernels, is_accelerated):
    ours, stock, _ = trio(MODELS["vit"]().to(kernels).eval())
    inputs, graphs = inputs_for("vit", kernels), []
    model = ours if is_accelerated else stock
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(compiled(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)
    assert ("fasttx.attention" in graphs[0].code) == is_accelerated


def test_eager_attention_is_left_alone():
    model = MODELS["vit"]()
    model.set_attn_implementation("eager")
    assert "stays on eager" in fasttx.explain(fasttx.accelerate(model)).fallbacks[0]


@pytest.mark.skipif(not hasattr(transformers, "DeepseekV32Config"), reason="this transformers does not have the model")
def test_code_that_tests_for_sdpa_in_another_file_sees_that_name(cpu):
    latent = {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16, "vocab_size": 101}
    ours, stock, _ = trio(transformers.DeepseekV32ForCausalLM(transformers.DeepseekV32Config(**SHAPE, **latent)).eval())
    inputs = batch()
    torch.testing.assert_close(ours(**inputs).logits, stock(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_queries_that_see_no_key_have_stocks_values_beside_a_bias(device):
    inputs = inputs_for("t5", device) | {"decoder_attention_mask": batch(device, "left", (6, 2, 4))["attention_mask"]}
    assert_same_outputs(run_all(trio(MODELS["t5"]().to(device).eval()), inputs))


@pytest.mark.parametrize("what", ["attention", "norm"])
def test_patches_after_accelerate_take_effect(cpu, monkeypatch, what):
    models, inputs = trio(MODELS["t5"]().eval()), inputs_for("t5", cpu)
    models[0](**inputs)
    if what == "norm":
        changes.patch_class(models[1], "encoder.final_layer_norm", monkeypatch)
    else:
        changes.patch_global(models[1], "lm_head", monkeypatch)
    assert_same_outputs(run_all(models, inputs))
    assert fasttx.explain(models[0]).fallbacks
