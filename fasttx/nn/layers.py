"""The encoder and decoder layers, read as the shared block."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fasttx import torch_internals
from fasttx.nn.attention import as_given, batch_first, call_is_usual, visibility
from fasttx.nn.stand_ins import HoldsStack, read_stack, stand_in
from fasttx.ops.backends import choose_backend
from fasttx.ops.linear import Weights
from fasttx.reference.attention import Options
from fasttx.runtime import runner
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.plan import Batch, Memory, Needs, plan
from fasttx.runtime.stack import Attention, FeedForward, Layer, Linear, Stack, WeightsView
from fasttx.runtime.state import describe, note_fallback, require_unobserved_ops
from fasttx.runtime.unsupported import Unsupported

TorchLayer = nn.TransformerEncoderLayer | nn.TransformerDecoderLayer


def _attention(layer: TorchLayer, names: tuple[str, str, str], inspector: Inspector, path: str) -> Attention:
    """`names` are those of the attention module, its norm and its dropout."""
    mha, norm, dropout = (getattr(layer, name) for name in names)
    inspector.require(mha, path + names[0], "torch.nn.modules.activation.MultiheadAttention.forward")
    same_layout = (mha.batch_first, mha.embed_dim) == (layer.self_attn.batch_first, layer.self_attn.embed_dim)
    if mha.bias_k is not None or mha.add_zero_attn or not torch_internals.has_joined_projection(mha) or not same_layout:
        raise Unsupported(f"{path}{names[0]} has extra keys, or widths or a layout of its own; it is fused by itself")
    if "parametrizations" in torch_internals.children(mha) or torch_internals.children(mha.out_proj):
        raise Unsupported(f"{path}{names[0]} computes its weights in each call; it is fused by itself")
    weight, bias, out_weight, out_bias = (
        None if x is None else inspector.tensor(x, f"a weight of {path}{names[0]}")
        for x in (mha.in_proj_weight, mha.in_proj_bias, mha.out_proj.weight, mha.out_proj.bias)
    )
    width, head_dim = mha.embed_dim, mha.embed_dim // mha.num_heads
    if weight is None or out_weight is None or weight.shape != (3 * width, width) or head_dim * mha.num_heads != width:
        raise Unsupported(
            f"the heads of {path}{names[0]} do not fit its projections; make their sizes agree to fuse it"
        )
    qkv: tuple[Linear, ...] = (Weights(weight, bias),)
    if names[0] != "self_attn":
        qkv = (WeightsView(weight, bias, rows=(0, width)), WeightsView(weight, bias, rows=(width, 3 * width)))
    return Attention(
        qkv=qkv,
        out=Weights(out_weight, out_bias),
        norm=inspector.norm(norm, path + names[1], width),
        head_dim=head_dim,
        kv_heads=mha.num_heads,
        options=Options(head_dim**-0.5, dropout_p=float(mha.dropout) if mha.training else 0.0),
        out_dropout_p=inspector.dropout(dropout, path + names[2]),
    )


def read_torch_layer(layer: Any, inspector: Inspector, path: str = "") -> Layer:
    """`path` is empty, or ends in a dot."""
    decodes, width = isinstance(layer, nn.TransformerDecoderLayer), layer.self_attn.embed_dim
    norm, dropout = ("norm3", "dropout3") if decodes else ("norm2", "dropout2")
    attention = _attention(layer, ("self_attn", "norm1", "dropout1"), inspector, path)
    cross = _attention(layer, ("multihead_attn", "norm2", "dropout2"), inspector, path) if decodes else None
    feed_forward = FeedForward(
        up=(inspector.linear(layer.linear1, f"{path}linear1"),),
        activation=inspector.activation(layer.activation, f"{path}activation"),
        gated=False,
        down=inspector.linear(layer.linear2, f"{path}linear2"),
        norm=inspector.norm(getattr(layer, norm), path + norm, width),
        dropout_p=(
            inspector.dropout(layer.dropout, f"{path}dropout"),
            inspector.dropout(getattr(layer, dropout), path + dropout),
        ),
    )
    block = Layer(bool(layer.norm_first), attention, feed_forward, cross)
    inspector.require_fitting_widths(block, width, path.rstrip(".") or "it")
    return block


def stack_of(layers: list[Layer], first: Any, inspector: Inspector) -> Stack:
    like = first.self_attn.in_proj_weight.detach().new_empty(0)
    return inspector.finish(Stack(like, tuple(layers), (None,) * len(layers), training=first.training))


class Masks(NamedTuple):
    """As torch.nn takes them: True blocks, and floats add."""

    padding: Tensor | None
    mask: Tensor | None
    is_causal: bool | None


def read_torch_call(
    layer: Any, x: Tensor, own: Masks, memory: Tensor | None = None, cross: Masks | None = None
) -> Batch:
    """A call of `layer`, or of a stack of its like. Whatever torch refuses or warns of is left to torch."""
    mha = layer.self_attn
    usual = call_is_usual(mha, x, x, x, *own) and x.device == mha.in_proj_weight.device
    if not usual or (cross is not None and not call_is_usual(layer.multihead_attn, x, memory, memory, *cross)):
        raise Unsupported("a call's tensors were nested, empty, or of shapes or dtypes that do not fit")
    tokens = batch_first(mha, x)
    batch = Batch(tokens, visibility=visibility(mha.num_heads, own.padding, own.mask, 0 if own.is_causal else None))
    if cross is None or memory is None:
        return batch
    states = batch_first(mha, memory)
    shift = tokens.shape[1] - states.shape[1] if cross.is_causal else None
    return batch._replace(
        memory=Memory(states, visibility(layer.multihead_attn.num_heads, cross.padding, cross.mask, shift))
    )


class FusedTorchLayer(HoldsStack):
    def fasttx_read(self, inspector: Inspector) -> Stack:
        inspector.use_graphs = False  # a layer alone never waits for the device, so it has no graphs
        return stack_of([read_torch_layer(self, inspector)], self, inspector)


def _run(layer: TorchLayer, x: Tensor, own: Masks, memory: Tensor | None = None, cross: Masks | None = None) -> Tensor:
    require_unobserved_ops()
    stack, batch = describe(layer, read_stack), read_torch_call(layer, x, own, memory, cross)
    backend = choose_backend(x)
    result = runner.run(stack, batch, plan(stack, batch, Needs(), backend), backend)
    return as_given(layer.self_attn, result.last, x)


@stand_in
class TransformerEncoderLayer(FusedTorchLayer, nn.TransformerEncoderLayer):
    """`torch.nn.TransformerEncoderLayer` on the fused block."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        try:
            return _run(self, src, Masks(src_key_padding_mask, src_mask, is_causal))
        except Unsupported as reason:
            note_fallback(self, reason.args[0])
        return super().forward(src, src_mask, src_key_padding_mask, is_causal)


@stand_in
class TransformerDecoderLayer(FusedTorchLayer, nn.TransformerDecoderLayer):
    """`torch.nn.TransformerDecoderLayer` on the fused block."""

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = Masks(tgt_key_padding_mask, tgt_mask, tgt_is_causal)
        try:
            return _run(self, tgt, own, memory, Masks(memory_key_padding_mask, memory_mask, memory_is_causal))
        except Unsupported as reason:
            note_fallback(self, reason.args[0])
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
