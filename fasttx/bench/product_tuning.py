"""Tunes the tiles of the fp32 product, in the attention tuner's workers."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fasttx.bench.rows import Case, Contender, Setting
from fasttx.bench.tuning import Rig, Tuner
from fasttx.reference.activation import ACTIVATIONS
from fasttx_kernels import matmul_fp32
from fasttx_kernels.launch import hardware
from fasttx_kernels.matmul_fp32 import KERNEL, Tile

# BERT-base's feed-forward on 8 and on 64 paragraphs: rows, width, depth and activation.
PROBLEMS = {
    matmul_fp32.key(rows, width): (rows, width, depth, kind)
    for rows, width, depth, kind in (
        (7400, 3072, 768, "gelu"),
        (7400, 768, 3072, "identity"),
        (1100, 768, 3072, "identity"),
    )
}
CHECKED_ROWS = 200


def keys(device: torch.device) -> list[str]:
    return list(PROBLEMS) if hardware(torch.empty(0, device=device)).arch == 90 else []


def candidates(shared_memory: int) -> list[Tile]:
    """A thread holds two sums for each of its outputs, so 64 outputs take half of its registers."""
    shapes = ((128, 128, 8), (64, 128, 4), (128, 64, 4), (256, 64, 8), (128, 64, 8), (64, 64, 4))
    return [
        Tile(rows, cols, depth, warps, stages)
        for depth, (rows, cols, warps), stages in itertools.product((32, 64, 16), shapes, (4, 3))
        if 4 * (rows + 2 * cols) * depth * stages <= shared_memory
    ]


@functools.lru_cache(1)
def _operands(key: str, setting: Setting) -> tuple[Tensor, ...]:
    """Half of the columns sum terms of one sign, where the tensor cores' truncation adds up fastest."""
    torch.manual_seed(0)
    rows, width, depth = (setting.size(n, 64) for n in PROBLEMS[key][:3])
    x, weight, bias = (torch.randn(shape, device=setting.device) for shape in ((rows, depth), (width, depth), (width,)))
    weight[: width // 2].abs_()
    return x.abs_(), weight / depth**0.5, bias


def _workload(key: str, setting: Setting, tile: Tile) -> Case:
    (x, weight, bias), kind = _operands(key, setting), PROBLEMS[key][3]

    def step() -> Tensor:
        out = x.new_empty((len(x), len(weight)))
        matmul_fp32.product(x, [weight], bias, out, kind, tile)
        return out

    def stock(dtype: torch.dtype) -> tuple[Tensor, ...]:
        return ACTIVATIONS[kind](F.linear(*(y.to(dtype) for y in (x[-CHECKED_ROWS:], weight, bias)))).chunk(2, 1)

    ours = Contender(step, lambda: step()[-CHECKED_ROWS:].chunk(2, 1))
    labels = ("terms of one sign", "terms of both signs")
    return Case({"fasttx": lambda: ours}, lambda: stock(x.dtype), lambda: stock(torch.float64), 2, labels=labels)


class ProductRig(Rig):
    @contextlib.contextmanager
    def _using(self, key: Any, kernel: str, entry: Any) -> Iterator[Case]:
        yield _workload(key, self.setting, entry[kernel])


class ProductTuner(Tuner):
    def tune(self, key: Any, old: Any, most: int | None = None) -> Any:
        gpu, first = hardware(torch.empty(0, device=self._rig.setting.device)), Tile(*old[KERNEL])
        others = [tile for tile in candidates(gpu.shared_memory) if tile != first][:most]
        entries: list[Any] = [{KERNEL: tile} for tile in (first, *others)]
        if (best := self._fastest(key, KERNEL, entries)) is None:
            raise RuntimeError("no tile gave a right answer")
        return best
