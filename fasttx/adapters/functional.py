"""What a routed call of `torch.nn.functional` runs: fasttx's function where that does what torch's would."""

from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.break_even import is_too_small
from fasttx.ops.checks import ArgumentError
from fasttx.ops.dispatch import autocast, autocast_dtype, is_eager, ops_are_observed
from fasttx.ops.norm_api import layer_norm, rms_norm
from fasttx.ops.recomputation import repeat_choice
from fasttx.ops.sdpa import is_left_to_torch, scaled_dot_product_attention
from fasttx.runtime import provenance
from fasttx.runtime.verdicts import judge_function
from fasttx.torch_internals import attention_is_unfused

ATTENTION = "scaled_dot_product_attention"


def _is_number(x: object) -> bool:
    return isinstance(x, (float, int))


def _serves_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: object = False,
    *,
    scale: object = None,
    enable_gqa: object = False,
) -> bool:
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):  # as under torch.fx
        return False
    # torch's back ends disagree on a mask beside the causal rule, and on one of a single dimension.
    if attn_mask is not None and (is_causal or not isinstance(attn_mask, Tensor) or attn_mask.dim() < 2):
        return False
    if not _is_number(dropout_p) or is_left_to_torch(query, key, value, attn_mask, dropout_p):
        return False
    if enable_gqa and min(query.dim(), key.dim(), value.dim()) < 3:
        return False
    return isinstance(is_causal, bool) and isinstance(enable_gqa, bool) and (scale is None or _is_number(scale))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """On a CPU the result lies in memory as torch's would, since the caller may `view` it."""
    query, mask = autocast(query), None if attn_mask is None else autocast(attn_mask)
    args = (query, autocast(key), autocast(value), mask, dropout_p, is_causal)
    out = scaled_dot_product_attention(*args, scale=scale, enable_gqa=enable_gqa)
    if not (query.is_cpu and is_eager()):
        return out
    if attention_is_unfused(*args, enable_gqa=enable_gqa):  # whose result may also be written to
        return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()
    is_batch_first = query.shape[0] == 1 or query.stride(0) == max(query.stride())
    return out if is_batch_first else torch.empty_like(query).copy_(out)


def _is_usual_norm(x: Tensor, shape: object, weight: object, bias: object, eps: object) -> bool:
    if not (isinstance(shape, (tuple, list)) and _is_number(eps)):
        return False
    if any(not isinstance(size, (int, torch.SymInt)) for size in shape):
        return False
    dtypes = {p.dtype if isinstance(p, Tensor) else None for p in (weight, bias) if p is not None}
    return dtypes <= {x.dtype} or (dtypes == {torch.float32} and autocast_dtype(x) is not None)


def _serves_layer_norm(
    input: object, normalized_shape: object, weight: object = None, bias: object = None, eps: object = 1e-5
) -> bool:
    if not isinstance(input, Tensor) or is_too_small("routed_layer", input.numel(), input):
        return False
    return _is_usual_norm(input, normalized_shape, weight, bias, eps)


def _serves_rms_norm(input: object, normalized_shape: object, weight: object = None, eps: object = None) -> bool:
    if not isinstance(input, Tensor) or is_too_small("rms", input.numel(), input):
        return False
    return _is_usual_norm(input, normalized_shape, weight, None, 0.0 if eps is None else eps)


class Function(NamedTuple):
    serves: Callable[..., bool]  # takes whatever the user's code passes; False leaves torch to answer or refuse
    run: Callable[..., Tensor]


FUNCTIONS = {
    ATTENTION: Function(_serves_attention, _attention),
    "layer_norm": Function(_serves_layer_norm, layer_norm),
    "rms_norm": Function(_serves_rms_norm, rms_norm),
}


def name_in_torch(fn: object) -> str | None:
    """The name of `fn`, if it is one of the three functions as torch defines them."""
    if type(fn) is BuiltinFunctionType:
        return ATTENTION if fn.__name__ == ATTENTION and str(fn.__module__).startswith("torch.") else None
    if type(fn) is FunctionType and provenance.defining_module(fn) == F.__name__:
        return fn.__code__.co_name if fn.__code__.co_name in FUNCTIONS else None
    return None


def is_unpatched(fn: object, name: str) -> bool:
    """Of torch's own `fn`. fasttx's functions leave some calls to `F`, which must therefore hold it still."""
    return getattr(F, name) is fn and (name == ATTENTION or judge_function(fn).patched is None)


def stand_in(original: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def call(*args: object, **kwargs: object) -> Tensor:
        serves, run = FUNCTIONS[name]
        try:
            if not ops_are_observed() and serves(*args, **kwargs) and repeat_choice(name, is_unpatched(original, name)):
                return run(*args, **kwargs)
        except (ArgumentError, TypeError):  # raised before any work; torch gives its own answer or error
            pass
        return original(*args, **kwargs)

    return call
