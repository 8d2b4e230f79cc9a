"""The stages of a run, in order of value."""

import json
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fasttx.bench import results, runner, schedule
from fasttx.bench.process import in_parallel
from fasttx.bench.results import Measurement, RowResult
from fasttx.bench.rows import Row, is_ours
from fasttx.bench.trial import Trial
from qualification import smoke, suites
from qualification.journal import Step
from qualification.run import Run

DTYPES = ("fp32", "fp16", "bf16")


def _checkpoints(run: Run) -> None:
    commands = {
        f"checkpoints: {model} {dtype}": ["check", model, "--dtype", dtype, "--device", str(run.plan.setting.device)]
        for model in run.plan.checkpoints
        for dtype in DTYPES
    }

    def check(name: str) -> Step | None:
        words = [sys.executable, "-m", "fasttx", *commands[name]]
        return run.command(words, run.plan.limits.checkpoint) if run.has_time else None

    for name, step in in_parallel(check, [name for name in commands if run.due(name)], run.jobs):
        if step is not None:
            if step.get("detail", "").startswith("exit status") and (lines := step["log"].strip().splitlines()):
                step["detail"] = lines[-1]
            run.journal.record(name, run.paths, step)


def _paths_of(run: Run, contender: str) -> frozenset[str]:
    """A peer's time holds whichever paths survive, so a resumed run need not compile it again."""
    return run.paths if is_ours(contender) else frozenset()


def _record(run: Run, trial: Trial, measurement: Measurement) -> None:
    """A peer's fault fails its step too, since it may leave a speed-up overstated."""
    log = measurement.pop("log", "")
    detail = results.show_time(measurement) if "us" in measurement else results.remark(measurement)
    status = "failed" if results.fault(measurement) else "passed" if "us" in measurement else "skipped"
    step: Step = {"status": status, "detail": detail, "measurement": measurement, "log": log}
    run.journal.record(f"rows: {trial}", _paths_of(run, trial.name), step)


def _rows(run: Run, rows: Sequence[Row]) -> None:
    trials = []
    for row in rows:
        contenders = runner.line_up(row, run.plan.setting, quick=False) if run.has_time else {"fasttx": None}
        for contender, known in contenders.items():
            trial = Trial(row, contender, run.plan.setting)
            if not run.due(f"rows: {trial}", _paths_of(run, contender)):
                continue
            if known is None:
                trials.append(trial)
            else:
                _record(run, trial, known)
    for trial, measurement in schedule.run(trials, run.schedule()):
        _record(run, trial, measurement)


def _tuning(run: Run) -> None:
    paths = run.paths & {"gluon"}
    options = [f"--jobs={run.jobs}"] + ["--without-gluon"] * (not paths)
    options += ["--dry-run=1"] * run.plan.setting.tiny
    for key in run.plan.tiles:
        if run.due(name := f"tuning: {key}", paths):
            with tempfile.TemporaryDirectory() as folder:
                script = Path(__file__).parents[1] / "tune_attention.py"
                words = [sys.executable, script, "--only", key, "--output", folder, *options]
                step = run.command(words, run.plan.limits.tuning)
                if step["status"] == "passed":
                    (table,) = Path(folder).iterdir()
                    step["tiles"] = json.loads(table.read_text())[key]
            run.journal.record(name, paths, step)


STAGES: dict[str, Callable[[Run], None]] = {
    "tests": suites.tests,
    "checkpoints": _checkpoints,
    "headline": lambda run: _rows(run, run.plan.headline),
    "tuning": _tuning,
    "rows": lambda run: _rows(run, run.plan.other_rows),
    "sanitizer": suites.sanitizer,
}


def qualify(run: Run, stages: Collection[str] = tuple(STAGES)) -> None:
    """The smoke tests always come first, since they choose the paths."""
    if (survivors := smoke.select_paths(run)) is not None:
        run.paths = survivors
        for name, stage in STAGES.items():
            if name in stages:
                stage(run)


def complete_rows(run: Run) -> list[RowResult]:
    """A row with a contender still to run is left out: that may be its fastest peer."""
    complete = []
    for row in (*run.plan.headline, *run.plan.other_rows):
        prefix = f"rows: {row.name}: "
        names = [name.removeprefix(prefix) for name in run.journal.steps if name.startswith(prefix)]
        if names and all(run.journal.is_done(prefix + name, _paths_of(run, name)) for name in names):
            contenders = {name: run.journal.steps[prefix + name]["measurement"] for name in names}
            complete.append(results.row_result(row, contenders, quick=run.plan.setting.tiny))
    return complete
