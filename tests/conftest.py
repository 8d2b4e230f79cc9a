"""One suite: the kernels run on a GPU where there is one, and in Triton's interpreter where there is not."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(max(os.cpu_count() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]), 1))

from hypothesis import settings

from fasttx.ops import dispatch
from fasttx.runtime import runner
from fasttx_kernels import extension, switches
from fasttx_kernels.cpu import use_instruction_set

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")
MODEL_TESTS = ("adapters", "nn", "runtime")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The kernels' own tests cover Triton's versions, and a model's reference run those of transformers.
        runs_models = item.path.parent.name in MODEL_TESTS
        if runs_models and ("kernels" in item.fixturenames or "[kernels" in item.name):
            item.add_marker(pytest.mark.newest_only)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_memory():
    """In deterministic mode torch fills fresh buffers with NaN, which shows any element left unwritten."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def kernels():
    """The device whose tensors go to the kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def cpu(monkeypatch):
    """The CPU as users have it: on the C++ kernels, where the processor has what they need."""
    monkeypatch.setattr(dispatch, "triton_on_cpu", False)
    return "cpu"


@pytest.fixture
def reference(cpu):
    """The device whose tensors go to plain PyTorch."""
    earlier = use_instruction_set("none")
    yield cpu
    use_instruction_set(earlier)


@pytest.fixture(params=["kernels", "cpu", "reference"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def fast_device(request):
    """For full-size models, which the interpreter would take hours over."""
    return request.getfixturevalue("kernels" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def switch_on(monkeypatch):
    def enable_paths(*names):
        enabled = switches.get_enabled_paths(0 if torch.cuda.is_available() else -1)
        monkeypatch.setattr(switches, "override", enabled | set(names))

    return enable_paths


@pytest.fixture
def launches(monkeypatch):
    """The Triton and Gluon kernels launched during the test, as "module.function"."""
    from triton.runtime import interpreter, jit

    from fasttx_kernels import launch

    seen = []

    def spy(owner, name, kernel_of):
        original = getattr(owner, name)

        def noted(first, *args, **kwargs):
            fn = kernel_of(first).fn
            module = fn.__module__.removeprefix("fasttx_kernels.").removeprefix("attention.")
            seen.append(f"{module}.{fn.__name__.lstrip('_')}")
            return original(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, noted)

    spy(jit.JITFunction, "run", lambda kernel: kernel)
    spy(interpreter.InterpretedFunction, "run", lambda kernel: kernel)
    spy(launch, "_start", lambda compiled: compiled.src.fn)
    return seen


@pytest.fixture
def graphs(kernels, switch_on, monkeypatch):
    """Switches graphs on, and gives their device. Without a GPU they are replayed from a tape."""
    switch_on("graphs")
    if kernels == "cpu":
        from recorder import Recorder

        monkeypatch.setattr("fasttx.runtime.graphs.Recorder", Recorder)
    return kernels


@pytest.fixture(scope="session")
def extension_for_cpu(tmp_path_factory):
    """csrc/cuda built by the host's compiler against tests/support/cuda_on_cpu."""
    import pybind11

    root, library = Path(__file__).parents[1], tmp_path_factory.mktemp("cuda_on_cpu") / "_C.so"
    sources = root / "csrc/cuda"
    folders = (root / "tests/support/cuda_on_cpu", sources, pybind11.get_include(), sysconfig.get_path("include"))
    flags = [
        "-O1",
        "-std=c++17",
        "-shared",
        "-fPIC",
        "-fvisibility=hidden",
        "-fno-strict-aliasing",
        *(f"-I{folder}" for folder in folders),
    ]
    subprocess.run(
        ["g++", *flags, "-x", "c++", *sources.glob("*.cu"), sources / "bindings.cpp", "-o", library], check=True
    )
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_C", library))


@pytest.fixture
def cuda_kernels(request, kernels, switch_on, monkeypatch):
    """Switches the CUDA C++ kernels on, and gives their device and the names of those launched."""
    switch_on("cuda")
    assert kernels == "cpu" or extension.obstacle() is None, extension.obstacle()
    library = request.getfixturevalue("extension_for_cpu") if kernels == "cpu" else extension.library()
    if kernels == "cpu":
        library.__spec__.loader.exec_module(library)
        monkeypatch.setattr(extension, "library", lambda: library)
        monkeypatch.setattr(extension, "obstacle", lambda: None)
        monkeypatch.setattr(extension, "runs_on", lambda x: True)
    launched = []
    for name in ("add_norm", "project", "attend"):
        launch = getattr(library, name)
        monkeypatch.setattr(library, name, lambda *args, name=name, fn=launch: (launched.append(name), fn(*args))[1])
    return kernels, launched


@pytest.fixture
def hopper(kernels, switch_on, monkeypatch, launches):
    """Switches the Gluon kernels on, and gives their device. The test must launch one."""
    from fasttx_kernels.attention import launcher

    if kernels == "cpu":
        import gluon_on_cpu

        sys.modules.setdefault("fasttx_kernels.attention.hopper.gluon_api", gluon_on_cpu)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    switch_on("gluon")
    monkeypatch.setattr(launcher, "_single_pass_tile", lambda *_: None)
    yield kernels
    assert any(name.startswith("hopper.") for name in launches)


@pytest.fixture(scope="session", autouse=True)
def _quick_interpreter():
    import quick_interpreter

    with pytest.MonkeyPatch.context() as monkeypatch:
        quick_interpreter.install(monkeypatch)
        yield


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A small BERT and a small GPT-2 with their tokenizers, saved as users' folders are."""
    import transformers
    from tiny_models import tiny

    texts, found = Path(dispatch.__file__).parents[1].joinpath("sample.txt").read_text().splitlines(), {}
    for name, tokenizer in (
        ("BertForMaskedLM", transformers.BertTokenizer),
        ("GPT2LMHeadModel", transformers.GPT2Tokenizer),
    ):
        found[name[:4].lower()] = folder = str(tmp_path_factory.mktemp(name))
        trained = tokenizer().train_new_from_iterator(texts, 400, show_progress=False)
        trained.model_max_length = 160
        trained.save_pretrained(folder)
        tiny(name, vocab_size=len(trained), max_position_embeddings=160).save_pretrained(folder)
    return found


@pytest.fixture
def layer_calls(monkeypatch):
    """Counts layers run from Python: a replay runs none."""
    calls, run = [], runner.transformer_block
    monkeypatch.setattr(runner, "transformer_block", lambda *args: (calls.append(None), run(*args))[1])
    return calls
