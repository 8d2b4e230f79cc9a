"""Rotary and sinusoidal positions in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fasttx.reference.norm import Norm, normalize
from fasttx.reference.precision import disable_autocast


def frequencies(dim: int, base: float, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    """base ** (-2 i / dim), correctly rounded: a position multiplies any error in it."""
    exact = torch.float32 if device.type == "mps" else torch.float64
    return (base ** (torch.arange(0, dim, 2, dtype=exact, device=device) / -dim)).to(dtype)


def sinusoid(positions: Tensor, inv_freq: Tensor, dim: int) -> Tensor:
    angle = positions[..., None].to(inv_freq.dtype) * inv_freq
    return torch.stack([angle.sin(), angle.cos()], -1).flatten(-2)[..., :dim].contiguous()


def rotary(x: Tensor, positions: Tensor, inv_freq: Tensor, *, interleaved: bool, heads: int, scale: float) -> Tensor:
    """Rotate the first `heads` heads of [..., seq, heads, dim], and copy the rest."""
    exact = torch.promote_types(x.dtype, torch.float32)
    angle = positions[..., None, None].to(exact) * inv_freq.to(exact)
    cos, sin = angle.cos() * scale, angle.sin() * scale
    width = 2 * inv_freq.numel()
    first, second = (
        (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(width // 2), slice(width // 2, width))
    )
    a, b = x[..., :heads, first], x[..., :heads, second]
    out = x.clone(memory_format=torch.contiguous_format)
    out[..., :heads, first] = torch.addcmul(a * cos, b, sin, value=-1)
    out[..., :heads, second] = torch.addcmul(b * cos, a, sin)
    return out


def rotate_heads(
    x: Tensor,
    norms: Sequence[tuple[int, Norm]],
    positions: Tensor,
    inv_freq: Tensor,
    *,
    scale: float,
    interleaved: bool = False,
    by_head: bool = False,
) -> Tensor:
    """Normalise and rotate the heads of [..., seq, heads, dim] that `norms` counts, and copy the rest."""
    if by_head:
        x = x.unflatten(-2, (-1, 3)).transpose(-3, -2).flatten(-3, -2)
    counts = [count for count, _ in norms]
    if any(norm.kind != "none" for _, norm in norms):
        *parts, rest = x.split_with_sizes([*counts, x.shape[-2] - sum(counts)], -2)
        normed = [normalize(part, norm).to(x.dtype) for part, (_, norm) in zip(parts, norms, strict=True)]
        x = torch.cat([*normed, rest], -2)
    return rotary(x, positions, inv_freq, interleaved=interleaved, heads=sum(counts), scale=scale)


def get_score_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of `project_heads` for inputs of `dtype`.

    Stock's fp16 scores overflow once they pass 65504 before scaling, and a loss scaler skips that step. Scaled, they
    would be finite in fp16 but rounded by several units, and the gradients wrong. So they are stored in fp32.
    """
    return torch.float32 if dtype == torch.float16 else dtype


def project_heads(x: Tensor, table: Tensor, scale: float) -> Tensor:
    if (dtype := get_score_dtype(x.dtype)) != x.dtype:
        with disable_autocast(x):
            return project_heads(x.to(dtype), table.to(dtype), scale)
    return torch.einsum("...hd,nhd->...hn", x, table * scale)
