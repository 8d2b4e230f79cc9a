"""Reads a Hugging Face base model as a stack, through its family's table."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from fasttx.adapters import caches
from fasttx.adapters import transformers_internals as internals
from fasttx.adapters.embeddings import TableSizes, read_embedding, read_projection, table_sizes
from fasttx.adapters.family import Family, at
from fasttx.adapters.layer import as_called, is_checkpointed, read_layer
from fasttx.adapters.pooler import PoolerPart, read_pooler
from fasttx.adapters.swap import parameter_names
from fasttx.ops.linear import Weights
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.stack import Attention, Layer, LayerModule, Rotary, Stack
from fasttx.runtime.unsupported import Unsupported
from fasttx.torch_internals import children

# What transformers' own attention implementations are, by name. They differ only for queries in the padding.
_IMPLEMENTATIONS = {
    "eager": (None, "eager_mask"),
    "sdpa": ("sdpa_attention_forward", "sdpa_mask"),
    "flex_attention": ("flex_attention_forward", "flex_attention_mask"),
    **dict.fromkeys(
        ("flash_attention_2", "flash_attention_3", "flash_attention_4"),
        ("flash_attention_forward", "flash_attention_mask"),
    ),
}

Rotaries = tuple[Rotary | None, ...]


class BaseDescription(NamedTuple):
    stack: Stack
    parameters: tuple[str, ...]  # of the stock `forward`
    defaults: dict[str, Any]  # of its options, from the config
    pooler: PoolerPart | None
    sizes: TableSizes
    width: int  # of the embeddings
    causal: bool
    caches: bool  # whether it heeds `use_cache`
    attentions: tuple[Attention, ...]  # of each layer
    implementation: str
    separates_documents: bool
    checkpointed: bool
    changing_rotaries: Callable[[Tensor], Rotaries] | None  # from the call's last position; not for recordings
    called: tuple[str, ...]
    has_one_dtype: bool
    padding_refusal: str | None  # why every position must be computed, whatever the caller reads
    cache_refusal: str | None  # why the block cannot fill a cache

    @property
    def narrowest_window(self) -> int:
        """The fewest keys before a query that any layer sees."""
        return min(attention.options.left for attention in self.attentions)


def _check_config(config: PreTrainedConfig, family: Family) -> None:
    if getattr(config, "add_cross_attention", False) or getattr(config, "is_encoder_decoder", False):
        raise Unsupported("it has cross attention, which fasttx does not fuse in this family")
    if getattr(config, "is_causal", None) is not None:
        raise Unsupported("its config overrides is_causal; delete that field to fuse it")
    if reason := family.unsupported(config):
        raise Unsupported(f"{reason}, which fasttx does not fuse")


def _implementation(config: PreTrainedConfig, family: Family, inspector: Inspector) -> str:
    name = internals.attention_name(config)
    name = "sdpa" if name == "fasttx" else name
    if name not in _IMPLEMENTATIONS or (family.is_self_contained and name != "eager"):
        usual = "eager" if family.is_self_contained else "sdpa"
        raise Unsupported(f"its attention implementation is {name}; set it to '{usual}' to fuse the model")
    for registry, expected in zip(internals.attention_registries(family.module), _IMPLEMENTATIONS[name], strict=True):
        inspector.settings += internals.registry_tables(registry)
        entry = internals.registered(registry, name)
        if (entry and inspector.function(entry, f"the registry's {name} attention").rpartition(".")[2]) != expected:
            raise Unsupported(f"another function is registered as {name}; register it under a name of its own")
    return name


def _rotary(module: nn.Module, kind: str | None) -> Rotary:
    prefix = "" if kind is None else f"{kind}_"
    return Rotary(getattr(module, f"{prefix}inv_freq"), float(getattr(module, f"{prefix}attention_scaling")))


def _updated_rotaries(module: nn.Module, kinds: list[str | None], rotates: list[bool], last: Tensor) -> Rotaries:
    """The module updates its frequencies when it is called, as it does in stock."""
    updated = {}
    for kind in dict.fromkeys(kinds):
        module(last.float(), last, *([] if kind is None else [kind]))
        rotary = _rotary(module, kind)
        updated[kind] = rotary._replace(inv_freq=rotary.inv_freq.clone())  # the next call may write to it
    return tuple(updated[kind] if used else None for kind, used in zip(kinds, rotates, strict=True))


def _rotaries(
    base: PreTrainedModel, layers: list[nn.Module], blocks: list[Layer], inspector: Inspector
) -> tuple[Rotaries, Callable[[Tensor], Rotaries] | None]:
    """One for each layer and, if the frequencies depend on the length, what gives those of a call."""
    family = base.fasttx_family
    if (module := at(base, family.rotary)) is None:
        return (None,) * len(layers), None
    inspector.require(module, family.rotary, family.origin(family.classes[family.rotary]))
    kinds = [family.rotary_kind(base.config, layer, index) for index, layer in enumerate(layers)]
    rotates = [family.layers.rotates is None or bool(at(layer, family.layers.rotates)) for layer in layers]
    if not all(rotates) and (family.layers.q_norm or family.layers.k_norm or family.layers.by_head):
        raise Unsupported("a layer without rotary positions norms or reorders its heads, which fasttx does not fuse")
    rotaries = tuple(_rotary(module, kind) if used else None for kind, used in zip(kinds, rotates, strict=True))
    for kind, block in zip(kinds, blocks, strict=True):
        inv_freq, pairs = inspector.tensor(_rotary(module, kind).inv_freq, family.rotary), block.attention.head_dim // 2
        fits = inv_freq.dim() == 1 and (0 < len(inv_freq) <= pairs if family.partial_rotary else len(inv_freq) == pairs)
        if inv_freq.requires_grad or not fits:
            raise Unsupported(f"the frequencies of {family.rotary} are learned, or do not fit a head")
    if "dynamic" in str(module.rope_type) or "longrope" in str(module.rope_type):
        return rotaries, functools.partial(_updated_rotaries, module, kinds, rotates)
    return rotaries, None


def _refusal(check: Callable[[], object]) -> str | None:
    try:
        check()
    except Unsupported as reason:
        return reason.args[0]
    return None


def _require_padding_unread(base: PreTrainedModel, inspector: Inspector) -> None:
    inspector.require_independent_tokens()
    family = base.fasttx_family
    if (path := family.pooler and family.pooler.module) and (pooler := at(base, path)) is not None:
        inspector.require(pooler, path, family.origin(family.classes[path]), may_be_sharded=True)


def _require_holders(base: PreTrainedModel, paths: list[str], inspector: Inspector) -> None:
    """Each of these, and all that lies above it, is a container of the family's or else a plain list."""
    family, names = base.fasttx_family, [path.split(".") for path in dict.fromkeys(paths)]
    for path in dict.fromkeys(".".join(parts[: i + 1]) for parts in names for i in range(len(parts))):
        pattern = ".".join("*" if name.isdigit() else name for name in path.split("."))
        if pattern in family.classes:
            inspector.require(at(base, path), path, family.origin(family.classes[pattern]))
        elif type(at(base, path)) is not nn.ModuleList:
            raise Unsupported(f"{path} is no plain ModuleList; use one to fuse the model")


