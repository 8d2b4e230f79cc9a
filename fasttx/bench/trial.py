"""One contender in one row: building, checking and timing it. A worker holds one trial at a time."""

import collections
import gc
import re
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from fasttx.accuracy import compare
from fasttx.bench import timing
from fasttx.bench.results import KernelTime, Measurement
from fasttx.bench.rows import Case, Row, Setting, is_compiled, is_ours

PEER_SLACK = 10  # a peer may be this many times outside the error bound before it counts as wrong
DEFAULT_POOL = (0, 0)
PROFILED_CALLS, KERNEL_NAME_LENGTH = 8, 120
GRAPH_LAUNCH = "cudaGraphLaunch"  # listed among the kernels, with no time of its own
TURN_S = 0.25  # the least that a contender runs on a CPU before the next one does


def first_error(case: Case, answers: Sequence[Tensor], *, ours: bool = True) -> str | None:
    """Says which answer is outside the bound, if one is."""
    for i, triple in enumerate(zip(answers, case.stock(), case.exact(), strict=True)):
        errors = compare(*triple, gradient=i >= case.outputs, model=case.model)
        if not (errors.ok if ours else errors.fasttx.rms <= PEER_SLACK * errors.allowed.rms):
            return (
                f"{case.labels[i] if case.labels else f'answer {i}'}: error {errors.fasttx}, allowed {errors.allowed}"
            )
    return None


def _with_saved_references(case: Case, path: Path) -> Case:
    """Only a row's first contender computes stock's answer and the exact one, which on a CPU take seconds."""
    if not path.exists():
        unfinished = path.with_suffix(".part")
        torch.save([list(case.stock()), list(case.exact())], unfinished)
        unfinished.replace(path)
    stock, exact = torch.load(path)
    return case._replace(stock=lambda: stock, exact=lambda: exact)


def peak_bytes(device: torch.device) -> int:
    """The most that was allocated, and the rest of the graphs' pools: a replay uses those without allocating."""
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.max_memory_allocated(device) + sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and tuple(segment["segment_pool_id"]) != DEFAULT_POOL
    )


