"""Inference rows: a model called in a loop over changing batches."""

import copy
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import fasttx
from fasttx.bench import engines, zoo
from fasttx.bench.rows import Case, Contender, Row, Setting, lengths
from fasttx.bench.timing import wall_us

SKIP = "skip_padding=True"


def _inference(
    stock: nn.Module,
    call: Callable[..., Tensor],
    size: int,
    kind: int | str,
    setting: Setting,
    *,
    skip: bool,
    embed: Callable[[zoo.Batch], object] | None = None,
    peers: Mapping[str, Callable[[], engines.Encoder]] | None = None,
) -> Case:
    """`peers` come on top of eager PyTorch, and take the place of its run on sorted batches."""

    def batches(sort: bool) -> list[zoo.Batch]:
        drawn = [zoo.batch(counts, setting.device) for counts in zoo.batch_lengths(size, kind, setting, sort)]
        if embed is not None:
            for inputs in drawn:
                embed(inputs)
        return drawn

    usual = batches(False)
    checked_batch = usual[-1]  # a graph is captured on the first batch, so that one would hide a stale input
    sequences = range(len(checked_batch["input_ids"]))
    checked = sorted({*sequences[:2], *sequences[-2:]})  # a persistent kernel reaches the last in a later iteration
    probe = {name: x[checked] for name, x in checked_batch.items()}

    @torch.no_grad()
    def answer(encode: engines.Encoder, inputs: zoo.Batch = checked_batch) -> list[Tensor]:
        output = encode(inputs)
        return [(output if inputs is probe else output[checked])[probe["attention_mask"].bool()]]

    def contender(encode: engines.Encoder, sort: bool = False) -> Contender:
        return Contender(torch.no_grad()(zoo.in_turn(encode, batches(True) if sort else usual)), lambda: answer(encode))

    def build(model: Callable[..., object], sort: bool = False) -> Contender:
        return contender(functools.partial(call, model), sort)

    contenders: dict[str, Callable[[], Contender]] = {
        "fasttx": lambda: build(fasttx.accelerate(copy.deepcopy(stock), skip_padding=skip)),
        "eager": lambda: build(stock),
    }
    if skip and (peers or isinstance(kind, str)):
        contenders["fasttx default"] = lambda: build(fasttx.accelerate(copy.deepcopy(stock)))
    if setting.device.type == "cuda":
        contenders["compile"] = lambda: build(torch.compile(stock, mode="reduce-overhead"))
    if isinstance(kind, str) and not peers:
        contenders["sorted eager"] = lambda: build(stock, sort=True)
    for name, make in (peers or {}).items():
        contenders[name] = functools.partial(lambda make: contender(make()), make)
    weights = sum(p.numel() for name, p in stock.named_parameters() if "embed" not in name and "wte" not in name)
    flops = 2 * weights * sum(int(b["attention_mask"].sum()) for b in usual) / len(usual)
    return Case(
        contenders,
        lambda: answer(functools.partial(call, stock)),
        lambda: zoo.in_float64(lambda model: answer(functools.partial(call, model), probe), stock),
        flops=flops,
        calls=len(usual),
        model=True,
    )


def _hidden_states(model: Callable[..., Any], inputs: zoo.Batch) -> Tensor:
    return model(**inputs).last_hidden_state


def model_case(
    name: str, size: int, kind: int | str, setting: Setting, *, dtype: torch.dtype | None, peers: Collection[str] = ()
) -> Case:
    """`peers` names those of a CPU, other than eager PyTorch."""
    stock = zoo.shared(name, "Model", setting, dtype or zoo.dtype(setting), use_cache=False)
    counts = zoo.batch_lengths(size, kind, setting)[0]
    shape = None if isinstance(kind, str) else (len(counts), counts[0])
    available: dict[str, Callable[[], engines.Encoder]] = {
        "OpenVINO": lambda: engines.openvino(stock, shape),
        "ONNX Runtime": lambda: engines.onnx_runtime(stock),
        "CTranslate2": lambda: engines.ctranslate2(stock),
        # Freezing lets it repack the weights, as the engines do.
        "compile": lambda: functools.partial(_hidden_states, torch.compile(stock, options={"freezing": True})),
    }
    chosen = {peer: available[peer] for peer in peers}
    return _inference(stock, _hidden_states, size, kind, setting, skip=True, peers=chosen)


