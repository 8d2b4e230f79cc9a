"""Builds the CUDA extension with nvcc and the CPU extension with the host's compiler, each under ninja.

It needs no GPU, no CUDA toolkit and no torch. FASTTX_CXXFLAGS adds flags to the CPU extension's build.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# sm_80 code also runs on sm_86 and sm_89. Newer GPUs compile the compute_90 PTX when they first load it.
ARCHITECTURES = ["-gencode=arch=compute_80,code=sm_80", "-gencode=arch=compute_90,code=[sm_90,compute_90]"]
# These files of csrc/cpu run on any x86-64 processor. Every other one is compiled once for each instruction set.
BASELINE_SOURCES = ("bindings.cpp", "program.cpp", "small_calls.cpp", "snapshot.cpp", "team.cpp")
INSTRUCTION_SETS = {
    "baseline": "-O1",
    "avx2": "-O3 -mavx2 -mfma -mf16c -mtune=skylake",
    "avx512": "-O3 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mtune=skylake",
}


def find_nvcc() -> Path:
    from_wheels = (Path(entry, "nvidia", "cu13", "bin", "nvcc") for entry in sys.path)
    name = os.environ.get("FASTTX_NVCC") or next(filter(Path.is_file, from_wheels), "nvcc")
    if (found := shutil.which(name)) is None:
        raise CompileError(f"{name} was not found; set FASTTX_NVCC to the name or path of nvcc")
    return Path(found).absolute()


def command(*words: object) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def cuda_rules(ext: Extension, includes: list[str]) -> list[str]:
    nvcc = find_nvcc()
    compiler = command(nvcc, "-O3", "-std=c++17", "-Xcompiler=-fPIC,-fvisibility=hidden", *ARCHITECTURES, *includes)
    # The runtime is linked statically and hidden, so that it cannot clash with torch's.
    linker = command(nvcc, "-shared", "-cudart=static", "--no-device-link", f"-L{nvcc.parents[1] / 'lib'}")
    return [
        f"rule compile\n  command = {compiler} -Icsrc/cuda -c $in -o $out",
        f"rule link\n  command = {linker} -Xlinker=--exclude-libs,ALL,-s $in -o $out",
        *(f"build {source}.o: compile {source} | {' '.join(ext.depends)}" for source in ext.sources),
        f"build extension.so: link {' '.join(f'{source}.o' for source in ext.sources)}",
    ]


def cpu_rules(ext: Extension, includes: list[str]) -> list[str]:
    compiler, extra = shlex.split(os.environ.get("CXX") or "c++"), shlex.split(os.environ.get("FASTTX_CXXFLAGS", ""))
    flags = command(*compiler, "-std=c++17", "-fPIC", "-fopenmp", "-fvisibility=hidden", "-fno-math-errno")
    # The linker keeps the first copy of an inline function, so the objects go from the oldest instruction set up.
    objects = {
        f"{source}.{isa}.o": (source, options)
        for isa, options in INSTRUCTION_SETS.items()
        for source in ext.sources
        if (Path(source).name in BASELINE_SOURCES) == (isa == "baseline")
    }
    return [
        f"rule compile\n  command = {flags} $options {command(*extra, *includes)} -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d",
        f"rule link\n  command = {flags} {command(*extra)} -shared $in -o $out",
        *(f"build {name}: compile {source}\n  options = {options}" for name, (source, options) in objects.items()),
        f"build extension.so: link {' '.join(objects)}",
    ]


class BuildWithNinja(build_ext):
    user_options = [*build_ext.user_options, ("only=", None, "build only this extension: cuda or cpu")]  # noqa: RUF012
    only: str | None = None

    def finalize_options(self) -> None:
        if self.only is not None:  # whoever asks for one wants to hear that it failed
            EXTENSIONS[self.only].optional = False
            self.distribution.ext_modules = [EXTENSIONS[self.only]]
        super().finalize_options()

    def build_extension(self, ext: Extension) -> None:
        import pybind11

        folder = Path(self.build_temp, ext.name).resolve()
        shutil.copytree("csrc", folder / "csrc", dirs_exist_ok=True)  # relative names need no escaping
        includes = [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
        rules = cpu_rules if ext is EXTENSIONS["cpu"] else cuda_rules
        (folder / "build.ninja").write_text("\n".join(rules(ext, includes)) + "\n")
        ninja = shutil.which("ninja") or Path(sysconfig.get_path("scripts"), "ninja")
        if subprocess.run([ninja, "-C", folder], check=False).returncode:
            raise CompileError(f"{ext.name} did not compile; the messages are above")
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(folder / "extension.so", target)


def in_csrc(*patterns: str) -> list[str]:
    return sorted(path.as_posix() for pattern in patterns for path in Path("csrc").glob(pattern))


# Each is optional: fasttx works without it, and `fasttx.explain` says when it is missing.
EXTENSIONS = {
    "cuda": Extension(
        "fasttx_kernels._C",
        in_csrc("cuda/*.cu", "cuda/*.cpp"),
        depends=in_csrc("cuda/*.h", "cuda/*.cuh"),
        optional=True,
    ),
    "cpu": Extension("fasttx_kernels._cpu", in_csrc("cpu/*.cpp"), depends=in_csrc("cpu/*.h"), optional=True),
}
served = [] if sys.platform != "linux" else ["cpu", "cuda"] if platform.machine() == "x86_64" else ["cuda"]
setup(ext_modules=[EXTENSIONS[name] for name in served], cmdclass={"build_ext": BuildWithNinja})
