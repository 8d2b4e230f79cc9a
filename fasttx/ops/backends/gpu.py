"""Which calls the GPU kernels serve."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.ops.backends import gpu_matmul as matmul
from fasttx.ops.backends.fused import FusedBackend
from fasttx.ops.backends.padded_attention import Attended
from fasttx.ops.dispatch import has_kernels, is_plain, needs_grad, path_is_on, triton_reads
from fasttx.ops.fused import attention, loss
from fasttx.ops.fused.positions import sinusoid
from fasttx.ops.linear import Branch, Projection, Weights, as_weights
from fasttx.reference.attention import Options
from fasttx.reference.tokens import Progress
from fasttx_kernels import tokens as token_kernels

WIDEST_HEAD = 256


def _joinable(x: Tensor, projections: Sequence[Projection]) -> list[Weights] | None:
    weights = as_weights(projections)
    return weights if weights is not None and triton_reads(x, *[w.weight for w in weights]) else None


class GpuBackend(FusedBackend):
    """The Triton kernels, and the Gluon and CUDA C++ ones that are switched on."""

    @property
    def name(self) -> str:
        return "Triton kernels"

    def reads(self, x: Tensor, *others: Tensor | None) -> bool:
        return triton_reads(x, *others)

    def serves_attention(self, q: Tensor, k: Tensor | None, v: Tensor | None, o: Options) -> bool:
        fits = q.shape[3] <= WIDEST_HEAD and (v is None or v.shape[3] <= WIDEST_HEAD)
        return fits and super().serves_attention(q, k, v, o)

    def project(self, x: Tensor, projections: Sequence[Projection]) -> Tensor:
        stays_with_cublas = len(projections) == 1 and not (x.dtype == torch.float32 and path_is_on("fp32", x))
        if stays_with_cublas or (weights := _joinable(x, projections)) is None:
            return super().project(x, projections)
        if matmul.serves(x, weights, "identity"):
            return matmul.project(x, weights, "identity")
        joined = matmul.join(weights)
        return F.linear(x, joined.weight, joined.bias)

    def project_branch(self, x: Tensor, projection: Projection, dropout_p: float) -> Branch:
        if isinstance(projection, Weights) and not dropout_p and matmul.serves_partial_sums(x, projection):
            return Branch(matmul.partial_sums(x, projection))
        return super().project_branch(x, projection, dropout_p)

    def expand(self, x: Tensor, up: Sequence[Projection], kind: str, gated: bool, dropout_p: float) -> Tensor:
        if not gated and not dropout_p and (weights := _joinable(x, up)) and matmul.serves(x, weights, kind):
            return matmul.project(x, weights, kind)
        return super().expand(x, up, kind, gated, dropout_p)

    def sinusoid(self, positions: Tensor, inv_freq: Tensor, dim: int) -> Tensor:
        serves = triton_reads(inv_freq, positions) and not needs_grad(positions, inv_freq)
        return (sinusoid if serves else super().sinusoid)(positions, inv_freq, dim)

    def attend_cache(self, q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Options, lse: bool = False) -> Attended:
        unmasked = o.key_mask is o.mask is o.bias is o.buckets is o.key_range is None and o.right >= 0
        if not unmasked or o.dropout_p or needs_grad(q, k, v) or not self.serves_attention(q, k, v, o):
            return super().attend_cache(q, k, v, lengths, o, lse)
        out, log = attention.attend_cache(q, k, v, lengths, o)
        return out, log if lse else None

    def vocabulary_logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.shape[0] % 8 == 0 or x.shape[0] < loss.MIN_ROWS_TO_ALIGN or not triton_reads(x, weight, bias):
            return super().vocabulary_logits(x, weight, bias)
        return loss.aligned_logits(x, weight, bias)

    def summarize_batch(
        self, flags: tuple[Tensor | None, ...], indices: list[tuple[Tensor, int]], like: Tensor
    ) -> Tensor:
        for x in (like, *flags, *[index for index, _ in indices]):
            if x is not None and not (is_plain(x) and has_kernels(x)):
                return super().summarize_batch(flags, indices, like)
        summary = like.new_empty((like.shape[0], 7), dtype=torch.int32)
        token_kernels.summarize_batch(flags, indices, summary, like.shape[1])
        return summary

    def append_best(self, scores: Tensor, progress: Progress) -> None:
        if triton_reads(scores) and scores.stride(1) == 1:
            token_kernels.choose(scores, progress)
        else:
            super().append_best(scores, progress)
