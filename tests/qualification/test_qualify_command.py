"""`fasttx qualify`, rehearsed without a GPU on workloads with planted faults."""

import json
import os

import pytest
import torch
from fake_gpu import fake_gpus  # noqa: F401
from planted_rows import planted

from fasttx import cli
from fasttx.bench.rows import Setting
from fasttx.errors import UsageError
from fasttx.qualification import command, selection, workloads
from fasttx.qualification.measurements import Measurer
from fasttx.qualification.pool import SKIPPED, Check, Outcome, WorkerPool
from fasttx.qualification.workloads import WORKLOADS, Workload
from fasttx_kernels import availability, extension, switches
from fasttx_kernels.qualification_record import get_record_key, get_record_path

pytestmark = [pytest.mark.newest_only, pytest.mark.skipif(os.name != "posix", reason="needs process groups")]
SETTING = Setting(torch.device("cpu"), tiny=True)
ALL_PATHS = frozenset(switches.PATHS)


class InProcessPool:
    """For the faults that need no child process."""

    setting, jobs = SETTING, 1

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch

    def _call(self, method, *args):
        with self.monkeypatch.context() as patch:
            patch.setattr(switches, "override", None)
            patch.setattr("gc.collect", lambda: 0)  # it would take most of the test's time
            return getattr(Measurer(SETTING), method)(*args)

    def run_checks(self, checks):
        return [
            (check, Outcome(self._call("find_error", check.row, check.paths, check.required_paths))) for check in checks
        ]

    def measure_times(self, row, *path_sets):
        return self._call("measure_times", row, path_sets)


@pytest.fixture
def machine(request):
    return request.getfixturevalue("fake_gpus")


def plant_workload(name="toy", **faults):
    return Workload(planted("fasttx", name=name, **faults), ALL_PATHS, ALL_PATHS)


def get_saved_record():
    return json.loads(get_record_path(get_record_key(0)).read_text())


@pytest.mark.slow
def test_wrong_result_crash_and_hang_each_leave_their_path_off(machine, capsys):
    workload = plant_workload(cuda="wrong", gluon="crashing", matmul="hanging")
    with WorkerPool(SETTING, jobs=2, timeout_s=10) as pool:
        assert command.qualify_and_save(pool, [workload], 0) == 1
    assert switches.get_enabled_paths(0) == {"graphs", "fp32"}
    reasons = {name: status.reason for name, status in switches.get_path_statuses(0).items()}
    assert reasons["cuda"].startswith("failed on toy: answer 0: error")
    assert reasons["gluon"].startswith("failed on toy: crashed with SIGSEGV")
    assert reasons["matmul"].startswith("failed on toy: timed out after 10 s")
    output, progress = capsys.readouterr()
    assert "on  graphs" in output and "FAILED gluon: toy" in output and "check 6/6" in progress
    assert "Segmentation fault" in get_saved_record()["failures"]["gluon: toy"]["log"]
    assert [path.name for path in get_record_path(get_record_key(0)).parent.iterdir() if path.suffix != ".json"] == []


@pytest.mark.parametrize(
    ("faults", "status", "disabled", "reason"),
    [
        ({}, 0, set(), ""),
        ({"cuda": "racing"}, 1, {"cuda"}, "is not bitwise equal"),
        ({"gluon": "slow"}, 0, {"gluon"}, "correct, but 20% slower on toy"),
        ({"cuda_graphs": "wrong"}, 1, {"graphs"}, "passed alone, but failed with the other paths"),
        ({"cuda_graphs": "wrong", "fp32_gluon": "wrong"}, 1, ALL_PATHS - {"cuda"}, "failed with the other paths"),
        ({"always": "wrong"}, 1, ALL_PATHS, "failed on toy"),
    ],
)
def test_saved_paths_are_correct_together_and_not_slower(machine, monkeypatch, faults, status, disabled, reason):
    assert command.qualify_and_save(InProcessPool(monkeypatch), [plant_workload(**faults)], 0) == status
    assert switches.get_enabled_paths(0) == ALL_PATHS - disabled
    assert all(reason in switches.get_path_statuses(0)[path].reason for path in disabled)


