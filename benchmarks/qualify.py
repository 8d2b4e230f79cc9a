"""Learn which of fasttx's paths work on this GPU, and how fast. It needs no network. See docs/qualifying.md."""

import argparse
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from qualification import stages, summary
from qualification.journal import FILE, Journal, source_digest
from qualification.run import Plan, Run

from fasttx.bench import product_tuning, results, runner, schedule, tuning
from fasttx.bench.rows import Setting
from fasttx.errors import UsageError
from fasttx.qualification.workloads import WORKLOADS, find_unavailable_paths
from fasttx_kernels import switches

ROOT = Path(__file__).resolve().parents[1]
HEADLINE_GROUPS = ("Encoders", "Generation", "Training")
KERNEL_TESTS, NOT_RUN = ("kernels", "ops"), ("bench", "support")  # folders of tests/
OVERHEAD_S = 15  # of the budget: this process's imports, and the last save


def full_plan(setting: Setting, checkpoints: Sequence[str]) -> Plan:
    rows = {row.name: row for row in runner.ROWS if not row.on_cpu}
    headline = [row for group in HEADLINE_GROUPS for row in rows.values() if row.group == group and row.goal]
    folders = sorted({path.parent.name for path in ROOT.glob("tests/*/test_*.py")} - {*KERNEL_TESTS, *NOT_RUN})
    kernel_tests = [f"tests/{name}" for name in KERNEL_TESTS]
    attention_keys = [str(key) for key in tuning.keys(setting.device)]
    unavailable_paths = find_unavailable_paths(setting.device)
    return Plan(
        root=ROOT,
        setting=setting,
        paths=[path for path in switches.PATHS if path not in unavailable_paths],
        workloads=WORKLOADS,
        suites={"kernels": kernel_tests, "models": [f"tests/{name}" for name in folders]},
        sanitized=kernel_tests,
        headline=headline,
        other_rows=sorted(
            (row for row in rows.values() if row not in headline),
            key=lambda row: (row.goal is None, "sweep" in row.group),
        ),
        tiles=[*attention_keys[:3], *product_tuning.keys(setting.device), *attention_keys[3:]],  # the most used first
        checkpoints=[str(Path(name).resolve()) if Path(name).exists() else name for name in checkpoints],
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="the budget of this run; default: 30")
    parser.add_argument("--output", type=Path, default=ROOT / "build/qualification", metavar="FOLDER")
    parser.add_argument("--resume", type=Path, metavar="FILE", help=f"default: the output folder's {FILE}, if any")
    parser.add_argument("--retry", action="store_true", help="run again the steps and tests that failed")
    parser.add_argument("--only", nargs="+", choices=["smoke", *stages.STAGES], help="these stages, after smoke tests")
    parser.add_argument("--checkpoint", action="append", default=[], metavar="MODEL", help="a folder or a hub name")
    parser.add_argument("--jobs", type=int, help="processes at a time; default: by cores and GPU memory")
    parser.add_argument("--rehearse", action="store_true", help="toy sizes on the CPU, which qualifies nothing")
    return parser


def _start(args: argparse.Namespace, make_plan: Callable[[Setting, Sequence[str]], Plan]) -> Run:
    deadline = time.monotonic() + 60 * args.minutes - OVERHEAD_S
    if not args.minutes >= 0 or (args.jobs is not None and args.jobs < 1):
        raise UsageError("--minutes must be at least 0, and --jobs at least 1")
    if not (args.rehearse or torch.cuda.is_available()):
        raise UsageError("torch sees no GPU; --rehearse runs at toy sizes without one")
    setting = Setting(torch.device("cpu"), tiny=True) if args.rehearse else Setting(torch.device("cuda", 0))
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {args.output}: {error.strerror}") from error
    journal = Journal(args.output, results.environment(setting.device, ()), source_digest(ROOT))
    if args.resume or journal.path.exists():
        journal.resume(args.resume or journal.path)
    if args.retry:
        journal.forget_failures()
    return Run(
        make_plan(setting, args.checkpoint), journal, args.jobs or schedule.default_jobs(setting.device), deadline
    )


def main(argv: Sequence[str] | None = None, make_plan: Callable[[Setting, Sequence[str]], Plan] = full_plan) -> int:
    """0 if every step passed, 1 if one failed, 2 for a mistake in the command, 3 if steps are left."""
    args = _parser().parse_args(argv)
    try:
        run = _start(args, make_plan)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"{run.journal.environment['device']}, {run.jobs} processes at a time", flush=True)
    try:
        stages.qualify(run, args.only or stages.STAGES)
    except KeyboardInterrupt:
        return 130
    finally:
        summary.write_files(run)
    print("", *summary.lines(run), sep="\n")
    if summary.has_steps_left(run):
        print("Steps are left: the same command goes on with them.")
    print(f"The file to send is {run.journal.path}")
    return summary.exit_status(run)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the steps' processes are killed too
    sys.exit(main())
