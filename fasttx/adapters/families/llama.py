"""Llama-style decoders: RMS norm, rotary positions, grouped heads and a gated feed-forward network."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from fasttx.adapters.family import Embeddings, Family, LanguageHead, Layers, task_heads
from fasttx.reference.norm import Norm
from fasttx.runtime.unsupported import Unsupported

_LAYERS = Layers(
    classes={"self_attn": "{}Attention", "mlp": "{}MLP"},
    pre_norm=True,
    attention_norm="input_layernorm",
    attention="self_attn",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    groups="self_attn.num_key_value_groups",
    head_size="self_attn.head_dim",
    scale="self_attn.scaling",
    attention_dropout="self_attn.attention_dropout",
    out="self_attn.o_proj",
    feed_forward_norm="post_attention_layernorm",
    up=("mlp.gate_proj", "mlp.up_proj"),
    gated=True,
    activation="mlp.act_fn",
    down="mlp.down_proj",
)
CAUSAL = LanguageHead(causal=True, output="CausalLMOutputWithPast", uses_loss_function=True)


def window_in_every_layer(config: PreTrainedConfig, layer: Any, index: int) -> int | None:
    return None if config.sliding_window is None else config.sliding_window - 1


def window_by_layer_type(
    config: PreTrainedConfig, layer: Any, index: int, leaves_out_query: bool = False
) -> int | None:
    kind = config.layer_types[index]
    size = config.sliding_window + leaves_out_query if kind == "sliding_attention" and config.sliding_window else None
    # Masks follow the config, and flash attention follows the layer.
    if (size is None and kind != "full_attention") or size != layer.self_attn.sliding_window:
        raise Unsupported(f"layer {index} and config.layer_types disagree on its window; set both alike to fuse it")
    return None if size is None else size - 1


def decoder(prefix: str, **layers: Any) -> Family:
    """The family with this prefix, whose layers differ from Llama's in `layers`."""
    return Family(
        module=f"transformers.models.{prefix.lower()}.modeling_{prefix.lower()}",
        base=f"{prefix}Model",
        layer=f"{prefix}DecoderLayer",
        output="BaseModelOutputWithPast",
        classes={"rotary_emb": "{}RotaryEmbedding"},
        readers={"{}RMSNorm": lambda m: Norm("rms", m.weight, None, m.variance_epsilon)},
        causal=lambda config: True,
        embeddings=Embeddings(words="embed_tokens"),
        stack="layers",
        layers=replace(_LAYERS, **layers),
        final_norm="norm",
        rotary="rotary_emb",
        heads={**task_heads(prefix, "last"), f"{prefix}ForCausalLM": CAUSAL},
    )


FAMILIES = [
    decoder("Llama"),
    decoder("Mistral", window=window_in_every_layer),
    decoder("Qwen2", window=window_by_layer_type),
    decoder("Qwen3", window=window_by_layer_type, q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
    decoder("SmolLM3", window=window_by_layer_type, rotates="self_attn.use_rope"),
]
