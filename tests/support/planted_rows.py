"""Benchmark rows whose contenders behave as their names say. Worker processes import this file."""

import ctypes
import functools
import itertools
import os
import time

import torch

from fasttx.bench.rows import Case, Contender, Row
from fasttx_kernels import switches

_answer_counter = itertools.count()


def _get_behaviours(name, faults):
    """`faults` says what fasttx does while a path is on, or while several are, as in `cuda_graphs`."""
    enabled = switches.get_enabled_paths(-1) | {"always"}
    return {name, *(fault for paths, fault in faults if enabled.issuperset(paths.split("_")))}


def _get_answer(name, faults, answer):
    behaviours = _get_behaviours(name, faults)
    if "racing" in behaviours and next(_answer_counter) % 5 == 4:  # one bit, well inside the error bound
        return [torch.nextafter(answer, answer + 1)]
    return [-answer if any("wrong" in behaviour for behaviour in behaviours) else answer]


def _step(name, faults):
    behaviours = _get_behaviours(name, faults)
    if "hanging" in behaviours:
        time.sleep(600)
    if "crashing" in behaviours:
        ctypes.string_at(0)
    if "fasttx raising" in behaviours:
        raise RuntimeError("a planted error")
    if "slow" in behaviours:
        return 6.0
    return 5.0 if name.startswith("fasttx") else 10.0 if name == "compile" else 20.0


def _case(names, faults, setting):
    answer = torch.randn(4)

    def build(name):
        if name == "absent":
            raise ImportError("No module named 'peer'")
        if name == "crowded" and not os.path.exists(marker := os.environ["PLANTED_MARKER"]):
            open(marker, "w").close()
            raise torch.OutOfMemoryError("CUDA out of memory")
        print("a library's chatter")
        return Contender(functools.partial(_step, name, faults), functools.partial(_get_answer, name, faults, answer))

    return Case({name: functools.partial(build, name) for name in names}, lambda: [answer], lambda: [answer.double()])


def planted(*names, name="a | row", on_cpu=False, series="", **faults):
    make = functools.partial(_case, names, tuple(faults.items()))
    return Row(name, "Group", make, must=5.0, clock="own", on_cpu=on_cpu, series=series)
