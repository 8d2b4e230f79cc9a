"""Norms, residual adds and embeddings in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm(NamedTuple):
    kind: str  # "layer", "rms" or "none"
    weight: Tensor | None = None
    bias: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0  # added to the weight in at least fp32, as Gemma adds 1


NO_NORM = Norm("none")


class Lookup(NamedTuple):
    """Rows of a table; without `rows`, the table as it stands."""

    table: Tensor
    rows: Tensor | None = None
    padding_idx: int | None = None
    scale: Tensor | None = None  # one number, which is rounded to the table's dtype and multiplies the rows


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.kind == "none":
        return x
    weight, bias = norm.weight, norm.bias
    if norm.offset and weight is not None:
        weight = weight.to(torch.promote_types(weight.dtype, torch.float32)) + norm.offset
    if (weight is not None and weight.dtype != x.dtype) or (bias is not None and bias.dtype != x.dtype):
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        weight, bias = (None if p is None else p.to(x.dtype) for p in (weight, bias))
    width = int(x.shape[-1]) if torch.jit.is_tracing() else x.shape[-1]  # ONNX wants a constant
    if norm.kind == "rms":
        return F.rms_norm(x, [width], weight, norm.eps)
    return torch.layer_norm(x, [width], weight, bias, norm.eps)


def add(x: Tensor, shift: Tensor | None, dropout_p: float, residual: Tensor | None) -> Tensor:
    if shift is not None:
        x = x + shift.to(x.dtype)
    if dropout_p:
        x = F.dropout(x, dropout_p)
    return x if residual is None else residual + x


def look_up(x: Lookup) -> Tensor:
    rows = x.table if x.rows is None else F.embedding(x.rows, x.table, x.padding_idx)
    return rows if x.scale is None else rows * x.scale.to(rows.dtype)


def embed(lookups: Sequence[Lookup], norm: Norm, dropout_p: float, dtype: torch.dtype | None = None) -> Tensor:
    """The result has `dtype`, or that of the sum, whatever the dtype of the norm's weight."""
    total, *others = map(look_up, lookups)
    total = sum(others, total)
    return F.dropout(normalize(total, norm).to(dtype or total.dtype), dropout_p)
