"""The layers, the import, the switch and the wheel."""

import ast
import graphlib
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import fasttx
from fasttx import torch_internals

pytestmark = pytest.mark.newest_only
ROOT = Path(__file__).parents[1]
LEVELS = {
    "fasttx_kernels": 0,
    "fasttx.torch_internals": 0,
    "fasttx.pickling": 0,
    "fasttx.reference": 0,
    "fasttx.ops": 1,
    "fasttx.runtime": 2,
    "fasttx.nn": 3,
    "fasttx.adapters": 3,
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


SOURCES = {
    ".".join(path.relative_to(top).with_suffix("").parts).removesuffix(".__init__"): path
    for top, package in ((ROOT, "fasttx"), (ROOT / "kernels", "fasttx_kernels"))
    for path in (top / package).rglob("*.py")
}


@pytest.mark.parametrize("package", LEVELS)
def test_imports_go_one_way(package):
    files = [path for name, path in SOURCES.items() if f"{name}.".startswith(f"{package}.")]
    allowed = tuple(name for name, level in LEVELS.items() if level < LEVELS[package] or name == package)
    allowed += ("fasttx.torch_internals",) if package == "fasttx.reference" else ()
    wrong = [
        (path.name, name)
        for path in files
        for name in imports(path)
        if name.startswith("fasttx") and not name.startswith(allowed)
    ]
    assert files and not wrong


def test_no_files_import_each_other_in_a_cycle():
    def module_of(name):
        return name if name in SOURCES else name.rpartition(".")[0]

    graph = {name: {module_of(x) for x in imports(path)} & SOURCES.keys() - {name} for name, path in SOURCES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_private_names_of_other_libraries_lie_in_two_files():
    """A private attribute is another library's if no class or function of fasttx defines it."""
    trees = {name: ast.parse(path.read_text()) for name, path in SOURCES.items() if not name.endswith("_internals")}
    nodes = [(name, node) for name, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_replace", "_fields", "_asdict", "_exit"}  # public names of a NamedTuple and of os
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.attr for _, node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    foreign = {
        (name, node.attr)
        for name, node in nodes
        if isinstance(node, ast.Attribute) and re.match("_[a-zA-Z]", node.attr) and node.attr not in ours
    }
    assert {(name, attribute) for name, attribute in foreign if not name.startswith("fasttx_kernels.")} == set()


def test_kernels_is_no_package():
    """transformers imports a package of that name, and would find this folder from the repository's root."""
    assert not (ROOT / "kernels/__init__.py").exists()


def python(script, **options):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | options.pop(
        "env", {}
    )
    return subprocess.check_output([sys.executable, "-c", script], text=True, env=environment, **options).split()


USE_PACKAGE = """
import fasttx, torch
layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True)
model = fasttx.accelerate(torch.nn.TransformerEncoder(layer, 1), skip_padding=True)
model(torch.randn(1, 2, 8), src_key_padding_mask=torch.tensor([[False, True]])).sum().backward()
assert fasttx.explain(model).fused and not fasttx.explain(model).fallbacks
print("transformers" in sys.modules, torch.cuda.is_initialized(), fasttx.ops.dispatch.HAS_TRITON)"""
# Finds `triton` only in the working directory, as on a machine where it is not installed.
HIDE_TRITON = """
import importlib.machinery, sys
class Finder:
    def find_spec(name, path, target=None):
        return importlib.machinery.PathFinder.find_spec(name, ["."]) if name == "triton" else None
sys.meta_path.insert(0, Finder)"""


def test_import_is_light_and_triton_is_optional():
    assert python("import sys" + USE_PACKAGE) == ["False", "False", "True"]
    assert python("import sys; sys.modules['triton'] = None" + USE_PACKAGE) == ["False", "False", "False"]


@pytest.mark.parametrize("file_name", ["config.pbtxt", "__init__.py"])
def test_directory_named_triton_is_not_taken_for_the_package(tmp_path, file_name):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / file_name).touch()
    assert python(HIDE_TRITON + USE_PACKAGE, cwd=tmp_path) == ["False", "False", "False"]


def test_constant_result_marker_is_that_of_torch():
    ours, torchs = torch_internals.assume_constant_result(lambda: 0), torch.compiler.assume_constant_result(lambda: 0)
    assert vars(ours) == vars(torchs) != {}


def test_public_names():
    assert all(hasattr(fasttx, name) for name in fasttx.__all__) and all(
        hasattr(fasttx.nn, name) for name in fasttx.nn.__all__
    )
    documented = (ROOT / "docs/functions.md").read_text() + (ROOT / "docs/models.md").read_text()
    assert [name for name in (*fasttx.__all__, *fasttx.nn.__all__) if name not in documented] == []


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="one extension is not built")
@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__", "docs")
    shutil.copytree(ROOT, tmp_path / "a checkout", ignore=ignored)
    offline = ["--no-build-isolation"] if shutil.which("nvcc") and "CI" not in os.environ else []
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", *offline, "-w", tmp_path, tmp_path / "a checkout"],
        env=os.environ | {"FASTTX_CXXFLAGS": "-O0"},  # which is quicker to build
        check=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        sources = [
            path
            for folder in (ROOT / "fasttx", ROOT / "kernels/fasttx_kernels")
            for path in folder.rglob("*")
            if path.suffix in (".py", ".json", ".txt")
        ]
        assert {path.relative_to(ROOT).as_posix().removeprefix("kernels/") for path in sources} <= set(wheel.namelist())
    script = "import fasttx; from fasttx_kernels import _C, _cpu; print(fasttx.__file__, _C.__file__, _cpu.__file__)"
    assert all(
        path.startswith(str(tmp_path / "site"))
        for path in python(script, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")})
    )
