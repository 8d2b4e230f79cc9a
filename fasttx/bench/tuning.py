"""Tunes the attention tile table. Each kernel's tile is tuned in turn, with the others held.

Candidates are compiled and checked in parallel processes, and then timed one at a time. One that fails
in any way is passed over.
"""

import contextlib
import functools
import itertools
import json
import queue
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fasttx.bench.attention import Problem, attention_case
from fasttx.bench.process import Failure, Worker, in_parallel
from fasttx.bench.rows import Case, Setting
from fasttx.bench.timing import device_us
from fasttx.bench.trial import first_error
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.tiles import Key, Tile
from fasttx_kernels.launch import hardware

Entry = dict[str, Tile]
KERNELS = ("forward", "query_pass", "key_pass")
ROWS = {
    # Short rows take the backward's single pass, which has no tile here, unless one row is too long for it.
    "short": Problem(1024, "sentences", outlier=200),
    "medium": Problem(256, "paragraphs"),
    "long": Problem(8, 2048, causal=True),
}
SINGLE_PASSES = {"single_pass_64": 64, "single_pass_128": 128}  # with the keys in their one tile
GLUON_KERNELS = (*(f"gluon_{kernel}" for kernel in KERNELS), "gluon_persistent_forward", "gluon_single_pass")
IMPOSSIBLE = Tile(0, 0, 0, 0)


def keys(device: torch.device) -> list[Key]:
    """The entries for this GPU's class of shared memory, the most used first."""
    gpu = hardware(torch.empty(0, device=device))
    return [tiles.key(gpu, *problem) for problem in itertools.product((2, 4), (64, 128, 256), (128, 2048, 16))]


def _with_caps(tile: Tile, accumulators: int) -> list[Tile]:
    """The tile with no register cap, and with each that lets one more block in and leaves room for the accumulators."""
    caps = (128, 168) if tile.warps == 4 else (128,)
    return [tile, *(tile._replace(registers=cap) for cap in caps if accumulators + 32 <= cap)]


