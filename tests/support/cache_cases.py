"""Decoders, and comparisons of their key-value caches."""

import transformers
from tiny_models import CONFIGS, assert_fused

import fasttx

_PREFIXES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3", "Phi3", "GPTNeoX", "Gemma2", "Gemma3")
DECODERS = ["GPT2LMHeadModel", *(f"{prefix}ForCausalLM" for prefix in _PREFIXES if prefix in CONFIGS)]
CACHE = "cache" if hasattr(transformers.modeling_outputs.BaseModelOutputWithPast(), "cache") else "past_key_values"


def contents(cache):
    """Copies of its tensors. The lengths are in the names, so that a comparison of names covers them."""
    return {
        f"{type(layer).__name__} {i} after {int(layer.get_seq_length())}": (
            layer.keys.clone(),
            layer.values.clone(),
        )
        for i, layer in enumerate(cache.layers)
        if layer.keys is not None
    }


def stock_loops(model):
    """Why `generate` has not taken the fast loop."""
    return [note for note in fasttx.explain(model).notes if "stock loop" in note]


def assert_fast_loop(model):
    assert_fused(model)
    assert stock_loops(model) == []


class Collector:
    """A streamer."""

    def __init__(self):
        self.pieces, self.ends = [], 0

    def put(self, value):
        self.pieces.append(value.tolist())

    def end(self):
        self.ends += 1
