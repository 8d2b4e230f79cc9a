"""Phi-3: Llama's layers with joined projections, and rotary positions that may leave some of a head."""

from dataclasses import replace

from fasttx.adapters.families.llama import decoder, window_in_every_layer

PHI3 = replace(
    decoder(
        "Phi3",
        qkv=("self_attn.qkv_proj",),
        sizes={"self_attn.config.num_attention_heads": "heads", "self_attn.num_key_value_heads": "key heads"},
        window=window_in_every_layer,
        out_dropout="resid_attn_dropout",
        up=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
        down_dropout="resid_mlp_dropout",
    ),
    partial_rotary=True,
)
