"""What the fp32 error bound lets through on real checkpoints: stock against itself, and planted faults.

    python benchmarks/error_bound.py TEXT_FILE --save benchmarks/error_bound.json

Each line of the file is one input. The yardstick is stock on "sdpa", and every variant is stock on "eager".
"""

import argparse
import copy
import functools
import json
import platform
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.overrides import TorchFunctionMode
from tqdm import tqdm

from fasttx.accuracy import FP32_MODEL_FLOOR, Comparison, compare
from fasttx.cli.texts import read_texts
from fasttx.errors import UsageError
from fasttx.float64 import exact_arithmetic
from fasttx.verification import named_tensors

BERT, GPT2 = "google-bert/bert-base-uncased", "openai-community/gpt2"
CASES = {
    f"{BERT}, last hidden state and pooler": (BERT, transformers.AutoModel, {}),
    f"{GPT2}, logits": (GPT2, transformers.AutoModelForCausalLM, {}),
    f"{GPT2}, all hidden states": (GPT2, transformers.AutoModel, {"output_hidden_states": True}),
}
EPSILONS = (1e-12, 1e-8, 1e-7, 1e-6, 1e-5)
UNCHANGED = "no fault"


class Fault(TorchFunctionMode):
    """Changes the arguments of some of torch's functions. This base class changes none."""

    def change(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        pass

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        self.change(func, args, kwargs)
        return func(*args, **kwargs)


class TF32Products(Fault):
    """Rounds both operands of every matmul to ten bits of mantissa."""

    def change(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        for i in {F.linear: (0, 1), torch.matmul: (0, 1), torch.addmm: (1, 2)}.get(func, ()):
            args[i] = ((args[i].view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


class DroppedKey(Fault):
    """Hides the middle key from every query, in the first layer alone."""

    dropped = False

    def change(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        if func is F.softmax and not self.dropped:
            args[0], self.dropped = args[0].clone(), True
            args[0][..., args[0].shape[-1] // 2] = -torch.inf


class WrongEpsilon(Fault):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def change(self, func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> None:
        if func is F.layer_norm:
            kwargs["eps"] = self.eps


def faults_for(model: torch.nn.Module) -> dict[str, Callable[[], Fault]]:
    own = next(module.eps for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
    wrong = {f"epsilon {eps:g} for {own:g}": functools.partial(WrongEpsilon, eps) for eps in EPSILONS if eps != own}
    return {"TF32 products": TF32Products, "one dropped key": DroppedKey, **wrong}


def floor_needed(comparisons: Sequence[Comparison], measure: str) -> float:
    """The lowest floor for "rms" or "maximum", in epsilons, under which all these tensors would pass."""
    shares = []
    for comparison in comparisons:
        ours, stock, allowed = (getattr(x, measure) for x in (comparison.fasttx, comparison.stock, comparison.allowed))
        shares.append((ours - 2 * stock) / (allowed - 2 * stock))
    return max(0, *shares) * getattr(FP32_MODEL_FLOOR, measure)


def summarize(runs: Sequence[Sequence[Comparison]]) -> dict[str, Any]:
    rms, maximum = ([floor_needed(run, measure) for run in runs] for measure in ("rms", "maximum"))
    return {
        "inputs": len(runs),
        "passed": sum(all(comparison.ok for comparison in run) for run in runs),
        "passed_with_floors_of_1": sum(max(floors) <= 1 for floors in zip(rms, maximum, strict=True)),
        "rms_floor_needed": {"least": round(min(rms), 1), "most": round(max(rms), 1)},
        "maximum_floor_needed": {"least": round(min(maximum), 1), "most": round(max(maximum), 1)},
    }


@torch.no_grad()
def measure(model: Any, inputs: Sequence[Mapping[str, Any]], faulty_inputs: int) -> dict[str, dict[str, Any]]:
    """A summary for each variant. The faults run on the first `faulty_inputs` only."""
    exact_model, faults = copy.deepcopy(model).double(), faults_for(model)
    runs: dict[str, list[list[Comparison]]] = {name: [] for name in (UNCHANGED, *faults)}
    for i, batch in enumerate(tqdm(inputs, disable=None)):
        with exact_arithmetic(model.device):
            exact = named_tensors(exact_model(**batch))
        model.set_attn_implementation("sdpa")
        stock = named_tensors(model(**batch))
        model.set_attn_implementation("eager")
        for name, fault in {UNCHANGED: Fault, **(faults if i < faulty_inputs else {})}.items():
            with fault():
                result = named_tensors(model(**batch))
            runs[name].append([compare(result[key], stock[key], exact[key], model=True) for key in exact])
    return {name: summarize(variant) for name, variant in runs.items() if variant}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="UTF-8, a text on each line")
    parser.add_argument("--inputs", type=int, default=200, help="how many lines to use (default: 200)")
    parser.add_argument("--faulty-inputs", type=int, default=40, help="how many of them meet the faults (default: 40)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the results as JSON")
    args = parser.parse_args()
    if args.inputs < 1:
        parser.error("--inputs must be at least 1")
    try:
        texts = read_texts(args.text, args.inputs)
    except UsageError as error:
        parser.error(str(error))
    results = {
        "text": args.text.name,
        "machine": f"{platform.machine()} CPU, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
        "cases": {},
    }
    for case, (name, loader, options) in CASES.items():
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        inputs = [
            {**tokenizer(text, truncation=True, max_length=128, return_tensors="pt"), **options} for text in texts
        ]
        lengths = [batch["input_ids"].shape[1] for batch in inputs]
        results["cases"][case] = {
            "tokens": {"least": min(lengths), "most": max(lengths)},
            "variants": measure(loader.from_pretrained(name, dtype=torch.float32).eval(), inputs, args.faulty_inputs),
        }
    print(report := json.dumps(results, indent=1))
    if args.save:
        args.save.write_text(report + "\n")


if __name__ == "__main__":
    main()
