"""Compiles and loads an empty kernel, to learn whether Triton works before a model depends on it.

The probe allocates no tensor and launches nothing, so it may run under a tracer or during a graph capture.
"""

import contextlib
import io
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import triton
from triton import knobs
from triton.backends.nvidia import driver as nvidia_driver
from triton.runtime.errors import PTXASError


@triton.jit
def _do_nothing() -> None:
    pass


def _find_missing_build_tool() -> str | None:
    """Return what Triton lacks to build its C launchers, by the search that `triton.runtime.build` makes."""
    if knobs.build.impl is not None:
        return None
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler, and {' or '.join(compilers)} was not found; install one, or set CC"
    directories = [sysconfig.get_path("include"), *os.environ.get("CPATH", "").split(os.pathsep)]
    if not any(Path(directory, "Python.h").exists() for directory in directories):
        return f"Triton needs Python.h, which is not in {directories[0]}; install Python's development headers"
    return None


def find_compile_error(architecture: int) -> str | None:
    """Return why Triton cannot compile or load a kernel on the current device, which has this architecture."""
    if knobs.runtime.interpret:
        return None
    # Triton 3.6 builds a launcher for each signature, so a cached probe proves nothing about the next kernel.
    if hasattr(nvidia_driver, "make_launcher") and (missing_tool := _find_missing_build_tool()):
        return missing_tool
    try:
        with contextlib.redirect_stdout(io.StringIO()):  # Triton prints the whole PTX when ptxas fails
            kernel = _do_nothing.warmup(grid=(1,), enable_fp_fusion=True)  # Triton 3.9 warns without the option
            kernel.run  # noqa: B018 (this property builds the launcher and loads the kernel)
    except PTXASError:
        return f"the ptxas of Triton {triton.__version__} cannot compile for sm{architecture}; upgrade torch"
    except Exception as error:
        is_build_error = isinstance(error, (RuntimeError, OSError, subprocess.CalledProcessError))
        message = str(error).strip().partition("\n")[0]
        return (is_build_error and _find_missing_build_tool()) or f"Triton failed: {type(error).__name__}: {message}"
    return None
