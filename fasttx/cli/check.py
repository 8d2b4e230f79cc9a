"""`fasttx check`: real text through the stock and the accelerated model."""

import dataclasses
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from fasttx.bench.timing import wall_us
from fasttx.cli.loading import Loaded, load
from fasttx.cli.texts import read_texts
from fasttx.models import accelerate, explain
from fasttx.verification import stock_copy, verify

SAMPLE = Path(__file__).parents[1] / "sample.txt"
TEXTS, MAX_TOKENS, PROMPT_TOKENS, NEW_TOKENS = 16, 256, 8, 24


def _progress(text: str) -> None:
    print(f"... {text}", file=sys.stderr, flush=True)


def _milliseconds(calls: dict[str, Callable[[], Any]], device: torch.device) -> dict[str, float]:
    """Medians over alternating rounds, after a round of warm-up."""
    rounds, repeats = (7, 10) if device.type == "cuda" else (3, 1)
    with torch.no_grad():
        times = [{name: wall_us(call, device, repeats) for name, call in calls.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(round_[name] for round_ in times[1:]) / 1000 for name in calls}


def _find_divergence(
    generate_stock: Callable[..., Any], tokens: list[int], tokenizer: PreTrainedTokenizerBase, logit_tolerance: float
) -> dict[str, Any]:
    """Describe the first new token in `tokens` that is not stock's. Each logit may be off by `logit_tolerance`."""
    stock = generate_stock(return_dict_in_generate=True, output_scores=True)
    step_count = len(stock.scores)
    steps = enumerate(zip(tokens[-step_count:], stock.sequences[0, -step_count:].tolist(), strict=True))
    index, (token, stock_token) = next((index, pair) for index, pair in steps if pair[0] != pair[1])
    score_gap = float(stock.scores[index][0, stock_token] - stock.scores[index][0, token])
    return {
        "index": index,
        "token": tokenizer.decode(token),
        "stock_token": tokenizer.decode(stock_token),
        "score_gap": score_gap,
        "is_rounding_error": score_gap <= 2 * logit_tolerance,
    }


def _generation(
    models: dict[str, Any],
    prompt: Any,
    tokenizer: PreTrainedTokenizerBase,
    device: torch.device,
    logit_tolerance: float,
) -> dict[str, Any]:
    options = {
        "max_new_tokens": NEW_TOKENS,
        "min_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "num_beams": 1,
        "pad_token_id": tokenizer.pad_token_id,
    }
    calls: dict[str, Any] = {
        name: functools.partial(models[name].generate, **prompt, **options) for name in ("stock", "default")
    }
    stock, ours = (call()[0].tolist() for call in calls.values())
    return {
        "new_tokens": NEW_TOKENS,
        "text": tokenizer.decode(ours),
        "stock_text": tokenizer.decode(stock),
        "same_tokens": ours == stock,
        "divergence": None if ours == stock else _find_divergence(calls["stock"], ours, tokenizer, logit_tolerance),
        "milliseconds": _milliseconds(calls, device),
    }


def _list_remarks(report: dict[str, Any], has_fused_ops: bool) -> list[str]:
    """Return what a passed error check does not show: that nothing ran fused, or that fasttx was slower."""
    timings = {"encoding" if report["sentence_model"] else "the forward pass": report["milliseconds"]}
    if "generation" in report:
        timings["generation"] = report["generation"]["milliseconds"]
    remarks = [] if has_fused_ops else ["nothing is fused, so stock was compared with itself"]
    for workload, milliseconds in timings.items():
        for option, time in milliseconds.items():
            if (speedup := round(milliseconds["stock"] / time, 2)) < 1:
                setting = "default options" if option == "default" else "skip_padding=True"
                remarks.append(f"{workload} with {setting} was slower than stock in this run, at {speedup:.2f}x")
    return remarks


def _max_tokens(loaded: Loaded) -> int:
    if loaded.is_sentence_model:
        return min(MAX_TOKENS, loaded.model.max_seq_length or MAX_TOKENS)
    positions = getattr(loaded.model.config, "max_position_embeddings", MAX_TOKENS)
    return min(MAX_TOKENS, loaded.tokenizer.model_max_length, positions)


def check(name: str, text: Path | None, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    texts = read_texts(text or SAMPLE, TEXTS)
    _progress(f"loading {name}")
    loaded = load(name, dtype, device)
    stock, tokenizer, longest = loaded.model, loaded.tokenizer, _max_tokens(loaded)
    batch = dict(tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt").to(device))
    if loaded.is_sentence_model:
        stock.max_seq_length = longest
    elif stock.config.is_encoder_decoder:
        batch["decoder_input_ids"] = batch["input_ids"][:, :16]
    models = {
        "stock": stock,
        "default": accelerate(stock_copy(stock)),
        "skip_padding": accelerate(stock_copy(stock), skip_padding=True),
    }
    args, kwargs = ([texts], {"show_progress_bar": False}) if loaded.is_sentence_model else ([], batch)
    calls: dict[str, Callable[[], Any]] = {
        option: functools.partial(model.encode if loaded.is_sentence_model else model, *args, **kwargs)
        for option, model in models.items()
    }

    _progress("comparing with stock and with float64")
    verifications = {option: verify(models[option], *args, **kwargs) for option in ("default", "skip_padding")}
    _progress("timing")
    report = {
        "model": name,
        "class": type(stock).__name__,
        "sentence_model": loaded.is_sentence_model,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "shape": list(batch["input_ids"].shape),
        "tokens": int(batch["attention_mask"].sum()),
        "ok": all(verification.ok for verification in verifications.values()),
        "errors": {
            option: {key: {**dataclasses.asdict(c), "ok": c.ok} for key, c in verification.outputs.items()}
            for option, verification in verifications.items()
        },
        "milliseconds": _milliseconds(calls, device),
    }
    generates = not loaded.is_sentence_model and any("generation loop" in x for x in explain(models["default"]).fused)
    if generates and longest > PROMPT_TOKENS + NEW_TOKENS:
        _progress("generating")
        prompt = tokenizer(texts[0], truncation=True, max_length=PROMPT_TOKENS, return_tensors="pt").to(device)
        logit_tolerance = verifications["default"].outputs["logits"].allowed.maximum
        report["generation"] = generation = _generation(models, prompt, tokenizer, device, logit_tolerance)
        if generation["divergence"] is not None and not generation["divergence"]["is_rounding_error"]:
            report["ok"] = False
    explanation = dataclasses.asdict(explain(models["default"]))
    report["remarks"] = _list_remarks(report, bool(explanation["fused"]))
    return {**report, "explanation": {**explanation, "notes": [*explanation["notes"], *loaded.notes]}}
