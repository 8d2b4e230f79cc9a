"""`explain` tells what runs, and what its user can do about the rest."""

import copy
import functools
import types

import changes
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from tiny_models import batch, computed_tokens, tiny
from torch.nn.utils import prune

import fasttx

pytestmark = pytest.mark.filterwarnings("ignore:fasttx fused nothing")
SIZE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


def ernie():
    return transformers.ErnieModel(transformers.ErnieConfig(**SIZE, vocab_size=400))


def test_attention_is_not_listed_after_a_switch_to_eager():
    model = fasttx.accelerate(ernie())
    assert "ErnieModel: attention" in fasttx.explain(model).fused
    model.set_attn_implementation("eager")
    explanation = fasttx.explain(model)
    assert "ErnieModel: attention" not in explanation.fused and "set it to 'sdpa'" in explanation.fallbacks[0]


@pytest.mark.parametrize(
    ("make", "option", "has_effect"),
    [
        (ernie, "skip_padding", False),
        (functools.partial(tiny, "BertForQuestionAnswering"), "skip_padding", False),
        (functools.partial(tiny, "BertModel"), "skip_padding", True),
        (functools.partial(tiny, "BertForSequenceClassification"), "loss_only", False),
        (functools.partial(tiny, "BertForMaskedLM"), "loss_only", True),
    ],
)
def test_an_option_without_effect_is_named(make, option, has_effect):
    notes = fasttx.explain(fasttx.accelerate(make(), **{option: True})).notes
    assert any(note.startswith(f"{option}=True has no effect") for note in notes) != has_effect


def test_a_forward_that_was_bound_before_accelerate_is_named(cpu):
    early, late = tiny("BertModel"), fasttx.accelerate(tiny("BertModel"))
    for model in (early, late):
        model.forward = functools.partial(model.forward)
        fasttx.accelerate(model)(**batch())
    assert (computed_tokens(early), computed_tokens(late)) == (0, 60)
    assert not fasttx.explain(early).fused and "accelerate it first" in fasttx.explain(early).fallbacks[0]
    assert fasttx.explain(late).fallbacks == []
    late.forward = functools.partial(transformers.BertModel.forward, late)
    assert not fasttx.explain(late).fused


@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel"])
def test_a_subclass_with_a_forward_of_its_own_is_named(monkeypatch, name):
    changes.subclass(model := tiny(name), "", monkeypatch)
    explanation = fasttx.explain(fasttx.accelerate(model, skip_padding=True))
    assert "a forward of its own" in explanation.fallbacks[0] and "skip_padding=True has no effect" in str(explanation)


def test_a_fallback_names_the_module_and_a_remedy(cpu):
    model = fasttx.accelerate(tiny("BertModel"))
    with model.encoder.layer[1].output.register_forward_hook(lambda *_: None):
        (reason,) = fasttx.explain(model).fallbacks
        assert reason.startswith("BertModel: encoder.layer.1.output has a hook") and "; remove it" in reason
        assert fasttx.explain(model).fused == []
        model(**batch())
    assert fasttx.explain(model).fallbacks == [reason.replace(": ", ": earlier, ", 1)] and fasttx.explain(model).fused


def sentence_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu")


TEXTS = ["Hi.", "A somewhat longer text than that."]


def test_a_sentence_model_skips_padding_only_where_encode_cannot_show_it(cpu, folders):
    stock = sentence_model(folders["bert"])
    ours = fasttx.accelerate(copy.deepcopy(stock))
    features = stock.preprocess(TEXTS)
    tokens, positions = int(features["attention_mask"].sum()), features["attention_mask"].numel()
    assert any("no work on padding" in line for line in fasttx.explain(ours).fused)

    torch.testing.assert_close(ours.encode(TEXTS), stock.encode(TEXTS))
    assert computed_tokens(ours) == tokens < positions
    torch.testing.assert_close(*(m.encode(TEXTS, output_value=None)[0]["token_embeddings"] for m in (ours, stock)))
    torch.testing.assert_close(*(m(dict(features))["token_embeddings"] for m in (ours, stock)))
    assert computed_tokens(ours) == tokens + 2 * positions

    for model in (ours, stock):
        model[1].forward = lambda features, **_: features | {"sentence_embedding": features["token_embeddings"].mean(1)}
    torch.testing.assert_close(ours.encode(TEXTS), stock.encode(TEXTS))
    assert not any("no work on padding" in line for line in fasttx.explain(ours).fused)


