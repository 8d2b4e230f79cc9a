"""Runs trials, each alone in a process. No process warms up while another is timed.

GPU rows warm up in waves of parallel processes, which are then timed one after another. A CPU row's
contenders warm up one at a time and are timed in alternating rounds, against drift. The next rows of the
same series take the processes over.
"""

import collections
import contextlib
import itertools
import math
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fasttx.bench.process import Failure, Worker, cores, in_parallel, suggests_lack_of_memory
from fasttx.bench.results import Measurement
from fasttx.bench.rows import is_compiled, is_ours
from fasttx.bench.trial import Trial

LOG_TAIL = 4000  # characters
GB_A_PROCESS, GB_A_HEAVY_ROW = 5, 32  # allowances of GPU memory; a trial that runs out is run again alone
TIMING_S = 3  # kept back from a deadline for each trial of a wave; a tenth of it will do for device time


def gpu_gigabytes(device: torch.device) -> float:
    return torch.cuda.get_device_properties(device).total_memory / 1e9 if device.type == "cuda" else math.inf


def default_jobs(device: torch.device) -> int:
    return max(int(min(cores(), gpu_gigabytes(device) / GB_A_PROCESS)), 1)


@dataclass(frozen=True)
class Schedule:
    paths: frozenset[str]
    jobs: int = 1
    limit_s: float = 1800  # for a warm-up, and for a round
    deadline: float = math.inf  # by `time.monotonic`; a trial that it cuts short gives no measurement
    rounds: int = 3  # at least this many
    seconds: float = 2  # short rounds of wall time go on for this long for each contender, up to ten times as many

    @property
    def environment(self) -> dict[str, str]:
        return {"FASTTX_PATHS": ",".join(sorted(self.paths)) or "none"}


