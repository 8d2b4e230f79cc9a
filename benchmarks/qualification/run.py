"""What every stage is given: the work to do, the budget and the journal."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fasttx.bench.process import Failure, Process
from fasttx.bench.rows import Row, Setting
from fasttx.bench.schedule import Schedule
from fasttx.qualification.workloads import Workload
from qualification.journal import Journal, Step

SHORTEST_STEP_S = 20  # with less left of the budget, a process would hardly get past its imports


@dataclass(frozen=True)
class Limits:
    """Seconds."""

    smoke: float = 180
    test: float = 180
    suite: float = 420  # the tests that are left then go on in the next run
    checkpoint: float = 240
    contender: float = 330
    tuning: float = 420


@dataclass(frozen=True)
class Plan:
    root: Path  # the checkout
    setting: Setting
    paths: Sequence[str]  # those that this GPU and this build have
    workloads: Sequence[Workload]  # for the smoke stage
    suites: Mapping[str, Sequence[str]]  # folders of tests, by the name of their step
    sanitized: Sequence[str]  # folders of tests
    headline: Sequence[Row]
    other_rows: Sequence[Row]
    tiles: Sequence[str]  # entries of the tables
    checkpoints: Sequence[str] = ()
    limits: Limits = field(default_factory=Limits)


@dataclass
class Run:
    plan: Plan
    journal: Journal
    jobs: int
    deadline: float = math.inf  # by `time.monotonic`
    paths: frozenset[str] = frozenset()  # those that survived their smoke tests

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def has_time(self) -> bool:
        return self.seconds_left >= SHORTEST_STEP_S

    def due(self, name: str, paths: frozenset[str] | None = None) -> bool:
        """Whether to run this step now. One that is still to do is noted as such, even if time is up."""
        paths = self.paths if paths is None else paths
        if not self.journal.get(name, paths):
            self.journal.steps[name] = {"status": "unfinished", "paths": sorted(paths)}
        return self.has_time and not self.journal.is_done(name, paths)

    def schedule(self, paths: frozenset[str] | None = None) -> Schedule:
        chosen, seconds = self.paths if paths is None else paths, 0 if self.plan.setting.tiny else Schedule.seconds
        return Schedule(chosen, self.jobs, self.plan.limits.contender, self.deadline, seconds=seconds)

    def command(self, words: Sequence[str | Path], limit_s: float, environment: Mapping[str, str] = {}) -> Step:
        """Run a command in the checkout, with the surviving paths unless `environment` names others."""
        allowed_s = min(limit_s, self.seconds_left)
        process = Process(words, {**self.schedule().environment, **environment}, folder=self.plan.root)
        try:
            if status := process.wait(allowed_s):
                return {"status": "failed", "detail": f"exit status {status}", "log": process.log()}
            return {"status": "passed", "log": process.log()}
        except Failure as failure:
            return failed_step(failure, cut_short=allowed_s < limit_s)
        finally:
            process.close()


def failed_step(failure: Failure, *, cut_short: bool) -> Step:
    """A step that got less than its own limit has not failed by timing out."""
    if failure.kind == "timed out" and cut_short:
        return {"status": "unfinished", "detail": "the budget ran out", "log": failure.log}
    return {"status": "failed", "detail": str(failure), "log": failure.log}
