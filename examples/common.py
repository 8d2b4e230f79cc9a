"""What the examples share: arguments, reading the user's files, and the training loop."""

import argparse
import csv
import io
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import tokenizers
import torch
import transformers
from tqdm import tqdm

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADER_NAMES = {  # the words that identify each kind of column in a header, once digits and punctuation are removed
    "sentence": {"sentence", "sent", "text", "review", "question", "query"},
    "label": {"label", "labels", "class", "category", "sentiment", "target"},
    "score": {"score", "similarity", "label", "relatedness"},
}


def parser(description: str | None, model: str | None = None, steps: int | None = None) -> argparse.ArgumentParser:
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    if model is not None:
        found.add_argument("--model", default=model, help="a hub name or a folder")
    if steps is not None:
        found.add_argument("--steps", type=positive, default=steps, help="optimiser steps")
        found.add_argument("--batch-size", type=positive, default=32, help="texts in a step")
    return found


def add_model_size(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument("--heads", type=positive, default=4, help="attention heads, of 64 features each")
    arguments.add_argument("--layers", type=positive, default=2, help="layers")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError:
        fail(f"{path} is not UTF-8 text: unpack it, or save it as UTF-8")


def read_lines(path: Path, *, keep_blank: bool = False) -> list[str]:
    lines = [line.strip() for line in _read(path).rstrip().split("\n")]
    if not any(lines):
        fail(f"{path} has no text")
    return lines if keep_blank else [line for line in lines if line]


def _parse(text: str, width: int, **dialect: Any) -> tuple[list[tuple[int, list[str]]], int | None]:
    """The rows up to the first line that does not have `width` cells, and that line's number."""
    reader, rows = csv.reader(io.StringIO(text), skipinitialspace=True, strict=True, **dialect), []
    try:
        for cells in ([cell.strip() for cell in row] for row in reader):
            if len(cells) >= width and all(cells[:width]) and not any(cells[width:]):
                rows.append((reader.line_num, cells[:width]))
            elif any(cells):
                return rows, reader.line_num
    except csv.Error:
        return rows, reader.line_num
    return rows, None


def _match_header(names: Sequence[str], columns: Sequence[str]) -> list[int] | None:
    """Return the index in `names` of each of `columns`, or None if the names leave that ambiguous.

    Of the kinds of column, one may have names that `HEADER_NAMES` lacks. Columns of one kind are ordered by
    the number in their names, as in sentence1 and sentence2, and otherwise keep their order.
    """
    words = [set(re.findall(r"[a-z]+", name.lower())) for name in names]
    matches = [[kind for kind in dict.fromkeys(columns) if HEADER_NAMES[kind] & name] for name in words]
    kinds = [found[0] if len(found) == 1 else None for found in matches]
    missing = {kind for kind in columns if kinds.count(kind) < columns.count(kind)}
    if len(missing) > 1 or any(kinds.count(kind) > columns.count(kind) for kind in columns):
        return None
    kinds = [kind or min(missing) for kind in kinds]
    order = sorted(range(len(names)), key=lambda index: re.findall(r"\d+", names[index]))
    indices = {kind: [index for index in order if kinds[index] == kind] for kind in columns}
    return [indices[kind].pop(0) for kind in columns]


def read_table(path: Path, columns: Sequence[str], header: bool) -> list[tuple[int, list[str]]]:
    """Return (line number, cells) for each row, with the cells in the order of `columns`.

    With `header`, the first row's names give the file's order. Research data sets often have tabs, and quotes that
    are part of the text.
    """
    dialects = [*({"delimiter": mark} for mark in "\t,;"), {"delimiter": "\t", "quoting": csv.QUOTE_NONE}]
    text = _read(path)
    rows, bad = max(
        (_parse(text, len(columns), **dialect) for dialect in dialects), key=lambda found: found[1] or math.inf
    )
    if bad is not None:
        fail(f"{path}, line {bad}: expected {', '.join(columns)}, with tabs, commas or semicolons between them")
    if len(rows) < 2 + header:
        fail(f"{path} needs at least two rows")
    if not header:
        return rows
    header_line, names = rows[0]
    if (indices := _match_header(names, columns)) is None:
        fail(
            f"{path}, line {header_line}: cannot tell the columns from the header {names}. "
            f"Name them {', '.join(columns)}, in any order; if this row is data, leave out --header"
        )
    return [(line, [cells[index] for index in indices]) for line, cells in rows[1:]]


def pretrained(cls: Any, name: str, **options: Any) -> Any:
    try:
        return cls.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        fail(f"cannot load {name}: {str(error).splitlines()[0]}")


def train_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Byte-level BPE, so that any text can be written, with <pad>, <s> and </s> as ids 0, 1 and 2."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, size, special_tokens=["<pad>", "<s>", "</s>"], show_progress=False)
    return tokenizer


def autocast() -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")


def train(model: Any, data: Any, collate: Callable, loss: Callable, args: argparse.Namespace, rate: float) -> None:
    """AdamW over shuffled batches, with a warm-up and a linear decay."""
    loader = torch.utils.data.DataLoader(data, args.batch_size, shuffle=True, collate_fn=collate)
    batches = itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), args.steps)
    optimizer = torch.optim.AdamW(model.train().parameters(), rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)
    for step, batch in enumerate(progress := tqdm(batches, "training", args.steps)):
        with autocast():
            value = loss(batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            progress.set_postfix(loss=f"{value.item():.3f}")
    model.eval()


def in_batches(data: Sequence[Any], size: int, description: str) -> Iterable[Sequence[Any]]:
    return (data[start : start + size] for start in tqdm(range(0, len(data), size), description))
