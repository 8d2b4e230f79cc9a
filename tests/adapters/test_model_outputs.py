"""What an untouched model hands out has stock's fields, values and gradients."""

import pytest
import torch
import transformers
from stock_twins import answers, close, labelled, twins
from tiny_models import CONFIGS, assert_fused, base_name, batch, computed_tokens, tiny

import fasttx


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "BertForTokenClassification", "LlamaForCausalLM"])
def test_every_tensor_that_is_handed_out_lies_on_the_gradients_path(device, name, skip_padding):
    ours, stock = twins(name, device, attn_implementation="eager")
    fasttx.accelerate(ours, skip_padding=skip_padding)
    inputs = labelled(name, device)

    def gradients(model, **options):
        output = model(**inputs, **options)
        cache = getattr(output, "past_key_values", None)
        tensors = [output.logits, *(output.hidden_states or ()), *(output.attentions or ())]
        tensors += [x for layer in (cache.layers if cache else ()) for x in (layer.keys, layer.values)]
        return torch.autograd.grad(output.loss, tensors)

    for options in ({}, {"output_hidden_states": True}, {"output_attentions": not skip_padding}):
        close(gradients(ours, **options), gradients(stock, **options))
    assert_fused(ours)


@pytest.mark.parametrize("options", [{}, {"output_attentions": True}, {"output_hidden_states": None}], ids=str)
@pytest.mark.parametrize("name", ["BertModel", "BertLMHeadModel", "GPT2Model", "GPT2LMHeadModel", "LlamaForCausalLM"])
@torch.no_grad()
def test_outputs_have_stocks_fields_in_stocks_order(cpu, name, options):
    ours, stock = twins(name, is_decoder=True, attn_implementation="eager", output_hidden_states=True)
    fasttx.accelerate(ours)
    inputs = batch() | options
    assert list(ours(**inputs)) == list(stock(**inputs))
    assert [type(x) for x in ours(**inputs, return_dict=False)] == [type(x) for x in stock(**inputs, return_dict=False)]
    assert_fused(ours)


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("padding", ["right", "left", "holes"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "ModernBertForMaskedLM", "BertForSequenceClassification"])
def test_eager_attention_has_its_own_values_for_queries_that_see_no_key(cpu, name, padding, skip_padding):
    ours, stock = twins(name, attn_implementation="eager", local_attention=2)
    inputs = labelled(name, padding=padding)
    if "Bert" in name and padding == "holes":
        inputs["attention_mask"][1] = 0
    results = [answers(model, inputs) for model in (fasttx.accelerate(ours, skip_padding=skip_padding), stock)]
    close(*((loss, None if skip_padding else logits, grads) for loss, logits, grads in results))
    if padding == "right" and name != "ModernBertForMaskedLM":
        assert_fused(ours)


@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_a_double_backward(device, name):
    ours, stock = twins(name, device, num_hidden_layers=1, attn_implementation="eager")
    inputs, results = labelled(name, device), []
    for model in (fasttx.accelerate(ours), stock):
        grads = torch.autograd.grad(model(**inputs).loss, list(model.parameters()), create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in grads), list(model.parameters())))
    close(*results, atol=1e-3)
    assert_fused(ours)


@pytest.mark.parametrize("name", ["BertModel", "GPT2Model"])
@torch.no_grad()
def test_an_output_is_the_object_that_its_class_would_make(cpu, name):
    output = fasttx.accelerate(tiny(name))(**batch())
    made = type(output)(**output)
    assert list(output.items()) == list(made.items()) and list(vars(output).items()) == list(vars(made).items())


@pytest.mark.parametrize("prefix", [prefix for prefix in CONFIGS if prefix not in ("MPNet", "DebertaV2", "Gemma2")])
@torch.no_grad()
def test_sdpa_returns_no_attention_weights(cpu, prefix):
    model, stock = twins(base_name(prefix), attn_implementation="sdpa")
    inputs = batch(lengths=(5, 3)) | {"output_attentions": True, "use_cache": False}
    actual, expected = fasttx.accelerate(model)(**inputs), stock(**inputs)
    assert actual.attentions == () and list(actual) == list(expected)
    close(dict(actual), dict(expected))
    assert_fused(model)


MASKED_HEADS = [
    name
    for prefix in CONFIGS
    for name in (f"{prefix}ForMaskedLM", f"{prefix}ForPreTraining")
    if hasattr(transformers, name)
]


@pytest.mark.parametrize("name", MASKED_HEADS)
@torch.no_grad()
def test_masked_token_head_with_is_decoder(cpu, name):
    model, stock = twins(name, is_decoder=True)
    inputs = batch(lengths=(5, 3)) | {"output_hidden_states": True}
    if name.endswith("MaskedLM"):
        inputs["labels"] = inputs["input_ids"]
    actual, expected = fasttx.accelerate(model)(**inputs), stock(**inputs)
    assert list(actual) == list(expected) and computed_tokens(model)
    close(dict(actual), dict(expected))