def test_set_that_remains_after_timing_is_checked(monkeypatch):
    qualification = command.Qualification(InProcessPool(monkeypatch), [workload := plant_workload(gluon="slow")])
    qualification.choose_paths(list(switches.PATHS))
    assert Check(ALL_PATHS - {"gluon"}, workload.row) in qualification.outcomes


@pytest.mark.parametrize(
    ("ratios", "is_slower"), [((0.5, 1.05), False), ((1.01, 1.02), False), ((0.5, 1.2), True), ((1.04, 1.04), True)]
)
def test_slowdown_beyond_noise(ratios, is_slower):
    assert (selection.find_slowdown(dict(zip("ab", ratios, strict=True))) is not None) == is_slower


@pytest.mark.parametrize("failure", [Outcome("CUDA out of memory"), Outcome("timed out", timed_out=True)])
def test_failure_that_other_processes_may_cause_is_retried_serially(monkeypatch, failure):
    outcomes = iter([failure, Outcome(), failure])
    monkeypatch.setattr(WorkerPool, "_run_check", lambda pool, check: next(outcomes))
    first, second = (Check(frozenset({"cuda"}), planted(name=name)) for name in "ab")
    assert list(WorkerPool(SETTING, 2, 1).run_checks([first])) == [(first, Outcome())]
    assert dict(WorkerPool(SETTING, 1, 1).run_checks([first, second])) == {first: failure, second: SKIPPED}


def test_path_that_falls_back_is_not_qualified(machine, monkeypatch):
    workload = plant_workload()._replace(required_paths=frozenset({"graphs"}))
    assert command.qualify_and_save(InProcessPool(monkeypatch), [workload], 0) == 1
    assert switches.get_enabled_paths(0) == ALL_PATHS - {"graphs"}
    assert "did not use graphs" in switches.get_path_statuses(0)["graphs"].reason


def test_interrupted_run_keeps_the_earlier_record(machine, monkeypatch):
    pool = InProcessPool(monkeypatch)
    command.qualify_and_save(pool, [plant_workload()], 0)
    earlier = get_saved_record()

    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(pool, "measure_times", interrupt)
    with pytest.raises(KeyboardInterrupt):
        command.qualify_and_save(pool, [plant_workload(cuda="wrong")], 0)
    assert get_saved_record() == earlier


def test_unusable_cache_directory_is_refused_before_any_check(machine, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(UsageError, match="XDG_CACHE_HOME"):
        command.qualify_and_save(None, WORKLOADS, 0)


def test_if_needed_skips_a_qualified_or_unusable_gpu(machine, monkeypatch, capsys):
    command.qualify_and_save(InProcessPool(monkeypatch), [plant_workload()], 0)
    availability._unavailable_reasons[1] = "no C compiler"
    for index, expected in ((0, "this GPU was qualified on"), (1, "no C compiler")):
        assert command.main(torch.device("cuda", index), if_needed=True, jobs=None, timeout_s=1) == 0
        assert expected in capsys.readouterr().out
    with pytest.raises(UsageError, match="no C compiler"):
        command.main(torch.device("cuda", 1), if_needed=False, jobs=None, timeout_s=1)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ([], 2, "need an NVIDIA GPU"),
        (["--if-needed"], 0, "Nothing to qualify"),
        (["--jobs", "0"], 2, "--jobs"),
        (["--timeout", "nan"], 2, "--timeout"),
    ],
)
def test_command_line_without_a_gpu(capsys, options, status, message):
    assert cli.main(["qualify", "--device", "cpu", *options]) == status
    assert message in "".join(capsys.readouterr())


def test_paths_that_a_gpu_or_build_lacks_are_not_candidates(machine, monkeypatch):
    monkeypatch.setattr(extension, "obstacle", lambda: None)
    assert workloads.find_unavailable_paths(torch.device("cuda", 0)) == {}
    monkeypatch.setattr(extension, "obstacle", lambda: "it was not built")
    assert set(workloads.find_unavailable_paths(torch.device("cuda", 1))) == {"gluon", "fp32", "cuda"}
