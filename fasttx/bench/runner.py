"""Chooses benchmark rows, measures them and prints the results."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from fasttx.bench import (
    attention,
    calls,
    cpu_rows,
    encoders,
    engines,
    generation,
    results,
    row_ops,
    schedule,
    sentences,
    training,
    ways_in,
)
from fasttx.bench.results import Measurement, RowResult
from fasttx.bench.rows import Row, Setting, is_compiled
from fasttx.bench.schedule import Schedule
from fasttx.bench.trial import Trial
from fasttx.errors import UsageError, first_line
from fasttx_kernels import switches

ROWS = [
    row
    for module in (attention, row_ops, encoders, sentences, training, generation, calls, ways_in, cpu_rows)
    for row in module.ROWS
]


def select(device: torch.device, quick: bool = False, only: str | None = None) -> list[Row]:
    """`only` is a part of a row's name, or the whole name of a group."""
    return [
        row
        for row in ROWS
        if row.on_cpu == (device.type != "cuda")
        and (row.quick or not quick)
        and ((only or "") in row.name or only == row.group)
    ]


def _excuse(contender: str, *, quick: bool) -> Measurement | None:
    if module := engines.absent_module(contender):
        return {"missing": f"{module} is not installed: 'fasttx[bench]' brings it where it has a build"}
    if quick and (is_compiled(contender) or contender in engines.MODULES):
        return {"skipped": "not in a quick run"}
    return None


def line_up(row: Row, setting: Setting, *, quick: bool) -> dict[str, Measurement | None]:
    """The row's contenders, each with None, or with the reason why it will not run. None of them is built."""
    try:
        names = row.make(setting._replace(tiny=True)).contenders
    except ImportError as error:
        return {"fasttx": {"missing": first_line(error)}}
    except Exception as error:
        return {"fasttx": {"failed": f"{type(error).__name__}: {first_line(error)}", "log": traceback.format_exc()}}
    return {name: _excuse(name, quick=quick) for name in names}


def get_enabled_paths(device: torch.device) -> frozenset[str]:
    return switches.get_enabled_paths(torch.empty(0, device=device).get_device())


def default_schedule(device: torch.device) -> Schedule:
    return Schedule(get_enabled_paths(device), schedule.default_jobs(device), seconds=2 if device.type == "cuda" else 1)


def measure(rows: Sequence[Row], setting: Setting, plan: Schedule, *, quick: bool = False) -> Iterator[RowResult]:
    """Each row, as soon as all its contenders have been measured."""
    waiting = {row: line_up(row, setting, quick=quick) for row in rows}

    def finished() -> Iterator[RowResult]:
        for row, contenders in list(waiting.items()):
            known = {name: measurement for name, measurement in contenders.items() if measurement is not None}
            if len(known) == len(contenders):
                del waiting[row]
                yield results.row_result(row, known, quick=quick or setting.tiny)

    trials = [Trial(row, name, setting) for row in rows for name, known in waiting[row].items() if known is None]
    yield from finished()
    for trial, measurement in schedule.run(trials, plan):
        waiting[trial.row][trial.name] = measurement
        yield from finished()


def main(device: torch.device, quick: bool, only: str | None, list_only: bool, path: Path | None) -> int:
    """`fasttx bench`. Gives 1 if fasttx was wrong or failed in a row."""
    if not (rows := select(device, quick, only)):
        raise UsageError(
            f"no {'quick ' * quick}row for {device.type} has {only!r} in its name; see fasttx bench --list"
        )
    if list_only:
        print("\n".join(row.name for row in rows))
        return 0
    if path is not None:
        results.check_target(path, quick=quick)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    environment, status = results.environment(device, get_enabled_paths(device)), 0
    limits = "copies {gb_per_s:.0f} GB/s, multiplies {tflop_per_s:.2f} TFLOP/s".format(**environment["limits"])
    print(f"{environment['device']}: {limits}")
    measured = measure(rows, Setting(device), default_schedule(device), quick=quick)
    for result in tqdm(measured, total=len(rows), unit="row", disable=None):
        tqdm.write(results.summary(result))
        sys.stdout.flush()
        if path is not None:
            results.save(path, environment, [result])
        status |= results.fasttx_is_at_fault(result)
    return status
