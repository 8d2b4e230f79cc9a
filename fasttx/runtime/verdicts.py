"""Verdicts on code that hold under torch.compile too.

Dynamo cannot trace the judging, so it takes each verdict as a constant. It is then shown every function that the
verdict rests on. That makes it guard them, and compile again when one is patched.
"""

import sys
from collections.abc import Collection
from types import FunctionType, ModuleType
from typing import NamedTuple

import torch

from fasttx.runtime import provenance
from fasttx.torch_internals import assume_constant_result

Path = tuple[str, ...]  # the name of a module, and then of attributes


class Judged(NamedTuple):
    origin: str
    patched: str | None
    methods: Collection[str]
    bindings: provenance.Bindings | None  # None under torch.compile


def _importable(cls: type) -> bool:
    return getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls


def _as_constants(verdict: provenance.Verdict) -> tuple[str, str | None, tuple[str, ...], tuple[Path, ...]]:
    paths: list[Path] = []
    for owner, name, value in zip(*verdict.bindings, strict=True):
        if not callable(value) or isinstance(value, type | torch.jit.ScriptFunction) or name.startswith("__"):
            continue
        if isinstance(owner, ModuleType) and owner is not torch:
            paths.append((owner.__name__, name))
        elif isinstance(owner, type) and _importable(owner):
            paths.append((owner.__module__, owner.__name__, name))
    return verdict.origin, verdict.patched, tuple(verdict.methods), tuple(paths)


@assume_constant_result
def _constant_method(cls: type, name: str, entered: bool) -> tuple[str, str | None, tuple[str, ...], tuple[Path, ...]]:
    return _as_constants(provenance.judge_method(cls, name, entered))


@assume_constant_result
def _constant_function(fn: object) -> tuple[str, str | None, tuple[str, ...], tuple[Path, ...]]:
    return _as_constants(provenance.judge_function(fn))


def _guarded(origin: str, patched: str | None, methods: tuple[str, ...], paths: tuple[Path, ...]) -> Judged:
    for module, *names in paths:
        value: object = sys.modules[module]
        for name in names:
            value = getattr(value, name)
        callable(value)
    return Judged(origin, patched, methods, None)


def judge_method(cls: type, name: str = "forward", entered: bool = False) -> Judged:
    if torch.compiler.is_compiling():
        return _guarded(*_constant_method(cls, name, entered))
    verdict = provenance.judge_method(cls, name, entered)
    return Judged(verdict.origin, verdict.patched, verdict.methods, verdict.bindings)


def judge_function(fn: object) -> Judged:
    if not isinstance(fn, FunctionType):
        return Judged("", f"a {type(fn).__name__}", (), None)
    if torch.compiler.is_compiling():
        return _guarded(*_constant_function(fn))
    verdict = provenance.judge_function(fn)
    return Judged(verdict.origin, verdict.patched, verdict.methods, verdict.bindings)
