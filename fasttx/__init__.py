"""Fused kernels for attention, norms and positions, behind drop-in PyTorch modules."""

from fasttx import flash_attn, nn
from fasttx.models import accelerate, explain, restore
from fasttx.ops.attention_api import (
    attention,
    attention_weights,
    decode_attention,
    varlen_attention,
)
from fasttx.ops.loss import linear_cross_entropy
from fasttx.ops.norm_api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fasttx.ops.positions import rotary, sinusoidal_encoding
from fasttx.ops.sdpa import scaled_dot_product_attention
from fasttx.verification import verify

__all__ = [
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_weights",
    "decode_attention",
    "explain",
    "flash_attn",
    "layer_norm",
    "linear_cross_entropy",
    "nn",
    "restore",
    "rms_norm",
    "rotary",
    "scaled_dot_product_attention",
    "sinusoidal_encoding",
    "varlen_attention",
    "verify",
]
