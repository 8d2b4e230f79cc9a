"""The public norm functions: their argument checks and shapes."""

from collections.abc import Sequence
from typing import Literal, overload

import torch
from torch import Tensor
from torch.overrides import has_torch_function_variadic

from fasttx.ops.backends import PLAIN, choose_backend
from fasttx.ops.break_even import is_too_small, pays
from fasttx.ops.checks import ArgumentError, check_device, check_floating, check_number, check_probability, check_shape
from fasttx.ops.dispatch import is_eager, is_for_cpu_kernels, needs_grad, uses_kernels
from fasttx.ops.norm import Normed, autocast_norm_dtype, default_rms_eps
from fasttx.reference.norm import Norm
from fasttx.torch_internals import is_any_autocast_enabled
from fasttx_kernels import extension
from fasttx_kernels.cpu.small_calls import dense_norm


def _torch_adds_faster(x: Tensor, residual: Tensor, norm: Norm, dropout_p: float) -> bool:
    case = "norm_dropout" if dropout_p else "rms" if norm.kind == "rms" else "add_layer"
    if case == "add_layer" and needs_grad(x, residual, norm.weight, norm.bias):
        case = "add_layer_training"
    return is_too_small(case, x.numel(), x)


def _checked(
    x: Tensor, residual: Tensor | None, norm: Norm, dropout_p: float = 0.0, keep_total: bool = False
) -> Normed:
    check_floating("input", x)
    check_number("eps", norm.eps)
    check_probability("dropout_p", dropout_p)
    if x.dim() == 0:
        raise ArgumentError("input must have a dimension to normalise over; got a scalar")
    check_shape("residual", residual, x.shape)
    check_shape("weight", norm.weight, x.shape[-1:])
    check_shape("bias", norm.bias, x.shape[-1:])
    check_device("input", x, residual=residual, weight=norm.weight, bias=norm.bias)
    backend = PLAIN if residual is not None and _torch_adds_faster(x, residual, norm, dropout_p) else choose_backend(x)
    return backend.add_norm(
        x, residual, norm, dropout_p=dropout_p, dtype=autocast_norm_dtype(x, norm), keep_total=keep_total
    )


def _add_norm(
    x: Tensor, residual: Tensor, norm: extension.Norm, dropout_p: float, return_sum: bool
) -> Tensor | tuple[Tensor, Tensor]:
    is_dense = not dropout_p and is_for_cpu_kernels(x) and is_eager()
    if is_dense and (y_and_total := dense_norm(x, residual, norm, return_sum)):
        y, total = y_and_total
    else:
        y, _, total = _checked(x, residual, Norm(*norm), dropout_p, return_sum)
    return (y, total) if return_sum and total is not None else y


def _over_trailing(x: Tensor, normalized_shape: Sequence[int], norm: Norm) -> Tensor:
    shape = tuple(normalized_shape)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ArgumentError(
            f"Given normalized_shape={list(shape)}, expected input with shape [*, {str(list(shape))[1:]}, "
            f"but got {list(x.shape)}"
        )
    if len(shape) == 1:
        return _checked(x, None, norm).y
    check_shape("weight", norm.weight, shape)
    check_shape("bias", norm.bias, shape)
    weight, bias = (None if p is None else p.flatten() for p in (norm.weight, norm.bias))
    return _checked(x.flatten(-len(shape)), None, norm._replace(weight=weight, bias=bias)).y.view(x.shape)


def _small_call(
    x: Tensor, shape: Sequence[int], kind: str, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    """The way past the checks for inference calls that are bound by the host. Both routes make their own."""
    if not is_eager() or x.is_nested or len(shape) != 1 or not x.dim() or x.shape[-1] != shape[0]:
        return None
    on_cpu = is_for_cpu_kernels(x)
    if not on_cpu and (not extension.serves(x) or is_any_autocast_enabled() or needs_grad(x, weight, bias)):
        return None
    y_and_total = (dense_norm if on_cpu else extension.norm)(x, None, (kind, weight, bias, eps, 0.0), False)
    return y_and_total[0] if y_and_total else None


def _layer_training_pays(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Only in one dtype, since torch refuses most mixtures."""
    alike = all(p is None or p.dtype == x.dtype for p in (weight, bias))
    return alike and pays("layer_training", x.numel(), x, weight, bias)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """A stand-in for `torch.nn.functional.layer_norm`."""
    case = "layer_training" if input.requires_grad and torch.is_grad_enabled() else "layer"
    if is_too_small(case, input.numel(), input) and not has_torch_function_variadic(input, weight, bias):
        return torch.layer_norm(input, normalized_shape, weight, bias, eps)  # what F.layer_norm calls
    if (y := _small_call(input, normalized_shape, "layer", weight, bias, eps)) is not None:
        return y
    if not (uses_kernels(input, weight, bias) or _layer_training_pays(input, weight, bias)):
        return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)
    return _over_trailing(input, normalized_shape, Norm("layer", weight, bias, eps))


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """A stand-in for `torch.nn.functional.rms_norm`."""
    eps = default_rms_eps(input.dtype) if eps is None else eps
    if (y := _small_call(input, normalized_shape, "rms", weight, None, eps)) is not None:
        return y
    if not (uses_kernels(input, weight) or pays("rms", input.numel(), input, weight)):
        return torch.nn.functional.rms_norm(input, list(normalized_shape), weight, eps)
    return _over_trailing(input, normalized_shape, Norm("rms", weight, None, eps))


@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: Literal[False] = False,
    eps: float = ...,
    dropout_p: float = ...,
) -> Tensor: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: Literal[True],
    eps: float = ...,
    dropout_p: float = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    return_sum: bool,
    eps: float = ...,
    dropout_p: float = ...,
) -> Tensor | tuple[Tensor, Tensor]: ...
def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    eps: float = 1e-5,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`layer_norm(dropout(x) + residual)` over the last dimension; with `return_sum`, also the sum."""
    return _add_norm(x, residual, ("layer", weight, bias, eps, 0.0), dropout_p, return_sum)


@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    return_sum: Literal[False] = False,
    eps: float = ...,
    dropout_p: float = ...,
) -> Tensor: ...
@overload
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    return_sum: Literal[True],
    eps: float = ...,
    dropout_p: float = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, *, return_sum: bool, eps: float = ..., dropout_p: float = ...
) -> Tensor | tuple[Tensor, Tensor]: ...
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    return_sum: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`rms_norm(dropout(x) + residual)` over the last dimension; with `return_sum`, also the sum."""
    return _add_norm(x, residual, ("rms", weight, None, eps, 0.0), dropout_p, return_sum)
