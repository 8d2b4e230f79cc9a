"""Which kernel and tile serve a problem. `benchmarks/tune_attention.py` regenerates the table."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from fasttx_kernels.launch import Hardware

TABLE = Path(__file__).with_name("tiles.json")


class Tile(NamedTuple):
    block_q: int
    block_k: int
    warps: int
    stages: int
    registers: int = 0  # the most that a thread may use, so that more blocks share a multiprocessor; 0 for any


class Key(NamedTuple):
    memory: str  # "large": sm90 and sm100, with 227 KB of shared memory a block; "small" needs 99 KB
    precision: str  # "half" or "fp32"
    dim: int  # 64, 128 or 256: the widest head served
    rows: str  # "short" up to 32 keys on average, "medium" up to 384, then "long"

    def __str__(self) -> str:
        return " ".join(map(str, self))


def key(gpu: Hardware, itemsize: int, dim: int, mean_keys: int) -> Key:
    return Key(
        "large" if gpu.shared_memory > 200_000 else "small",
        "fp32" if itemsize == 4 else "half",
        max(dim, 64),
        "short" if mean_keys <= 32 else "medium" if mean_keys <= 384 else "long",
    )


@functools.cache
def lookup(key: Key) -> dict[str, Tile]:
    """The tile of each kernel. Entries named "gluon_*" exist where that kernel is the one to use.

    An entry "single_pass_N" replaces the launcher's own tile for a backward whose keys all fit a tile of N.
    For longer rows, "gluon_single_pass" takes the place of the two passes wherever that kernel serves.
    """
    return {kernel: Tile(*tile) for kernel, tile in json.loads(TABLE.read_text())[str(key)].items()}
