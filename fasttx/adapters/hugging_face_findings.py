"""What `explain` reports for a module of a Hugging Face model. Importing this imports transformers."""

import re
from collections.abc import Sequence
from types import FunctionType

from torch import nn

from fasttx import torch_internals
from fasttx.adapters import base_model, generic, sentence
from fasttx.adapters.base_model import FusedBase
from fasttx.adapters.families import FAMILIES
from fasttx.adapters.family import LanguageHead, at
from fasttx.adapters.findings import Findings
from fasttx.adapters.generate import STOCK_LOOP, has_generation_loop, read_decoder
from fasttx.adapters.head_reading import describe_head
from fasttx.adapters.heads import FusedHead
from fasttx.adapters.member import identify, is_task_model, iter_modules_outside_bases
from fasttx.adapters.swap import stock_class, wrapped_functions
from fasttx.ops.linear import Weights
from fasttx.runtime.inspector import patched_code, patched_method
from fasttx.runtime.known_modules import hooks_on, is_input_gradient_hook
from fasttx.runtime.stack import Embedding, WeightsView
from fasttx.runtime.state import describe, state_of
from fasttx.runtime.unsupported import Unsupported

_LOSS_BYPASSED = (
    "the forward on its instance reads labels, as TRL's does; a loss computed there is not fused, "
    "and loss_only=True has no effect on it"
)
_INPUT_GRADIENT_HOOK = (
    "its frozen embeddings have the hook that gradient checkpointing adds; "
    "after training, call disable_input_require_grads() to fuse them"
)


def _describe_opaque_modules(opaque_modules: Sequence[str]) -> list[str]:
    """Return at most one line for `opaque_modules`, whose entries have the form "path (class name)"."""
    paths_by_class: dict[str, dict[str, None]] = {}
    for entry in opaque_modules:
        path, _, class_name = entry.partition(" ")
        paths_by_class.setdefault(class_name, {})[re.sub(r"\.\d+\.", ".*.", path)] = None
    if not paths_by_class:
        return []
    subject = ", ".join(f"{', '.join(paths)} {class_name}" for class_name, paths in paths_by_class.items())
    if sum(map(len, paths_by_class.values())) > 1:
        subject = f"each of {subject}"
    return [f"{subject} is called as it is, so no call is recorded; merge, unhook or replace it to fuse it too"]


def _list_fused_layer_ops(base: FusedBase, opaque_modules: Sequence[str]) -> list[str]:
    """Name the ops of the layers of `base` that run on fasttx's back end, and not as one of `opaque_modules`."""
    family, paths = base.fasttx_family, base.fasttx_family.layers
    opaque_paths = {entry.partition(" ")[0] for entry in opaque_modules}
    modules = at(base, family.stack).named_modules(prefix=family.stack)
    layer_paths = [path for path, module in modules if identify(stock_class(module)) == (family, family.layer)]

    def describe_op(op_name: str, *module_paths: str) -> list[str]:
        is_fused = [f"{layer}.{path}" not in opaque_paths for layer in layer_paths for path in module_paths]
        return [op_name if all(is_fused) else f"{op_name} (in part)"] if any(is_fused) else []

    projections = describe_op("projections", *paths.qkv, paths.out, *paths.up, paths.down)
    activation = describe_op("activation", paths.activation)
    norm = describe_op("norm", paths.attention_norm, paths.feed_forward_norm)
    groups = (["attention"], [*projections, *activation], ["dropout", "residual", *norm])
    return [" + ".join(group) for group in groups if group]


def _has_active_input_gradient_hook(base: FusedBase) -> bool:
    embeddings = at(base, base.fasttx_family.embeddings.words)
    hooks = (hook for table in torch_internals.hook_tables(embeddings) for hook in table.values())
    return hooks_on(embeddings) != "none" and any(map(is_input_gradient_hook, hooks))


