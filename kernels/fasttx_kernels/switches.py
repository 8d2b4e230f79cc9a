"""Which of the optional GPU paths are on for a device.

In order of precedence: the environment variable FASTTX_PATHS, the record that `fasttx qualify` saved on this
machine, and the built-in defaults of the GPU's architecture.
"""

import os

from torch import Tensor

from fasttx_kernels.availability import get_architecture
from fasttx_kernels.qualification_record import PathStatus, get_record_key, load_record

PATHS = {
    "graphs": "CUDA graphs",
    "cuda": "the CUDA C++ norm and decode step",
    "gluon": "the Gluon attention kernels for Hopper",
    "matmul": "split matmuls, and on Hopper TMA and dependent launch",
    "fp32": "fp32 matmuls on Hopper's tensor cores",
}
# By compute capability, 90 for 9.0. An entry needs a saved run on that architecture: see docs/qualifying.md.
DEFAULT_PATHS: dict[int, frozenset[str]] = {}


def parse_override(text: str | None) -> frozenset[str] | None:
    """Return the paths that a value of FASTTX_PATHS names, or None if it is unset or empty."""
    if not text:
        return None
    names = frozenset(name.strip() for name in text.split(",")) - {"", "none"}
    if unknown := names - {"all", *PATHS}:
        raise ValueError(f"FASTTX_PATHS names {sorted(unknown)}; expected 'all', 'none' or some of {list(PATHS)}")
    return frozenset(PATHS) if "all" in names else names


override = parse_override(os.environ.get("FASTTX_PATHS"))
used_paths: set[str] = set()  # each path adds its name when it runs, which `fasttx qualify` requires as evidence
_default_statuses: dict[int, dict[str, PathStatus]] = {}  # by device index; a process reads each record once
_default_paths: dict[int, frozenset[str]] = {-1: frozenset()}  # -1 is the index of a CPU tensor


def _load_default_statuses(device_index: int) -> dict[str, PathStatus]:
    architecture, record = get_architecture(device_index), load_record(get_record_key(device_index))
    statuses = {
        name: PathStatus(True, f"the default on sm{architecture}; run `fasttx qualify` to test it on this machine")
        if name in DEFAULT_PATHS.get(architecture, ())
        else PathStatus(False, "not yet tested with this GPU, driver and these versions; run `fasttx qualify`")
        for name in PATHS
    }
    if record is not None:
        for name, (enabled, reason) in record.paths.items():
            if name in PATHS:
                statuses[name] = PathStatus(enabled, f"{reason} (`fasttx qualify`, {record.date})")
    return statuses


def get_path_statuses(device_index: int) -> dict[str, PathStatus]:
    """Return whether each path is on for a CUDA device, and why."""
    if override is not None:
        return {name: PathStatus(name in override, "set by FASTTX_PATHS") for name in PATHS}
    if device_index not in _default_statuses:
        _default_statuses[device_index] = _load_default_statuses(device_index)
    return _default_statuses[device_index]


def get_enabled_paths(device_index: int) -> frozenset[str]:
    """Return the paths that are on for a CUDA device, or for the CPU if `device_index` is -1."""
    if override is not None:
        return override
    if (paths := _default_paths.get(device_index)) is None:
        statuses = get_path_statuses(device_index)
        paths = _default_paths[device_index] = frozenset(name for name in PATHS if statuses[name].enabled)
    return paths


def is_enabled(name: str, x: Tensor) -> bool:
    """Return whether the path `name` is on for the device of `x`."""
    return name in get_enabled_paths(x.get_device() if x.is_cuda else -1)
