"""The CPU's peers and their rows, at toy sizes."""

import contextlib
import importlib.util
import sys

import pytest
import torch

from fasttx.bench import cpu_rows, engines, runner, timing, zoo
from fasttx.bench.process import Process
from fasttx.bench.rows import Setting
from fasttx.bench.trial import Trial

pytestmark = pytest.mark.newest_only
CPU = torch.device("cpu")
TOY = Setting(CPU, tiny=True)
ROWS = {row.name: row for row in cpu_rows.ROWS}


def needs(engine):
    if module := engines.absent_module(engine):
        pytest.skip(f"{module} is not installed")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "name"),
    [
        *((engine, f"cpu minilm infer {size}") for engine in engines.MODULES for size in ("1x12", "32 sentences")),
        ("CTranslate2", "cpu gpt2 generate 8x32"),
        ("OpenVINO", "cpu bert infer 1x128 bf16"),
    ],
)
def test_an_engine_passes_the_check_of_its_row(engine, name):
    needs(engine)
    measurement = Trial(ROWS[name], engine, TOY).warm_up()
    assert "first_result_s" in measurement, measurement


@pytest.mark.slow
def test_the_engines_write_nothing_into_the_home_folder(tmp_path):
    for engine in ("OpenVINO", "ONNX Runtime"):
        needs(engine)
    script = (
        "import sys, torch; from fasttx.bench import engines, rows, zoo; "
        "model = zoo.build('bert', 'Model', rows.Setting(torch.device('cpu'), True), torch.float32); "
        "engines.openvino(model, None); engines.onnx_runtime(model); assert not sys.modules['openvino_telemetry']"
    )
    environment = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    with contextlib.closing(Process([sys.executable, "-c", script], environment)) as process:
        assert process.wait(600) == 0, process.log()
    assert not list(tmp_path.iterdir())


def test_engines_decline_what_they_cannot_be_held_to(monkeypatch):
    with pytest.raises(NotImplementedError, match="bfloat16"):
        engines.onnx_runtime(zoo.build("bert", "Model", TOY, torch.bfloat16))
    model = zoo.build("bert", "Model", TOY, torch.float32)
    for name, value in engines.AVX2_ONLY.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(NotImplementedError, match="AVX2"):
        engines.onnx_runtime(model)
    with pytest.raises(NotImplementedError, match="AVX2"):
        engines.openvino(model, None)


def test_an_engine_that_is_not_installed_is_missing_and_a_quick_run_skips_the_others(monkeypatch):
    row, find_spec = ROWS["cpu bert infer 1x12"], importlib.util.find_spec
    installed = {"openvino": None, "ctranslate2": object()}
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: installed[name] if name in installed else find_spec(name)
    )
    contenders = runner.line_up(row, TOY, quick=False)
    assert contenders["OpenVINO"]["missing"].startswith("openvino is not installed") and not contenders["CTranslate2"]
    assert "skipped" in runner.line_up(row, TOY, quick=True)["CTranslate2"]


def test_a_group_can_be_selected():
    rows = runner.select(CPU, only="Engines")
    assert len(rows) == 12 and {row.series for row in rows} == {"bert", "minilm", "gpt2"}


@pytest.mark.parametrize(
    ("size", "kind", "tokens", "positions"), [(32, "sentences", 307, 448), (8, "paragraphs", 1077, 1704)]
)
def test_padded_batches_differ_but_have_the_documented_sizes(size, kind, tokens, positions):
    first, second = zoo.batch_lengths(size, kind, Setting(CPU))
    assert first != second
    assert {(sum(counts), len(counts) * max(counts)) for counts in (first, second)} == {(tokens, positions)}


def test_a_shared_model_leaves_the_inputs_as_a_fresh_one_does():
    zoo.shared("gpt2", "Model", TOY, torch.float32)
    (fresh, a), (kept, b) = ((zoo.shared("bert", "Model", TOY, torch.float32), torch.rand(4)) for _ in range(2))
    assert fresh is kept and torch.equal(a, b)


def test_the_cold_start_of_a_turn_is_not_counted(monkeypatch):
    now, durations = [0.0], iter([4.0, 1.0, 1.0, 1.0, 100.0])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[-1])
    assert timing.warm_wall_us(lambda: now.append(now[-1] + next(durations)), CPU, 1, seconds=7) == 1e6
