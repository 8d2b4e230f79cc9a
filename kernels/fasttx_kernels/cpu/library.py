"""The compiled module, and the instruction set that it runs on."""

import importlib
import os
from typing import Any

import torch  # first, so that the module binds to torch's libgomp and the process has one pool of threads

INSTRUCTION_SETS = ("none", "avx2", "avx512")  # in the order of `Isa` in csrc/cpu/program.h
EXCHANGE_API = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)  # how C++ reads a tensor's layout

native: Any
try:
    native, _load_error = importlib.import_module("fasttx_kernels._cpu"), None
except ImportError as error:
    native, _load_error = None, str(error)
_best: int = 0 if native is None else native.BEST_ISA


def _number(name: str, setting: str) -> int:
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"{setting} must be one of {', '.join(INSTRUCTION_SETS)}; got {name!r}")
    return INSTRUCTION_SETS.index(name)


# The variable sets a ceiling, so that one setting serves machines of several kinds.
_chosen = min(_best, _number(os.environ.get("FASTTX_CPU") or "avx512", "FASTTX_CPU"))


def instruction_sets() -> tuple[str, ...]:
    """Those that the kernels can use on this machine, the best last."""
    return INSTRUCTION_SETS[1 : _best + 1]


def instruction_set() -> str:
    """The one in use. With "none" no kernel can run."""
    return INSTRUCTION_SETS[_chosen]


def use_instruction_set(name: str) -> str:
    """Switch every thread's calls and replays to `name`. Returns the earlier choice."""
    global _chosen
    number, earlier = _number(name, "the instruction set"), instruction_set()
    if number > _best:
        raise ValueError(f"{name} is not available here; choose from {', '.join(INSTRUCTION_SETS[: _best + 1])}")
    _chosen = number
    return earlier


def why_unavailable() -> str | None:
    """Why no kernel can run, or None if they can."""
    if native is None:
        return f"the CPU extension was not built or does not load ({_load_error})"
    if not _best:
        return "this processor lacks AVX2"
    return None if _chosen else "the CPU kernels are switched off (FASTTX_CPU=none)"


def target(parallel: bool) -> tuple[int, int]:
    """The instruction set and the threads of a call: one or all, since OpenMP ends the threads that a team omits."""
    if not _chosen:
        raise RuntimeError(why_unavailable())
    return _chosen, torch.get_num_threads() if parallel else 1
