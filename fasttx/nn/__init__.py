"""torch.nn's transformer modules on fused kernels, and the position modules that torch.nn lacks.

Each stand-in is a subclass of its torch class, with the same constructor, `forward` and state_dict.
"""

from fasttx.nn.attention import MultiheadAttention
from fasttx.nn.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fasttx.nn.norms import LayerNorm, RMSNorm
from fasttx.nn.positions import LearnedPositionalEncoding, RotaryEmbedding, SinusoidalPositionalEncoding
from fasttx.nn.stacks import Transformer, TransformerDecoder, TransformerEncoder
from fasttx.nn.stand_ins import STAND_INS as STAND_INS

__all__ = [
    "LayerNorm",
    "LearnedPositionalEncoding",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryEmbedding",
    "SinusoidalPositionalEncoding",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
