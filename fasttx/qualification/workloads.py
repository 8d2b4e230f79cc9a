"""The workloads that exercise each GPU path: full-size models with random weights, on small batches."""

from functools import partial
from typing import NamedTuple

import torch

from fasttx.bench import zoo
from fasttx.bench.attention import Problem, attention_case
from fasttx.bench.encoders import model_case
from fasttx.bench.row_ops import norm_case
from fasttx.bench.rows import Row
from fasttx.bench.training import training_case
from fasttx.qualification.decode_case import NEW_TOKEN_COUNT, make_decode_case
from fasttx_kernels import availability, extension

GROUP = "Qualification"
HOPPER_ARCHITECTURE = 90


class Workload(NamedTuple):
    row: Row
    checked_paths: frozenset[str]  # every path that changes what it runs
    timed_paths: frozenset[str] = frozenset()  # those whose speed it decides
    required_paths: frozenset[str] = frozenset()  # those that it uses on every GPU, so that a fallback is a failure


def _make_inference_row(model: str, batch_size: int, length: int | str, fp32: bool = False) -> Row:
    make_case = partial(model_case, model, batch_size, length, dtype=torch.float32 if fp32 else None)
    return Row(f"{model} infer {zoo.label(batch_size, length)}{' fp32' * fp32}", GROUP, make_case)


def _make_training_row(model: str, task: str, batch_size: int, length: int | str) -> Row:
    make_case = partial(training_case, model, task, batch_size, length, dropout=True)
    return Row(f"{model} {task} {zoo.label(batch_size, length)}", GROUP, make_case)


def _make_generation_row(model: str, batch_size: int) -> Row:
    return Row(f"{model} generate {batch_size}x{NEW_TOKEN_COUNT}", GROUP, partial(make_decode_case, model, batch_size))


def _make_attention_row(name: str, problem: Problem) -> Row:
    return Row(f"attn {name} fwd+bwd", GROUP, partial(attention_case, problem._replace(backward=True)), clock="device")


def _make_workload(row: Row, *, required: str, optional: str = "", timed: str = "") -> Workload:
    """Each argument but `row` is a space-separated list of paths."""
    return Workload(row, *(frozenset(names.split()) for names in (f"{required} {optional}", timed, required)))


_LONG_CAUSAL = Problem(2, 2048, heads=16, dim=128, causal=True, dtype=torch.float16)
_PACKED_WITH_DROPOUT = Problem(64, "paragraphs", dropout=0.1)
# Those that compile the most kernels come first, so that parallel processes finish together. Training batches stay
# under 3,072 tokens: above that, torch's embedding backward may use atomics, which do not repeat bitwise.
WORKLOADS = [
    _make_workload(_make_training_row("gpt2", "train", 2, 256), required="graphs", optional="gluon matmul"),
    _make_workload(
        _make_training_row("bert", "finetune", 32, "sentences"), required="graphs", optional="matmul", timed="graphs"
    ),
    _make_workload(_make_attention_row("16x512", Problem(16, 512)), required="gluon", optional="matmul", timed="gluon"),
    _make_workload(_make_attention_row("2x2048 d128 fp16 causal", _LONG_CAUSAL), required="gluon", timed="gluon"),
    _make_workload(_make_attention_row("64 paragraphs dropout", _PACKED_WITH_DROPOUT), required="gluon"),
    _make_workload(_make_generation_row("smollm2", 4), required="graphs cuda", optional="matmul"),
    _make_workload(_make_generation_row("gpt2", 1), required="graphs cuda", optional="matmul", timed="graphs cuda"),
    _make_workload(_make_generation_row("gpt2", 16), required="graphs cuda", optional="matmul", timed="cuda"),
    _make_workload(
        _make_inference_row("bert", 1, 128), required="graphs matmul", optional="cuda gluon", timed="matmul"
    ),
    _make_workload(
        _make_inference_row("bert", 32, "sentences"), required="graphs", optional="cuda matmul", timed="graphs"
    ),
    _make_workload(
        _make_inference_row("bert", 32, "paragraphs"), required="graphs", optional="gluon matmul", timed="matmul"
    ),
    _make_workload(_make_inference_row("bert", 16, "paragraphs", fp32=True), required="fp32", timed="fp32"),
    _make_workload(_make_inference_row("gpt2", 4, 500, fp32=True), required="graphs fp32"),
    _make_workload(Row("norm 128x768 fwd", GROUP, partial(norm_case, 128, 768, False)), required="cuda"),
]


def find_unavailable_paths(device: torch.device) -> dict[str, str]:
    """Return the paths that `device` or this build lacks, each with the reason. `device` must be the current one."""
    if device.type != "cuda":
        return {}
    reasons: dict[str, str] = {}
    if (architecture := availability.get_architecture(device.index)) != HOPPER_ARCHITECTURE:
        reasons |= dict.fromkeys(
            ("gluon", "fp32"), f"only for sm{HOPPER_ARCHITECTURE}, and this GPU is sm{architecture}"
        )
    if reason := extension.obstacle():
        reasons["cuda"] = f"the CUDA extension is unavailable: {reason}"
    return reasons
