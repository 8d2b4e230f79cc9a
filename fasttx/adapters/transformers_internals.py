"""Every private name of transformers that fasttx uses, and what it knows of that library's own modules."""

import dataclasses
import inspect
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    Cache,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    masking_utils,
    modeling_outputs,
    modeling_utils,
)
from transformers.integrations import sdpa_attention
from transformers.loss import loss_utils
from transformers.utils import ModelOutput, output_capturing

from fasttx.runtime import provenance
from fasttx.runtime.inspector import Inspector, named_activation
from fasttx.runtime.known_modules import READERS, TOKEN_WISE
from fasttx.runtime.stack import WeightsView
from fasttx.runtime.unsupported import Unsupported
from fasttx.torch_internals import assume_constant_result

OLDEST, NEWEST_TESTED = (5, 17), (5, 27)
VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
if VERSION < OLDEST:
    raise ImportError(f"fasttx needs transformers 5.17 or later; found {transformers.__version__}")

_FIELDS = {field.name for field in dataclasses.fields(modeling_outputs.BaseModelOutputWithPast)}
CACHE = "cache" if "cache" in _FIELDS else "past_key_values"
CACHE_NAMES = (CACHE, "past_key_values")
GENERATION_STEPS = "_sample"  # the stock loop, from which all its other steps are reached


def _conv1d(m: Any) -> WeightsView | None:
    return WeightsView(m.weight, m.bias, transposed=True) if m.bias is not None and m.weight.shape[-1] == m.nf else None


def _gelu(m: nn.Module) -> str | None:
    """These modules call their `act`, which is torch's function or a method of their own."""
    if (name := named_activation(m.act)) is None and not (inspect.ismethod(m.act) and m.act.__self__ is m):
        raise Unsupported(f"the `act` of a {type(m).__name__} is replaced; use a stock activation module there")
    return name


READERS["transformers.pytorch_utils.Conv1D.forward"] = _conv1d
for _name, _reader in {
    "GELUActivation": _gelu,
    "GELUTanh": _gelu,
    "NewGELUActivation": lambda m: "gelu_tanh",
    "FastGELUActivation": lambda m: "gelu_tanh",
    "SiLUActivation": lambda m: "silu",
}.items():
    READERS[f"transformers.activations.{_name}.forward"] = _reader
for _name in ("QuickGELU", "ClippedGELU", "AccurateGELU", "Mish", "Linear", "Laplace", "ReLUSquared"):
    TOKEN_WISE.add(f"transformers.activations.{_name}Activation.forward")