class _Entrant:
    """A trial's process, and what is known of it so far."""

    def __init__(self, trial: Trial, schedule: Schedule, company: int, used: Worker | None) -> None:
        self.trial, self.schedule, self.fresh = trial, schedule, used is None
        share = str(max(cores() // (company + 1), 1))
        threads = str(torch.get_num_threads()) if trial.row.on_cpu else share
        environment = {**schedule.environment, "OMP_NUM_THREADS": threads, "TORCHINDUCTOR_COMPILE_THREADS": share}
        self.worker = used or Worker(trial, environment | dict(trial.row.environment))
        self.worker.hold(trial)
        self.measurement: Measurement = {"warmed_up_with": company}
        self.samples: list[float] = []
        self.running, self.cut_short, self.is_usable = True, False, True

    def _end(self, declined: bool = False) -> None:
        """Many peers decline a row of kernels, and a new process would take longer than the next row does."""
        self.running = self.is_usable = False
        if declined and self.trial.row.series and not self.trial.row.on_cpu:
            with contextlib.suppress(Failure):
                self.worker.call("release", limit_s=TIMING_S)
                self.is_usable = True
        if not self.is_usable:
            self.worker.kill()

    def call(self, method: str, *args: object, spare_s: float = 0) -> Any:
        """None once the trial has ended."""
        if not self.running:
            return None
        limit_s = min(self.schedule.limit_s, self.schedule.deadline - spare_s - time.monotonic())
        self.worker.resume()
        try:
            reply = self.worker.call(method, *args, limit_s=limit_s)
        except Failure as failure:
            self.cut_short = failure.kind == "timed out" and limit_s < self.schedule.limit_s
            self.measurement = {"failed": str(failure), "log": failure.log[-LOG_TAIL:]}
            declined = failure.kind == "raised" and method == "warm_up" and not suggests_lack_of_memory(str(failure))
            if declined := declined and not is_ours(self.trial.name):
                self.measurement = {"missing": str(failure)}
            self._end(declined)
            return None
        if not self.trial.on_gpu:
            self.worker.pause()
        return reply

    def record(self, method: str, *args: object, spare_s: float = 0) -> None:
        if reply := self.call(method, *args, spare_s=spare_s):
            self.measurement.update(reply)
        if not self.fresh:  # an earlier row has paid for the imports and the export
            self.measurement.pop("first_result_s", None)
            self.measurement.pop("warm_up_s", None)
        if "wrong" in self.measurement:
            self._end()


def _batched[Item](items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def waves(trials: Sequence[Trial], jobs: int) -> Iterator[Sequence[Trial]]:
    """A wave lasts as long as its slowest warm-up, so the compiled peers of several rows share one."""
    rows = [list(members) for _, members in itertools.groupby(trials, lambda trial: trial.row.name)]
    yield from (members for members in rows if members[0].row.on_cpu)
    for _, series in itertools.groupby((x for x in rows if not x[0].row.on_cpu), lambda x: x[0].row.series):
        for some in _batched(list(series), jobs):
            for compiled in (False, True):
                yield from _batched([t for members in some for t in members if is_compiled(t.name) == compiled], jobs)


def _time(together: Sequence[_Entrant], schedule: Schedule) -> None:
    for entrant in together:
        entrant.record("memory")
    end = time.monotonic() + schedule.seconds * sum(entrant.trial.row.clock != "device" for entrant in together)
    for done in range(10 * schedule.rounds):
        if done >= schedule.rounds and time.monotonic() >= end:
            break
        for entrant in together:
            if (microseconds := entrant.call("sample")) is not None:
                entrant.samples.append(microseconds)
    for entrant in together:
        if is_ours(entrant.trial.name):
            entrant.record("profile")
        entrant.record("finish", entrant.samples)
        if not entrant.trial.row.series:
            entrant.worker.kill()


def _timing_s(wave: Sequence[Trial]) -> float:
    return sum(TIMING_S / 10 if trial.row.clock == "device" else TIMING_S for trial in wave)


def _heavy_turns(device: torch.device) -> threading.Semaphore:
    """Admits as many warm-ups of heavy rows as the GPU has room for."""
    return threading.Semaphore(max(int(min(gpu_gigabytes(device) / GB_A_HEAVY_ROW, cores())), 1))


def _run_wave(
    wave: Sequence[Trial], schedule: Schedule, idle: Mapping[str, list[Worker]]
) -> Iterator[tuple[Trial, Measurement]]:
    """`idle` holds the processes that the series has left: on a CPU by contender, and on a GPU all under ""."""
    on_cpu, turns = wave[0].row.on_cpu, _heavy_turns(wave[0].device)
    crowded_out = []
    with contextlib.ExitStack() as stack:
        entrants: dict[Trial, _Entrant] = {}
        references = Path(stack.enter_context(tempfile.TemporaryDirectory()), "references.pt") if on_cpu else None

        used = {trial: left.pop() if (left := idle[trial.name * on_cpu]) else None for trial in wave}

        def release(entrant: _Entrant) -> None:
            if entrant.is_usable and entrant.trial.row.series:
                idle[entrant.trial.name * on_cpu].append(entrant.worker)
            else:
                entrant.worker.close()

        def warm_up(trial: Trial) -> None:
            company = 0 if on_cpu else len(wave) - 1
            entrant = entrants[trial] = _Entrant(trial, schedule, company, used[trial])
            stack.callback(release, entrant)
            with turns if trial.row.heavy else contextlib.nullcontext():
                entrant.record("warm_up", references, spare_s=_timing_s(wave))

        list(in_parallel(warm_up, wave, 1 if on_cpu else len(wave)))
        # Heavy rows come last, when the other processes have given their memory back.
        in_order = [entrants[trial] for trial in sorted(wave, key=lambda trial: trial.row.heavy)]
        for together in [in_order] if on_cpu else _batched(in_order, 1):
            _time(together, schedule)
            for entrant in together:
                if len(wave) > 1 and suggests_lack_of_memory(entrant.measurement.get("failed", "")):
                    crowded_out.append(entrant.trial)
                elif not entrant.cut_short:
                    yield entrant.trial, entrant.measurement
    for trial in crowded_out:
        yield from _run_wave([trial], schedule, idle)


def run(trials: Sequence[Trial], schedule: Schedule) -> Iterator[tuple[Trial, Measurement]]:
    """Each trial with its measurement, as it ends. The trials of a row must be adjacent."""
    for _, series in itertools.groupby(waves(trials, schedule.jobs), lambda wave: wave[0].row.series):
        idle: dict[str, list[Worker]] = collections.defaultdict(list)
        try:
            for wave in series:
                if time.monotonic() + _timing_s(wave) >= schedule.deadline:
                    return
                yield from _run_wave(wave, schedule, idle)
        finally:
            for worker in itertools.chain(*idle.values()):
                worker.close()
