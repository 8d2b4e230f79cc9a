"""Every family and head against stock, on small random models."""

import pytest
import torch
import transformers
from helpers import DTYPES, dtype_name
from tiny_models import (
    CONFIGS,
    assert_fused,
    assert_same_gradients,
    assert_same_outputs,
    base_name,
    batch,
    computed_tokens,
    run_all,
    tiny,
    token_labels,
    trio,
)

import fasttx
from fasttx.adapters.families import FAMILIES
from fasttx.float64 import exact_arithmetic

HEADS = sorted(name for family in FAMILIES.values() for name in family.heads if hasattr(transformers, name))
DECODING_ENCODERS = ("BertLMHeadModel", "ElectraForCausalLM")
MAIN = ["Bert", "GPT2", "Llama", "ModernBert"]


@pytest.mark.parametrize("prefix", CONFIGS)
@torch.no_grad()
def test_base_models_match_stock_at_every_position(device, request, prefix):
    models = trio(tiny(base_name(prefix), device))
    is_interpreted = "kernels" in request.node.name and device == "cpu"  # a call takes a second there
    for padding in ("left",) if is_interpreted and prefix not in MAIN else ("right", "left", "holes"):
        assert_same_outputs(run_all(models, batch(device, padding)))
    assert_fused(models[0])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("padding", ["right", "left", "holes"])
@pytest.mark.parametrize("prefix", MAIN)
@torch.no_grad()
def test_skip_padding_gives_zeros_there_and_stock_elsewhere(device, prefix, padding, dtype):
    models, inputs = trio(tiny(f"{prefix}Model", device).to(dtype), skip_padding=True), batch(device, padding)
    outputs = run_all(models, inputs)
    attended = inputs["attention_mask"].bool()
    assert_same_outputs(outputs, attended)
    attended[:, 0] |= prefix == "Bert"  # its pooler reads the first position
    assert not outputs[0].last_hidden_state[~attended].any()
    assert_fused(models[0])


def labelled_batch(name, device, padding):
    inputs = batch(device, padding)
    classes = torch.tensor([0, 1, 1], device=device)
    if name.endswith(("MultipleChoice", "DoubleHeadsModel")):
        return {key: x[None] for key, x in inputs.items()} | {
            "mc_labels" if "Double" in name else "labels": classes[1:2]
        }
    if name.endswith("QuestionAnswering"):
        return inputs | {"start_positions": classes + 2, "end_positions": classes + 4}
    if name.endswith(("SequenceClassification", "NextSentencePrediction")):
        return inputs | {"labels": classes}
    if name == "ElectraForPreTraining":
        return inputs | {"labels": inputs["input_ids"] % 2}
    labels = token_labels(inputs, 2 if "TokenClassification" in name else 101)
    second = {"BertForPreTraining": "next_sentence_label", "AlbertForPreTraining": "sentence_order_label"}.get(name)
    return inputs | {"labels": labels} | ({second: classes} if second else {})


@pytest.mark.parametrize("skip_padding", [False, True])
@pytest.mark.parametrize("padding", ["right", "left"])
@pytest.mark.parametrize("name", HEADS)
def test_heads_give_stocks_outputs_losses_and_gradients(cpu, name, padding, skip_padding):
    """In float64, so that a missing position shows however little it weighs."""
    models = trio(
        tiny(name, is_decoder=True).double() if name in DECODING_ENCODERS else tiny(name).double(),
        skip_padding=skip_padding,
    )[:2]
    inputs = labelled_batch(name, cpu, padding)
    ours = models[0](**inputs)
    with exact_arithmetic(torch.device(cpu)):
        stock = models[1](**inputs)
    assert type(ours) is type(stock) and list(ours) == list(stock)
    close = {"atol": 1e-5, "rtol": 1e-5, "check_dtype": False}  # stock's norms, angles and losses are fp32 even here
    for key, expected in stock.items():
        if torch.is_tensor(expected):
            rows = (
                inputs["attention_mask"].bool()
                if skip_padding and expected.shape[:2] == (3, 20) and "Question" not in name
                else ...
            )
            torch.testing.assert_close(ours[key][rows], expected[rows], **close)
    for output in (ours, stock):
        output.loss.backward()
    torch.testing.assert_close(*({key: p.grad for key, p in model.named_parameters()} for model in models), **close)
    assert_fused(models[0])


