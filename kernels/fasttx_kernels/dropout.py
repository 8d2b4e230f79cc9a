"""The dropout stream of every kernel.

Rows and columns each get an odd, hashed 32-bit key, and an element stays when the product of its
two keys reaches a threshold (multiply-shift hashing). The hashing is shared by a whole row or
column, so an element costs one multiply and one compare, whichever way round a tile is held.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import num_warps

from fasttx_kernels.interface import Dropout
from fasttx_kernels.launch import COMPILED


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x7FEB352D
    x ^= x >> 15
    x *= 0x2C1B3C6D
    return x ^ (x >> 16)


@triton.jit
def stream_starts(drop: Dropout, stream: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where the rows and where the columns of matrix number `stream` count from. Only this reads the seed."""
    rows, columns = tl.load(drop.seed).to(tl.uint32), tl.load(drop.seed + 1).to(tl.uint32)
    return _mix(_mix(rows) + stream.to(tl.uint32)), _mix(_mix(columns) + stream.to(tl.uint32))


@triton.jit
def hashed(start: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The key of each row, or of each column."""
    return (_mix(start + index.to(tl.uint32)) | 1).to(tl.int32, bitcast=True)


@triton.jit
def column_keys(start: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[1, columns], for a product's tile of ROWS. Threads hash a column each and exchange the results.

    Triton would rather hash all of its columns in every thread, but does not move a sum into another layout.
    Where a warp has more than 16 rows to share those hashes, that is the cheaper way.
    """
    keys = hashed(start, columns)
    if COMPILED and 16 * num_warps() >= ROWS:
        keys = tl.sum(keys[:, None], 1)
    return keys[None, :]


@triton.jit
def kept(drop: Dropout, draws: tl.tensor) -> tl.tensor:
    """Which elements stay. An element's draw is the product of its two keys."""
    if COMPILED:  # LLVM would compare whole vectors of draws, pack the results into words and unpack them again
        draws = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [draws], tl.int32, True, 1)
    return draws >= drop.threshold


@triton.jit
def apply_dropout(x: tl.tensor, drop: Dropout, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    """Dropout on a tile of a matrix. It is linear, so it is also its own backward."""
    if drop is not None:
        rows, columns = stream_starts(drop, tl.full([], 0, tl.int32))
        x = tl.where(kept(drop, hashed(rows, row) * hashed(columns, col)), x * drop.scale, 0.0)
    return x
