"""Cross entropy, with the interface of `fasttx_kernels.loss`. An unknown label raises IndexError."""

import torch
from torch import Tensor

from fasttx_kernels.cpu.launch import Fields, count, integers, launch, matrix, on_huge_pages, optional_matrix, vector
from fasttx_kernels.interface import Labels


def _common(logits: Tensor, classes: int, labels: Labels, per_row: Tensor, stats: Tensor) -> Fields:
    if not per_row.dtype == stats.dtype == torch.float32:
        raise ValueError(f"losses and statistics are float32; got {per_row.dtype} and {stats.dtype}")
    target, weight = integers(labels.target), vector(labels.weight, classes)
    rule = (target, weight, labels.smoothing, labels.ignore_index, labels.softcap)
    return matrix(logits, classes), rule, matrix(per_row[:, None], 1), matrix(stats, 4)


def forward(
    logits: Tensor, classes: int, labels: Labels, loss: Tensor, stats: Tensor, copy: Tensor | None = None
) -> None:
    rows, copy = count(logits, labels.target, loss, stats, copy), None if copy is None else on_huge_pages(copy)
    fields = (*_common(logits, classes, labels, loss, stats), optional_matrix(copy, classes), rows, classes)
    launch("cross_entropy", fields, work=2 * logits.numel())


def backward(logits: Tensor, classes: int, labels: Labels, stats: Tensor, dloss: Tensor, dlogits: Tensor) -> None:
    """`dlogits` may be `logits` itself."""
    rows = count(logits, labels.target, dloss, stats, dlogits)
    fields = (*_common(logits, classes, labels, dloss, stats), matrix(on_huge_pages(dlogits), classes), rows, classes)
    launch("cross_entropy_backward", fields, work=2 * logits.numel())
