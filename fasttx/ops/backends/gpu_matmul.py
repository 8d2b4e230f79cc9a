"""Projections in inference that beat cuBLAS: on few rows, with an activation fused in, or in fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx.ops.dispatch import autocast_dtype, path_is_on, triton_reads
from fasttx.ops.linear import Weights, is_trained, joined_bias
from fasttx.ops.rows import as_rows
from fasttx_kernels import matmul, matmul_fp32, switches
from fasttx_kernels.launch import hardware

MIN_FP32_ROWS = 1024  # fewer leave most multiprocessors without a tile


def _biases(weights: Sequence[Weights]) -> list[Tensor] | None:
    return [w.bias for w in weights if w.bias is not None] or None


def join(weights: Sequence[Weights]) -> Weights:
    """One matrix, made anew in each call: nothing tells when an optimiser or a merge has edited a weight."""
    if len(weights) == 1:
        return weights[0]
    return Weights(torch.cat([w.weight for w in weights]), joined_bias(weights))


def _operands_fit(x: Tensor, weights: Sequence[Weights]) -> bool:
    """The kernels have neither a backward nor an op for torch.compile."""
    if torch.compiler.is_compiling() or is_trained(x, weights):
        return False
    first = weights[0].weight
    alike = all(w.weight.dtype == x.dtype and w.weight.stride() == first.stride() for w in weights)
    fits = first.device == x.device and first.shape[1] == x.shape[-1] and autocast_dtype(x) in (None, x.dtype)
    dense = x.is_contiguous() and all(bias.is_contiguous() for bias in _biases(weights) or ())
    return alike and fits and dense and x.numel() > 0


def _has_few_rows(x: Tensor) -> bool:
    return x.numel() <= matmul.FEW_ROWS * x.shape[-1]


def serves_fp32(x: Tensor, weights: Sequence[Weights]) -> bool:
    """Where the user allows TF32, cuBLAS needs one product for our three."""
    if x.dtype != torch.float32 or not path_is_on("fp32", x) or not _operands_fit(x, weights):
        return False
    depth = x.shape[-1]
    suits = x.numel() >= MIN_FP32_ROWS * depth and depth % matmul_fp32.DEPTH_MULTIPLE == 0
    return suits and hardware(x).arch == 90 and torch.backends.cuda.matmul.fp32_precision != "tf32"


def serves(x: Tensor, weights: Sequence[Weights], kind: str) -> bool:
    if x.dtype == torch.float32:
        return serves_fp32(x, weights)
    if not _operands_fit(x, weights):
        return False
    if _has_few_rows(x):
        return True
    # The hardware's tanh is too coarse for fp16, and TMA wants 16-byte rows.
    if len(weights) > 1 or kind == "identity" or x.dtype != torch.bfloat16 or not path_is_on("matmul", x):
        return False
    weight = weights[0].weight
    aligned = not (weight.shape[0] % 8 or weight.shape[1] % 8 or weight.data_ptr() % 16 or x.data_ptr() % 16)
    return aligned and (weight.is_contiguous() or weight.T.is_contiguous()) and hardware(x).arch == 90


def project(x: Tensor, weights: Sequence[Weights], kind: str) -> Tensor:
    """activation(x @ weights.T + biases)."""
    out = x.new_empty((*x.shape[:-1], sum(w.weight.shape[0] for w in weights)))
    matrices = [w.weight for w in weights]
    if x.dtype == torch.float32:
        switches.used_paths.add("fp32")
        matmul_fp32.product(as_rows(x), matrices, joined_bias(weights), as_rows(out), kind)
    elif _has_few_rows(x):
        matmul.few_rows(as_rows(x), matrices, _biases(weights), as_rows(out), kind)
    else:
        matmul.many_rows(as_rows(x), weights[0].weight, weights[0].bias, as_rows(out), kind)
    return out


def serves_partial_sums(x: Tensor, w: Weights) -> bool:
    if x.dtype == torch.float32 or not path_is_on("matmul", x):
        return False
    return _operands_fit(x, [w]) and _has_few_rows(x) and triton_reads(x, w.weight, w.bias)


def partial_sums(x: Tensor, w: Weights) -> Tensor:
    """fp32 [parts, ..., out], whose sum is the projection. Splitting gives few rows enough programs."""
    switches.used_paths.add("matmul")
    rows = as_rows(x)
    splits = min(max(w.weight.shape[1] // 768, 1), 4 if rows.shape[0] <= 128 else 2)
    parts = x.new_empty((splits, *x.shape[:-1], w.weight.shape[0]), dtype=torch.float32)
    matmul.few_rows(rows, [w.weight], _biases([w]), as_rows(parts), "identity")
    return parts
