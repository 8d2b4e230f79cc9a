"""The two sets of launchers behind the ops."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.dispatch import HAS_TRITON, has_kernels
from fasttx_kernels import cpu
from fasttx_kernels.cpu import activation as cpu_activation
from fasttx_kernels.cpu import attention as cpu_attention
from fasttx_kernels.cpu import loss as cpu_loss
from fasttx_kernels.cpu import norm as cpu_norm
from fasttx_kernels.cpu import positions as cpu_positions
from fasttx_kernels.cpu.launch import on_huge_pages

# oneDNN multiplies half precision on AMX tiles, which have several times the rate of our vector units.
_HAS_AMX = bool(torch.cpu.get_capabilities().get("amx_bf16"))
_HAS_BF16_DOT = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
MAX_ROWS_BESIDE_AMX = 16  # up to here, reading the weights takes longer than multiplying by them
MAX_ROWS_UNCAST = 48  # up to here, fp32 weights as they lie keep up with bf16 products on autocast's cached copies


class Launchers(NamedTuple):
    attention: ModuleType  # each of these four has `forward` and `backward`
    norm: ModuleType
    loss: ModuleType
    rotary: ModuleType
    activation: Callable[..., None]
    product: Callable[[Tensor, Tensor, Tensor | None, Tensor], Tensor]  # x @ weight.T + bias, into the last argument
    table_gradient: Callable[[Tensor, Tensor, int, int], Tensor]  # (drows, index, size, padding row)
    loss_with_gradient: Callable[..., None] | None  # a forward that turns the logits into their gradient
    class_alignment: int  # products onto a vocabulary want a multiple of this many columns


def is_left_to_amx(dtype: torch.dtype, rows: int) -> bool:
    return _HAS_AMX and dtype != torch.float32 and rows > MAX_ROWS_BESIDE_AMX


def multiplies_in_fp32(dtype: torch.dtype) -> bool:
    """Whether products on weights of this dtype gain nothing from inputs of 16 bits."""
    return not (_HAS_AMX or (_HAS_BF16_DOT and dtype == torch.bfloat16 and cpu.instruction_set() == "avx512"))


def repays_casting_weights(dtype: torch.dtype, rows: int) -> bool:
    """Whether a product under autocast is faster in its dtype than on the fp32 weights."""
    return _HAS_BF16_DOT and dtype == torch.bfloat16 and rows > MAX_ROWS_UNCAST


def _torch_product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.mm(x, weight.T, out=out) if bias is None else torch.addmm(bias, x, weight.T, out=out)


def _cpu_product(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    # oneDNN pairs up a transposed bf16 operand faster: a weight's gradient takes it 0.4 to 0.97 of our time.
    is_left_to_onednn = _HAS_BF16_DOT and x.dtype == torch.bfloat16 and x.stride(1) != 1
    if is_left_to_onednn or is_left_to_amx(x.dtype, x.shape[0]):
        return _torch_product(x, weight, bias, out)
    if bias is None and out.stride(1) != 1:  # the gradient of a weight that is stored [in, out]
        return cpu.linear(weight, [(x, None)], out=out.T).T
    return cpu.linear(x, [(weight, None if bias is None else bias.contiguous())], out=out)


def _torch_table_gradient(drows: Tensor, index: Tensor, size: int, padding: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(drows, index.clamp(0, size - 1), size, padding, False)


def _cpu_table_gradient(drows: Tensor, index: Tensor, size: int, padding: int) -> Tensor:
    gradient = on_huge_pages(drows.new_empty((size, drows.shape[1]))).zero_().index_add_(0, index, drows)
    if padding >= 0:
        gradient[padding] = 0
    return gradient


_CPU = Launchers(
    attention=cpu_attention,
    norm=cpu_norm,
    loss=cpu_loss,
    activation=cpu_activation.activation,
    rotary=cpu_positions,
    product=_cpu_product,
    table_gradient=_cpu_table_gradient,
    loss_with_gradient=None,
    class_alignment=1,
)
if HAS_TRITON:
    from fasttx_kernels import activation, loss, norm, positions
    from fasttx_kernels.attention import launcher

    _TRITON = Launchers(
        attention=launcher,
        norm=norm,
        loss=loss,
        activation=activation.activation,
        rotary=positions,
        product=_torch_product,
        table_gradient=_torch_table_gradient,
        loss_with_gradient=loss.forward_with_gradient,
        class_alignment=64,  # cuBLAS is seven times slower onto 50257 columns than onto 50304
    )


def launchers(x: Tensor) -> Launchers:
    return _CPU if x.is_cpu and not has_kernels(x) else _TRITON


def weight_gradient(dy: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """dy.T @ x in the weight's own order, [out, in] or [in, out], so that autograd need not copy it."""
    out = dy.new_empty(weight.T.shape).T if weight.stride(0) == 1 else dy.new_empty(weight.shape)
    return launchers(dy).product(dy.T, x.T, None, out)
