"""The highest logits of a head, from an 8-bit copy of its weights and the few true rows that this cannot rule out."""

import torch
from torch import Tensor

from fasttx_kernels.cpu import library
from fasttx_kernels.cpu.launch import Fields, address, count, launch, matrix, new_rows, on_huge_pages, vector


class Screen:
    """It copies `weight`, fp32 [classes, depth] with adjacent columns, and so holds only until that changes."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        if weight.dtype != torch.float32:
            raise ValueError(f"only a float32 head can be screened; got {weight.dtype}")
        classes, depth = weight.shape
        pitch = depth + -depth % library.native.CODE_MULTIPLE
        codes = weight.new_empty((classes, pitch), dtype=torch.int8)
        scales = weight.new_empty(classes, dtype=torch.float32)
        # Aliases keep the storages alive even if a parameter's `data` is replaced.
        self._weight, self._bias = weight.detach(), None if bias is None else bias.detach()
        self._codes, self._scales = on_huge_pages(codes), scales
        launch("fill_screen", (self._build_fields(),), work=weight.numel())

    def _build_fields(self) -> Fields:
        """Return the `Screen` field for one launch. An address is not cached, because `share_memory_` changes it."""
        classes, depth = self._weight.shape
        head = matrix(self._weight, depth), vector(self._bias, classes), classes
        return head, address(self._codes), address(self._scales), depth, self._codes.shape[1]

    def top_logits(self, x: Tensor, keep: int, exempt: Tensor | None = None) -> Tensor:
        """The logits of `x`, but -inf for most that are below their row's `keep` highest.

        `exempt` is bool [rows, classes]. Such a class always gets its logit, and does not count among the highest.
        """
        classes, depth = self._weight.shape
        out = new_rows(x, classes, dtype=torch.float32)
        if keep < 1:
            raise ValueError(f"at least one logit must be kept; got {keep}")
        if exempt is not None and not (
            exempt.dtype == torch.bool and exempt.shape == out.shape and exempt.is_contiguous()
        ):
            raise ValueError(
                f"expected contiguous flags of shape {list(out.shape)}; got {exempt.dtype} {list(exempt.shape)}"
            )
        screen = self._build_fields()
        fields = (matrix(x, depth, strided=True), screen, address(exempt), matrix(out, classes), count(x), keep)
        launch("top_logits", fields, work=self._weight.numel())
        return out
