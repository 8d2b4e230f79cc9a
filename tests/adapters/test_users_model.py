"""An accelerated model stays the user's model."""

import copy
import gc
import inspect
import pickle
import pickletools
import subprocess
import sys
import types
import weakref

import changes
import peft
import pytest
import safetensors.torch
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import convert_outputs_to_fp32
from tiny_models import (
    assert_fused,
    assert_same_gradients,
    assert_same_outputs,
    batch,
    computed_tokens,
    run_all,
    tiny,
    token_labels,
    trio,
)

import fasttx

both = pytest.mark.parametrize("name", ["BertForMaskedLM", "GPT2LMHeadModel"])


def labelled(device="cpu", **options):
    inputs = batch(device, **options)
    return inputs | {"labels": token_labels(inputs)}


def backward(model, inputs):
    output = model(**inputs)
    output.loss.backward()
    return output


@both
def test_identity_is_kept_and_restore_undoes_everything(cpu, name):
    model = tiny(name)
    classes, parameters, text, signature = (
        [type(m) for m in model.modules()],
        list(model.parameters()),
        repr(model),
        inspect.signature(model.forward),
    )
    keys, attributes = list(model.state_dict()), [set(vars(m)) for m in model.modules()]
    assert fasttx.accelerate(fasttx.accelerate(model)) is model
    assert isinstance(model, classes[0]) and type(model) is not classes[0] and repr(model) == text
    assert inspect.signature(model.forward) == signature and list(model.state_dict()) == keys
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    model(**batch())
    assert_fused(model)
    assert fasttx.restore(model) is model and fasttx.explain(model).fused == []
    assert [type(m) for m in model.modules()] == classes and [set(vars(m)) for m in model.modules()] == attributes


@both
def test_copies_are_accelerated_and_independent(cpu, name):
    model, inputs = fasttx.accelerate(tiny(name), skip_padding=True), batch()
    expected = model(**inputs).logits
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for p in model.parameters():
        p.data.zero_()
    for twin in twins:
        assert torch.equal(twin(**inputs).logits, expected) and computed_tokens(twin) == 40
        assert_fused(twin)
    fresh = type(model)(model.config)
    assert fresh(**inputs).logits.isfinite().all() and computed_tokens(fresh) == 0