def attention_name(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_name(config: PreTrainedConfig, name: str) -> None:
    """For this config alone: the public setter also overwrites every config nested in it."""
    config._attn_implementation_internal = name


def attention_registries(module_name: str) -> list[Any]:
    """The registries of attention functions and of masks, as the code in that module finds them."""
    attention = getattr(sys.modules[module_name], "ALL_ATTENTION_FUNCTIONS", modeling_utils.ALL_ATTENTION_FUNCTIONS)
    return [attention, masking_utils.ALL_MASK_ATTENTION_FUNCTIONS]


def registry_tables(registry: Any) -> list[dict[str, Any]]:
    return [registry._local_mapping, registry._global_mapping]


def registered(registry: Any, name: str) -> object:
    """The entry, or None."""
    return registry._local_mapping.get(name, registry._global_mapping.get(name))


@assume_constant_result
def _sdpa_refuses_softcap() -> bool:
    return "softcap" in provenance.judge_function(sdpa_attention.sdpa_attention_forward).strings


def applies_softcap(config: PreTrainedConfig) -> bool:
    """Older releases pass over a soft cap under "sdpa", and newer ones raise."""
    if attention_name(config) != "sdpa":
        return True
    if _sdpa_refuses_softcap():
        raise Unsupported(
            "its scores have a soft cap, which 'sdpa' refuses; set the attention implementation to 'eager'"
        )
    return False


def require_no_hub_kernels(attention: nn.Module, inspector: Inspector, path: str) -> None:
    """`kernelize` replaces the functions that an attention module calls, for that module alone."""
    for function in vars(attention).get("_kernel_funcs", {}).values():
        inspector.settings.append(vars(function))
        if "forward" in vars(function):
            raise Unsupported(f"{path} calls a kernel from the hub; load the model without use_kernels to fuse it")


@assume_constant_result
def separates_documents(cls: type, causal: bool) -> bool:
    """Whether a base model keeps apart the documents that `position_ids` packs into a row."""
    masks = getattr(cls, "_create_attention_masks", None)
    return causal if masks is None else "position_ids" in inspect.signature(masks).parameters


_POST_INIT = ModelOutput.__post_init__


def model_output(cls: Any, fields: dict[str, Any]) -> Any:
    """`cls(**fields)`, whose checks take a hundredth of a small encoder's call on a CPU."""
    if VERSION > NEWEST_TESTED or cls.__post_init__ is not _POST_INIT or torch.compiler.is_compiling():
        return cls(**fields)
    output = OrderedDict.__new__(cls)
    attributes = vars(output)
    for name in cls.__dataclass_fields__:
        attributes[name] = value = fields.get(name)
        if value is not None:
            OrderedDict.__setitem__(output, name, value)
    return output


def recorded_outputs(model: PreTrainedModel) -> tuple[str, ...]:
    """The fields that `output_hidden_states` and `output_attentions` add, in the order that stock adds them."""
    return tuple(model._can_record_outputs or ("hidden_states", "attentions"))


class no_capture:
    """Keeps hooks left by `output_hidden_states` from handing packed tokens to a model further out.

    After an interrupt the collector may stay empty, which is harmless. A generator would restore a stale one later.
    """

    def __enter__(self) -> None:
        self._token = output_capturing._active_collector.set({})

    def __exit__(self, *exception: object) -> None:
        output_capturing._active_collector.reset(self._token)


def get_checkpoint_function(layer: Any) -> Callable[..., Any]:
    """Return the function, like `torch.utils.checkpoint.checkpoint`, that a checkpointed layer runs `forward` in."""
    return layer._gradient_checkpointing_func


def is_users_cache(cache: Cache | None) -> bool:
    return getattr(cache, "_is_user_defined", False)


def loss_function(model: PreTrainedModel, inspector: Inspector) -> Any:
    """What `model.loss_function` gives, without its warning."""
    if "_loss_function" in vars(model):
        return model._loss_function
    inspector.settings.append(loss_utils.LOSS_MAPPING)
    return loss_utils.LOSS_MAPPING.get(getattr(model, "loss_type", None), loss_utils.LOSS_MAPPING["ForCausalLM"])


def padding_token(generation_config: GenerationConfig) -> Tensor | None:
    return generation_config._pad_token_tensor


def mask_length(generation_config: GenerationConfig, ids: Tensor) -> int:
    """The columns of a mask that `generate` has dropped because it holds no padding."""
    return getattr(generation_config, "_mask_length", ids.shape[1])


def prefill(model: PreTrainedModel, ids: Tensor, generation_config: GenerationConfig, inputs: dict[str, Any]) -> Any:
    """The stock loop's first call of the model, on the tokens that the cache lacks."""
    return model._prefill(ids, generation_config, inputs)


def update_model_inputs(model: PreTrainedModel, output: Any, inputs: dict[str, Any], token_count: int) -> None:
    """Give the stock loop's `inputs` the cache of `output`, and extend their mask and positions by `token_count`."""
    inputs.update(model._update_model_kwargs_for_generation(output, inputs, num_new_tokens=token_count))


class DecodingMethods:
    """Gives the methods that `generate` chooses among names that a subclass can rely on."""

    def fasttx_sample(self, stock: Callable[..., object], *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def fasttx_other_method(self, name: str, stock: Callable[..., object], *args: object, **kwargs: object) -> Any:
        raise NotImplementedError

    def _sample(self, *args: object, **kwargs: object) -> Any:
        return self.fasttx_sample(super()._sample, *args, **kwargs)  # type: ignore[misc]

    def _beam_search(self, *args: object, **kwargs: object) -> Any:
        return self.fasttx_other_method("beam search", super()._beam_search, *args, **kwargs)  # type: ignore[misc]

    def _assisted_decoding(self, *args: object, **kwargs: object) -> Any:
        return self.fasttx_other_method("assisted decoding", super()._assisted_decoding, *args, **kwargs)  # type: ignore[misc]
