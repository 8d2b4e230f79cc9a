"""Gemma 2, and the text models of Gemma 3 and EmbeddingGemma: Llama's layers with a norm after each sublayer too."""

import sys
from dataclasses import replace
from typing import Any

from fasttx.adapters.families.llama import CAUSAL, decoder, window_by_layer_type
from fasttx.adapters.family import Family, task_heads
from fasttx.reference.norm import Norm
from fasttx.runtime.known_modules import read_table
from fasttx.runtime.stack import Table

_CAUSAL = replace(CAUSAL, softcap="config.final_logit_softcapping")


def _scaled_table(m: Any) -> Table | None:
    table = read_table(m)
    is_constant = m.embed_scale.dim() == 0 and not m.embed_scale.requires_grad
    return table._replace(scale=m.embed_scale) if table is not None and is_constant else None


def _is_causal(config: Any) -> bool:
    return not getattr(config, "use_bidirectional_attention", False)


def _window(config: Any, layer: Any, index: int) -> int | None:
    """Newer releases count a bidirectional window without the query itself."""
    names = vars(sys.modules[type(layer).__module__])
    leaves_out_query = not _is_causal(config) and "create_bidirectional_sliding_window_mask" in names
    return window_by_layer_type(config, layer, index, leaves_out_query)


def _gemma(prefix: str, text_prefix: str, **layers: Any) -> Family:
    family = decoder(
        prefix,
        classes={"self_attn": f"{prefix}Attention", "mlp": f"{prefix}MLP"},
        window=_window,
        attention_out_norm="post_attention_layernorm",
        feed_forward_norm="pre_feedforward_layernorm",
        feed_forward_out_norm="post_feedforward_layernorm",
        **layers,
    )
    return replace(
        family,
        base=f"{text_prefix}Model",
        classes={"rotary_emb": f"{prefix}RotaryEmbedding"},
        readers={
            f"{prefix}RMSNorm": lambda m: Norm("rms", m.weight, None, m.eps, offset=1.0),
            f"{prefix}TextScaledWordEmbedding": _scaled_table,
        },
        heads={**task_heads(text_prefix, "last"), f"{prefix}ForCausalLM": _CAUSAL},
    )


FAMILIES = [
    _gemma("Gemma2", "Gemma2", softcap="self_attn.attn_logit_softcapping"),
    replace(
        _gemma("Gemma3", "Gemma3Text", q_norm="self_attn.q_norm", k_norm="self_attn.k_norm"),
        causal=_is_causal,
        has_decoder_forward=True,
        rotary_kind=lambda config, layer, index: config.layer_types[index],
        others=("Gemma3Model", "Gemma3ForConditionalGeneration", "Gemma3ForSequenceClassification"),
    ),
]