def _examine_base(base: FusedBase) -> Findings:
    d = describe(base, base_model.read)
    fused = [f"{len(d.stack.layers)} layers: {', '.join(_list_fused_layer_ops(base, d.called))}"]
    if isinstance(d.stack.embedding, Embedding):
        fused.insert(0, "embedding sum" + " + norm" * (d.stack.embedding.norm.kind != "none"))
    unfused = _describe_opaque_modules(d.called)
    if not base.training and _has_active_input_gradient_hook(base):
        unfused.append(_INPUT_GRADIENT_HOOK)
    if d.padding_refusal is not None:
        unfused.append(f"all padding is computed, because {d.padding_refusal}")
    return Findings(fused, unfused, packs=d.padding_refusal is None)


def _has_wrapper_that_reads_labels(model: FusedHead) -> bool:
    """Whether a `forward` on the instance takes the `labels` argument, by parameter name or by key."""
    class_functions = wrapped_functions(type(model).forward) + wrapped_functions(stock_class(model).forward)  # type: ignore[attr-defined]
    wrappers = [fn for fn in wrapped_functions(model.forward) if type(fn) is FunctionType and fn not in class_functions]
    return any("labels" in (*fn.__code__.co_varnames, *fn.__code__.co_consts) for fn in wrappers)


def _examine_head(model: FusedHead) -> Findings:
    head = model.fasttx_head
    if head.reads == "all":
        return Findings(reads_padding=True)
    try:
        base = model.base_model
        packs = isinstance(base, FusedBase) and describe(base, base_model.read).padding_refusal is None
    except Unsupported:  # the base model says why
        return Findings()
    try:
        d = describe_head(model)
    except Unsupported as reason:
        return Findings(unfused=[str(reason)], reads_padding=True)
    if not isinstance(head, LanguageHead):
        saving = "no work on padding, which this head cannot show" + ", with use_cache=False" * (head.reads == "last")
        return Findings([saving] * (packs and head.reads != "tokens"))
    fused, unfused = [], _describe_opaque_modules(d.called)
    if _has_wrapper_that_reads_labels(model):
        unfused.append(_LOSS_BYPASSED)
    else:
        fused.append("vocabulary projection + loss" if isinstance(d.decoder, Weights | WeightsView) else "loss")
    if has_generation_loop(model):
        try:
            read_decoder(model)
            fused.append("generation loop")
        except Unsupported as reason:
            if not model.training:  # in training mode, nobody is about to generate
                unfused.append(f"{STOCK_LOOP}: {reason}")
    return Findings(fused, unfused, has_language_head=True)


def examine(module: nn.Module) -> Findings:
    """What is fused in `module` itself at this moment, and what is not. Raises Unsupported if nothing is."""
    state = state_of(module)
    if isinstance(module, generic.FusedRMSNorm):
        if patched := patched_method(module):
            raise patched_code("it", patched)
        return Findings(["RMS norm"])
    if isinstance(module, sentence.MaskedPooling):
        try:
            packs = describe(sentence.masked_base(module), base_model.read).padding_refusal is None
        except Unsupported as reason:
            return Findings(notes=[f"encode computes the padding: {reason}"])
        return Findings(["no work on padding in encode, since the pooling is masked"] * packs)
    if isinstance(state, generic.GenericState):
        is_fused, reasons = generic.describe_attention(list(iter_modules_outside_bases(module)))
        if identify(type(module))[0] is not None:
            reasons.append("it was accelerated before fasttx knew its family; call accelerate again to fuse its layers")
        elif any(
            base.__module__ in FAMILIES and base.__name__ == FAMILIES[base.__module__].base
            for base in type(module).__mro__
        ):
            reasons.append(
                "it has a forward of its own, so its layers are not fused; hold the stock model in a module instead"
            )
        return Findings(["attention"] * is_fused, reasons, reads_padding=is_task_model(module))
    if state is not None and isinstance(module, FusedHead):
        return _examine_head(module)
    if state is not None and isinstance(module, FusedBase):
        return _examine_base(module)
    if state is not None:
        cause = "its class has a forward of its own, so no head, loss or loop is fused; use the stock class for that"
        is_transformers_own = type(module).__module__.startswith("transformers.")
        return Findings(unfused=[] if is_transformers_own else [cause], reads_padding=True)
    return Findings()
