"""The command line: its options, and the exit status."""

import argparse
import io
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fasttx.errors import UsageError, first_line

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
ALIASES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fasttx", description="Fused kernels for transformer models.")
    commands = parser.add_subparsers(dest="command", required=True)
    check = commands.add_parser("check", help="compare a model with and without fasttx on real text")
    check.add_argument("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    check.add_argument("--text", type=Path, metavar="FILE", help="UTF-8, a text on each line; the first 16 are used")
    check.add_argument(
        "--dtype", type=lambda x: ALIASES.get(x, x), choices=DTYPES, help="default: bf16 on a GPU, else fp32"
    )
    check.add_argument("--json", action="store_true", help="print the result as JSON")
    bench = commands.add_parser("bench", help="time fasttx beside its peers")
    bench.add_argument(
        "--quick", action="store_true", help="a few rows of each kind, without torch.compile or the engines"
    )
    bench.add_argument("--only", metavar="TEXT", help="the rows whose name contains TEXT, or whose group is TEXT")
    bench.add_argument("--list", action="store_true", help="name the rows, and run none")
    bench.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON, after each row")
    qualify = commands.add_parser("qualify", help="test and time the optional GPU paths, and save this GPU's defaults")
    qualify.add_argument(
        "--if-needed", action="store_true", help="do nothing without a usable GPU, or if it is qualified already"
    )
    qualify.add_argument("--jobs", type=int, metavar="N", help="processes at a time; default: by cores and memory")
    qualify.add_argument(  # a check may compile a dozen kernels first
        "--timeout", type=float, default=150, metavar="SECONDS", help="for each check; default: %(default)s"
    )
    for command in (check, bench, qualify):
        command.add_argument("--device", help="default: cuda if there is one, else cpu")
    return parser


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(1, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UsageError(f"cannot use the device {name}: {first_line(error)}") from error


def _run(args: argparse.Namespace) -> int:
    device = _device(args.device)
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise UsageError("this command needs transformers: pip install 'transformers>=5.17'") from error
    if args.command == "bench":
        from fasttx.bench import runner

        return runner.main(device, args.quick, args.only, args.list, args.save)
    if args.command == "qualify":
        from fasttx.qualification import command

        return command.main(device, if_needed=args.if_needed, jobs=args.jobs, timeout_s=args.timeout)
    from fasttx.cli.check import check
    from fasttx.cli.report import render

    report = check(args.model, args.text, DTYPES[args.dtype or ("bf16" if device.type == "cuda" else "fp32")], device)
    print(json.dumps(report, indent=2) if args.json else render(report))
    return 0 if report["ok"] else 1


def main(argv: Sequence[str] | None = None) -> int:
    """0 on success, 1 if an error is too large or a check fails, 2 for a mistake in the command."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # generated text may not fit the terminal's encoding
    try:
        return _run(_parser().parse_args(argv))
    except UsageError as error:
        print(f"fasttx: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
