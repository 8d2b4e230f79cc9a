"""What a run adds up to: a few lines to read, and the files that go into the repository."""

import collections

from fasttx.bench import results, tuning
from fasttx_kernels import matmul_fp32
from fasttx_kernels.attention import tiles
from qualification import smoke, stages
from qualification.run import Run

MOST_NAMED = 40  # failures
PASSED, FAILED, UNFINISHED = 0, 1, 3


def _verdict(run: Run, path: str) -> str:
    statuses = smoke.get_statuses(run, [path])
    if "failed" in statuses:
        return "failed its smoke test"
    if "unfinished" in statuses:
        return "its smoke test is still to run"
    if path not in run.paths:
        return "passed alone, but not yet with the other paths"
    suites = [run.journal.get(f"tests: {title}", run.paths) for title in run.plan.suites]
    if any(step.get("failures") or step.get("status") == "failed" for step in suites):
        tests = "tests failed with it on"
    elif all(step.get("status") == "passed" for step in suites):
        tests = "so did the tests"
    else:
        tests = "tests are still to run"
    return f"passed its smoke test; {tests}"


def failures(run: Run) -> list[str]:
    named = []
    for name, step in run.journal.steps.items():
        if tests := step.get("failures"):
            named += [f"{name}: {test}" for test in tests]
        elif step["status"] == "failed":
            named.append(f"{name}: {step['detail']}")
    return named


def has_steps_left(run: Run) -> bool:
    return any(step["status"] == "unfinished" for step in run.journal.steps.values())


def exit_status(run: Run) -> int:
    return FAILED if failures(run) else UNFINISHED if has_steps_left(run) else PASSED


def lines(run: Run) -> list[str]:
    steps, named = run.journal.steps, failures(run)
    by_stage: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for name, step in steps.items():
        by_stage[name.partition(":")[0]][step["status"]] += 1
    headline = {row.name for row in run.plan.headline}
    text = [results.summary(row).partition("\n")[0] for row in stages.complete_rows(run) if row["name"] in headline]
    text += [f"FAILED {line}"[:200] for line in named[:MOST_NAMED]]
    text += [f"... and {len(named) - MOST_NAMED} more failures"] * (len(named) > MOST_NAMED)
    text += [f"{stage}: {', '.join(f'{n} {s}' for s, n in counts.items())}" for stage, counts in by_stage.items()]
    text += [f"path {path}: {_verdict(run, path)}" for path in run.plan.paths]
    if stale := sum(step.get("source", run.journal.source) != run.journal.source for step in steps.values()):
        text.append(f"{stale} steps ran before the code last changed")
    return text


def write_files(run: Run) -> None:
    """All of them are made from the journal, so a resumed run needs only that."""
    journal, folder = run.journal, run.journal.path.parent
    journal.environment["paths"] = sorted(run.paths)
    journal.save(lines(run))
    if rows := stages.complete_rows(run):
        saved = {"environment": journal.environment, "rows": rows}
        results.write_json(folder / f"{run.plan.setting.device.type}.json", saved)
    tuned = {name.removeprefix("tuning: "): s["tiles"] for name, s in journal.steps.items() if "tiles" in s}
    for path in (tiles.TABLE, matmul_fp32.TABLE):
        table = tuning.read_table(path)
        if own := {key: tuned[key] for key in table if key in tuned}:
            tuning.write_table(folder / path.name, table | own)