def module_case(name: str, size: int, kind: int | str, setting: Setting) -> Case:
    width, heads, layers = setting.size(768, 32), setting.size(12, 2), setting.size(12, 1)
    sizes: dict[str, Any] = {"dim_feedforward": 4 * width, "activation": "gelu", "batch_first": True}
    modules: dict[str, tuple[Callable[[], nn.Module], Callable[..., Tensor]]] = {
        "LayerNorm": (lambda: nn.LayerNorm(width), lambda m, x, padding: m(x)),
        "RMSNorm": (lambda: nn.RMSNorm(width), lambda m, x, padding: m(x)),
        "MultiheadAttention": (
            lambda: nn.MultiheadAttention(width, heads, batch_first=True),
            lambda m, x, padding: m(x, x, x, padding, False)[0],
        ),
        "TransformerEncoderLayer": (
            lambda: nn.TransformerEncoderLayer(width, heads, **sizes),
            lambda m, x, padding: m(x, None, padding),
        ),
        "TransformerDecoderLayer": (
            lambda: nn.TransformerDecoderLayer(width, heads, **sizes),
            lambda m, x, padding: m(x, x, None, None, padding, padding),
        ),
        "TransformerEncoder": (
            lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(width, heads, **sizes), layers),
            lambda m, x, padding: m(x, None, padding),
        ),
        "Transformer": (
            lambda: nn.Transformer(width, heads, min(layers, 6), min(layers, 6), **sizes),
            lambda m, x, padding: m(x, x, None, None, None, *[padding] * 3),
        ),
    }
    make, forward = modules[name]
    table, made = torch.randn(1000, width, device=setting.device, dtype=zoo.dtype(setting)), {}

    def embed(inputs: zoo.Batch, dtype: torch.dtype = table.dtype) -> tuple[Tensor, Tensor]:
        """This is not the module's work, nor its memory: it is done once, beforehand."""
        if (key := (id(inputs), dtype)) not in made:
            made[key] = (inputs, table[inputs["input_ids"]].to(dtype), inputs["attention_mask"] == 0)
        return made[key][1:]

    def call(module: nn.Module, inputs: zoo.Batch) -> Tensor:
        return forward(module, *embed(inputs, next(module.parameters()).dtype))

    case = _inference(make().to(table).eval(), call, size, kind, setting, skip=False, embed=embed)
    return case._replace(model=not name.endswith("Norm"))


def first_result(device: str, tiny: str) -> None:
    """Run in a fresh process: prints the microseconds from `accelerate` to the first result."""
    setting = Setting(torch.device(device), tiny == "True")
    model, inputs = (
        zoo.build("bert", "Model", setting, zoo.dtype(setting)),
        zoo.batch(lengths("paragraphs", setting.size(64, 1)), setting.device),
    )
    with torch.no_grad():
        print(wall_us(lambda: fasttx.accelerate(model, skip_padding=True)(**inputs), setting.device))


def _wait(cached: bool, setting: Setting) -> Case:
    kept = tempfile.TemporaryDirectory()

    def step() -> float:
        with tempfile.TemporaryDirectory() as empty:
            script = "import sys; from fasttx.bench.encoders import first_result; first_result(*sys.argv[1:])"
            command = [sys.executable, "-c", script, str(setting.device), str(setting.tiny)]
            return float(
                subprocess.check_output(
                    command, env={**os.environ, "TRITON_CACHE_DIR": kept.name if cached else empty}
                ).split()[-1]
            )

    return Case({"fasttx": lambda: Contender(step, list)}, list, list, calls=1)


def _row(
    name: str,
    size: int,
    kind: int | str,
    must: float,
    goal: float | None = None,
    *,
    fp32: bool = False,
    group: str = "Encoders",
    quick: bool = False,
) -> Row:
    make = functools.partial(model_case, name, size, kind, dtype=torch.float32 if fp32 else None)
    label = f"{name} infer {zoo.label(size, kind)}{' fp32' * fp32}"
    return Row(label, group, make, must, goal, options=SKIP, quick=quick, heavy=name in zoo.LARGE)


def _module_row(name: str, size: int, kind: int | str, must: float, goal: float | None = None) -> Row:
    make = functools.partial(module_case, name, size, kind)
    return Row(f"nn.{name} infer {zoo.label(size, kind)}", "Encoders" if goal else "Modules", make, must, goal)


FAMILIES = (*zoo.ENCODERS, "gpt2", *zoo.DECODERS)
_MODULES = (
    "LayerNorm",
    "RMSNorm",
    "MultiheadAttention",
    "TransformerEncoderLayer",
    "TransformerDecoderLayer",
    "Transformer",
)
_SHAPES: tuple[tuple[int, int | str], ...] = ((1, 128), (64, "paragraphs"))
ROWS = [
    _row("bert", 1, 128, 1.25, 2.0, quick=True),
    _row("bert", 32, "sentences", 1.4, 2.0, quick=True),
    _row("bert", 64, "paragraphs", 3.8, 4.6, quick=True),
    _row("bert", 64, "paragraphs", 3.0, 7.0, fp32=True),
    _row("bert", 64, 512, 1.15, 1.35),
    _module_row("TransformerEncoder", 64, "paragraphs", 2.5, 3.3),
    Row(
        "bert first result, empty kernel cache", "Encoders", functools.partial(_wait, False), clock="own", options=SKIP
    ),
    Row("bert first result, full kernel cache", "Encoders", functools.partial(_wait, True), clock="own", options=SKIP),
    *(
        _row(name, size, kind, 1.0 if size == 1 else 2.0, group="Families")
        for name in ("bert-large", "minilm", *FAMILIES)
        for size, kind in _SHAPES
    ),
    *(_module_row(name, size, kind, 1.0) for name in _MODULES for size, kind in _SHAPES),
    *(
        _row("bert", size, length, 1.0, group="Encoder sweep")
        for size in (1, 4, 24, 100)
        for length in (1, 17, 200, 500)
    ),
]
