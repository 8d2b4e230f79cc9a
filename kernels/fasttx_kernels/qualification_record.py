"""The result of `fasttx qualify` for one GPU, driver and set of versions, stored in the user's cache directory."""

import contextlib
import ctypes
import datetime
import functools
import hashlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from fasttx_kernels import availability

FORMAT = 1
NVML_VERSION_BUFFER_SIZE = 80

type RecordKey = dict[str, str | None]


class PathStatus(NamedTuple):
    enabled: bool
    reason: str


class Record(NamedTuple):
    date: str
    paths: dict[str, PathStatus]


def _get_driver_version() -> str | None:
    """Return the release of the NVIDIA driver. Without NVML, return the newest CUDA version that it supports."""
    is_windows = sys.platform == "win32"
    with contextlib.suppress(OSError):
        nvml = ctypes.CDLL("nvml.dll" if is_windows else "libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            release = ctypes.create_string_buffer(NVML_VERSION_BUFFER_SIZE)
            status = nvml.nvmlSystemGetDriverVersion(release, NVML_VERSION_BUFFER_SIZE)
            nvml.nvmlShutdown()
            if status == 0:
                return release.value.decode()
    with contextlib.suppress(OSError):
        cuda_version = ctypes.c_int()
        if (
            ctypes.CDLL("nvcuda.dll" if is_windows else "libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda_version))
            == 0
        ):
            return f"CUDA {cuda_version.value}"
    return None


def _get_fasttx_version() -> str | None:
    try:
        return importlib.metadata.version("fasttx")
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def _compute_kernel_digest() -> str:
    """Hash the kernels, their tables and the CUDA extension, which a checkout changes without a new version."""
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted(path for pattern in ("*.py", "*.json", "_C.*.so") for path in package.rglob(pattern)):
        with contextlib.suppress(OSError):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def get_record_key(device_index: int) -> RecordKey:
    """Return everything that a record for this CUDA device depends on."""
    return {
        "gpu": torch.cuda.get_device_name(device_index),
        "driver": _get_driver_version(),
        "fasttx": _get_fasttx_version(),
        "kernels": _compute_kernel_digest(),
        "torch": str(torch.__version__),
        "triton": sys.modules["triton"].__version__ if availability.HAS_TRITON else None,
    }


def get_record_path(key: RecordKey) -> Path:
    """Return the record's file. Each key has its own, so machines and environments may share a home directory."""
    cache_directory = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
    return Path(cache_directory, "fasttx", f"qualified-{digest}.json")


def encode_record(key: RecordKey, paths: Mapping[str, PathStatus]) -> dict[str, object]:
    """Return the JSON object that `load_record` reads, dated today."""
    statuses = {name: status._asdict() for name, status in paths.items()}
    return {"format": FORMAT, "key": key, "date": datetime.date.today().isoformat(), "paths": statuses}


def load_record(key: RecordKey) -> Record | None:
    """Return the record for `key`, or None if it is missing, unreadable, corrupt or made for another key."""
    try:
        saved = json.loads(get_record_path(key).read_bytes())
        paths = {name: PathStatus(status["enabled"], status["reason"]) for name, status in saved["paths"].items()}
        is_valid = all(type(enabled) is bool and type(reason) is str for enabled, reason in paths.values())
        return (
            Record(str(saved["date"]), paths)
            if is_valid and saved["format"] == FORMAT and saved["key"] == key
            else None
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
