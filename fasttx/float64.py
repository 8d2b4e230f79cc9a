"""How stock code is run to give the exact answer that errors are measured against."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


class _SoftmaxInFloat64(TorchFunctionMode):
    """Eager attention asks for its softmax in fp32, where a float64 mask is -inf, and a query in the padding NaN."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.softmax and args[0].dtype == torch.float64:
            kwargs = {**kwargs, "dtype": None}
        return func(*args, **kwargs)


@contextlib.contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    with sdpa_kernel(SDPBackend.MATH), torch.autocast(device.type, enabled=False), _SoftmaxInFloat64():
        yield
