"""Elementary functions that attention and the loss share."""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """To fp32 accuracy: the closed form cancels near zero, where the series takes over."""
    s = x * x
    series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835 - s * (1382 / 155925)))))
    return tl.where(s < 0.125, series, 1 - 2 / (tl.exp2(x * (2 * LOG2E)) + 1))
