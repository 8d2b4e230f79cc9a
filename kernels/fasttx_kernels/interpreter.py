"""Makes Triton's interpreter (TRITON_INTERPRET=1) compute what a GPU does.

The interpreter stores bfloat16 as 16-bit integers and does integer arithmetic on them. It gives a
comparison the type of its operands. In Triton 3.6, a loop bound that is a kernel value fails
under NumPy 2.4 and later.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl

_one_at_a_time = threading.RLock()


@contextlib.contextmanager
def running() -> Iterator[None]:
    """The interpreter patches `triton.language` while it runs, and masked lanes may overflow."""
    with _one_at_a_time, np.errstate(all="ignore"):
        yield


def repair() -> None:
    from triton.runtime import interpreter

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle

    def is_bfloat(value: Any) -> bool:
        return isinstance(value, handle) and value.dtype.scalar == tl.bfloat16

    def widen(value: Any) -> Any:
        if not is_bfloat(value):
            return value
        return handle(np.left_shift(value.data.astype(np.uint32), 16).view(np.float32), tl.float32)

    def narrow(data: Any) -> Any:
        rounded = torch.tensor(np.asarray(data, np.float32)).to(torch.bfloat16)
        return handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = binary(self, widen(a), widen(b), op)
        if result.data.dtype == bool:
            return handle(result.data, tl.int1)
        return narrow(result.data) if is_bfloat(a) else result

    binary, dot = builder.binary_op, builder.create_dot
    builder.binary_op = binary_op
    builder.create_dot = lambda self, *args: dot(self, *map(widen, args))
    cast = builder.cast_impl
    builder.cast_impl = lambda self, x, to: (
        narrow(widen(x).data) if to.scalar == tl.bfloat16 else cast(self, widen(x), to)
    )
    builder.get_bf16 = lambda self, value: narrow([value])

    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index
