"""Plain ops, spelled so that the compiler keeps them in the right lanes and registers. They serve Gluon too."""

from typing import Any

import triton
import triton.language as tl

from fasttx_kernels.launch import COMPILED, INTERPRETED

LANES = tl.constexpr(32)


@tl.core.builtin
def _compiled_lanes(_semantic: Any = None, _generator: Any = None) -> tl.tensor:
    """`arange(0, LANES)` in every warp. Gluon spells it differently: it wants a layout."""
    if not _generator.is_gluon:
        return _semantic.arange(0, LANES.value)
    from triton.experimental.gluon.language import BlockedLayout

    layout = BlockedLayout([1], [LANES.value], [_semantic.num_warps(_generator).value], [0])
    return _semantic.arange(0, LANES.value, layout)


lanes = (lambda: tl.arange(0, LANES)) if INTERPRETED else _compiled_lanes


@triton.jit
def uniform(x: tl.tensor) -> tl.tensor:
    """The scalar `x`, in one of the warp's uniform registers. ptxas keeps a search's results in each thread's own."""
    return tl.max(lanes() * 0 + x, 0)


@triton.jit
def between(columns: tl.tensor, first: tl.tensor, end: tl.tensor, AS_PRODUCT: tl.constexpr) -> tl.tensor:
    """first <= columns < end, for bounds by row. It takes one comparison if the tile is laid out AS_PRODUCT.

    In that layout, bits 1 and 2 of a column come from the lane, and its other bits inside the tile are
    constants. With the lane and the tile moved into the bounds, the columns take no registers.
    """
    if AS_PRODUCT:
        CONSTANT: tl.constexpr = (columns.shape[1] - 1) & ~6
        constant, rest = columns & CONSTANT, columns & ~CONSTANT
        inside = (constant - (first - rest)).to(tl.uint32) < tl.maximum(end - first, 0).to(tl.uint32)
    else:
        inside = (columns >= first) & (columns < end)
    return inside


@triton.jit
def look_up(at: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """`tl.load(at, wanted, 0)` in the layout of its user. A load would impose its own on the whole softmax."""
    DTYPE: tl.constexpr = at.dtype.element_ty
    tl.static_assert(DTYPE.primitive_bitwidth == 16 or DTYPE.primitive_bitwidth == 32)
    if not COMPILED:
        loaded = tl.load(at, wanted, 0)
    elif DTYPE.primitive_bitwidth == 16:
        loaded = tl.inline_asm_elementwise(
            "mov.b16 $0, 0; @$2 ld.global.b16 $0, [$1];", "=&h,l,b", [at, wanted], tl.int16, True, 1
        )
    else:
        loaded = tl.inline_asm_elementwise(
            "mov.b32 $0, 0; @$2 ld.global.b32 $0, [$1];", "=&r,l,b", [at, wanted], tl.int32, True, 1
        )
    return loaded.to(DTYPE, bitcast=True)
