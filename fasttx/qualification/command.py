"""The command `fasttx qualify`: its progress, its report and the record that it saves."""

import math
import os
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch

from fasttx.bench import results
from fasttx.bench.process import Failure, cores
from fasttx.bench.rows import Setting
from fasttx.errors import UsageError
from fasttx.qualification import selection
from fasttx.qualification.pool import SKIPPED, Check, Outcome, WorkerPool
from fasttx.qualification.workloads import WORKLOADS, Workload, find_unavailable_paths
from fasttx_kernels import availability, switches
from fasttx_kernels.qualification_record import PathStatus, encode_record, get_record_key, get_record_path, load_record

PROCESS_MEMORY_GB = 8  # of the GPU, for the largest workload and its float64 reference
PROCESS_HOST_MEMORY_GB = 4
MAX_TIMEOUT_S = 86_400
MAX_LOG_LENGTH = 50_000  # characters; enough for the Python and C stacks of a crash


class Timing(TypedDict):
    path: str
    workload: str
    on_us: float
    off_us: float


def _format_timing(timing: Timing) -> str:
    on_us, off_us = timing["on_us"], timing["off_us"]
    return f"{timing['workload']}: {off_us / on_us:.2f}x ({on_us:.0f} us on, {off_us:.0f} us off)"


class Qualification:
    """One run over `workloads`. `outcomes` and `timings` grow as it goes, and each entry is printed to stderr."""

    def __init__(self, pool: WorkerPool, workloads: Sequence[Workload]) -> None:
        self.pool, self.workloads = pool, workloads
        self.outcomes: dict[Check, Outcome] = {}
        self.timings: list[Timing] = []
        self.failures: dict[str, Outcome] = {}  # by the name of the check or timing
        self._start_time = time.monotonic()

    def _print_progress(self, text: str) -> None:
        print(f"{time.monotonic() - self._start_time:4.0f} s  {text}", file=sys.stderr, flush=True)

    def _run_checks(self, checks: Sequence[Check]) -> dict[Check, str | None]:
        pending = [check for check in checks if check not in self.outcomes]
        for count, (check, outcome) in enumerate(self.pool.run_checks(pending), 1):
            self.outcomes[check] = outcome
            if outcome.error is not None and outcome is not SKIPPED:
                self.failures[str(check)] = outcome
            self._print_progress(f"check {count}/{len(pending)}  {check}: {outcome.error or 'passed'}")
        return {check: self.outcomes[check].error for check in checks}

    def _time_path(self, path: str, enabled: frozenset[str]) -> str | None:
        """Return why `path` must be off, or None. The other paths stay on, since a gain may show only in a graph."""
        time_ratios = {}
        for row in (x.row for x in self.workloads if path in x.timed_paths):
            try:
                on_us, off_us = self.pool.measure_times(row, enabled, enabled - {path})
            except Failure as failure:
                self.failures[f"timing {path}: {row.name}"] = Outcome(str(failure), failure.log)
                return f"could not be timed on {row.name}: {failure}"
            self.timings.append({"path": path, "workload": row.name, "on_us": on_us, "off_us": off_us})
            self._print_progress(f"timing {path}: {_format_timing(self.timings[-1])}")
            time_ratios[row.name] = on_us / off_us
        return selection.find_slowdown(time_ratios)

    def choose_paths(self, candidates: Sequence[str]) -> dict[str, PathStatus]:
        """Return whether each of `candidates` is correct and not slower, with the reason."""
        self._print_progress(f"checking {', '.join(candidates)} with --jobs {self.pool.jobs}")
        paths, rejected = selection.select_correct_paths(self.workloads, candidates, self._run_checks)
        for path in candidates:
            if path in paths and (reason := self._time_path(path, paths)) is not None:
                paths, rejected[path] = paths - {path}, reason
        # The set that is saved must itself have passed. Checks that have run are not repeated.
        rejected |= selection.select_compatible_paths(self.workloads, paths, self._run_checks).rejected
        return {
            path: PathStatus(path not in rejected, rejected.get(path, "correct and not slower")) for path in candidates
        }

    def format_report(self, statuses: Mapping[str, PathStatus]) -> str:
        lines = []
        for path, description in switches.PATHS.items():
            enabled, reason = statuses[path]
            lines.append(f"{'on ' if enabled else 'off'} {path}, {description}: {reason}")
            lines += [f"      {_format_timing(timing)}" for timing in self.timings if timing["path"] == path]
        lines += [f"FAILED {name}: {outcome.error}" for name, outcome in self.failures.items()]
        if any(outcome.error is not None and not check.paths for check, outcome in self.outcomes.items()):
            lines.append("A check failed with every path off. Run `fasttx check` on your model before you rely on it.")
        return "\n".join(lines)


