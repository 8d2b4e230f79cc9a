"""`generate` stays fused behind the wrappers that accelerate and TRL leave on `forward`, and applies their autocast."""

import copy
import functools
import importlib.util
import sys
import types

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import operations
from tiny_models import assert_fused, batch, tiny

import fasttx
from fasttx.adapters.generate import STOCK_LOOP

# The structure of TRL's `add_fused_lm_head`, without the branch that its trainers use.
TRL_SOURCE = """
import functools, types

def add_fused_lm_head(model):
    original_forward = model.forward

    @functools.wraps(type(model).forward)
    def _fused_forward(self, *args, fused_lm_head=False, **kwargs):
        return original_forward(*args, **kwargs)

    model.forward = types.MethodType(_fused_forward, model)
"""
OPTIONS = {"max_new_tokens": 4, "eos_token_id": None}


@pytest.fixture
def prepare():
    """Return a function that prepares a model for bf16 training on its device."""

    def prepare_model(model):
        return Accelerator(mixed_precision="bf16", cpu=model.device.type == "cpu").prepare(model)

    AcceleratorState._reset_state(True)
    yield prepare_model
    AcceleratorState._reset_state(True)


@pytest.fixture
def add_fused_lm_head(tmp_path, monkeypatch):
    (path := tmp_path / "utils.py").write_text(TRL_SOURCE)
    spec = importlib.util.spec_from_file_location("trl.trainer.utils", path)
    monkeypatch.setitem(sys.modules, spec.name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module.add_fused_lm_head


def generate_logits(model, inputs, **options):
    output = model.generate(**inputs, **OPTIONS, **options, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def uses_fused_loop(model):
    return STOCK_LOOP not in str(fasttx.explain(model))


@pytest.mark.parametrize("wrappers", [["accelerate"], ["trl", "accelerate"], ["trl", "accelerate"] * 2], ids="+".join)
def test_generate_applies_the_autocast_of_forward(device, prepare, add_fused_lm_head, wrappers):
    model, inputs = fasttx.accelerate(tiny("LlamaForCausalLM", device)), batch(device, "left", (6, 4))
    with torch.autocast(device, torch.bfloat16):
        expected_logits, expected_tokens = generate_logits(model, inputs), model.generate(**inputs, **OPTIONS)
    for name in wrappers:
        {"accelerate": prepare, "trl": add_fused_lm_head}[name](model)
    torch.testing.assert_close(generate_logits(model, inputs), expected_logits, atol=0, rtol=0)
    assert torch.equal(model.generate(**inputs, **OPTIONS), expected_tokens)
    assert uses_fused_loop(model) and not torch.is_autocast_enabled(device)
    assert_fused(model)


def test_generate_after_trainer_matches_stock(cpu, prepare, tmp_path):
    stock, inputs = tiny("LlamaForCausalLM"), batch(cpu, "left", (6, 4))
    model = fasttx.accelerate(copy.deepcopy(stock))
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0, bf16=True, use_cpu=True, save_strategy="no", disable_tqdm=True
    )
    dataset = [{"input_ids": ids, "labels": ids} for ids in inputs["input_ids"]]
    transformers.Trainer(model, arguments, train_dataset=dataset).train()
    actual, expected = (generate_logits(m.eval(), inputs, use_cache=True) for m in (model, prepare(stock)))
    assert actual.dtype == expected.dtype and torch.equal(actual, actual.bfloat16().float())
    torch.testing.assert_close(actual[0], expected[0], atol=0.05, rtol=0.02)  # later steps may follow other tokens
    assert uses_fused_loop(model)
    assert_fused(model)


def test_streamer_runs_outside_autocast(cpu, prepare):
    model, states = prepare(fasttx.accelerate(tiny("LlamaForCausalLM"))), []

    def record_state(*_):
        states.append(torch.is_autocast_enabled("cpu"))

    streamer = types.SimpleNamespace(put=record_state, end=record_state)
    model.generate(**batch(cpu, "left", (6,)), **OPTIONS, streamer=streamer)
    assert states == [False] * 6 and uses_fused_loop(model)


@pytest.mark.parametrize("change", ["inner wrapper", "outer wrapper", "patched conversion"])
def test_unknown_code_among_the_wrappers_runs(cpu, prepare, monkeypatch, change):
    model, calls = fasttx.accelerate(tiny("LlamaForCausalLM")), []

    def count_calls(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            calls.append(function)
            return function(*args, **kwargs)

        return wrapper

    if change == "inner wrapper":
        model.forward = count_calls(model.forward)
    prepare(model)
    if change == "outer wrapper":
        model.forward = count_calls(model.forward)
    if change == "patched conversion":
        monkeypatch.setattr(operations, "convert_to_fp32", count_calls(operations.convert_to_fp32))
    model.generate(**batch(cpu, "left", (6,)), **OPTIONS)
    assert len(calls) == OPTIONS["max_new_tokens"]
