"""The C++ kernels on fp32 activations between weights of 16 bits, in inference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx.ops.backends.cpu import CpuBackend
from fasttx.ops.linear import Projection, Weights
from fasttx.reference.norm import NO_NORM


class WideCpuBackend(CpuBackend):
    """Every projection is `Weights`, and gives fp32."""

    def _multiplies(self, x: Tensor, weights: Sequence[Weights]) -> bool:
        return True

    def _fitted(self, x: Tensor, projections: Sequence[Projection]) -> Sequence[Projection]:
        """Weights that the kernel cannot read go to PyTorch, which wants them in fp32."""
        if self._readable_weights(x, projections) is not None:
            return projections
        return [Weights(weight.float(), None if bias is None else bias.float()) for weight, bias in projections]  # type: ignore[misc]

    def project(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        if x.dtype != torch.float32:  # DeBERTa projects a table of its own
            x = self.add_norm(x, None, NO_NORM, dtype=torch.float32).y
        return super().project(x, self._fitted(x, projections))

    def expand(self, x: Tensor, up: Sequence[Projection], kind: str, gated: bool, dropout_p: float) -> Tensor:
        return super().expand(x, self._fitted(x, up), kind, gated, dropout_p)
