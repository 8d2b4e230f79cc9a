"""Reads a Hugging Face layer as the block, through its family's table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import noop_context_fn
from transformers import PreTrainedModel

from fasttx import torch_internals
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.family import Family, Layers, at
from fasttx.adapters.member import FamilyMember
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.runtime.checkpoints import describe_for_both_passes
from fasttx.runtime.inspector import Inspector, features
from fasttx.runtime.known_modules import hooks_on
from fasttx.runtime.stack import Attention, BoundBlock, FeedForward, Layer, LayerModule, Linear, NormPart
from fasttx.runtime.unsupported import Unsupported


class FusedLayer(FamilyMember):
    """Runs the block in place of `forward`, where FSDP needs the layer to be called."""

    def forward(self, *args: Any, fasttx_block: Callable[[Tensor], Any] | None = None, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if fasttx_block is None else fasttx_block(*args)


def _width(linears: tuple[Linear, ...]) -> int:
    return sum(features(linear)[1] or 0 for linear in linears)


def _kv_heads(layer: nn.Module, paths: Layers, qkv: tuple[Linear, ...], head_dim: int, path: str) -> int:
    """From the weights' shapes, as stock has it, and only if the attributes that stock reads agree."""
    groups = 1 if paths.groups is None else at(layer, paths.groups)
    k = _width(qkv) // (groups + 2)
    widths = [_width((linear,)) for linear in qkv]
    sizes = {"query width": k * groups, "heads": k * groups // head_dim, "key heads": k // head_dim}
    fits = k > 0 and k % head_dim == 0 and widths in ([k * groups, k, k], [k * (groups + 2)])
    if not fits or any(at(layer, name) != sizes[size] for name, size in paths.sizes.items()):
        raise Unsupported(f"the heads of {path} do not fit its projections; make their sizes agree to fuse it")
    return k // head_dim


def _require_the_models_attention(base: PreTrainedModel, module: nn.Module, inspector: Inspector, path: str) -> None:
    config = base.config
    internals.require_no_hub_kernels(module, inspector, path)
    if module.config is not config:
        inspector.settings.append(vars(module.config))
    agree = internals.attention_name(module.config) == internals.attention_name(config)
    if not agree or bool(module.is_causal) != base.fasttx_family.causal(config):
        raise Unsupported(f"{path} and the model's config disagree on causality or attention; set both alike")


def _options(base: PreTrainedModel, layer: nn.Module, index: int, inspector: Inspector, path: str) -> Options:
    family, config = base.fasttx_family, base.config
    paths = family.layers
    module, dropout = at(layer, paths.attention), at(layer, paths.attention_dropout)
    if not family.is_self_contained:
        _require_the_models_attention(base, module, inspector, f"{path}.{paths.attention}")
    if not isinstance(dropout, nn.Module):
        dropout_p = float(dropout) if module.training else 0.0
    elif family.is_self_contained:
        dropout_p = inspector.dropout(dropout, f"{path}.{paths.attention_dropout}")
    else:  # stock does not call the module, but reads its rate
        inspector.dropout(dropout, f"{path}.{paths.attention_dropout}")
        dropout_p = float(at(dropout, "p")) if module.training else 0.0
    scale = paths.scale(layer) if callable(paths.scale) else at(layer, paths.scale)
    softcap = at(layer, paths.softcap)
    if softcap is not None and not internals.applies_softcap(config):
        softcap = None
    if not isinstance(scale, float | int | None) or not (softcap is None or softcap > 0):
        raise Unsupported(f"the scale or soft cap of {path} is no plain number; only that is fused there")
    window = paths.window(config, layer, index)
    left = UNBOUNDED if window is None else window
    return Options(
        at(layer, paths.head_size) ** -0.5 if scale is None else float(scale),
        left=left,
        right=0 if family.causal(config) else left,
        softcap=None if softcap is None else float(softcap),
        dropout_p=dropout_p,
    )


def _attention(
    base: PreTrainedModel, layer: nn.Module, index: int, inspector: Inspector, path: str, width: int
) -> Attention:
    paths = base.fasttx_family.layers
    head_dim, options = at(layer, paths.head_size), _options(base, layer, index, inspector, path)
    qkv = tuple(inspector.linear(at(layer, name), f"{path}.{name}") for name in paths.qkv)

    with torch_internals.disable_inference_mode():  # a later call may save the buckets for its backward
        relative = None if paths.relative is None else paths.relative(base, layer, inspector, path)

    def norm(name: str | None, width: int) -> NormPart:
        return inspector.norm(at(layer, name), f"{path}.{name}", width)

    return Attention(
        qkv=qkv,
        out=inspector.linear(at(layer, paths.out), f"{path}.{paths.out}"),
        norm=norm(paths.attention_norm, width),
        head_dim=head_dim,
        kv_heads=_kv_heads(layer, paths, qkv, head_dim, path),
        options=options,
        out_dropout_p=inspector.dropout(at(layer, paths.out_dropout), f"{path}.{paths.out_dropout}"),
        out_norm=norm(paths.attention_out_norm, width),
        relative=relative,
        q_norm=norm(paths.q_norm, head_dim),
        k_norm=norm(paths.k_norm, head_dim),
        by_head=paths.by_head,
    )


def _feed_forward(layer: nn.Module, family: Family, inspector: Inspector, path: str, width: int) -> FeedForward:
    paths = family.layers
    return FeedForward(
        up=tuple(inspector.linear(at(layer, name), f"{path}.{name}") for name in paths.up),
        activation=inspector.activation(at(layer, paths.activation), f"{path}.{paths.activation}"),
        gated=paths.gated,
        down=inspector.linear(at(layer, paths.down), f"{path}.{paths.down}"),
        norm=inspector.norm(at(layer, paths.feed_forward_norm), f"{path}.{paths.feed_forward_norm}", width),
        dropout_p=(
            inspector.dropout(at(layer, paths.inner_dropout), f"{path}.{paths.inner_dropout}"),
            inspector.dropout(at(layer, paths.down_dropout), f"{path}.{paths.down_dropout}"),
        ),
        out_norm=inspector.norm(at(layer, paths.feed_forward_out_norm), f"{path}.{paths.feed_forward_out_norm}", width),
    )


def read_layer(base: PreTrainedModel, inspector: Inspector, *, path: str, index: int, width: int) -> Layer:
    family, layer = base.fasttx_family, at(base, path)
    inspector.require(layer, path, family.origin(family.layer), may_be_sharded=True)
    for name, template in family.layers.classes.items():
        inspector.require(at(layer, name), f"{path}.{name}", family.origin(template))
    for name in family.layers.unset:
        if at(layer, name):
            raise Unsupported(f"{path}.{name} is set; unset it to fuse the model")
    block = Layer(
        pre_norm=family.layers.pre_norm,
        attention=_attention(base, layer, index, inspector, path, width),
        feed_forward=_feed_forward(layer, family, inspector, path, width),
        parallel=bool(at(layer, family.layers.parallel)),
    )
    inspector.require_fitting_widths(block, width, path)
    return block


def is_checkpointed(layer: nn.Module) -> bool:
    return bool(layer.training and getattr(layer, "gradient_checkpointing", False))


def _call_sharded(
    layer: nn.Module, read: Callable[[Inspector], Layer], x: Tensor, block: BoundBlock
) -> tuple[Tensor | None, ...]:
    """FSDP's weights exist only inside the layer's call, so `read` runs there."""

    def run_block(x: Tensor) -> tuple[Tensor | None, ...]:
        return block(x, describe_for_both_passes(layer, lambda: read(Inspector())))

    with internals.no_capture():
        return layer(x, fasttx_block=run_block)


def _call_checkpointed(
    checkpoint: Callable[..., Any], description: Layer, x: Tensor, block: BoundBlock
) -> tuple[Tensor | None, ...]:
    """The recomputation does not go through the module, so no later change of its class or `forward` affects it."""
    return checkpoint(lambda x: block(x, description), x) if torch.is_grad_enabled() else block(x, description)


def as_called(layer: nn.Module, block: Layer, read: Callable[[Inspector], Layer], path: str) -> Layer | LayerModule:
    """`block`, unless FSDP or checkpointing wraps the layer's call."""
    checkpoint = internals.get_checkpoint_function(layer) if is_checkpointed(layer) else None
    options = checkpoint.keywords if isinstance(checkpoint, functools.partial) else {}
    if options.get("context_fn", noop_context_fn) is not noop_context_fn or options.get("debug"):
        raise Unsupported(
            f"the checkpoint of {path} has a context_fn or debug=True, whose torch mode must be shown stock's ops; "
            "leave that option out to fuse the model"
        )
    if hooks_on(layer) != "sharding":
        return block if checkpoint is None else LayerModule(functools.partial(_call_checkpointed, checkpoint, block))
    if not isinstance(layer, FusedLayer):
        raise Unsupported(f"{path} was added after accelerate(); call accelerate again")
    return LayerModule(functools.partial(_call_sharded, layer, read))