def test_pickles_open_in_a_fresh_process(tmp_path):
    t5 = transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=101, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    )
    torch.save([fasttx.accelerate(model) for model in (tiny("LlamaModel"), t5)], tmp_path / "models.pt")
    script = """import sys, torch
for model in torch.load(sys.argv[1], weights_only=False):
    model(torch.tensor([[5, 6]]))
    explanation = sys.modules["fasttx"].explain(model)
    assert explanation.fused and not explanation.fallbacks, explanation"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "models.pt"], check=True)


def test_a_pickle_names_one_function_of_fasttx():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1))
    models = [
        fasttx.accelerate(m, skip_padding=True) for m in (tiny("GPT2LMHeadModel"), tiny("BertForMaskedLM"), encoder, t5)
    ]
    names = {arg for op, arg, _ in pickletools.genops(pickle.dumps(models, 2)) if op.name == "GLOBAL"}
    assert {name for name in names if "fasttx" in name} == {"fasttx.pickling rebuild"}


@both
@pytest.mark.parametrize("way", ["save_pretrained", "safetensors", "accelerate"])
def test_checkpoints_load_whole_into_stock(cpu, tmp_path, name, way):
    model, fresh = fasttx.accelerate(tiny(name)), tiny(name)
    backward(model, labelled())
    if way == "save_pretrained":
        model.save_pretrained(tmp_path)
        fresh, info = type(fresh).from_pretrained(tmp_path, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"] and fresh.config.architectures == [name]
    elif way == "safetensors":
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
        safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    else:
        Accelerator(cpu=True).save_model(model, tmp_path)
        fresh.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_a_global_hook_sees_every_module(cpu):
    models, seen = trio(tiny("BertModel"))[:2], []
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module).__name__)):
        for model in models:
            model(**batch())
    assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]


def test_capture_hooks_left_behind_are_not_user_hooks(cpu):
    model = tiny("BertForSequenceClassification")
    model(**batch(), output_hidden_states=True)
    fasttx.accelerate(model)(**batch())
    assert computed_tokens(model) == 40
    assert_fused(model)


@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        ({"attention_mask": torch.ones(3, 1, 20, 20).tril() > 0}, "attention_mask"),
        ({"output_hidden_states": [1]}, "by index"),
        ({"is_causal": True}, "is_causal"),
    ],
)
def test_what_is_unsupported_runs_stock_and_is_explained(cpu, extra, reason):
    ours, stock, _ = trio(tiny("BertModel"))
    inputs = batch() | extra
    torch.testing.assert_close(dict(ours(**inputs)), dict(stock(**inputs)), atol=0, rtol=0)
    assert reason in str(fasttx.explain(ours)) and len(fasttx.explain(ours).fallbacks) == 1


def test_cross_attention_is_left_to_stock():
    with pytest.warns(UserWarning, match="fused nothing in GPT2Model.*cross attention"):
        fasttx.accelerate(tiny("GPT2Model", add_cross_attention=True))


@both
@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_trains_and_merges(device, name, when):
    config = peft.LoraConfig(r=4, init_lora_weights=False, fan_in_fan_out="GPT2" in name)
    models, base = [], tiny(name, device).train()
    for accelerated, dtype in ((True, torch.float32), (False, torch.float32), (False, torch.float64)):
        model = copy.deepcopy(base)
        torch.manual_seed(1)
        model = peft.get_peft_model(
            fasttx.accelerate(model) if accelerated and when == "after" else model, copy.deepcopy(config)
        ).to(dtype)
        models.append(fasttx.accelerate(model) if accelerated and when == "before" else model)
    inputs = labelled(device)
    run_all(models, inputs, backward)
    assert_same_gradients(models)
    assert all("is called as it is" in line for line in fasttx.explain(models[0]).fallbacks)
    assert computed_tokens(models[0]) == 60
    merged = [model.merge_and_unload() for model in models]
    assert_same_outputs(run_all(merged, batch(device)))
    assert_fused(merged[0])


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_the_same_dropout(device, name, reentrant):
    rates = dict.fromkeys(
        ["resid_pdrop", "attn_pdrop"] if "GPT2" in name else ["hidden_dropout_prob", "attention_probs_dropout_prob"],
        0.2,
    )
    plain = fasttx.accelerate(tiny(name, device, **rates).train(), skip_padding=True)
    checkpointed, inputs, saved = copy.deepcopy(plain), labelled(device), []
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    checkpointed.disable_input_require_grads()  # its hook would have the embeddings draw their dropout on padded tokens
    for model in (plain, checkpointed):
        torch.manual_seed(2)
        saved.append([])
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (saved[-1].append(x.numel()), x)[1], lambda x: x):
            loss = model(**inputs).loss
        loss.backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, checkpointed)))
    assert sum(saved[1]) < sum(saved[0]) / 2 and computed_tokens(checkpointed) == 40


@both
def test_resized_embeddings_and_frozen_layers(device, name):
    models = trio(tiny(name, device).train())
    models[1].resize_token_embeddings(130, mean_resizing=False)
    for model in models:
        model.resize_token_embeddings(130, mean_resizing=False)
        model.load_state_dict(models[1].state_dict())
        for key, p in model.named_parameters():
            p.requires_grad_(".0." not in key)
    inputs = labelled(device)
    inputs["input_ids"][0, 1] = inputs["labels"][0, 2] = 129
    run_all(models, inputs, backward)
    assert_same_gradients(models)
    assert_fused(models[0])


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_torch_compile_on_top(device, name):
    torch._dynamo.reset()
    ours, stock, exact = trio(tiny(name, device, num_hidden_layers=1).train())
    compiled = torch.compile(ours, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    inputs = (
        batch(device) | {"labels": torch.tensor([0, 1, 1], device=device)}
        if "Bert" in name
        else labelled(device) | {"use_cache": False}
    )
    outputs = run_all((compiled, stock, exact), inputs, backward)
    torch.testing.assert_close(outputs[0].logits, outputs[1].logits)
    assert_same_gradients((ours, stock, exact))
    assert_fused(ours)


@pytest.mark.parametrize("change", [changes.patch_class, changes.patch_global])
@torch.no_grad()
def test_a_patch_between_two_compiled_calls_takes_effect_and_is_explained(cpu, monkeypatch, change):
    torch._dynamo.reset()
    ours, stock, _ = trio(tiny("BertModel", num_hidden_layers=1))
    compiled, inputs = torch.compile(ours, fullgraph=True, backend="eager"), batch()
    compiled(**inputs)
    assert_fused(ours)
    with monkeypatch.context() as patch:
        change(stock, "encoder.layer.0.intermediate", patch)
        torch.testing.assert_close(compiled(**inputs)[0], stock(**inputs)[0])
    assert fasttx.explain(ours).fallbacks


@torch.no_grad()
def test_a_hook_that_is_an_object_under_torch_compile(cpu):
    class Doubler:
        def __call__(self, module, args, output):
            return 2 * output

    torch._dynamo.reset()
    (ours, stock, _), inputs = trio(tiny("BertModel", num_hidden_layers=1)), batch()
    for model in (ours, stock):
        model.encoder.layer[0].output.register_forward_hook(Doubler())
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize("name", ["ModernBertModel", "torch.nn"])
@torch.no_grad()
def test_other_models_stay_fused_under_torch_compile(cpu, name):
    torch._dynamo.reset()
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16), 1).eval()
    stock, x = (encoder, torch.randn(5, 2, 8)) if name == "torch.nn" else (tiny(name), batch()["input_ids"])
    ours = fasttx.accelerate(copy.deepcopy(stock))
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x)[0], stock(x)[0])
    assert_fused(ours)


@torch.no_grad()
def test_inference_notices_every_change_between_calls(cpu):
    models, inputs = trio(tiny("GPT2LMHeadModel")), batch()
    for change in (
        lambda block: None,
        lambda block: block.attn.c_attn.weight.data.neg_(),
        lambda block: setattr(block.mlp.c_fc.weight, "data", block.mlp.c_fc.weight.data * 2),
        lambda block: setattr(block.attn, "scaling", 0.5),
        lambda block: setattr(block.mlp, "act", torch.nn.Tanh()),
    ):
        for model in models:
            change(model.transformer.h[1])
        assert_same_outputs(run_all(models, inputs))


@torch.no_grad()
def test_a_deleted_model_frees_its_weights_at_once(cpu):
    model = fasttx.accelerate(tiny("GPT2LMHeadModel"))
    model(**batch())
    model.generate(**batch(padding="left"), max_new_tokens=2)
    gc.collect()
    storage = weakref.ref(model.transformer.h[0].mlp.c_fc.weight.untyped_storage())
    del model
    assert storage() is None


@torch.no_grad()
def test_reordered_layers_keep_their_places_in_the_cache(cpu):
    models, inputs = trio(tiny("GPT2Model"))[:2], batch()
    for model in models:
        model.h[0], model.h[1] = model.h[1], model.h[0]
    torch.testing.assert_close(*(model(**inputs).past_key_values.layers[0].keys for model in models))


@pytest.mark.parametrize("grad", [False, True])
def test_a_replaced_weight_is_let_go_by_the_next_call(cpu, grad):
    model = fasttx.accelerate(tiny("GPT2Model"))
    with torch.no_grad():
        model(**batch())
    weight = model.h[0].mlp.c_fc.weight
    storage, weight.data = weakref.ref(weight.untyped_storage()), weight.data.clone()
    with torch.set_grad_enabled(grad):
        model(**batch())
    assert storage() is None


def test_encode_skips_padding_behind_the_autocast_wrapper_of_accelerate(cpu, folders):
    from sentence_transformers import SentenceTransformer

    stock = SentenceTransformer(folders["bert"], device=cpu)
    model, texts = fasttx.accelerate(copy.deepcopy(stock)), ["a", "a b c d e f g h"]
    for m in (model, stock):
        m.forward = types.MethodType(convert_outputs_to_fp32(torch.autocast(cpu)(type(m).forward)), m)
    actual, expected = (m.encode(texts, convert_to_tensor=True) for m in (model, stock))
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0.02)
    assert computed_tokens(model) == sum(len(ids) for ids in model.tokenizer(texts)["input_ids"])
