"""The modules and hooks of other libraries whose effect fasttx knows."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from fasttx import torch_internals
from fasttx.ops.linear import Weights
from fasttx.ops.norm import default_rms_eps
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime.stack import Table

Hooks = Literal["none", "sharding", "token-wise", "unknown"]


def _layer_norm(m: nn.LayerNorm) -> Norm | None:
    return Norm("layer", m.weight, m.bias, m.eps)


def _rms_norm(m: nn.RMSNorm) -> Norm | None:
    if m.eps is None and m.weight is None:
        return None
    return Norm("rms", m.weight, None, default_rms_eps(m.weight.dtype) if m.eps is None else m.eps)


def read_table(m: nn.Embedding) -> Table | None:
    if m.max_norm is not None or m.sparse or m.scale_grad_by_freq:
        return None
    return Table(m.weight, None if m.padding_idx is None else m.padding_idx % m.weight.shape[0])


# What a module computes, by where its `forward` is defined; None if it has to be called. The adapters add more.
READERS: dict[str, Callable[[Any], Any]] = {
    f"torch.nn.modules.{name}.forward": reader
    for name, reader in {
        "linear.Linear": lambda m: Weights(m.weight, m.bias),
        "linear.Identity": lambda m: NO_NORM,
        "normalization.LayerNorm": _layer_norm,
        "normalization.RMSNorm": _rms_norm,
        "activation.GELU": lambda m: {"none": "gelu", "tanh": "gelu_tanh"}.get(m.approximate),
        "activation.ReLU": lambda m: "relu",
        "activation.SiLU": lambda m: "silu",
        "sparse.Embedding": read_table,
        "dropout.Dropout": lambda m: float(m.p) if m.training else 0.0,
    }.items()
}
_ELEMENTWISE = "CELU ELU Hardsigmoid Hardswish Hardtanh LeakyReLU Mish SELU Sigmoid Softplus Softsign Tanh"
# Modules that treat each token alone, if their children do.
TOKEN_WISE: set[str] = {
    f"{name}.forward"
    for name in (
        *(f"torch.nn.modules.activation.{name}" for name in _ELEMENTWISE.split()),
        "torch.nn.modules.container.Sequential",
        "torch.ao.nn.quantized.dynamic.modules.linear.Linear",
        "torch.ao.nn.quantized.modules.embedding_ops.Embedding",
        "bitsandbytes.nn.modules.Linear4bit",
        "bitsandbytes.nn.modules.Linear8bitLt",
        "peft.tuners.lora.layer.Linear",
        "peft.tuners.lora.layer.Embedding",
        "peft.tuners.lora.bnb.Linear4bit",
        "peft.tuners.lora.bnb.Linear8bitLt",
        "peft.tuners.lora.dora.DoraLinearLayer",
        "peft.utils.other.AuxiliaryTrainingWrapper",
    )
}
# These choose their scales or outliers from their whole input, so they must be given the padding that stock gives them.
SCALED_BY_BATCH = (
    "torch.ao.nn.quantized.dynamic.modules.linear.Linear.forward",
    "bitsandbytes.nn.modules.Linear8bitLt.forward",
)
SEE_NO_TOKENS = ("parametrizations", "_packed_params")  # children that make a weight
TOKEN_WISE_LORA = ("DoraLinearVariant",)  # other variants pool over tokens, or count their positions

# Hooks by the module that defines them. transformers leaves its idle ones behind after `output_hidden_states`.
_HOOKS: tuple[tuple[str, Hooks], ...] = (
    ("transformers.utils.output_capturing", "none"),
    ("torch.distributed.fsdp.", "sharding"),
    ("torch.nn.utils.", "token-wise"),  # pruning and weight norm
    ("transformers.", "token-wise"),  # on embeddings, which are called on padded ids: input gradients and NEFTune
)


def is_input_gradient_hook(hook: object) -> bool:
    return getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads.")


def _hook_kind(m: nn.Module, hook: object) -> Hooks:
    if is_input_gradient_hook(hook):
        weight = torch_internals.tensor_tables(m)[0].get("weight")
        if weight is not None and weight.requires_grad:  # checkpointing adds this hook, which then has nothing to do
            return "none"
    for prefix, kind in _HOOKS:
        if str(getattr(hook, "__module__", "")).startswith(prefix):
            return kind
    return "unknown"


def hooks_on(m: nn.Module) -> Hooks:
    """The most intrusive kind of hook that `m` has."""
    kinds = [_hook_kind(m, hook) for table in torch_internals.hook_tables(m) for hook in table.values()]
    for kind in ("unknown", "token-wise", "sharding"):
        if kind in kinds:
            return kind
    return "none"
