"""Argument checks that several functions share."""

from torch import Tensor


class ArgumentError(ValueError, RuntimeError):
    """Also a RuntimeError, which is what torch's own functions raise for bad arguments."""


def check_probability(name: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ArgumentError(f"{name} must lie between 0 and 1; got {p}")


def check_number(name: str, x: object) -> None:
    if x is None or isinstance(x, str):
        raise TypeError(f"{name} must be a number; got {x!r}")


def check_floating(name: str, x: Tensor) -> None:
    if not x.is_floating_point():
        raise ArgumentError(f"{name} must be a floating-point tensor; got {x.dtype}")


def check_device(name: str, x: Tensor, **others: Tensor | None) -> None:
    device = x.device
    for other_name, other in others.items():
        if other is not None and other.device != device:
            raise ArgumentError(
                f"{other_name} is on {other.device}, but {name} is on {device}: move them to one device"
            )


def check_shape(name: str, x: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if x is not None and not any(x.shape == shape for shape in shapes):
        raise ArgumentError(f"{name} must have shape {' or '.join(str(list(s)) for s in shapes)}; got {list(x.shape)}")


def check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.dim() > len(shape) or any(a != 1 and a != b for a, b in zip(reversed(x.shape), reversed(shape), strict=False)):
        raise ArgumentError(f"{name} must broadcast to {list(shape)}; got {list(x.shape)}")
