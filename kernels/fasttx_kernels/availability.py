"""Whether Triton is installed, and whether it works on a given GPU. This module does not need Triton."""

import importlib

import torch

MIN_TRITON_VERSION = (3, 6)
MIN_ARCHITECTURE = 80


def _find_import_error() -> str | None:
    """Return why the kernels cannot be imported. A directory named `triton` imports too, as a namespace package."""
    try:
        import triton

        version = triton.__version__
        if tuple(map(int, version.split(".")[:2])) < MIN_TRITON_VERSION:
            return f"Triton {version} is installed, and the kernels need 3.6 or later"
        importlib.import_module("triton.language.extra.cuda")  # builds for other vendors' GPUs may lack it
    except (ImportError, AttributeError, ValueError) as error:
        return f"Triton cannot be imported ({error}); install fasttx[triton]"
    return None


_IMPORT_ERROR = _find_import_error()
HAS_TRITON = _IMPORT_ERROR is None
_unavailable_reasons: dict[int, str | None] = {}


def get_architecture(device_index: int) -> int:
    """Return the compute capability of a CUDA device as one number: 90 for 9.0."""
    major, minor = torch.cuda.get_device_capability(device_index)
    return 10 * major + minor


def _find_unavailable_reason(device_index: int) -> str | None:
    if torch.version.hip is not None:
        return "they need an NVIDIA GPU, and this is a ROCm build of torch"
    if (architecture := get_architecture(device_index)) < MIN_ARCHITECTURE:
        return f"they need sm{MIN_ARCHITECTURE} or later, and this GPU is sm{architecture}"
    if not HAS_TRITON:
        return _IMPORT_ERROR
    from fasttx_kernels.probe import find_compile_error

    with torch.cuda.device(device_index):
        return find_compile_error(architecture)


def get_unavailable_reason(device_index: int) -> str | None:
    """Return why the Triton kernels cannot run on a CUDA device, or None. Each device is probed once."""
    if device_index not in _unavailable_reasons:
        _unavailable_reasons[device_index] = _find_unavailable_reason(device_index)
    return _unavailable_reasons[device_index]