def _resident_peak() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def _reset_resident_peak() -> int | None:
    """The bytes that this process has in memory, which become its peak. None where Linux does not allow that."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _resident_peak()


class Trial:
    def __init__(self, row: Row, name: str, setting: Setting) -> None:
        self.row, self.name, self.setting = row, name, setting
        self.device, self.on_gpu = setting.device, setting.device.type == "cuda"

    def __str__(self) -> str:
        return f"{self.row.name}: {self.name}"

    def _round(self, calls: int) -> None:
        timing.wall_us(self._step, self.device, calls)

    def warm_up(self, references: Path | None = None, check: bool = True) -> Measurement:
        """Build the contender and run it. With `check`, compare that very object with the error bound."""
        if self.on_gpu and self.device.index is not None:
            torch.cuda.set_device(self.device)
        torch.manual_seed(0)  # every contender's process draws the same inputs
        case = self._case = self.row.make(self.setting)
        timing.synchronize(self.device)
        start = time.perf_counter()
        contender = case.contenders[self.name]()
        self._step, self._answer = contender
        self._resting_bytes = torch.cuda.memory_allocated(self.device) if self.on_gpu else 0
        resident = _reset_resident_peak() if self.row.measures_memory else None
        self._round(1)
        measurement: Measurement = {"first_result_s": time.perf_counter() - start}
        if resident is not None:
            measurement["peak_bytes"] = _resident_peak() - resident
        if case.calls > 1:
            self._round(case.calls - 1)
        measurement["warm_up_s"] = time.perf_counter() - start
        # Graphs are recorded on later calls. A check should see replays, and may itself displace them.
        records = self.on_gpu and self.row.clock != "own"
        if records:
            self._round(2 * case.calls)
        if not check:
            return measurement
        answers = contender.answer()
        if references is not None:
            case = _with_saved_references(case, references)
        if error := first_error(case, answers, ours=is_ours(self.name)):
            return {"wrong": error}
        if records:
            self._round(2 * case.calls)
            gc.collect()
            torch.cuda.empty_cache()  # for the processes that share the GPU
        return measurement

    def _compute_result_bytes(self) -> list[Tensor]:
        """Return the bytes of every tensor that a round of steps returns, and of the answer."""
        torch.manual_seed(0)
        outputs = [*(self._step() for _ in range(self._case.calls)), list(self._answer())]
        results = (x for output in outputs for x in (output if isinstance(output, list) else [output]))
        return [x.detach().flatten().contiguous().view(torch.uint8) for x in results if isinstance(x, Tensor)]

    def _find_unrepeatable_result(self, repeat_count: int) -> str | None:
        expected = [x.clone() for x in self._compute_result_bytes()]
        for repeat in range(1, repeat_count + 1):
            for index, (actual, first) in enumerate(zip(self._compute_result_bytes(), expected, strict=True)):
                if not torch.equal(actual, first):
                    return f"result {index} is not bitwise equal in repeat {repeat}"
        return None

    def check_and_release(self, repeat_count: int) -> str | None:
        """Return which result is outside the bound, or changes in `repeat_count` repeats as under a race, or None.

        The contender is freed before the float64 reference is computed, which lowers the peak memory.
        """
        unrepeatable = self._find_unrepeatable_result(repeat_count)
        case, answers = self._case, self._answer()
        self.release()
        return first_error(case, answers) or unrepeatable

    def memory(self) -> Measurement:
        """The peak over one round, above the weights, inputs and optimiser state; and all that is reserved."""
        if not self.on_gpu or self.row.clock == "own":
            return {}
        torch.cuda.reset_peak_memory_stats(self.device)
        self._round(self._case.calls)
        return {
            "peak_bytes": peak_bytes(self.device) - self._resting_bytes,
            "reserved_bytes": torch.cuda.max_memory_reserved(self.device),
        }

    def sample(self) -> float:
        """Microseconds a call, over one round."""
        if self.row.clock == "own":
            microseconds = self._step()
            assert isinstance(microseconds, float)
            return microseconds
        if self.row.on_cpu and not self.setting.tiny:
            return timing.warm_wall_us(self._step, self.device, self._case.calls, TURN_S)
        clock = timing.device_us if self.row.clock == "device" else timing.wall_us
        return clock(self._step, self.device, self._case.calls)

    def finish(self, samples: list[float]) -> Measurement:
        us = statistics.median(samples)
        measurement: Measurement = {"us": us, "rounds_us": samples}
        if self._case.flops:
            measurement["tflop_per_s"] = self._case.flops / us / 1e6
        if self._case.bytes:
            measurement["gb_per_s"] = self._case.bytes / us / 1e3
        self.release()
        return measurement

    def release(self) -> None:
        """Frees the memory and the temporary files. Raises if the process has lost its CUDA context."""
        for name in ("_case", "_step", "_answer"):
            vars(self).pop(name, None)
        if is_compiled(self.name):
            torch.compiler.reset()  # past eight shapes of one function, Dynamo would run it uncompiled
        gc.collect()
        if self.on_gpu:
            timing.synchronize(self.device)
            torch.cuda.empty_cache()

    def profile(self) -> Measurement:
        """Return the launch count and device time of each GPU kernel in one call, slowest first."""
        if not self.on_gpu or self.row.clock == "own":
            return {}
        call_count = min(self._case.calls, PROFILED_CALLS)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            self._round(call_count)
        durations = collections.defaultdict(list)
        for event in profiler.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                durations[event.name[:KERNEL_NAME_LENGTH]].append(event.time_range.elapsed_us())
            elif event.name.startswith(GRAPH_LAUNCH):
                durations[GRAPH_LAUNCH].append(0.0)
        kernels: list[KernelTime] = [
            {"name": name, "launches": round(len(times) / call_count, 2), "us": round(sum(times) / call_count, 2)}
            for name, times in durations.items()
        ]
        return {"profile": sorted(kernels, key=lambda kernel: -kernel["us"])}
