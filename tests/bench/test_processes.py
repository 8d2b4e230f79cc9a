"""Workers, and the schedule that gives one to each contender."""

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from planted_rows import planted

from fasttx.bench import results, runner, schedule
from fasttx.bench.process import Failure, Process, Worker
from fasttx.bench.rows import Setting
from fasttx.bench.schedule import Schedule
from fasttx.bench.trial import Trial

pytestmark = [pytest.mark.newest_only, pytest.mark.skipif(os.name != "posix", reason="needs process groups")]
SETTING = Setting(torch.device("cpu"))


def ends(pid):
    for _ in range(600):
        if not subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout.strip(b"Z+Nsl< \n"):
            return True
        time.sleep(0.05)
    return False


def test_a_command_past_its_limit_is_killed_with_all_that_it_started():
    with contextlib.closing(Process(["sh", "-c", "sleep 600 & echo $!; wait"], {})) as process:
        while not process.log():
            time.sleep(0.01)
        with pytest.raises(Failure, match="timed out") as caught:
            process.wait(0.01)
    assert ends(int(caught.value.log))


@pytest.mark.slow
def test_a_worker_ends_with_its_parent():
    script = (
        "import os, signal; from fasttx.bench.process import Worker; worker = Worker([], {}); "
        "worker.call('clear', limit_s=600); print(worker._child.pid, flush=True); os.kill(os.getpid(), signal.SIGKILL)"
    )
    parent = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert parent.returncode == -signal.SIGKILL and ends(int(parent.stdout))


def test_a_worker_keeps_or_changes_its_object_and_a_hang_shows_where():
    with contextlib.closing(Worker(Trial(planted("hanging"), "hanging", SETTING), {})) as worker:
        assert worker.call("memory", limit_s=600) == {}
        worker.hold(["another"])
        assert worker.call("pop", limit_s=600) == "another"
        worker.hold(Trial(planted("hanging"), "hanging", SETTING))
        with pytest.raises(Failure, match="timed out after 1 s") as caught:
            worker.call("warm_up", limit_s=1)
    assert "planted_rows.py" in caught.value.log


def test_compiled_peers_share_a_wave_and_a_cpu_row_has_its_own():
    rows = [planted(name=name, on_cpu=name == "cpu") for name in ("a", "b", "cpu")]
    trials = [Trial(row, name, SETTING) for row in rows for name in ("fasttx", "compile", "eager")]
    assert [[str(trial) for trial in wave] for wave in schedule.waves(trials, 3)] == [
        ["cpu: fasttx", "cpu: compile", "cpu: eager"],
        ["a: fasttx", "a: eager", "b: fasttx"],
        ["b: eager"],
        ["a: compile", "b: compile"],
    ]


@pytest.fixture
def calls(monkeypatch):
    """Workers become objects of this process. Gives their calls, in order."""
    seen = []

    class InProcess:
        def __init__(self, trial, environment):
            self.hold(trial)

        def hold(self, trial):
            self.trial = trial

        def call(self, method, *args, limit_s):
            seen.append((method, self.trial.name))
            try:
                return getattr(self.trial, method)(*args)
            except Exception as error:
                raise Failure("raised", str(error), "") from error

        pause = resume = kill = close = lambda self: None

    monkeypatch.setattr(schedule, "Worker", InProcess)
    return seen


def measure(row, jobs=1):
    (result,) = runner.measure([row], SETTING, Schedule(frozenset(), jobs, rounds=2, seconds=0))
    return result


@pytest.mark.parametrize(("on_cpu", "order"), [(True, "fefe"), (False, "ffee")])
def test_timing_waits_for_every_warm_up_and_alternates_on_a_cpu(calls, on_cpu, order):
    measure(planted("fasttx", "eager", on_cpu=on_cpu), jobs=2)
    assert [method for method, _ in calls[:2]] == ["warm_up"] * 2
    assert "".join(name[0] for method, name in calls if method == "sample") == order


def test_wrong_results_are_not_timed_and_missing_peers_are_shown(calls):
    result = measure(planted("fasttx", "eager", "wrong", "absent", "fasttx raising"))
    shown = [results.show_time(measurement) for measurement in result["contenders"].values()]
    assert shown == ["5.0 µs", "20.0 µs", "WRONG", "missing", "FAILED"]
    assert results.speed_up(result) == 4 and ("sample", "wrong") not in calls


def test_a_contender_that_runs_out_of_memory_in_company_runs_again_alone(calls, monkeypatch, tmp_path):
    monkeypatch.setenv("PLANTED_MARKER", str(tmp_path / "marker"))
    contenders = measure(planted("fasttx", "crowded"), jobs=2)["contenders"]
    assert [(m["us"], m["warmed_up_with"]) for m in contenders.values()] == [(5, 1), (20, 0)]


def test_a_series_keeps_its_processes_and_only_a_fresh_one_has_a_wait(calls, monkeypatch):
    started, closed, make = [], [], schedule.Worker

    def start(trial, environment):
        started.append((str(trial), environment["OMP_NUM_THREADS"]))
        worker = make(trial, environment)
        worker.close = lambda: closed.append(str(worker.trial))
        return worker

    monkeypatch.setattr(schedule, "Worker", start)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    rows = [planted("fasttx", "wrong", name=name, on_cpu=True, series="s") for name in "ab"]
    rows += [dataclasses.replace(planted("fasttx", name="c", on_cpu=True), environment=(("OMP_NUM_THREADS", "1"),))]
    measured = list(runner.measure(rows, SETTING, Schedule(frozenset(), rounds=2, seconds=0)))
    assert started == [("a: fasttx", "4"), ("a: wrong", "4"), ("b: wrong", "4"), ("c: fasttx", "1")]
    assert closed == ["a: wrong", "b: wrong", "b: fasttx", "c: fasttx"]
    assert ["first_result_s" in result["contenders"]["fasttx"] for result in measured] == [True, False, True]


def test_a_series_on_a_gpu_shares_its_processes_even_after_a_peer_declines(calls, monkeypatch):
    started, make = [], schedule.Worker
    monkeypatch.setattr(schedule, "Worker", lambda *args: (started.append(args), make(*args))[1])
    rows = [planted("fasttx", "absent", "eager", name=name, series="s") for name in "ab"]
    rows += [planted("fasttx raising", "eager", "eager too", name="c", series="s")]
    measured = list(runner.measure(rows, SETTING, Schedule(frozenset(), 2, rounds=2, seconds=0)))
    assert [results.speed_up(result) for result in measured[:2]] == [4, 4]
    assert len(started) == 2 and calls.count(("release", "absent")) == 2 and ("release", "fasttx raising") not in calls


def test_a_crash_costs_one_contender_of_a_cpu_row():
    contenders = measure(planted("fasttx", "crashing", on_cpu=True))["contenders"]
    assert contenders["fasttx"]["rounds_us"] == [5, 5] and contenders["fasttx"]["first_result_s"] > 0
    assert contenders["crashing"]["failed"] == "crashed with SIGSEGV" and "_step" in contenders["crashing"]["log"]