def test_a_sentence_model_without_a_family_claims_no_saving(folders, tmp_path):
    ernie().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folders["bert"]).save_pretrained(tmp_path)
    explanation = fasttx.explain(fasttx.accelerate(sentence_model(str(tmp_path))))
    assert not any("padding" in line for line in explanation.fused) and "no family for ErnieModel" in str(explanation)


def get_layers_line(model):
    return next(line for line in fasttx.explain(model).fused if " layers: " in line).partition(" layers: ")[2]


@pytest.mark.parametrize("is_checkpointed", [False, True])
@pytest.mark.parametrize(
    ("target_modules", "expected"),
    [("all-linear", "activation"), (["q_proj", "v_proj"], "projections (in part) + activation")],
)
def test_lora_projections_are_not_listed_as_fused(target_modules, expected, is_checkpointed):
    model = fasttx.accelerate(tiny("LlamaForCausalLM").train())
    if is_checkpointed:
        model.gradient_checkpointing_enable()
    assert get_layers_line(model) == "attention, projections + activation, dropout + residual + norm"
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=target_modules))
    assert get_layers_line(model) == f"attention, {expected}, dropout + residual + norm"
    (fallback,) = fasttx.explain(model).fallbacks
    assert fallback.count("is called as it is") == 1 and "layers.*.self_attn.q_proj, " in fallback
    assert ("mlp.down_proj" in fallback) == (target_modules == "all-linear")


def test_opaque_activations_and_norms_are_not_listed_as_fused():
    model = fasttx.accelerate(tiny("BertModel", hidden_act="mish"))
    assert get_layers_line(model) == "attention, projections, dropout + residual + norm"
    prune.identity(model.encoder.layer[1].output.LayerNorm, "weight")
    assert get_layers_line(model) == "attention, projections, dropout + residual + norm (in part)"


def test_an_opaque_vocabulary_projection_is_not_listed_as_fused():
    model = fasttx.accelerate(tiny("LlamaForCausalLM", tie_word_embeddings=False))
    prune.identity(model.lm_head, "weight")
    fused = fasttx.explain(model).fused
    assert "LlamaForCausalLM: loss" in fused and not any("vocabulary projection" in line for line in fused)


@pytest.mark.parametrize("computes_loss", [False, True])
def test_the_loss_is_not_listed_under_a_wrapper_that_computes_it(computes_loss):
    """TRL's trainers install such a wrapper, and Accelerate's mixed precision then wraps that."""
    model = fasttx.accelerate(tiny("LlamaForCausalLM").train())

    @functools.wraps(type(model).forward)
    def compute_loss(self, input_ids, labels=None):
        return F.cross_entropy(self.lm_head(self.model(input_ids)[0]).transpose(1, 2), labels)

    if computes_loss:
        model.forward = types.MethodType(compute_loss, model)
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    explanation = fasttx.explain(model)
    assert ("LlamaForCausalLM: vocabulary projection + loss" in explanation.fused) != computes_loss
    assert any("reads labels" in line for line in explanation.fallbacks) == computes_loss


@pytest.mark.parametrize(("padding_count", "expected"), [(0, []), (1, []), (100, ["25%"])])
def test_skip_padding_is_recommended_only_for_a_real_saving(cpu, padding_count, expected):
    model = fasttx.accelerate(tiny("BertModel"))
    attention_mask = (400 - padding_count > torch.arange(400).view(20, 20).T).long()
    model(torch.full((20, 20), 5), attention_mask=attention_mask)
    assert computed_tokens(model) == 400
    assert [note.split()[0] for note in fasttx.explain(model).notes if "skip_padding" in note] == expected


def test_the_hook_that_checkpointing_leaves_on_frozen_embeddings_is_named():
    model = fasttx.accelerate(peft.get_peft_model(tiny("LlamaForCausalLM"), peft.LoraConfig(task_type="CAUSAL_LM")))
    model.enable_input_require_grads()  # as a Trainer with gradient checkpointing does
    advice = "call disable_input_require_grads()"
    assert advice not in str(fasttx.explain(model.train()))
    assert advice in str(fasttx.explain(model.eval()))
    model.disable_input_require_grads()
    explanation = fasttx.explain(model)
    assert advice not in str(explanation) and "LlamaForCausalLM: generation loop" in explanation.fused
