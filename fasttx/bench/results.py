"""What is saved of a run, and how it is read. Later releases only add keys."""

import datetime
import importlib.metadata
import json
import os
import platform
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypedDict

import torch

from fasttx.bench import timing
from fasttx.bench.rows import Row, is_ours
from fasttx.errors import UsageError

PACKAGES = ("fasttx", "torch", "triton", "transformers", "fa3-fwd", "liger-kernel")
ENGINES = ("openvino", "onnxruntime", "ctranslate2")  # they take part only on a CPU


class KernelTime(TypedDict):
    """One GPU kernel in a profile, averaged over the profiled calls."""

    name: str
    launches: float
    us: float  # summed over its launches in one call


class Measurement(TypedDict, total=False):
    """One contender in one row. It has `us`, or else one of the four reasons."""

    us: float  # the median of the rounds
    rounds_us: list[float]
    tflop_per_s: float
    gb_per_s: float
    first_result_s: float  # building the contender, export included, and its first call; only from a fresh process
    warm_up_s: float  # the same, to the end of a whole round
    warmed_up_with: int  # how many other processes shared the machine meanwhile
    peak_bytes: int
    reserved_bytes: int
    profile: list[KernelTime]  # of fasttx on a GPU
    wrong: str
    missing: str  # a peer that is not installed, or cannot do the row
    failed: str  # a hang, a crash, or an exception in fasttx
    skipped: str  # left out of a quick run
    log: str  # the end of what a failed process printed


class _Added(TypedDict, total=False):
    quick: bool  # peers were left out, or sizes cut: the row has no speed-up
    must_by_default: tuple[str, float] | None


class RowResult(_Added):
    name: str
    group: str
    must: float | None
    goal: float | None
    clock: str
    options: str
    contenders: dict[str, Measurement]


class Environment(TypedDict):
    device: str
    date: str
    versions: dict[str, str | None]
    cudnn: int | None
    paths: list[str]
    limits: dict[str, float]


class Results(TypedDict):
    environment: Environment
    rows: list[RowResult]


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def environment(device: torch.device, paths: Iterable[str]) -> Environment:
    on_gpu = device.type == "cuda"
    cpu = f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    limits = timing.limits(device)
    torch.cuda.empty_cache()  # the contenders' processes need the memory
    return {
        "device": torch.cuda.get_device_name(device) if on_gpu else cpu,
        "date": datetime.date.today().isoformat(),
        "versions": {name: _version(name) for name in (PACKAGES if on_gpu else PACKAGES + ENGINES)},
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "paths": sorted(paths),
        "limits": limits,
    }


def row_result(row: Row, contenders: Mapping[str, Measurement], *, quick: bool) -> RowResult:
    return {
        "name": row.name,
        "group": row.group,
        "must": row.must,
        "goal": row.goal,
        "must_by_default": row.must_by_default,
        "clock": row.clock,
        "options": row.options,
        "quick": quick,
        "contenders": dict(contenders),
    }


def fault(measurement: Measurement) -> str | None:
    return measurement.get("wrong") or measurement.get("failed")


def fasttx_is_at_fault(result: RowResult) -> bool:
    return any(fault(measurement) for name, measurement in result["contenders"].items() if is_ours(name))


def fastest_peer(result: RowResult) -> tuple[str, float] | None:
    """Among those given the same batches: a peer fed sorted ones is shown beside them."""
    times = {
        name: measurement["us"]
        for name, measurement in result["contenders"].items()
        if "us" in measurement and not is_ours(name) and not name.startswith("sorted")
    }
    return min(times.items(), key=lambda item: item[1]) if times and not result.get("quick") else None


def speed_up(result: RowResult, name: str = "fasttx") -> float | None:
    peer, ours = fastest_peer(result), result["contenders"].get(name, {})
    return peer[1] / ours["us"] if peer and "us" in ours else None


def default_speed_up(result: RowResult) -> tuple[float, str, float] | None:
    """With default options, over the peer that the row names for that: the speed-up, the peer and the target."""
    if not (target := result.get("must_by_default")) or result.get("quick"):
        return None
    peer, ours = (result["contenders"].get(name, {}) for name in (target[0], "fasttx default"))
    return (peer["us"] / ours["us"], *target) if "us" in peer and "us" in ours else None


def show_time(measurement: Measurement) -> str:
    if (us := measurement.get("us")) is None:
        words = {"wrong": "WRONG", "failed": "FAILED", "skipped": "skipped"}
        return next((word for key, word in words.items() if key in measurement), "missing")
    return f"{us:.1f} µs" if us < 1000 else f"{us / 1000:.{2 if us < 1e5 else 0}f} ms"


def remark(measurement: Measurement) -> str:
    """Why there is no time, or else the wait for the first result."""
    wait = f"first result after {measurement['first_result_s']:.1f} s" if "first_result_s" in measurement else ""
    return fault(measurement) or measurement.get("missing") or measurement.get("skipped") or wait


def summary(result: RowResult) -> str:
    head = result["name"] + (f" [{result['options']}]" if result["options"] else "")
    if result.get("quick"):
        head += ": quick run, not held to its target"
    elif (ratio := speed_up(result)) is not None:
        head += f": {ratio:.2f}x (target {result['must']})"
    if by_default := default_speed_up(result):
        head += "; with default options {:.2f}x {} (target {})".format(*by_default)
    lines = (f"    {name:22} {show_time(m):>10}  {remark(m)}" for name, m in result["contenders"].items())
    return "\n".join([head, *(line.rstrip()[:150] for line in lines)])


def write_json(path: Path, value: object) -> None:
    """A process that is killed meanwhile leaves the old file whole."""
    temporary = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")  # machines may share the directory
    try:
        temporary.write_text(json.dumps(value, indent=1) + "\n")
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def load(path: Path) -> Results:
    try:
        saved: Results = json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is not a file of results") from error
    if not isinstance(saved, dict) or set(saved) != {"environment", "rows"}:
        raise UsageError(f"{path} is not a file of results")
    return saved


def check_target(path: Path, *, quick: bool) -> None:
    """Raises `UsageError` unless a run may be saved to `path`."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot save to {path}: its folder is missing")
    if path.exists() and not all(row.get("quick") for row in load(path)["rows"]) and quick:
        raise UsageError(f"cannot save a quick run to {path}, which holds a full one: name another file")


def same_machine(a: Environment, b: Environment) -> bool:
    return a["device"] == b["device"] and a["versions"] == b["versions"]


def save(path: Path, current: Environment, rows: Sequence[RowResult]) -> None:
    """Rows that `path` has from the same device, versions and paths stay, unless they were run again."""
    check_target(path, quick=any(row.get("quick") for row in rows))
    if path.exists():
        saved = load(path)
        if same_machine(saved["environment"], current) and saved["environment"]["paths"] == current["paths"]:
            rows = [*saved["rows"], *rows]
    write_json(path, {"environment": current, "rows": list({row["name"]: row for row in rows}.values())})
