"""`import fasttx.hf` makes "fasttx" a name of an attention implementation."""

import copy
import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
import transformers
from tiny_models import assert_same_gradients, assert_same_outputs, batch, run_all

import fasttx
import fasttx.hf

SIZE = {
    "vocab_size": 101,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "initializer_range": 0.2,
    "pad_token_id": 1,
}
DECODER = SIZE | {"num_key_value_heads": 1, "head_dim": 16, "bos_token_id": None, "eos_token_id": None}
T5 = {"vocab_size": 101, "d_model": 32, "d_kv": 16, "d_ff": 48, "num_layers": 1, "num_heads": 2}
# Each with the stock implementation that it must equal.
MODELS = {
    "BertForMaskedLM": (SIZE, "sdpa"),
    "MistralForCausalLM": (DECODER | {"sliding_window": 6}, "sdpa"),
    "Olmo2ForCausalLM": (DECODER, "sdpa"),
    "Gemma2ForCausalLM": (
        DECODER | {"sliding_window": 6, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1},
        "eager",
    ),
    "VaultGemmaForCausalLM": (DECODER | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1}, "eager"),
    "T5ForConditionalGeneration": (T5 | {"decoder_start_token_id": 0}, "sdpa"),
}


def built(name, options, implementation):
    cls = getattr(transformers, name)
    return cls(cls.config_class(**options, attn_implementation=implementation)).eval()


def loaded(name, folder, device="cpu"):
    """The model loaded with fasttx's attention, as stock, and as stock in float64."""
    stock = built(name, *MODELS[name]).to(device)
    stock.save_pretrained(folder)
    ours = type(stock).from_pretrained(folder, attn_implementation="fasttx").to(device)
    return ours, stock, copy.deepcopy(stock).double()


def inputs_for(name, device="cpu"):
    inputs = batch(device, "left" if "Causal" in name else "right")
    return inputs | ({"decoder_input_ids": inputs["input_ids"][:, :6]} if name.startswith("T5") else {})


def assert_close_at_tokens(models, inputs):
    """Eager attention fills the padding otherwise."""
    ours, stock = (model(**inputs).logits for model in models[:2])
    tokens = inputs["attention_mask"].bool() if ours.shape[1] == 20 else ...
    torch.testing.assert_close(ours[tokens], stock[tokens], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_generation(fast_device, tmp_path, name):
    models, inputs = loaded(name, tmp_path, fast_device), inputs_for(name, fast_device)
    prompt = {key: x for key, x in inputs.items() if key != "decoder_input_ids"}
    outputs, rows = run_all(models, inputs), inputs["attention_mask"].bool()
    assert_same_outputs(outputs, rows if MODELS[name][1] == "eager" else None)
    for output in outputs:
        (output.logits if name.startswith("T5") else output.logits[rows]).square().mean().backward()
    if not name.startswith("Bert"):  # its key's bias has a gradient of rounding errors alone
        assert_same_gradients(models)
    explanation = fasttx.explain(models[0])
    assert (explanation.fused, explanation.fallbacks) == ([f"{name}: attention"], [])
    if models[1].can_generate():
        assert torch.equal(*(model.generate(**prompt, max_new_tokens=8) for model in models[:2]))


def test_the_kernels_run_with_a_softcap(kernels, launches, tmp_path):
    models = loaded("Gemma2ForCausalLM", tmp_path, kernels)
    with torch.no_grad():
        assert_close_at_tokens(models, inputs_for("Gemma2ForCausalLM", kernels))
    assert launches.count("forward.forward") == 2


@pytest.mark.parametrize("name", MODELS)
def test_accelerate_and_restore_keep_the_choice(cpu, tmp_path, name):
    (ours, stock, _), inputs = loaded(name, tmp_path), inputs_for(name)
    for change in (fasttx.accelerate, fasttx.accelerate, lambda m: pickle.loads(pickle.dumps(m)), fasttx.restore):
        ours = change(ours)
        assert_close_at_tokens((ours, stock), inputs)
        assert {m.config._attn_implementation for m in ours.modules() if hasattr(m, "config")} == {"fasttx"}
        assert fasttx.explain(ours).fused and not fasttx.explain(ours).fallbacks
    assert fasttx.verification.stock_copy(ours).config._attn_implementation == MODELS[name][1]
    ours.save_pretrained(tmp_path / "again")
    assert "fasttx" not in json.dumps(json.loads((tmp_path / "again/config.json").read_text()))


def test_the_choice_can_be_made_and_unmade_later(cpu):
    model = built("Olmo2ForCausalLM", DECODER, "sdpa")
    model.set_attn_implementation("fasttx")
    assert fasttx.explain(model).fused and fasttx.verify(model, **batch()).ok
    model.set_attn_implementation("sdpa")
    assert not fasttx.explain(model).fused
    assert fasttx.restore(fasttx.accelerate(model)).config._attn_implementation == "sdpa"


def test_accelerate_gives_no_softcap_to_a_model_that_runs_without(cpu):
    model = built("VaultGemmaForCausalLM", MODELS["VaultGemmaForCausalLM"][0], "eager")
    model.config._attn_implementation_internal = "sdpa"  # the default of older releases, which ignore the softcap
    with pytest.warns(UserWarning, match="it has a softcap"):
        fasttx.accelerate(model)
    assert model.config._attn_implementation == "sdpa"


MISREADERS = {
    "BloomForCausalLM": ({"vocab_size": 101, "hidden_size": 32}, "does not go through"),
    "GptOssForCausalLM": (DECODER | {"num_local_experts": 4}, "needs more than sdpa"),
    "DeepseekV32ForCausalLM": (SIZE | {"num_key_value_heads": 2, "kv_lora_rank": 16, "q_lora_rank": 16}, "by name"),
}


@pytest.mark.parametrize("name", [name for name in MISREADERS if hasattr(transformers, name)])
def test_a_model_that_would_misread_the_name_keeps_its_default(name):
    options, cause = MISREADERS[name]
    with pytest.warns(UserWarning, match=f"not fasttx's, because .*{cause}"):
        model = built(name, options, "fasttx")
    assert model.config._attn_implementation == built(name, options, None).config._attn_implementation


@pytest.mark.slow
@pytest.mark.newest_only
def test_the_import_is_all_that_it_takes(folders):
    script = f"""
import fasttx.hf, transformers
model = transformers.AutoModel.from_pretrained({folders["bert"]!r}, attn_implementation="fasttx")
assert fasttx.explain(model).fused == ["BertModel: attention"]"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)
