"""Rotary positions, worked out another way than the reference's."""

import torch


def stock_rotary(x, positions, width, interleaved):
    """As complex numbers, with angles in fp32 unless the data is float64.

    The frequencies are correctly rounded: over the few angles of a test, an fp32 `pow` is a noisy yardstick.
    """
    exact = torch.promote_types(x.dtype, torch.float32)
    inv_freq = 10000 ** -(torch.arange(0, width, 2, dtype=torch.float64, device=x.device) / width)
    angle = positions[..., None, None] * inv_freq.to(exact)
    pairs = x[..., :width].to(exact).unflatten(-1, (-1, 2) if interleaved else (2, -1))
    rotated = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * torch.polar(torch.ones_like(angle), angle)
    rotated = torch.stack([rotated.real, rotated.imag], -1 if interleaved else -2).flatten(-2)
    return torch.cat([rotated.to(x.dtype), x[..., width:]], -1)


def inverse_frequencies(width, device):
    """Those of `stock_rotary`."""
    return (10000 ** -(torch.arange(0, width, 2, dtype=torch.float64, device=device) / width)).float()


def stock_rotate_heads(x, groups, positions, width, by_head=False):
    """Each group is (heads, weight or None, eps, offset). The norm is Gemma's: all in fp32, and rounded once."""
    if by_head:
        x = torch.cat([x[..., i::3, :] for i in range(3)], -2)
    parts, start = [], 0
    for heads, weight, eps, offset in groups:
        part, start = x[..., start : start + heads, :], start + heads
        if weight is not None:
            wide = part.to(torch.promote_types(x.dtype, torch.float32))
            wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
            part = (wide * (offset + weight.to(wide.dtype))).to(x.dtype)
        parts.append(stock_rotary(part, positions, width, False))
    return torch.cat([*parts, x[..., start:, :]], -2)
