"""What the Triton launchers and the CPU launchers both take. Nothing here needs Triton."""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

UNBOUNDED = 2**29  # a window side that no sequence reaches; twice this still fits int32

# The last field of every kernel argument that holds tuples beside other values. Triton 3.6 works out
# a tuple's type whenever it fills in one of its constants, and would miss those of a tuple that follows.
Seal: TypeAlias = Any


class Dropout(NamedTuple):
    seed: Tensor  # int32 [2] in device memory, so that each replay of a graph draws anew
    threshold: int  # signed, and a multiple of 16 so that no rate compiles a kernel of its own
    scale: float


def dropout(seed: Tensor | None, p: float) -> Dropout | None:
    if seed is None:
        return None
    threshold = min(round(p * 2**28), 2**28 - 1) * 16 - 2**31
    return Dropout(seed, threshold, 1 / (1 - p) if p < 1 else 0.0)


class Problem(NamedTuple):
    """Every tensor is [batch, row, head, col], with size 1 where it broadcasts. Packed, batch is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float  # positive, for the Triton kernels
    left: int = UNBOUNDED  # query i sees keys from i - left to i + right, counted from the last of each
    right: int = UNBOUNDED
    softcap: float | None = None
    slopes: Tensor | None = None
    key_mask: Tensor | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    key_range: Tensor | None = None
    cu_q: Tensor | None = None
    cu_k: Tensor | None = None
    longest_k: int = 0  # when packed; the Triton kernels give NaN for a longer sequence
    drop: Dropout | None = None
    buckets: Tensor | None = None  # the relative-position bias, as fasttx/reference/attention.py defines it
    query_bias: Tensor | None = None
    key_bias: Tensor | None = None


class Operands(NamedTuple):
    """Views of q, k, v and the output, or of their gradients."""

    q: Any
    k: Any
    v: Any
    out: Any
    lse: Any
    seal: Seal = None


class Addend(NamedTuple):
    source: Tensor  # a matrix
    rows: Tensor | None = None  # which of its rows; without an index, all
    scale: Tensor | None = None  # one number, which is rounded to the matrix's dtype and multiplies it


class Formula(NamedTuple):
    """y = drop_output(norm(drop_term(first addend + shift) + the others) * (weight + offset) + bias)"""

    shift: Tensor | None
    drop_term: Dropout | None
    weight: Tensor | None
    bias: Tensor | None
    drop_output: Dropout | None
    eps: float
    offset: float | None = None  # None for 0


class Outputs(NamedTuple):
    """The forward's results, or the gradients that arrive for them."""

    y: Any
    y_cast: Any  # y again, in the dtype of the matmul that follows
    total: Any
    seal: Seal = None


class Gradients(NamedTuple):
    term: Any  # of terms[0], through its dropout
    total: Any  # of every other term
    shift: Any
    weight: Any
    bias: Any
    seal: Seal = None


class HeadGroup(NamedTuple):
    """Adjacent heads that rotate, each after its RMS norm if there is a weight."""

    heads: int
    weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0


NO_HEADS = HeadGroup(0)


class Rotation(NamedTuple):
    positions: Tensor
    inv_freq: Tensor
    groups: tuple[HeadGroup, HeadGroup]  # from the first head on; the heads after them are copied
    scale: float = 1.0
    interleaved: bool = False
    by_head: bool = False  # the input holds each head's q, k and v together, and the output all q, all k and all v


class Labels(NamedTuple):
    target: Tensor  # [rows]
    weight: Tensor | None  # [classes] or None
    smoothing: float | None  # None for 0
    ignore_index: int
    softcap: float | None = None
