"""The result of `fasttx check`, as text."""

from typing import Any

from fasttx.models import Explanation

_LABELS = {"stock": "stock", "default": "fasttx", "skip_padding": "fasttx, skip_padding=True"}


def _times(milliseconds: dict[str, float]) -> list[str]:
    return [
        f"  {_LABELS[option]:26} {time:9.2f} ms  {milliseconds['stock'] / time:5.2f}x"
        for option, time in milliseconds.items()
    ]


def _format_divergence(generation: dict[str, Any]) -> list[str]:
    if (divergence := generation["divergence"]) is None:
        return []
    cause = "within the rounding error" if divergence["is_rounding_error"] else "TOO LARGE for a rounding error"
    return [
        f"  stock's text: {generation['stock_text']!r}",
        f"  new token {divergence['index'] + 1} is {divergence['token']!r}, and stock's {divergence['stock_token']!r}. "
        f"Stock's scores for the two differ by {divergence['score_gap']:.1e}, which is {cause} in this dtype",
    ]


def render(report: dict[str, Any]) -> str:
    rows, columns = report["shape"]
    lines = [
        f"{report['model']} ({report['class']}), {report['dtype']} on {report['device']}",
        f"{rows} texts padded to {columns} tokens, {report['tokens'] / (rows * columns):.0%} full",
        str(Explanation(**report["explanation"])),
        "Largest error against float64:",
    ]
    for option, outputs in report["errors"].items():
        for name, error in outputs.items():
            figures = f"{error['fasttx']['maximum']:.1e}, stock {error['stock']['maximum']:.1e}"
            lines.append(f"  {_LABELS[option]:26} {name}: {figures}  {'ok' if error['ok'] else 'TOO LARGE'}")
    lines += [
        "Encoding, with the tokenizer:" if report["sentence_model"] else "Forward pass:",
        *_times(report["milliseconds"]),
    ]
    if generation := report.get("generation"):
        verdict = "the same as stock's" if generation["same_tokens"] else "not all the same as stock's"
        lines += [
            f"Generating {generation['new_tokens']} tokens ({verdict}): {generation['text']!r}",
            *_format_divergence(generation),
            *_times(generation["milliseconds"]),
        ]
    lines += [f"Note: {remark}" for remark in report["remarks"]]
    return "\n".join([*lines, "OK" if report["ok"] else "FAILED: an error is outside the bound"])