def _layer_paths(base: PreTrainedModel, inspector: Inspector) -> list[str]:
    """In the order in which they run."""
    family = base.fasttx_family
    _require_holders(base, [family.stack], inspector)
    listed = [f"{family.stack}.{name}" for name in children(at(base, family.stack))]
    paths = listed if family.order is None else family.order(base)
    if not paths or len(listed) > base.config.num_hidden_layers:
        raise Unsupported("it has no layers, or more than its config says; set num_hidden_layers to fuse it")
    _require_holders(base, [path.rpartition(".")[0] for path in paths], inspector)
    return paths


def _require_numbered(layers: list[nn.Module], family: Family, inspector: Inspector) -> None:
    if any(getattr(at(layer, family.layers.attention), "layer_idx", i) != i for i, layer in enumerate(layers)):
        raise Unsupported("its layers' layer_idx do not count from 0; renumber them, or pass use_cache=False")
    caches.require_stock_classes(inspector)


def read_base(base: PreTrainedModel, inspector: Inspector) -> BaseDescription:
    family, config = base.fasttx_family, base.config
    inspector.settings.append(vars(config))
    inspector.origin(base, "it", entered=True)
    paths = _layer_paths(base, inspector)
    modules = [at(base, path) for path in paths]
    _check_config(config, family)
    implementation, causal = _implementation(config, family, inspector), family.causal(config)
    has_cache = causal or family.has_decoder_forward

    words = at(base, family.embeddings.words)
    inspector.require_token_wise(words, family.embeddings.words)
    weight = words.weight if isinstance(words.weight, Tensor) else next(base.parameters())
    like = torch.empty(0, dtype=weight.dtype, device=weight.device)
    width = words.weight.shape[-1] if isinstance(words.weight, Tensor) else words.embedding_dim
    embedding = read_embedding(base, family, inspector, width)
    projection, layer_width = read_projection(base, family, inspector, width)

    blocks, layers = [], []
    for index, (path, module) in enumerate(zip(paths, modules, strict=True)):
        read = functools.partial(read_layer, base, path=path, index=index, width=layer_width)
        blocks.append(read(inspector))
        layers.append(as_called(module, blocks[-1], read, path))
        if isinstance(layers[-1], LayerModule):
            inspector.calls(module)

    rotaries, changing = _rotaries(base, modules, blocks, inspector)
    final_norm = inspector.norm(at(base, family.final_norm), family.final_norm or "", layer_width)
    stack = Stack(
        like,
        tuple(layers),
        rotaries,
        embedding,
        final_norm,
        projection,
        family.convolution(base, inspector),
        training=base.training,
    )
    if isinstance(pooler := read_pooler(base, inspector), Weights):
        stack = stack._replace(pooler=pooler)
    return BaseDescription(
        stack=inspector.finish(stack),
        parameters=parameter_names(type(base)),
        defaults={name: getattr(config, name) for name in ("output_hidden_states", "output_attentions", "return_dict")},
        pooler=pooler,
        sizes=table_sizes(base, family),
        width=width,
        causal=causal,
        caches=has_cache,
        attentions=tuple(block.attention for block in blocks),
        implementation=implementation,
        separates_documents=internals.separates_documents(type(base), has_cache),
        checkpointed=any(is_checkpointed(module) for module in modules),
        changing_rotaries=changing,
        called=tuple(inspector.called),
        has_one_dtype=inspector.has_one_dtype,
        padding_refusal=_refusal(lambda: _require_padding_unread(base, inspector)),
        cache_refusal=_refusal(lambda: _require_numbered(modules, family, inspector)) if has_cache else None,
    )
