"""The rows of a CPU, in fp32 unless their names say otherwise."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from fasttx.bench import attention, calls, encoders, engines, generation, row_ops, sentences, training, ways_in, zoo
from fasttx.bench.attention import Problem
from fasttx.bench.rows import Case, Row, Setting

ENGINES = tuple(engines.MODULES)
HEADLINE = "Engines"  # the group that the README shows
COMPILED = (("bert", 1, 128), ("minilm", 1, 12))  # torch.compile takes too long to start for every row
QUICK = ("bert infer 1x12", "bert infer 32 sentences", "minilm infer 1x12", "gpt2 generate 1x32")
AGAINST_EAGER = "against eager"  # one series for the rows that export nothing

# Speed-ups over the fastest engine: the target, and the goal.
TARGETS: dict[tuple[str, int, int | str], tuple[float, float]] = {
    ("bert", 1, 12): (1.05, 1.3),
    ("bert", 1, 128): (1.03, 1.15),
    ("bert", 1, 512): (1.0, 1.12),
    ("bert", 32, "sentences"): (1.25, 1.45),
    ("bert", 8, "paragraphs"): (1.12, 1.27),
    ("minilm", 1, 12): (1.0, 1.4),
    ("minilm", 1, 128): (1.1, 1.35),
    ("minilm", 1, 512): (1.1, 1.4),
    ("minilm", 32, "sentences"): (1.4, 1.75),
    ("minilm", 8, "paragraphs"): (1.3, 1.55),
}


def _row(name: str, group: str, make: Callable[[Setting], Case], options: str = "") -> Row:
    return Row(f"cpu {name}", group, make, 1.0, options=options, quick=name in QUICK, on_cpu=True, series=AGAINST_EAGER)


def _model(
    group: str, name: str, size: int, kind: int | str, peers: tuple[str, ...] = (), dtype: torch.dtype = torch.float32
) -> Row:
    make = functools.partial(encoders.model_case, name, size, kind, dtype=dtype, peers=peers)
    return _row(f"{zoo.cpu_name(name)} infer {zoo.label(size, kind)}", group, make, encoders.SKIP)


def _against_engines(name: str, size: int, kind: int | str) -> Row:
    must, goal = TARGETS[name, size, kind]
    row = _model(HEADLINE, name, size, kind, ENGINES + ("compile",) * ((name, size, kind) in COMPILED))
    return replace(row, must=must, goal=goal, must_by_default=("OpenVINO", 0.97), series=name)


def _variant(row: Row, words: str, **environment: str) -> Row:
    return replace(row, name=f"{row.name} {words}", series="", environment=tuple(environment.items()))


def _generation(
    group: str, name: str, batch: int, *, new_tokens: int = 32, sample: bool = False, peer: str | None = None
) -> Row:
    make = functools.partial(
        generation.generation_case, name, batch=batch, length=32, new_tokens=new_tokens, sample=sample, peer=peer
    )
    return _row(f"{zoo.cpu_name(name)} generate {batch}x{new_tokens}{' sampled' * sample}", group, make)


def _family(name: str) -> list[Row]:
    rows = [_model("Families", name, 4, "paragraphs")]
    rows += [_generation("Families", name, 1, new_tokens=16)] * (name in zoo.DECODERS)
    return [replace(row, must=2.0) for row in rows]


def _memory(tokens: int, backward: bool) -> Row:
    """In a fresh process, whose peak no earlier row has raised."""
    make = functools.partial(attention.long_head_case, tokens, backward)
    row = _row(f"attn 1x{tokens} one head causal dropout fwd{'+bwd' * backward}", "Memory", make)
    return replace(row, must=None, series="", measures_memory=True)


def _training(name: str, task: str, size: int, kind: int | str, trainer_steps: int = 0) -> Row:
    make = functools.partial(
        training.training_case, name, task, size, kind, dropout=name != "gpt2", trainer_steps=trainer_steps
    )
    label = f"{name} {task} {zoo.label(size, kind)}{f' Trainer {trainer_steps} steps' * bool(trainer_steps)}"
    return replace(_row(label, "Training", make, training.OPTIONS), must=1.0 if isinstance(kind, str) else 1.8)


def _against_eager(make: Callable[..., Case], setting: Setting) -> Case:
    """A row of a GPU's kernels, in fp32 and without the other peers."""
    case = make(setting, dtype=torch.float32)
    return case._replace(contenders={name: case.contenders[name] for name in ("fasttx", "eager")}, calls=1)


