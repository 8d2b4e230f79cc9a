"""What a launcher needs to describe tensors to a kernel, whether its call runs at once or is recorded."""

from typing import Any

import torch
from torch import Tensor

from fasttx_kernels.cpu import library
from fasttx_kernels.cpu.program import current
from fasttx_kernels.extension import DTYPES
from fasttx_kernels.interface import Dropout

Fields = tuple[Any, ...]  # a struct of csrc/cpu/api.h, in field order; None stands for zeros
MIN_PARALLEL_WORK = 2**15  # elements; below this, waking the other threads costs more than they save
MIN_MAPPED_BYTES = 2**25  # from here on, malloc maps fresh pages for every tensor


def address(x: Tensor | None) -> int:
    """A pointer field."""
    if x is None:
        return 0
    if not x.is_cpu:
        raise ValueError(f"the CPU kernels need CPU tensors; got one on {x.device}")
    if (pointer := x.data_ptr()) == x.storage_offset() * x.element_size() and x.numel():  # its storage starts at 0
        raise RuntimeError(f"a tensor of shape {list(x.shape)} has no memory; its storage may have been freed")
    return pointer if current.recorder is None else current.recorder.address(x)


def count(first: Tensor, *others: Tensor | None) -> int:
    """A `Count` field: the first dimension, which these tensors must share."""
    rows, given = first.shape[0], [x for x in others if x is not None]
    for x in given:
        if x.shape[0] != rows:
            raise ValueError(f"expected {rows} rows; got shape {list(x.shape)}")
    return rows if current.recorder is None else current.recorder.count([first, *given])


def fixed_length(x: Tensor) -> int:
    """A first dimension that is no `Count`. A replay refuses an input that would change it."""
    if current.recorder is not None:
        current.recorder.fix_length(x)
    return x.shape[0]


def choice(codes: dict[str, int], name: str) -> int:
    """An enum field."""
    if name not in codes:
        raise ValueError(f"expected one of {', '.join(codes)}; got {name!r}")
    return codes[name]


def dtype_code(x: Tensor) -> int:
    """A `Dtype` field."""
    if x.dtype not in DTYPES:
        raise ValueError(f"the CPU kernels take float32, float16 and bfloat16; got {x.dtype}")
    return DTYPES[x.dtype]


def matrix(x: Tensor, width: int, *, strided: bool = False) -> Fields:
    """A `Matrix` field for [rows, width]. Unless it may be `strided`, its columns must be adjacent."""
    if x.dim() != 2 or x.shape[1] != width:
        raise ValueError(f"expected a matrix of {width} columns; got shape {list(x.shape)}")
    row_stride, column_stride = x.stride()
    if width <= 1:
        column_stride = 1
    elif column_stride != 1 and not strided and x.shape[0]:
        raise ValueError(f"expected a matrix with adjacent columns; got strides {x.stride()}")
    return address(x), dtype_code(x), row_stride, column_stride


def adjacent(x: Tensor | None) -> Tensor | None:
    """A matrix as it is, or a copy if its columns lie apart."""
    return x if x is None or x.stride(1) == 1 else x.contiguous()


def optional_matrix(x: Tensor | None, width: int) -> Fields | None:
    return None if x is None else matrix(x, width)


def vector(x: Tensor | None, width: int) -> Fields | None:
    """A `Matrix` field for a contiguous [width], which then serves every row."""
    if x is None:
        return None
    if x.dim() != 1 or fixed_length(x) != width or not x.is_contiguous():
        raise ValueError(f"expected a contiguous vector of {width}; got shape {list(x.shape)}, strides {x.stride()}")
    return address(x), dtype_code(x), 0, 1


def indices(index: Tensor | None) -> tuple[int, int]:
    """The address of a vector of integers, and the size of one."""
    if index is None:
        return 0, 0
    if index.dtype not in (torch.int32, torch.int64) or index.dim() != 1 or not index.is_contiguous():
        raise ValueError(f"expected a contiguous int32 or int64 vector; got {index.dtype} of shape {list(index.shape)}")
    return address(index), index.element_size()


def integers(x: Tensor | None) -> Fields | None:
    """An `Integers` field."""
    return None if x is None else (*indices(x), count(x))


def dropout_field(drop: Dropout | None) -> Fields | None:
    if drop is None:
        return None
    seed, threshold, scale = drop
    if seed.dtype != torch.int32 or seed.shape != (2,) or not seed.is_contiguous():
        raise ValueError(f"expected a seed of two adjacent int32; got {seed.dtype} of shape {list(seed.shape)}")
    fixed_length(seed)
    return address(seed), threshold, scale


def indexed_rows(x: Tensor, width: int, index: Tensor | None = None) -> Fields:
    """A `Rows` field."""
    return matrix(x, width), *indices(index), count(x)


def new_rows(like: Tensor, *row_shape: int, dtype: torch.dtype, row_multiple: int = 1) -> Tensor:
    """An output with as many rows as `like`. In a recording it lies in the workspace, unless it is returned.

    Its memory goes on to a multiple of `row_multiple` rows, unless a recording returns it.
    """
    rows = like.shape[0]
    if rows % row_multiple and current.recorder is None:
        return like.new_empty((rows + -rows % row_multiple, *row_shape), dtype=dtype)[:rows]
    out = like.new_empty((rows, *row_shape), dtype=dtype)
    return out if current.recorder is None else current.recorder.add_output(out, like, row_multiple)


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Asks for huge pages under a large tensor that is yet to be written. Filling 94 MB then takes 4 ms, and not 24."""
    if fresh.nbytes >= MIN_MAPPED_BYTES:
        memory = fresh.untyped_storage()
        library.native.prefer_huge_pages(memory.data_ptr(), memory.nbytes())
    return fresh


def launch(kernel: str, fields: Fields, *, work: int) -> None:
    """Run the kernel with this `kName`, or record the call. `work` is about how many elements it touches.

    The caller must hold every tensor in `fields` until this returns.
    """
    if current.recorder is not None:
        current.recorder.calls.append((kernel, fields))
    else:
        target = library.target(parallel=work >= MIN_PARALLEL_WORK)
        library.native.run(*target, kernel, fields)
