"""The sizes from which a public function is faster on the C++ kernels than on torch's own CPU ops.

Checks and a launch cost about 20 us in Python, and 60 us more with a backward. The sizes were measured on two cores
of a Zen 5. A norm in inference on contiguous tensors takes a shorter way, of about 3 us.
A model has no such choice to make: it replays all its launches in one call.
"""

from torch import Tensor
from torch.compiler import is_compiling

from fasttx.ops.backends import choose_backend
from fasttx.ops.backends.cpu import CpuBackend
from fasttx.ops.dispatch import is_eager, is_for_cpu_kernels

# Elements of the input, or for attention and the loss the multiplications of the first product.
MIN_WORK = {
    "layer": 2**15,
    "routed_layer": 2**17,  # a hand-written model's call also pays for the checks of its route
    "layer_training": 2**20,
    "add_layer": 2**18,
    "add_layer_training": 2**20,
    "rms": 2**17,
    "norm_dropout": 2**13,
    "attention": 2**21,
    "half_attention": 2**19,
    "half_attention_one_query": 2**16,
    "attention_dropout": 2**16,
    "loss": 2**23,
    "half_loss": 2**28,
}
MIN_FLOAT32_QUERIES = 8  # with fewer the time goes to reading the keys, which torch does as fast


def is_too_small(case: str, work: int, x: Tensor) -> bool:
    """Whether a call that would go to the C++ kernels is better left to torch. A tracer's sizes are no `int`."""
    return is_for_cpu_kernels(x) and type(work) is int and not is_compiling() and work < MIN_WORK[case]


def pays(case: str, work: int, x: Tensor, *others: Tensor | None) -> bool:
    """Whether the C++ kernels can serve a call on these tensors, and are the faster way."""
    if not is_eager() or work < MIN_WORK[case]:
        return False
    backend = choose_backend(x, *others)
    return isinstance(backend, CpuBackend) and backend.reads(x, *others)


def attention_pays(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout_p: float) -> bool:
    """For [..., heads, seq, dim]."""
    if not (q.is_cpu and is_eager()) or q.is_nested or k.is_nested:
        return False
    if dropout_p:
        case = "attention_dropout"
    elif q.element_size() == 2:
        case = "half_attention_one_query" if q.shape[-2] == 1 else "half_attention"
    elif q.shape[-2] < MIN_FLOAT32_QUERIES:
        return False
    else:
        case = "attention"
    return pays(case, q.numel() * k.shape[-2], q, k, v, mask)