def _attention(problem: Problem, setting: Setting, dtype: torch.dtype) -> Case:
    case = attention.attention_case(problem._replace(dtype=dtype, stand_in=True), setting)
    return case._replace(contenders={"fasttx": case.contenders["fasttx"], "eager": case.contenders["SDPA"]})


_FUNCTIONS = {
    "attn 1x512 fwd": functools.partial(_attention, Problem(1, 512)),
    "attn 8 paragraphs padded fwd": functools.partial(_attention, Problem(8, "paragraphs")),
    "attn 1x512 fwd flash_attn_func": functools.partial(_attention, Problem(1, 512, flash_attn=True)),
    "attn 1x1024 causal fwd+bwd": functools.partial(_attention, Problem(1, 1024, causal=True, backward=True)),
    "norm 12x768 fwd": functools.partial(row_ops.norm_case, 12, 768, False),
    "norm 1024x768 fwd+bwd": functools.partial(row_ops.norm_case, 1024, 768, True),
    "add+norm 1024x768 fwd": functools.partial(row_ops.add_norm_case, 1024, False),
    "loss 128x768x50257 fwd+bwd": functools.partial(row_ops.loss_case, 128),
}
_SMALL = _model("Settings", "minilm", 1, 128, ENGINES)
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
ROWS = [
    *(_against_engines(*key) for key in TARGETS),
    *(
        replace(_generation(HEADLINE, "gpt2", batch, peer="CTranslate2"), must=must, goal=goal, series="gpt2")
        for batch, must, goal in ((1, 1.35, 1.6), (8, 2.0, 2.7))
    ),
    _variant(_model("Settings", "bert", 1, 128, ENGINES, torch.bfloat16), "bf16"),
    _variant(_SMALL, "one thread", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1"),
    *[_variant(_SMALL, "AVX2", **engines.AVX2_ONLY)] * _HAS_AVX512,
    *(row for name in encoders.FAMILIES for row in _family(name)),
    *(_model("Families", name, 1, 12) for name in ("mpnet", "deberta-v3", "modernbert", "gpt2", "smollm2")),
    _generation("Families", "gpt2", 8, sample=True),
    *(
        replace(
            _row(f"smollm2 generate 1x16 {call}", "Calls", functools.partial(calls.call_case, "smollm2", call, 16)),
            must=2.0,
        )
        for call in calls.CALLS
    ),
    _variant(
        _row(
            "mpnet encode 64 sentences", "Calls", functools.partial(sentences.encode_case, "mpnet", 64, openvino=True)
        ),
        "against OpenVINO",
    ),
    *(_row(name.format("1x1024"), "Calls", functools.partial(make, 1, 1024)) for name, make in ways_in.CASES.items()),
    _row("minilm encode 512 sentences", "Calls", functools.partial(sentences.encode_case, "minilm", 512)),
    _row("minilm pipeline 32 sentences", "Calls", functools.partial(sentences.pipeline_case, 32)),
    *(
        _row(f"nn.{name} infer 4 paragraphs", "Modules", functools.partial(encoders.module_case, name, 4, "paragraphs"))
        for name in ("MultiheadAttention", "TransformerEncoderLayer", "TransformerEncoder", "Transformer")
    ),
    *(_row(name, "Functions", functools.partial(_against_eager, make)) for name, make in _FUNCTIONS.items()),
    *(_memory(tokens, backward) for tokens in (8192, 32768) for backward in (False, True)),
    _training("bert", "finetune", 2, 128),
    _training("gpt2", "train", 2, 128),
    _training("bert", "finetune", 16, "sentences"),
    _training("bert", "pretrain", 4, "paragraphs"),
    _training("minilm", "finetune", 16, "sentences", trainer_steps=4),
    _training("smollm2", "packed", 2, "paragraphs"),
]