def _read_cgroup_limit(name: str) -> float:
    """Return a container's limit: CPUs for "cpu.max", bytes for "memory.max". Infinite where there is none."""
    try:
        quota, period, *_ = (*Path("/sys/fs/cgroup", name).read_text().split(), "1")
        return int(quota) / int(period)
    except (OSError, ValueError):  # the quota is "max" without a limit
        return math.inf


def get_default_jobs(device: torch.device) -> int:
    """Return the maximum process count for the available cores, free GPU memory and host memory."""
    host_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if os.name == "posix" else 0
    limits = (
        min(cores(), _read_cgroup_limit("cpu.max")),
        torch.cuda.mem_get_info(device)[0] / 1e9 / PROCESS_MEMORY_GB,
        min(host_bytes, _read_cgroup_limit("memory.max")) / 1e9 / PROCESS_HOST_MEMORY_GB,
    )
    return max(int(min(limits)), 1)


def _require_writable_directory(directory: Path) -> None:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"cannot create {directory}: {error.strerror}; set XDG_CACHE_HOME to another directory"
        ) from error
    if not os.access(directory, os.W_OK):
        raise UsageError(f"cannot write to {directory}; set XDG_CACHE_HOME to another directory")


def qualify_and_save(pool: WorkerPool, workloads: Sequence[Workload], device_index: int) -> int:
    """Qualify the paths, save the record of the CUDA device `device_index`, and print the report.

    Returns 0, or 1 if a check failed. An interrupted run leaves the earlier record as it is.
    """
    key = get_record_key(device_index)
    _require_writable_directory((record_path := get_record_path(key)).parent)
    statuses = {path: PathStatus(False, reason) for path, reason in find_unavailable_paths(pool.setting.device).items()}
    qualification = Qualification(pool, workloads)
    try:
        statuses |= qualification.choose_paths([path for path in switches.PATHS if path not in statuses])
    except KeyboardInterrupt:
        print("Interrupted. Nothing was saved.", file=sys.stderr)
        raise
    failures = {name: {"error": x.error, "log": x.log[-MAX_LOG_LENGTH:]} for name, x in qualification.failures.items()}
    print(f"{key['gpu']}\n{qualification.format_report(statuses)}")
    try:
        results.write_json(
            record_path, encode_record(key, statuses) | {"timings": qualification.timings, "failures": failures}
        )
    except OSError as error:
        raise UsageError(f"cannot save {record_path}: {error.strerror}") from error
    print(f"Saved to {record_path}. Programs that start from now on use these paths.")
    if switches.override is not None:
        print("FASTTX_PATHS is set, and overrides them.")
    return 1 if failures else 0


def main(device: torch.device, *, if_needed: bool, jobs: int | None, timeout_s: float) -> int:
    """Run `fasttx qualify` on `device`, and return its exit status."""
    if jobs is not None and jobs < 1:
        raise UsageError(f"--jobs must be at least 1; got {jobs}")
    if not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise UsageError(f"--timeout must be above 0 and at most {MAX_TIMEOUT_S}; got {timeout_s}")
    if device.type != "cuda":
        skip_reason: str | None = f"the optional paths need an NVIDIA GPU, and the device is {device}"
    elif skip_reason := availability.get_unavailable_reason(device.index):
        skip_reason = f"the GPU kernels cannot run: {skip_reason}"
    elif if_needed and (record := load_record(get_record_key(device.index))):
        skip_reason = f"this GPU was qualified on {record.date}"
    if skip_reason is not None:
        if not if_needed:
            raise UsageError(skip_reason)
        print(f"Nothing to qualify: {skip_reason}.")
        return 0
    torch.cuda.set_device(device)
    with WorkerPool(Setting(device), jobs or get_default_jobs(device), timeout_s) as pool:
        return qualify_and_save(pool, WORKLOADS, device.index)
