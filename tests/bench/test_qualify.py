"""`benchmarks/qualify.py`, rehearsed without a GPU, with planted faults."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import pytest
import torch
from planted_rows import planted

from fasttx.bench import results
from fasttx.bench.rows import Setting
from fasttx.qualification.workloads import Workload

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import qualify
from qualification import suites, summary
from qualification.journal import FILE, Journal
from qualification.run import Limits, Plan, Run

pytestmark = [pytest.mark.newest_only, pytest.mark.skipif(os.name != "posix", reason="needs process groups")]
SETTING = Setting(torch.device("cpu"), tiny=True)
PLANTED_TESTS = """
import ctypes, os, sys, time, types, pytest

def test_passes(): assert os.environ["FASTTX_PATHS"] == "graphs"
def test_hangs(): time.sleep(600)
def test_crashes(): ctypes.string_at(0)
def test_fails(): assert os.path.exists("mended")
def test_needs_a_path_that_failed(cuda_kernels): pass
def test_loses_the_context():
    def synchronize(): raise RuntimeError("an illegal memory access")
    cuda = types.SimpleNamespace(is_initialized=lambda: True, synchronize=synchronize)
    sys.modules["torch"] = types.SimpleNamespace(cuda=cuda)
def test_comes_after(): assert "torch" not in sys.modules
"""


@pytest.fixture(autouse=True)
def _quick_start(monkeypatch):
    monkeypatch.setattr(results.timing, "limits", lambda device: {"gb_per_s": 1.0, "tflop_per_s": 1.0})
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")


def toy_plan(root, **changes):
    row = planted("fasttx", name="toy", cuda="crashing")
    plan = Plan(root, SETTING, ["graphs", "cuda"], [Workload(row, frozenset({"graphs", "cuda"}))], {}, [], [], [], [])
    return dataclasses.replace(plan, **changes)


def toy_run(root, **changes):
    return Run(toy_plan(root, **changes), Journal(root, results.environment(SETTING.device, ()), "source"), jobs=1)


def rehearse(plan, *arguments):
    command = ["--rehearse", "--jobs", "2", "--output", str(plan.root / "out"), *arguments]
    return qualify.main(command, lambda setting, checkpoints: plan), json.loads((plan.root / "out" / FILE).read_text())


@pytest.mark.slow
def test_a_rehearsal_reports_each_fault_by_name_and_resumes(tmp_path, capsys):
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS)
    plan = toy_plan(
        tmp_path,
        suites={"toy": ["test_planted.py"]},
        headline=[planted("fasttx", "hanging", name="first")],
        tiles=["large half 64 short"],
        limits=Limits(test=3, contender=20),
    )
    status, saved = rehearse(plan, "--only", "tests", "headline", "tuning")
    steps, text = saved["steps"], "\n".join(saved["summary"])
    assert status == summary.FAILED and text in capsys.readouterr().out
    assert "FAILED smoke: cuda: toy: crashed with SIGSEGV" in text and "path cuda: failed its smoke test" in text
    assert "FAILED rows: first: hanging: timed out after 20 s" in text
    tests = {name.partition("::test_")[2]: outcome for name, outcome in steps["tests: toy"]["tests"].items()}
    faults = ("hangs", "crashes", "fails", "loses_the_context")
    assert tests == {"passes": "passed", "comes_after": "passed", **dict.fromkeys(faults, "failed")}
    failures = steps["tests: toy"]["failures"]
    assert "in test_hangs" in failures["test_planted.py::test_hangs"]
    assert "illegal memory access" in failures["test_planted.py::test_loses_the_context"]
    measured = results.load(tmp_path / "out/cpu.json")
    assert measured["environment"]["paths"] == ["graphs"] and measured["rows"][0]["contenders"]["fasttx"]["us"] == 5
    table = json.loads((tmp_path / "out/tiles.json").read_text())
    assert table["large half 64 short"] == steps["tuning: large half 64 short"]["tiles"]

    sent = (tmp_path / "out" / FILE).rename(tmp_path / "sent.json")
    assert rehearse(plan, "--resume", str(sent), "--only", "tests", "headline", "tuning") == (status, saved)


def test_a_run_without_time_leaves_its_steps_for_the_next(tmp_path):
    status, saved = rehearse(toy_plan(tmp_path), "--minutes", "0")
    assert status == summary.UNFINISHED and {step["status"] for step in saved["steps"].values()} == {"unfinished"}


def test_a_step_that_the_budget_cuts_short_has_not_failed(tmp_path, monkeypatch):
    run = toy_run(tmp_path)
    assert run.command(["sleep", "600"], 0.1)["status"] == "failed"
    monkeypatch.setattr(Run, "seconds_left", 0.1)
    assert run.command(["sleep", "600"], 600)["status"] == "unfinished"


def test_a_retry_runs_only_the_tests_that_failed(tmp_path):
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS)
    run = toy_run(tmp_path, suites={"toy": ["test_planted.py::test_passes", "test_planted.py::test_fails"]})
    run.paths = frozenset({"graphs"})
    suites.tests(run)
    assert summary.failures(run) == ["tests: toy: test_planted.py::test_fails"]
    (tmp_path / "mended").touch()
    (tmp_path / "test_planted.py").write_text(PLANTED_TESTS.replace('== "graphs"', "is None"))
    run.journal.forget_failures()
    suites.tests(run)
    assert run.journal.steps["tests: toy"]["detail"] == "2 passed" and summary.exit_status(run) == summary.PASSED


@pytest.mark.parametrize(
    ("report", "status"),
    [("ERROR SUMMARY: 0 errors", "passed"), ("Invalid __global__ read of size 4 bytes", "failed")],
)
def test_the_sanitizers_report_decides_its_step(tmp_path, monkeypatch, report, status):
    (tmp_path / "test_one.py").write_text("def test_one(): pass")
    tool = tmp_path / "compute-sanitizer"
    tool.write_text(f'#!/bin/sh\nshift 6\necho "========= {report}"\nexec "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(suites, "TOOLS", ["memcheck"])
    run = toy_run(tmp_path, sanitized=["test_one.py"])
    suites.sanitizer(run)
    assert run.journal.steps["sanitizer: memcheck"]["status"] == status


def test_a_journal_of_format_1_resumes_with_every_step(tmp_path):
    step = {"status": "passed", "kernels": ["norm"], "paths": [], "source": "0123456789ab", "at_s": 3}
    steps = {
        "smoke: no path: toy": step,
        "smoke: graphs: toy": step | {"paths": ["graphs"]},
        "smoke: cuda: toy": step | {"status": "failed", "detail": "crashed", "paths": ["cuda"]},
        "smoke: no path: a row that is gone": step,
    }
    saved = {"format": 1, "summary": [], "environment": results.environment(SETTING.device, ()), "steps": steps}
    (tmp_path / "sent.json").write_text(json.dumps(saved))
    status, resumed = rehearse(toy_plan(tmp_path), "--resume", str(tmp_path / "sent.json"), "--only", "smoke")
    assert status == summary.FAILED and resumed["steps"] == steps and resumed["environment"]["paths"] == ["graphs"]


def test_a_row_is_saved_only_with_all_its_contenders(tmp_path):
    run = toy_run(tmp_path, headline=[planted(name="row")])
    run.journal.record("rows: row: fasttx", (), {"status": "passed", "measurement": {"us": 1.0}})
    assert run.due("rows: row: compile")
    summary.write_files(run)
    assert not (tmp_path / "cpu.json").exists()
    run.journal.record("rows: row: compile", (), {"status": "passed", "measurement": {"us": 2.0}})
    summary.write_files(run)
    assert list(results.load(tmp_path / "cpu.json")["rows"][0]["contenders"]) == ["fasttx", "compile"]


def test_a_tuned_product_goes_into_its_own_table(tmp_path):
    run, key, entry = toy_run(tmp_path), "fp32 product small", {"product": [64, 64, 32, 4, 3]}
    assert key in qualify.full_plan(SETTING, []).tiles
    run.journal.record(f"tuning: {key}", (), {"status": "passed", "tiles": entry})
    summary.write_files(run)
    table = json.loads((tmp_path / "matmul_fp32.json").read_text())
    assert table[key] == entry and len(table) == 3 and not (tmp_path / "tiles.json").exists()


def test_a_checkpoint_is_checked_in_three_dtypes(tmp_path, monkeypatch):
    def command(run, words, limit_s):
        assert words[1:5] == ["-m", "fasttx", "check", "a/model"]
        return {"status": "failed", "detail": "exit status 1", "log": f"...\n{words[6]} is outside the bound\n"}

    monkeypatch.setattr(Run, "command", command)
    run = toy_run(tmp_path, checkpoints=["a/model"])
    qualify.stages.STAGES["checkpoints"](run)
    assert sorted(summary.failures(run)) == [
        f"checkpoints: a/model {dtype}: {dtype} is outside the bound" for dtype in ("bf16", "fp16", "fp32")
    ]


def test_the_full_plan_has_every_gpu_row_and_real_folders():
    plan = qualify.full_plan(SETTING, [])
    assert {*plan.headline, *plan.other_rows} == {row for row in qualify.runner.ROWS if not row.on_cpu}
    assert {"bert infer 1x128", "gpt2 train 16x1024", "gpt2 generate 16x128"} <= {row.name for row in plan.headline}
    assert all(folders and all((plan.root / name).is_dir() for name in folders) for folders in plan.suites.values())


@pytest.mark.parametrize("text", ["", "[]", "another device"])
def test_a_file_that_cannot_be_resumed_is_left_alone(tmp_path, capsys, text):
    if text == "another device":
        text = json.dumps({"format": 1, "environment": {"device": "another", "versions": {}}, "steps": {}})
    (tmp_path / FILE).write_text(text)
    assert qualify.main(["--rehearse", "--output", str(tmp_path)]) == 2
    assert FILE in capsys.readouterr().err and (tmp_path / FILE).read_text() == text
