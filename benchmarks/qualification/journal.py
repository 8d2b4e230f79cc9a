"""The one file that holds a run: it is saved after every step, read to resume, and sent to us."""

import hashlib
import json
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Literal, TypedDict

from fasttx.bench import results
from fasttx.bench.results import Environment, Measurement
from fasttx.errors import UsageError

FILE = "qualification.json"
FORMAT = 1
LOG_TAIL = 6000  # characters
SOURCES = {"fasttx": ("*.py",), "kernels": ("*.py", "*.json"), "csrc": ("*.cu", "*.cuh", "*.cpp", "*.h")}

# A step that is "unfinished" ran out of time with work left, and goes on in the next run.
Status = Literal["passed", "failed", "skipped", "unfinished"]


class Step(TypedDict, total=False):
    status: Status
    detail: str
    paths: list[str]  # those that were switched on
    source: str  # the digest of the code that ran
    at_s: int  # when it ended, from the start of its run
    log: str
    tests: dict[str, str]  # "passed", "skipped" or "failed", by test
    failures: dict[str, str]  # the failed tests' tracebacks
    measurement: Measurement
    tiles: dict[str, list[int]]


def source_digest(root: Path) -> str:
    digest = hashlib.sha256()
    for folder, patterns in SOURCES.items():
        for path in sorted(path for pattern in patterns for path in (root / folder).rglob(pattern)):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()[:12]


class Journal:
    """Steps are named "stage: what"."""

    def __init__(self, folder: Path, environment: Environment, source: str) -> None:
        self.path, self.environment, self.source = folder / FILE, environment, source
        self.steps: dict[str, Step] = {}
        self._start = time.monotonic()

    def resume(self, path: Path) -> None:
        try:
            saved = json.loads(path.read_text())
            known, steps = saved["format"] == FORMAT, dict(saved["steps"])
            same = results.same_machine(saved["environment"], self.environment)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"cannot resume from {path}: it is missing, or is not a {FILE}") from error
        if not (known and same):
            raise UsageError(f"{path} is from another device or other versions: name a new --output folder")
        self.steps = steps

    def forget_failures(self) -> None:
        """Failed steps will run again; of a step of tests, only those that failed."""
        for name, step in list(self.steps.items()):
            if step["status"] == "failed" and "tests" not in step:
                del self.steps[name]
            elif step["status"] == "failed" or step.get("failures"):
                kept = {test: outcome for test, outcome in step["tests"].items() if outcome != "failed"}
                self.steps[name] = {**step, "status": "unfinished", "tests": kept, "failures": {}}

    def get(self, name: str, paths: Iterable[str]) -> Step:
        """The step, if it ran with these paths; else an empty one."""
        step = self.steps.get(name, {})
        return step if step.get("paths") == sorted(paths) else {}

    def is_done(self, name: str, paths: Iterable[str]) -> bool:
        return self.get(name, paths).get("status", "unfinished") != "unfinished"

    def record(self, name: str, paths: Iterable[str], step: Step) -> None:
        elapsed = round(time.monotonic() - self._start)
        log = step.pop("log", "")[-LOG_TAIL:]
        self.steps[name] = {**step, "paths": sorted(paths), "source": self.source, "at_s": elapsed}
        if log:
            self.steps[name]["log"] = log
        self.save()
        print(f"{elapsed:5} s  {step['status']:10} {name}  {step.get('detail', '')}"[:200].rstrip(), flush=True)

    def save(self, summary: Iterable[str] = ()) -> None:
        head = {"format": FORMAT, "summary": list(summary), "environment": self.environment}
        results.write_json(self.path, {**head, "steps": self.steps})
