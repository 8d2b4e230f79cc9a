"""Regenerate the tile tables for this GPU: attention's, for its class of shared memory, and the fp32 product's."""

import argparse
import contextlib
import functools
import sys
from pathlib import Path
from typing import Any

import torch

from fasttx.bench import product_tuning, tuning
from fasttx.bench.rows import Setting
from fasttx.bench.schedule import default_jobs
from fasttx_kernels import matmul_fp32
from fasttx_kernels.attention import tiles


def _tune(tuner: tuning.Tuner, keys: list[Any], path: Path, output: Path | None, most: int | None) -> bool:
    """Whether every entry was tuned. The table is saved after each."""
    table, tuned_all = tuning.read_table(path), True
    with contextlib.closing(tuner):
        for key in keys:
            try:
                table[str(key)] = tuner.tune(key, table[str(key)], most)
            except RuntimeError as error:
                print(f"error: {key}: {error}", file=sys.stderr)
                tuned_all = False
                continue
            print(f"{key}: {tuning.as_json(table[str(key)])}", flush=True)
            if output is not None or most is None:
                tuning.write_table(output / path.name if output else path, table)
    return tuned_all


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='entries that contain this, such as "half 64" or "product"')
    parser.add_argument("--jobs", type=int, help="processes that compile; default: by cores and GPU memory")
    parser.add_argument("--dry-run", type=int, metavar="N", help="try N tiles a kernel, and leave the tables alone")
    parser.add_argument("--output", type=Path, metavar="FOLDER", help="write the tables here, not over the package's")
    parser.add_argument("--without-gluon", action="store_true", help="leave the Gluon entries as they are")
    args = parser.parse_args()
    setting = Setting(torch.device("cuda")) if torch.cuda.is_available() else Setting(torch.device("cpu"), tiny=True)
    if setting.tiny and args.dry_run is None:
        raise SystemExit("error: tuning needs a GPU")
    if args.output is not None and not args.output.is_dir():
        raise SystemExit(f"error: {args.output} is not a folder")
    attention_keys = [key for key in tuning.keys(setting.device) if args.only in str(key)]
    product_keys = [key for key in product_tuning.keys(setting.device) if args.only in key]
    if not (attention_keys or product_keys):
        raise SystemExit(f"error: no entry for this GPU contains {args.only!r}")
    jobs, report = args.jobs or default_jobs(setting.device), functools.partial(print, file=sys.stderr)
    attention = tuning.Tuner(tuning.Rig(setting), gluon=not args.without_gluon, jobs=jobs, report=report)
    product = product_tuning.ProductTuner(product_tuning.ProductRig(setting), gluon=False, jobs=jobs, report=report)
    tuned_attention = _tune(attention, attention_keys, tiles.TABLE, args.output, args.dry_run)
    tuned_product = _tune(product, product_keys, matmul_fp32.TABLE, args.output, args.dry_run)
    return 0 if tuned_attention and tuned_product else 1


if __name__ == "__main__":
    sys.exit(main())
