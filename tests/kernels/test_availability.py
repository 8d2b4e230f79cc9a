"""Where Triton is absent or cannot compile, calls run on the PyTorch back end and `explain` says why."""

import contextlib
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import torch
import triton

from fasttx.device_notes import get_gpu_notes
from fasttx.ops import dispatch
from fasttx_kernels import availability, probe

ROOT = Path(__file__).parents[2]
# Triton's real compiler and, with `use_real_driver`, its real build of the C utilities. No GPU is needed.
PROBE_SCRIPT = """
import sys, sysconfig, triton, warnings
from compile_gate import SHARED_MEMORY, Driver
from fasttx_kernels.probe import find_compile_error
warnings.simplefilter("error", UserWarning)
architecture, use_real_driver = int(sys.argv[1]), sys.argv[2] == "True"
SHARED_MEMORY[architecture] = 101376
if use_real_driver:
    from triton.backends.nvidia.driver import CudaDriver
    CudaDriver.is_active = staticmethod(lambda: True)
else:
    triton.runtime.driver.set_active(Driver(architecture))
if sys.argv[3]:
    sysconfig.get_paths = lambda *args, **kwargs: {"include": sys.argv[3]}
print(find_compile_error(architecture))
"""


def run_probe(tmp_path, architecture=90, use_real_driver=False, include_directory="", **variables):
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CPATH")}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_LIBCUDA_PATH": str(tmp_path), **variables}
    command = [sys.executable, "-c", PROBE_SCRIPT, str(architecture), str(use_real_driver), include_directory]
    return subprocess.check_output(command, text=True, env=environment, cwd=ROOT / "tests").strip()


def test_probe_passes_on_a_supported_architecture(tmp_path):
    assert run_probe(tmp_path) == "None"


def test_probe_names_an_architecture_that_ptxas_lacks(tmp_path):
    architecture = 110 if triton.__version__.startswith("3.6") else 170
    assert run_probe(tmp_path, architecture).endswith(f"cannot compile for sm{architecture}; upgrade torch")


def test_probe_names_a_missing_c_compiler(tmp_path):
    assert "needs a C compiler, and no-such-cc was not found" in run_probe(tmp_path, 90, True, CC="no-such-cc")


def test_probe_names_missing_python_headers(tmp_path):
    assert "needs Python.h" in run_probe(tmp_path, 90, True, include_directory=str(tmp_path))


class CudaTensorStub:
    is_cuda = True

    def __init__(self, device_index):
        self.get_device = lambda: device_index


def test_each_device_is_probed_once_and_a_failure_selects_the_pytorch_back_end(monkeypatch):
    probed = []

    def find_compile_error(architecture):
        probed.append(architecture)
        return "ptxas cannot compile" if architecture == 110 else None

    monkeypatch.setattr(availability, "_unavailable_reasons", {})
    monkeypatch.setattr(probe, "find_compile_error", find_compile_error)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(9, 0), (11, 0), (7, 5)][index])
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    assert [dispatch.has_kernels(CudaTensorStub(index)) for index in (0, 1, 2) * 2] == [True, False, False] * 2
    assert probed == [90, 110]
    assert get_gpu_notes(1) == ["the GPU kernels are not used: ptxas cannot compile"]
    assert get_gpu_notes(2) == ["the GPU kernels are not used: they need sm80 or later, and this GPU is sm75"]


def test_triton_is_an_extra():
    """ROCm and XPU builds of torch ship Triton under another distribution name, which ours would overwrite."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert not any("triton" in requirement for requirement in project["dependencies"])
    assert project["optional-dependencies"]["triton"][0].startswith("triton>=3.6")
