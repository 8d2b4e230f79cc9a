"""The test suite as steps, plain and under compute-sanitizer."""

import collections
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from qualification.journal import Step
from qualification.run import Run

MARKERS = "not compile_gate and not checkpoint and (gpu or not slow)"
SANITIZED_MARKERS = "not compile_gate and not checkpoint and not slow and not gpu"  # those are large, or record graphs
# Each of these fixtures switches its path on by itself.
FIXTURES = {"graphs": "graphs", "cuda": "cuda_kernels", "gluon": "hopper", "fp32": "fp32_product"}
TOOLS = ("memcheck", "racecheck")
SANITIZER_ERROR = re.compile(
    r"^=+ +(?:Invalid |Error: |ERROR: |(?:ERROR|RACECHECK) SUMMARY:.*\b[1-9]\d* error).*", re.M
)
TRACEBACK_TAIL, MOST_TRACEBACKS = 2500, 200
NO_TESTS_LEFT, SOME_TESTS_FAILED = "exit status 5", "exit status 1"


def _outcomes(path: Path) -> list[list[str]]:
    """[test, outcome, traceback]. The last line is empty, or was cut short."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _pytest(
    run: Run,
    earlier: Step,
    arguments: Sequence[str],
    paths: frozenset[str],
    *,
    wrapper: Sequence[str] = (),
    environment: Mapping[str, str] = {},
) -> Step:
    """Run the tests that `earlier` has no outcome for."""
    tests, failures = dict(earlier.get("tests", {})), dict(earlier.get("failures", {}))
    options = ["-q", "--tb=short", "-p", "qualification.pytest_plugin", "-p", "no:cacheprovider", "-p", "no:benchmark"]
    options += [f"--numprocesses={run.jobs}", "--dist=worksteal", "--max-worker-restart=1000"]
    with tempfile.TemporaryDirectory() as folder:
        request = {
            "done": list(tests),
            "without_fixtures": [fixture for path, fixture in FIXTURES.items() if path not in paths],
            "limit_s": run.plan.limits.test,
        }
        Path(folder, "request.json").write_text(json.dumps(request))
        step = run.command(
            [*wrapper, sys.executable, "-m", "pytest", *options, "--continue-on-collection-errors", *arguments],
            run.plan.limits.suite,
            {**run.schedule(paths).environment, "QUALIFY_FOLDER": folder, **environment},
        )
        outcomes = _outcomes(Path(folder, "outcomes.jsonl"))
    for test, outcome, traceback in outcomes:
        if tests.get(test) != "failed":  # the first failure is the cause
            tests[test] = outcome
            if outcome == "failed":
                failures[test] = traceback[-TRACEBACK_TAIL:] if len(failures) < MOST_TRACEBACKS else ""
    ending = step.get("detail", "")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in sorted(collections.Counter(tests.values()).items()))
    if step["status"] == "unfinished" or (outcomes and ending.startswith("timed out")):
        step |= {"status": "unfinished", "detail": f"{counts or 'no test'} so far"}
    elif tests and (ending in ("", NO_TESTS_LEFT) or (ending == SOME_TESTS_FAILED and failures)):
        step |= {"status": "failed" if failures else "passed", "detail": counts}
    return step | {"tests": tests, "failures": failures}


def tests(run: Run) -> None:
    for title, folders in run.plan.suites.items():
        name = f"tests: {title}"
        if run.due(name):
            step = _pytest(run, run.journal.get(name, run.paths), ["-m", MARKERS, *folders], run.paths)
            run.journal.record(name, run.paths, step)


def sanitizer(run: Run) -> None:
    """With the allocator's cache off the sanitizer sees the bounds of every tensor. Graphs need that cache."""
    for tool in TOOLS:
        name = f"sanitizer: {tool}"
        if not run.due(name):
            continue
        if (program := shutil.which("compute-sanitizer")) is None:
            run.journal.record(name, run.paths, {"status": "skipped", "detail": "compute-sanitizer is not on PATH"})
            continue
        step = _pytest(
            run,
            run.journal.get(name, run.paths),
            ["-m", SANITIZED_MARKERS, *run.plan.sanitized],
            run.paths - {"graphs"},
            wrapper=[program, "--tool", tool, "--target-processes", "all", "--report-api-errors", "no"],
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        )
        if error := SANITIZER_ERROR.search(step["log"]):
            # The report does not say which test it came from, so none counts as having passed.
            step = {"status": "failed", "detail": error[0].strip("= "), "log": step["log"][error.start() :][:5000]}
        run.journal.record(name, run.paths, step)
