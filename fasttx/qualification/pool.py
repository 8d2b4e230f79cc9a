"""Runs checks and timings in child processes, so that a crash or a hang fails only the one that caused it."""

import collections
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

from fasttx.bench.process import Failure, Worker, in_parallel, suggests_lack_of_memory
from fasttx.bench.rows import Row, Setting
from fasttx.qualification.measurements import Measurer

START_TIMEOUT_S = 300  # for a process's imports, which may come from a cold network disk


class Check(NamedTuple):
    """One workload with a set of paths on."""

    paths: frozenset[str]
    row: Row
    required_paths: frozenset[str] = frozenset()  # those of `paths` that must run

    def __str__(self) -> str:
        return f"{'+'.join(sorted(self.paths)) or 'no path'}: {self.row.name}"


class Outcome(NamedTuple):
    error: str | None = None  # None if the check passed
    log: str = ""  # what the failed process printed
    timed_out: bool = False


SKIPPED = Outcome("not run, since these paths have failed another check")


class DeadlineExceeded(Exception):
    """The pool's deadline came before a call's own timeout."""


class WorkerPool:
    """Up to `jobs` processes. One that passes is reused, since imports take longer than most checks do.

    `deadline` is a value of `time.monotonic`. Use the pool as a context manager, which kills its processes.
    """

    def __init__(self, setting: Setting, jobs: int, timeout_s: float, deadline: float = math.inf) -> None:
        self.setting, self.jobs, self.timeout_s, self.deadline = setting, jobs, timeout_s, deadline
        self._idle_workers: collections.deque[Worker] = collections.deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_idle_workers()

    def _close_idle_workers(self, keep_count: int = 0) -> None:
        while len(self._idle_workers) > keep_count:
            self._idle_workers.pop().close()

    def _call(self, worker: Worker, timeout_s: float, method: str, *args: object) -> Any:
        """Close the worker unless the call returns: it may have lost its CUDA context."""
        remaining_s = self.deadline - time.monotonic()
        try:
            return worker.call(method, *args, limit_s=min(timeout_s, remaining_s))
        except BaseException as error:
            worker.close()
            if isinstance(error, Failure) and error.kind == "timed out" and remaining_s < timeout_s:
                raise DeadlineExceeded from None
            raise

    def _acquire_worker(self) -> Worker:
        if time.monotonic() >= self.deadline:
            raise DeadlineExceeded
        try:
            return self._idle_workers.pop()
        except IndexError:
            worker = Worker(Measurer(self.setting), {"OMP_NUM_THREADS": "1"})
        self._call(worker, START_TIMEOUT_S, "import_modules")
        return worker

    def _run_check(self, check: Check) -> Outcome | None:
        try:
            worker = self._acquire_worker()
            error = self._call(worker, self.timeout_s, "find_error", check.row, check.paths, check.required_paths)
        except DeadlineExceeded:
            return None
        except Failure as failure:
            return Outcome(str(failure), failure.log, failure.kind == "timed out")
        if error is None:
            self._idle_workers.append(worker)
            return Outcome()
        log = worker.log()
        worker.close()  # a wrong kernel may have written to memory that the next check would use
        return Outcome(error, log)

    def run_checks(self, checks: Sequence[Check]) -> Iterator[tuple[Check, Outcome]]:
        """Yield each check with its outcome, as it ends. Those that the deadline interrupts are left out.

        The other processes may cause a timeout or a lack of memory, so such a check runs again serially.
        After a set of paths has failed, its other checks are `SKIPPED`, so that a hang times out at most twice.
        """
        failed_path_sets, serial_checks = set(), list[Check]()

        def run_check(check: Check, is_serial: bool = self.jobs == 1) -> Outcome | None:
            if check.paths and check.paths in failed_path_sets:
                return SKIPPED
            if is_serial or all(check.paths != other.paths for other in serial_checks):
                outcome = self._run_check(check)
                if outcome is None or outcome.error is None:
                    return outcome
                if is_serial or not (outcome.timed_out or suggests_lack_of_memory(outcome.error)):
                    failed_path_sets.add(check.paths)
                    return outcome
            serial_checks.append(check)
            return None

        yield from ((check, x) for check, x in in_parallel(run_check, checks, self.jobs) if x is not None)
        for check in serial_checks:
            self._close_idle_workers(keep_count=1)
            if (outcome := run_check(check, is_serial=True)) is not None:
                yield check, outcome

    def measure_times(self, row: Row, *path_sets: frozenset[str]) -> list[float]:
        """Return the microseconds of a call under each of `path_sets`, with no other process on the GPU.

        Raises `Failure` after a crash, an exception or a timeout.
        """
        self._close_idle_workers(keep_count=1)
        worker = self._acquire_worker()
        times = self._call(worker, self.timeout_s, "measure_times", row, path_sets)
        self._idle_workers.append(worker)
        return times
