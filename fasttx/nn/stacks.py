"""The encoder and decoder stacks, which run on packed tokens where padded outputs are zeros anyway."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fasttx import torch_internals
from fasttx.nn.attention import as_given
from fasttx.nn.layers import Masks, read_torch_call, read_torch_layer, stack_of
from fasttx.nn.stand_ins import HoldsStack, read_stack, stand_in
from fasttx.ops.backends import Backend, choose_backend
from fasttx.ops.dispatch import needs_grad
from fasttx.runtime import runner
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.plan import EVERYONE, Batch, Needs, plan
from fasttx.runtime.stack import Stack
from fasttx.runtime.state import note_fallback, require_unobserved_ops, state_of, with_description
from fasttx.runtime.summary import BatchSummary, can_wait, summarize_batch
from fasttx.runtime.unsupported import Unsupported


def _attended(padding: Tensor) -> Tensor:
    return (~padding if padding.dtype == torch.bool else ~padding.isneginf()).reshape(-1, padding.shape[-1])


def _summarize(x: Tensor, padding: Tensor | None, backend: Backend) -> tuple[Tensor | None, BatchSummary | None]:
    """The mask and its summary. There is none for a float mask with values other than 0 and -inf, or a learned one."""
    mask = None if padding is None else _attended(padding)
    biased = None if mask is None or padding is None or padding.dtype == torch.bool else mask & (padding != 0)
    summary = summarize_batch(backend, x, mask, labelled=biased)
    return mask, None if summary.labels or needs_grad(padding) else summary


def _packable(batch: Batch, own: Masks, cross: Masks | None, backend: Backend) -> Batch | None:
    """`batch` with its padding as a mask and its summary, if the other masks say no more than the causal rule."""
    if own.mask is not None:
        additive = torch.where(own.mask, -torch.inf, 0.0) if own.mask.dtype == torch.bool else own.mask
        if needs_grad(own.mask) or not torch_internals.is_causal_mask(additive, None):
            return None
    mask, summary = _summarize(batch.tokens, own.padding, backend)
    memory = batch.memory
    if cross is not None and memory is not None:
        memory_mask, memory_summary = _summarize(memory.states, cross.padding, backend)
        if cross.mask is not None or memory_summary is None:
            return None
        memory = memory._replace(mask=memory_mask, summary=memory_summary)
    rule = EVERYONE if own.mask is None else EVERYONE._replace(right=0)
    return None if summary is None else batch._replace(mask=mask, summary=summary, visibility=rule, memory=memory)


class FusedStack(HoldsStack):
    fasttx_layer: ClassVar[str]
    layers: nn.ModuleList
    norm: nn.Module | None

    def fasttx_read(self, inspector: Inspector) -> Stack:
        """If this raises, torch's own loop calls the layers, each of which may still be fused."""
        if type(self.layers) is not nn.ModuleList or len(self.layers) == 0:
            raise Unsupported("its layers are no plain ModuleList; use one to fuse the stack")
        layers, layouts = [], set()
        for i, layer in enumerate(self.layers):
            inspector.require(layer, f"layers.{i}", f"torch.nn.modules.transformer.{self.fasttx_layer}.forward")
            layers.append(read_torch_layer(layer, inspector, f"layers.{i}."))
            cross = layers[-1].cross_attention
            mha: Any = layer.self_attn
            layouts.add((mha.batch_first, mha.embed_dim, mha.num_heads, cross and cross.kv_heads))
        if len(layouts) > 1:
            raise Unsupported("its layers differ in layout or heads; each is fused by itself")
        if self.norm is not None and (state := state_of(self)) is not None and state.skip_padding:
            inspector.require_token_wise(self.norm, "norm")  # it sees zeros at the padding
        inspector.require_independent_tokens()
        return stack_of(layers, self.layers[0], inspector)


def _get_fast_path_weights(layer: Any) -> list[Tensor | None]:
    """The tensors that torch tests for `requires_grad`. A DataParallel replica has them, but no `parameters()`."""
    attention = layer.self_attn
    modules = (attention.out_proj, layer.norm1, layer.norm2, layer.linear1, layer.linear2)
    tensors = [getattr(module, name, None) for module in modules for name in ("weight", "bias")]
    return [attention.in_proj_weight, attention.in_proj_bias, *tensors]


def _torch_would_skip(encoder: nn.TransformerEncoder, src: Tensor, own: Masks) -> bool:
    """torch's conditions for nested tensors, but for the mask's alignment."""
    first = encoder.layers[0]
    allowed = getattr(encoder, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    usual = allowed and not first.training and src.dim() == 3 and own.mask is None and not torch.is_autocast_enabled()
    if not usual or src.device.type not in ("cpu", "cuda") or torch.overrides.has_torch_function((src,)):
        return False  # the last is also true under a default device
    return not (torch.is_grad_enabled() and needs_grad(src, *_get_fast_path_weights(first)))


def _run(
    module: Any,
    x: Tensor,
    own: Masks,
    memory: Tensor | None,
    cross: Masks | None,
    stack: Stack,
    confirm: Callable[[], None],
) -> Tensor:
    mha, backend = module.layers[0].self_attn, choose_backend(x)
    batch, needs = read_torch_call(module.layers[0], x, own, memory, cross), Needs()
    skips = own.padding is not None and (state := state_of(module)) is not None and state.skip_padding
    if own.padding is not None and can_wait(x) and (skips or _torch_would_skip(module, x, own)):
        # torch's nested tensors take any nonzero entry of a float mask for padding.
        packable = _packable(batch, own if skips else own._replace(padding=own.padding != 0), cross, backend)
        summary = None if packable is None else packable.summary
        if packable is not None and summary is not None and (skips or (summary.keys == summary.key_end).all()):
            batch, needs = packable, Needs("zeros")
    result = runner.run(
        stack, batch, plan(stack, batch, needs, backend, always_pack=batch.memory is not None), backend, confirm=confirm
    )
    y = as_given(mha, result.last, x)
    y = y if module.norm is None else module.norm(y)
    if skips and own.padding is not None and (module.norm is not None or needs.padding != "zeros"):
        y = torch.where(as_given(mha, _attended(own.padding)[..., None], x), y, 0)
    return y


def _fused(
    module: FusedStack, x: Tensor, own: Masks, memory: Tensor | None = None, cross: Masks | None = None
) -> Tensor:
    require_unobserved_ops()
    return with_description(module, read_stack, functools.partial(_run, module, x, own, memory, cross))


@stand_in
class TransformerEncoder(FusedStack, nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused block. It zeroes padding where torch's does."""

    fasttx_layer = "TransformerEncoderLayer"

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        try:
            return _fused(self, src, Masks(src_key_padding_mask, mask, is_causal))
        except Unsupported as reason:
            note_fallback(self, reason.args[0])
        return super().forward(src, mask, src_key_padding_mask, is_causal)


@stand_in
class TransformerDecoder(FusedStack, nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused block."""

    fasttx_layer = "TransformerDecoderLayer"

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        own = Masks(tgt_key_padding_mask, tgt_mask, tgt_is_causal)
        try:
            return _fused(self, tgt, own, memory, Masks(memory_key_padding_mask, memory_mask, memory_is_causal))
        except Unsupported as reason:
            note_fallback(self, reason.args[0])
        masks = (tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask)
        return super().forward(tgt, memory, *masks, tgt_is_causal, memory_is_causal)


@stand_in
class Transformer(nn.Transformer):
    """`torch.nn.Transformer` with fused stacks."""
