"""Rotary and sinusoidal positions."""

import functools

import torch
from torch import Tensor

from fasttx.ops.backends import choose_backend
from fasttx.ops.checks import ArgumentError, check_broadcast, check_device, check_floating, check_shape
from fasttx.ops.dispatch import is_eager, is_plain
from fasttx.reference import positions as reference
from fasttx.torch_internals import disable_inference_mode


@functools.lru_cache(64)
def _cached_frequencies(dim: int, base: float, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Computed on the host and copied, so that every stream finds it ready."""
    with disable_inference_mode():
        return reference.frequencies(dim, base, torch.device("cpu"), dtype).to(device)


def _frequencies(dim: int, base: float, like: Tensor) -> Tensor:
    if not base > 0:
        raise ArgumentError(f"base must be positive; got {base}")
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if not is_eager() or not is_plain(like) or (like.is_cuda and torch.cuda.is_current_stream_capturing()):
        return reference.frequencies(dim, base, like.device, dtype)
    return _cached_frequencies(dim, base, like.device, dtype)


def rotary(
    x: Tensor,
    positions: Tensor,
    *,
    base: float = 10000.0,
    inv_freq: Tensor | None = None,
    rotary_dim: int | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Rotate pairs of features of `x`, [..., seq, heads, dim], by `positions`, [seq] or [..., seq].

    The first `rotary_dim` features rotate. Feature i pairs with i + rotary_dim / 2, or if `interleaved`
    with its neighbour. `inv_freq`, [rotary_dim / 2], replaces the frequencies that `base` gives.
    """
    check_floating("x", x)
    check_device("x", x, positions=positions, inv_freq=inv_freq)
    if x.dim() < 3 or positions.dim() == 0:
        raise ArgumentError(
            f"x must be [..., seq, heads, dim] and positions [..., seq]; "
            f"got {list(x.shape)} and {list(positions.shape)}"
        )
    check_broadcast("positions", positions, x.shape[:-2])
    if rotary_dim is None:
        rotary_dim = x.shape[-1] if inv_freq is None else 2 * inv_freq.numel()
    if rotary_dim % 2 or not 0 < rotary_dim <= x.shape[-1]:
        raise ArgumentError(
            f"rotary_dim must be even, positive and at most the head's {x.shape[-1]} features; got {rotary_dim}"
        )
    check_shape("inv_freq", inv_freq, (rotary_dim // 2,))
    if inv_freq is None:
        inv_freq = _frequencies(rotary_dim, base, x)
    return choose_backend(x).rotary(x, positions, inv_freq, interleaved=interleaved, heads=x.shape[-2])


def sinusoidal_encoding(positions: Tensor, dim: int, *, base: float = 10000.0) -> Tensor:
    """[*positions.shape, dim], with sines at even features and cosines at odd ones.

    The result is fp32, or float64 for float64 positions.
    """
    if dim < 1:
        raise ArgumentError(f"dim must be at least 1; got {dim}")
    inv_freq = _frequencies(dim, base, positions)
    return choose_backend(inv_freq).sinusoid(positions, inv_freq, dim)
