"""The smoke stage: the checks of `fasttx qualify`, saved as steps of the journal so that a later run resumes them."""

import functools
from collections.abc import Iterable, Sequence

from fasttx.qualification import selection
from fasttx.qualification.pool import Check, DeadlineExceeded, WorkerPool
from qualification.journal import Status, Step
from qualification.run import Run


def _get_step(run: Run, check: Check) -> Step:
    return run.journal.get(f"smoke: {check}", check.paths)


def _run_checks(run: Run, pool: WorkerPool, checks: Sequence[Check]) -> dict[Check, str | None]:
    for check, (error, log, _) in pool.run_checks([x for x in checks if run.due(f"smoke: {x}", x.paths)]):
        step: Step = {"status": "passed"} if error is None else {"status": "failed", "detail": error, "log": log}
        run.journal.record(f"smoke: {check}", check.paths, step)
    steps = {check: _get_step(run, check) for check in checks}
    if any(step["status"] == "unfinished" for step in steps.values()):
        raise DeadlineExceeded
    return {check: step["detail"] if step["status"] == "failed" else None for check, step in steps.items()}


def get_statuses(run: Run, paths: Iterable[str]) -> set[Status]:
    """Return the statuses of the checks that have exactly `paths` on."""
    checks = selection.list_checks(run.plan.workloads, paths)
    return {_get_step(run, check).get("status", "unfinished") for check in checks}


def select_paths(run: Run) -> frozenset[str] | None:
    """Return the correct paths, which the later stages use whatever their speed, or None if the budget ran out."""
    plan = run.plan
    with WorkerPool(plan.setting, run.jobs, plan.limits.smoke, run.deadline) as pool:
        try:
            return selection.select_correct_paths(
                plan.workloads, plan.paths, functools.partial(_run_checks, run, pool)
            ).paths
        except DeadlineExceeded:
            return None