@pytest.mark.newest_only
@pytest.mark.parametrize("name", HEADS)
def test_every_head_keeps_the_bound_on_the_kernels(fast_device, name):
    def step(model, inputs):
        output = model(**inputs)
        output.loss.backward()
        return {key: x for key, x in output.items() if "logits" in key}

    model = tiny(name, fast_device, **{"is_decoder": True} if name in DECODING_ENCODERS else {})
    if name.endswith(("MultipleChoice", "QuestionAnswering")):
        # This bias shifts all of a softmax's logits alike. Its gradient is zero, so a relative bound says nothing.
        bias = (model.qa_outputs if hasattr(model, "qa_outputs") else model.classifier).bias
        bias.requires_grad_(False)
    models = trio(model)
    assert_same_outputs(run_all(models, labelled_batch(name, fast_device, "right"), step), model=True)
    assert_same_gradients(models, model=True)
    assert_fused(models[0])


@pytest.mark.parametrize(
    "name",
    [
        "BertForPreTraining",
        "BertForSequenceClassification",
        "GPT2LMHeadModel",
        "LlamaForCausalLM",
        "ModernBertForMaskedLM",
    ],
)
@pytest.mark.parametrize("mode", ["fp32", "bf16", "bf16 autocast", "fp16 autocast"])
def test_gradients_keep_the_bound(device, name, mode):
    model = tiny(name, device).train().to(torch.bfloat16 if mode == "bf16" else torch.float32)
    models = trio(model, skip_padding=True, loss_only=True)

    def step(model, inputs):
        with torch.autocast(device, torch.float16 if "fp16" in mode else torch.bfloat16, "autocast" in mode):
            loss = model(**inputs).loss
        (loss * 1024).backward()
        return loss

    ours, stock, _ = run_all(models, labelled_batch(name, device, "right"), step)
    assert ours.dtype == stock.dtype
    assert_same_gradients(models)
    assert_fused(models[0])


@pytest.mark.parametrize(
    ("name", "skips"),
    [
        ("BertForSequenceClassification", True),
        ("GPT2ForSequenceClassification", True),
        ("BertModel", False),
        ("BertForQuestionAnswering", False),
    ],
)
def test_padding_is_skipped_by_default_only_where_nothing_shows_it(cpu, name, skips):
    model, inputs = fasttx.accelerate(tiny(name, use_cache=False)), batch()
    model(**inputs)
    assert computed_tokens(model) == (40 if skips else 60)
    assert any("33% of the positions" in note for note in fasttx.explain(model).notes) == (name == "BertModel")
    model(**inputs, output_hidden_states=True)
    assert computed_tokens(model) == (40 if skips else 60) + 60


@torch.no_grad()
def test_a_decoders_classifier_pools_a_position_that_the_mask_drops(cpu):
    models, inputs = trio(tiny("GPT2ForSequenceClassification")), batch()
    inputs["input_ids"][1, 15] = 9
    torch.testing.assert_close(models[0](**inputs).logits, models[1](**inputs).logits)


@pytest.mark.parametrize("prefix", MAIN)
@torch.no_grad()
def test_hidden_states_and_attentions(device, prefix):
    ours, stock, exact = trio(tiny(f"{prefix}Model", device, attn_implementation="eager"))
    inputs = batch(device, lengths=(20, 17, 18)) | {"output_hidden_states": True}
    assert_same_outputs(run_all((ours, stock, exact), inputs))
    assert_same_outputs(run_all((ours, stock, exact), inputs | {"output_attentions": True}))
    assert_fused(ours)


