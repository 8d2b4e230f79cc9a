"""`explain`: what is fused in a model, what is not, and what its user can do about that."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import ModuleType

from torch import nn

from fasttx.adapters import hugging_face_adapter
from fasttx.adapters.findings import Findings
from fasttx.adapters.own_findings import examine_own
from fasttx.adapters.own_modules import find_fallback_reasons
from fasttx.adapters.swap import stock_class, wrapped_functions
from fasttx.device_notes import get_device_notes
from fasttx.nn import STAND_INS
from fasttx.nn.stacks import FusedStack
from fasttx.nn.stand_ins import require_fused, torch_class
from fasttx.runtime.provenance import has_own_forward, is_shadowed
from fasttx.runtime.state import State, state_of
from fasttx.runtime.unsupported import Unsupported

MIN_PADDING_FRACTION = 0.05  # with less padding, skip_padding=True is not worth recommending


def format_sections(sections: Iterable[tuple[str, Sequence[str]]]) -> str:
    """Format each (title, lines) pair as a title and its indented lines. Empty sections are omitted."""
    return "\n".join(f"{title}:\n" + "\n".join(f"  {line}" for line in lines) for title, lines in sections if lines)


@dataclass(frozen=True)
class Explanation:
    """`fallbacks` says what runs stock code and why: in the model as it is, and in its calls so far."""

    fused: list[str]
    fallbacks: list[str]
    notes: list[str]

    def __str__(self) -> str:
        sections = (("Fused", self.fused or ["nothing"]), ("Not fused", self.fallbacks), ("Notes", self.notes))
        return format_sections(sections)

    __repr__ = __str__


def root_module(model: object) -> nn.Module:
    """The model itself, or that of a holder such as a transformers pipeline."""
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(root, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module, or a pipeline that holds one as .model; got {type(model).__name__}"
        )
    return root


def _is_bypassed(module: nn.Module) -> bool:
    if (state := state_of(module)) is None or not is_shadowed(module, "forward"):
        return False
    own, stock = (wrapped_functions(x.forward)[-1] for x in (module, stock_class(module)))  # type: ignore[union-attr]
    return state.bypassed or own is stock


def _examine(module: nn.Module, adapter: ModuleType | None, has_routed_calls: bool) -> Findings:
    if _is_bypassed(module):
        raise Unsupported("the forward on its instance never reaches fasttx; accelerate it first, and then wrap that")
    if (base := torch_class(type(module))) is None:
        return Findings() if adapter is None else adapter.examine(module)
    if isinstance(module, STAND_INS[base]):
        require_fused(module)
        return Findings(["forward"], packs=isinstance(module, FusedStack))
    if has_own_forward(type(module), base) and not has_routed_calls:
        raise Unsupported(
            f"it has a forward of its own; derive it from fasttx.nn.{base.__name__} to fuse what that calls"
        )
    return Findings()


def _option_notes(states: list[State], findings: list[Findings]) -> list[str]:
    notes, reads_padding = [], any(f.reads_padding for f in findings)
    can_skip = any(f.packs for f in findings) and not reads_padding
    skips = any(state.skip_padding for state in states)
    if skips and not can_skip:
        cause = "its head may read padded positions" if reads_padding else "none of its layers run on packed tokens"
        notes.append(f"skip_padding=True has no effect, because {cause}")
    if any(state.loss_only for state in states) and not any(f.has_language_head for f in findings):
        notes.append("loss_only=True has no effect, because no vocabulary projection is fused")
    attended, computed = sum(s.tokens_attended for s in states), sum(s.tokens_computed for s in states)
    padding_fraction = 1 - attended / computed if computed else 0.0
    if padding_fraction >= MIN_PADDING_FRACTION and can_skip and not skips:
        notes.append(f"{padding_fraction:.0%} of the positions so far were padding, which skip_padding=True would save")
    caches = [
        state.reading.graphs for state in states if state.reading is not None and state.reading.graphs is not None
    ]
    if graphs := sum(map(len, caches)):
        notes.append(f"{graphs} CUDA graphs recorded" + ", which is the limit" * any(cache.is_full for cache in caches))
    notes += dict.fromkeys(f"a shape runs without a graph: {why}" for cache in caches for why in cache.refused.values())
    return notes


def explain(model: object) -> Explanation:
    """What is fused in `model`, and what is not and why. Print it, or read `.fused` and `.fallbacks`."""
    root = root_module(model)
    adapter, states, findings, loops = hugging_face_adapter(root, "hugging_face_findings"), [], [], []
    chosen = {} if (generic := hugging_face_adapter(root, "generic")) is None else generic.examine_chosen(root)
    counts: collections.Counter[str] = collections.Counter()
    fallbacks: dict[str, None] = {}
    fallback_reasons = find_fallback_reasons(root)
    for module in root.modules():
        own = examine_own(module, fallback_reasons.get(id(module)))
        try:
            findings.append(_examine(module, adapter, bool(own.fused)))
        except Unsupported as reason:
            findings.append(Findings(unfused=[str(reason)]))
        parts = (findings[-1], own, chosen.get(id(module), Findings()))
        name, unfused = type(module).__name__, [line for part in parts for line in part.unfused]
        if (state := state_of(module)) is not None:
            states.append(state)
            for line in state.fallbacks:
                if not line.startswith("generate"):
                    unfused.append(line if line in unfused or line.startswith("a call") else f"earlier, {line}")
                elif line not in unfused:  # the calls that such a loop makes are fused, or have a line of their own
                    loops.append(f"{name}: {line}")
        counts.update(name if line == "forward" else f"{name}: {line}" for part in parts for line in part.fused)
        fallbacks.update(dict.fromkeys(f"{name}: {line}" for line in unfused))
    notes = [*get_device_notes(root), *_option_notes(states, findings), *(note for f in findings for note in f.notes)]
    notes = list(dict.fromkeys([*notes, *loops]))
    return Explanation([line if n == 1 else f"{line} (x{n})" for line, n in counts.items()], list(fallbacks), notes)