def _gluon_candidates(kernel: str, dim: int) -> Iterator[Tile]:
    """A warp holds 16 of the rows that a block owns, so a thread holds half a row of each product."""
    for own, other, stages in itertools.product((64, 128), (32, 64, 128), (2, 3)):
        blocks = (other, own) if "key" in kernel else (own, other)
        scores, outputs = 1 if "forward" in kernel else 2, 2 if "key" in kernel else 1
        yield from _with_caps(Tile(*blocks, own // 16, stages), (scores * other + outputs * dim) // 2)


def candidates(kernel: str, key: Key) -> list[Tile]:
    if kernel == "gluon_persistent_forward":  # two warpgroups of 64 queries; the tile names the producer's warps
        return [Tile(128, block_k, 4, stages) for block_k, stages in itertools.product((128, 64), (2, 3, 4))]
    if kernel == "gluon_single_pass":  # its sums are padded to whole tiles, which short sequences would not fill
        shapes = [(64, 2)] if key.dim == 128 else [(128, 2), (64, 2), (64, 3)]  # shared memory limits 128
        return [Tile(block_q, 128, 8, stages) for block_q, stages in shapes if key.rows == "long"]
    if kernel.startswith("gluon"):
        return list(_gluon_candidates(kernel, key.dim))
    if block_k := SINGLE_PASSES.get(kernel):
        uncapped = (Tile(q, block_k, block_k // 16, stages) for q, stages in itertools.product((16, 32, 64), (1, 2)))
        return [tile for plain in uncapped for tile in _with_caps(plain, plain.block_q + key.dim)]
    short = key.rows == "short"
    blocks = (16, 32) if short else (16, 32, 64) if key.precision == "fp32" else (32, 64, 128)
    warps, stages = ((1, 2, 4), (1, 2)) if short else ((4, 8), (2, 3))
    return list(itertools.starmap(Tile, itertools.product(blocks, blocks, warps, stages)))


@functools.lru_cache(1)
def _workload(key: Key, setting: Setting, backward: bool, length: int | None) -> Case:
    torch.manual_seed(0)
    dtype = torch.float32 if key.precision == "fp32" else torch.bfloat16
    problem = ROWS[key.rows]._replace(dim=key.dim, dtype=dtype, backward=backward)
    return attention_case(problem._replace(length=length or problem.length), setting)


@dataclass(frozen=True)
class Rig:
    """Runs a key's workload with a given entry in place of the table's. It lives in a worker."""

    setting: Setting

    @contextlib.contextmanager
    def _using(self, key: Key, kernel: str, entry: Entry) -> Iterator[Case]:
        with mock.patch.object(tiles, "lookup", lambda _: entry):
            yield _workload(key, self.setting, not kernel.endswith("forward"), SINGLE_PASSES.get(kernel))

    def runs(self, key: Key, kernel: str, entry: Entry) -> bool:
        """Whether the workload uses this kernel's tile: then it cannot run with an impossible one."""
        try:
            with self._using(key, kernel, {**entry, kernel: IMPOSSIBLE}) as case:
                case.contenders["fasttx"]().step()
        except Exception:
            return True
        return False

    def error(self, key: Key, kernel: str, entry: Entry) -> str | None:
        from triton.runtime.errors import OutOfResources

        try:
            with self._using(key, kernel, entry) as case:
                return first_error(case, case.contenders["fasttx"]().answer())
        except OutOfResources:  # common, and leaves the process usable
            return "does not fit"

    def microseconds(self, key: Key, kernel: str, entry: Entry) -> float:
        with self._using(key, kernel, entry) as case:
            step = case.contenders["fasttx"]().step
            step()
            return device_us(step, self.setting.device, 15)


class Tuner:
    def __init__(
        self, rig: Rig, *, gluon: bool, jobs: int, report: Callable[[str], None], limit_s: float = 120
    ) -> None:
        self._rig, self._jobs, self._report, self._limit_s = rig, jobs, report, limit_s
        device = rig.setting.device
        self._gluon = gluon and device.type == "cuda" and hardware(torch.empty(0, device=device)).arch == 90
        self._idle: queue.LifoQueue[Worker] = queue.LifoQueue()

    def _call(self, method: str, *args: object) -> Any:
        """In an idle worker, or a new one. A worker that fails is not used again."""
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            worker = Worker(self._rig, {"FASTTX_PATHS": "gluon" if self._gluon else "none"})
        try:
            reply = worker.call(method, *args, limit_s=self._limit_s)
        except BaseException:
            worker.close()
            raise
        self._idle.put(worker)
        return reply

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _fastest(self, key: Key, kernel: str, entries: Sequence[Entry]) -> Entry | None:
        def error(entry: Entry) -> str | None:
            try:
                return self._call("error", key, kernel, entry)
            except Failure as failure:
                return str(failure)

        times = []
        for entry, reason in list(in_parallel(error, entries, self._jobs)):
            try:
                if reason is None:
                    times.append((self._call("microseconds", key, kernel, entry), entry))
            except Failure as failure:
                reason = str(failure)
            if reason is not None:
                self._report(f"{key}: {kernel} {list(entry.get(kernel, ()))} is passed over: {reason}")
        return min(times, key=lambda timed: timed[0])[1] if times else None

    def tune(self, key: Key, old: Entry, most: int | None = None) -> Entry:
        """A tile changes only if it was run. A Gluon or single-pass tile stays only if it wins."""
        entry = {kernel: old[kernel] for kernel in KERNELS}
        untried = {kernel: tile for kernel, tile in old.items() if kernel not in entry}
        with_gluon = self._gluon and key.precision == "half" and key.dim < 256
        single_passes = SINGLE_PASSES if (key.precision, key.dim, key.rows) == ("half", 64, "medium") else ()
        for kernel in (*KERNELS, *single_passes, *(GLUON_KERNELS if with_gluon else ())):
            if not (offered := candidates(kernel, key)):
                continue
            others = [tile for tile in offered if tile != entry.get(kernel)][:most]
            try:
                runs = self._call("runs", key, kernel, entry)
            except Failure:
                runs = True
            if not runs:
                self._report(f"{key}: {kernel} stays as it is, since the workload does not run it")
            elif best := self._fastest(key, kernel, [entry, *({**entry, kernel: tile} for tile in others)]):
                entry = best
                untried.pop(kernel, None)
            else:
                raise RuntimeError(f"no tile of {kernel} gave a right answer")
        return entry | untried


def read_table(path: Path) -> dict[str, Entry]:
    return {
        key: {kernel: Tile(*tile) for kernel, tile in entry.items()}
        for key, entry in json.loads(path.read_text()).items()
    }


def as_json(entry: Mapping[str, Sequence[int]]) -> str:
    """A register cap is written only where there is one."""
    return json.dumps({kernel: tile if tile[-1] else tile[:-1] for kernel, tile in entry.items()})


def write_table(path: Path, table: Mapping[str, Mapping[str, Sequence[int]]]) -> None:
    lines = ",\n".join(f"{json.dumps(key)}: {as_json(entry)}" for key, entry in table.items())
    path.write_text(f"{{\n{lines}\n}}\n")