@pytest.mark.parametrize("prefix", ["Bert", "Roberta", "GPT2", "Llama"])
@torch.no_grad()
def test_other_inputs(device, prefix):
    models, inputs = trio(tiny(f"{prefix}Model", device)), batch(device)
    ids, mask = inputs.values()
    types = ids % (1 if prefix == "Roberta" else 2)
    for call in (
        {"input_ids": ids},
        {"input_ids": ids.int(), "attention_mask": mask.bool(), "token_type_ids": types, "position_ids": ids % 50},
        {
            "inputs_embeds": torch.randn(3, 20, 64, device=device),
            "attention_mask": mask.float(),
            "return_dict": False,
            "use_cache": False,
        },
        {"input_ids": ids, "attention_mask": mask * torch.tensor([[1], [0], [1]], device=device)},
    ):
        assert_same_outputs(run_all(models, call))
    assert_fused(models[0])


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("prefix", [*MAIN, "DistilBert"])
@torch.no_grad()
def test_documents_packed_by_position_ids_as_stock_treats_them(device, prefix, use_cache):
    models = trio(tiny(f"{prefix}Model", device))
    positions = torch.tensor([[*range(7), *range(13)], [*range(20)], [*range(3), *range(9), *range(8)]], device=device)
    inputs = {"input_ids": batch(device, "none")["input_ids"], "position_ids": positions, "use_cache": use_cache}
    assert_same_outputs(run_all(models, inputs))
    models[0].register_forward_hook(lambda *_: None)
    assert_same_outputs(run_all(models, inputs))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "dynamic", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8,
        },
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
def test_rotary_scalings(device, rope):
    models = trio(
        tiny("LlamaModel", device, rope_parameters={"rope_theta": 10000.0, **rope}, max_position_embeddings=16)
    )
    for lengths in ((20, 9), (6, 3)):
        assert_same_outputs(run_all(models, batch(device, lengths=lengths)))
    assert_fused(models[0])


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
@torch.no_grad()
def test_the_returned_cache_can_be_continued(device, name):
    models, inputs = trio(tiny(name, device), skip_padding=True), batch(device, "left")
    longer = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def step(model, inputs):
        return model(
            inputs["input_ids"][:, -1:], attention_mask=longer, past_key_values=model(**inputs).past_key_values
        ).logits

    assert_same_outputs(run_all(models, inputs, step))


@pytest.mark.parametrize("prefix", ["Bert", "GPT2"])
def test_bad_input_gets_a_clear_error_and_the_model_goes_on(device, prefix):
    model, inputs = (
        fasttx.accelerate(tiny("BertForMaskedLM" if prefix == "Bert" else "GPT2LMHeadModel", device)),
        batch(device),
    )
    ids = inputs["input_ids"]
    for call, message in (
        ({"input_ids": ids + 200}, "input_ids must lie between 0 and 100"),
        ({"input_ids": ids, "position_ids": ids * 0 - 1}, "position_ids must lie between 0 and 79.*got -1"),
        ({"input_ids": ids, "token_type_ids": ids * 0 + 500}, "token_type_ids .* got 500"),
        ({"input_ids": ids, "labels": ids * 0 + 101}, "labels .* got 101"),
        ({"input_ids": ids.repeat(1, 5)}, "100 tokens, but the model has 80 positions"),
    ):
        with pytest.raises(IndexError, match=message):
            model(**call)
    with pytest.raises(ValueError, match="input_ids"):
        model()
    assert model(**inputs).logits.isfinite().all()


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("skip_padding", [False, True])
@torch.no_grad()
def test_the_positions_of_logits_to_keep_are_computed_even_in_the_padding(device, skip_padding, kept):
    models = trio(tiny("LlamaForCausalLM", device, num_hidden_layers=1), skip_padding=skip_padding)
    assert_same_outputs(run_all(models, batch(device, lengths=(9, 4, 8)) | {"logits_to_keep": kept}))
    assert_fused(models[0])
