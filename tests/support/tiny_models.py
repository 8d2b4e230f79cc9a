"""Small models of every family, and batches for them."""

import copy

import torch
import transformers
from helpers import assert_within_bound

import fasttx
from fasttx.adapters.families import FAMILIES
from fasttx.float64 import exact_arithmetic
from fasttx.verification import named_tensors

VOCABULARY = 101
_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
_QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = {**_SHAPE, "num_attention_heads": 4, "num_key_value_heads": 2}
_GEMMA = {
    **_DECODER,
    "head_dim": 24,
    "query_pre_attn_scalar": 20,
    "sliding_window": 6,
    "layer_types": ["full_attention", "sliding_attention"],
    "final_logit_softcapping": 3.0,
}
CONFIGS = {
    "Bert": {**_SHAPE, **_QUIET},
    "Roberta": {**_SHAPE, **_QUIET, "type_vocab_size": 1},
    "XLMRoberta": {**_SHAPE, **_QUIET},
    "DistilBert": {
        "dim": 64,
        "n_layers": 2,
        "n_heads": 2,
        "hidden_dim": 96,
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "qa_dropout": 0.0,
        "seq_classif_dropout": 0.0,
    },
    "ModernBert": {**_SHAPE, "local_attention": 8, "cls_token_id": 3, "sep_token_id": 4},
    "GPT2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 2,
        "n_inner": 96,
        "attn_pdrop": 0.0,
        "resid_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "classifier_dropout": 0.0,
    },
    "Llama": _DECODER,
    "Qwen2": _DECODER,
    "Mistral": {**_DECODER, "sliding_window": 6},
    "Qwen3": {**_DECODER, "head_dim": 24},
    "SmolLM3": {**_DECODER, "no_rope_layers": [0, 1]},
    "Phi3": {**_DECODER, "sliding_window": 9, "partial_rotary_factor": 0.75},
    "GPTNeoX": {**_SHAPE, "classifier_dropout": 0.0},
    "Gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0},
    "Gemma3": _GEMMA,
    "Camembert": {**_SHAPE, **_QUIET},
    "Electra": {**_SHAPE, **_QUIET, "embedding_size": 48, "summary_last_dropout": 0.0},
    "Albert": {**_SHAPE, "embedding_size": 48, "classifier_dropout_prob": 0.0},
    "MPNet": {**_SHAPE, **_QUIET},
    "DebertaV2": {
        **_SHAPE,
        **_QUIET,
        "pooler_hidden_size": 64,
        "relative_attention": True,
        "position_buckets": 8,
        "max_relative_positions": 16,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_biased_input": False,
    },
    "NomicBert": {**_SHAPE, **_QUIET},
    "Gte": {**_SHAPE, **_QUIET},
    "EuroBert": {**_DECODER, "mask_token_id": 3},
}
CONFIGS = {prefix: config for prefix, config in CONFIGS.items() if hasattr(transformers, f"{prefix}Config")}


def base_name(prefix):
    return "Gemma3TextModel" if prefix == "Gemma3" else f"{prefix}Model"


def tiny(name, device="cpu", **overrides):
    """In eval mode, with weights large enough that every part matters."""
    cls, prefix = getattr(transformers, name), next(prefix for prefix in CONFIGS if name.startswith(prefix))
    tokens = {
        "vocab_size": VOCABULARY,
        "pad_token_id": 1,
        "bos_token_id": 2,
        "eos_token_id": 2,
        "max_position_embeddings": 80,
    }
    config = getattr(transformers, base_name(prefix).replace("Model", "Config"))(
        **{**CONFIGS[prefix], **tokens, "initializer_range": 0.1, **overrides}
    )
    model = cls(config)
    with torch.no_grad():
        for p in model.parameters():
            if p.dim() == 1:
                p += 0.1 * torch.randn_like(p)
    return model.to(device).eval()


def batch(device="cpu", padding="right", lengths=(20, 7, 13)):
    at, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    mask = {
        "right": at < lengths,
        "left": at.flip(0) < lengths,
        "holes": (at < lengths) & (at % 5 != 2),
        "none": at < lengths.max().expand_as(lengths),
    }[padding]
    ids = torch.randint(5, VOCABULARY, mask.shape).masked_fill(~mask, 1)
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def token_labels(inputs, classes=VOCABULARY, share=0.5):
    ids = inputs["input_ids"]
    return (ids % classes).masked_fill(
        (inputs["attention_mask"] == 0) | (torch.rand(ids.shape, device=ids.device) > share), -100
    )


def trio(model, **options):
    """The model accelerated, as stock, and as stock in float64."""
    return fasttx.accelerate(copy.deepcopy(model), **options), model, copy.deepcopy(model).double()


def run_all(models, inputs, step=lambda model, inputs: model(**inputs)):
    results = [step(model, inputs) for model in models[:2]]
    exact = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in inputs.items()}
    with exact_arithmetic(next(models[2].parameters()).device):
        return [*results, step(models[2], exact)]


def assert_same_outputs(outputs, rows=None, model=False):
    """With `rows`, only those positions of the outputs that have one for each."""
    ours, stock, exact = map(named_tensors, outputs)
    assert list(ours) == list(stock) and type(outputs[0]) is type(outputs[1])
    for name in stock:
        assert ours[name].dtype == stock[name].dtype, name
        tensors = [x[name] for x in (ours, stock, exact)]
        if rows is not None and tensors[0].shape[:2] == rows.shape:
            tensors = [x[rows] for x in tensors]
        assert_within_bound(*tensors, label=name, model=model)


def assert_same_gradients(models, model=False):
    named = [dict(m.named_parameters()) for m in models]
    for name, p in named[1].items():
        grads = [parameters[name].grad for parameters in named]
        assert (grads[0] is None) == (p.grad is None), name
        if p.grad is not None:
            assert grads[0].dtype == p.grad.dtype
            assert_within_bound(*grads, label=name, gradient=True, model=model)


def assert_fused(model):
    explanation = fasttx.explain(model)
    assert type(model).__module__ not in FAMILIES or hasattr(type(model), "fasttx_stock")
    assert explanation.fused and explanation.fallbacks == [], explanation


def computed_tokens(model):
    return sum(state.tokens_computed for m in model.modules() if (state := m.__dict__.get("_fasttx")))
