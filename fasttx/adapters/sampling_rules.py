"""Reads `generate`'s stopping criteria and logits processors as the loop's settings."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from fasttx.ops.tokens import Sampling
from fasttx.runtime.follower import Criteria
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.unsupported import Unsupported

_PROCESSOR_ORDER = (
    "RepetitionPenaltyLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "MinPLogitsWarper",
)
_WARPS = ("temperature", "top_k", "top_p", "min_p")
_ON_HOST = ("StopStringCriteria", "MaxTimeCriteria")  # these read no scores, and are called as they are


class Stopping(NamedTuple):
    max_length: int
    end_tokens: list[int]
    on_host: Criteria | None


def _stock_name(rule: object, inspector: Inspector) -> str:
    """The name of a criterion or processor that is transformers' own, down to its code."""
    name = type(rule).__name__
    if type(rule) is not getattr(transformers.generation, name, None):
        raise _unknown(rule)
    inspector.origin(rule, name, "__call__")
    return name


def _unknown(rule: object) -> Unsupported:
    return Unsupported(f"the fast loop does not know {type(rule).__name__} in this form; drop the option that adds it")


def read_stopping(criteria: Sequence[Any], inspector: Inspector) -> Stopping:
    lengths, ends, others = [], [], transformers.StoppingCriteriaList()
    for criterion in criteria:
        if (name := _stock_name(criterion, inspector)) == "MaxLengthCriteria":
            lengths.append(criterion.max_length)
        elif name == "EosTokenCriteria":
            ends += criterion.eos_token_id.flatten().tolist()
        elif name in _ON_HOST:
            others.append(criterion)
        else:
            raise _unknown(criterion)
    if not lengths:
        raise Unsupported("the call had no limit on its length; pass max_new_tokens")
    return Stopping(min(lengths), ends, functools.partial(others, scores=None) if others else None)


def read_sampling(
    processors: Sequence[Any], sample: bool, ids: Tensor, stopping: Stopping, inspector: Inspector
) -> tuple[Sampling, Tensor]:
    """Also how many columns of each prompt the repetition penalty passes over, as [batch or 1, 1]."""
    s, remaining = Sampling(sample=bool(sample)), iter(_PROCESSOR_ORDER)
    unpenalised = torch.zeros(1, 1, device="cpu")
    for p in processors:
        usual = getattr(p, "filter_value", -torch.inf) == -torch.inf and getattr(p, "min_tokens_to_keep", 1) == 1
        if _stock_name(p, inspector) not in remaining or not usual:
            raise _unknown(p)
        if hasattr(p, "eos_token_id"):
            if set(p.eos_token_id.flatten().tolist()) != set(stopping.end_tokens):
                raise _unknown(p)
            least = p.min_length if hasattr(p, "min_length") else p.prompt_length_to_skip + p.min_new_tokens
            s = s._replace(min_new_tokens=max(s.min_new_tokens, least - ids.shape[1]))
        elif hasattr(p, "penalty"):
            s, skipped = s._replace(repetition_penalty=p.penalty), p.prompt_ignore_length
            unpenalised = torch.as_tensor(0 if skipped is None else skipped, device="cpu").reshape(-1, 1)
            if len(unpenalised) not in (1, len(ids)) or not 0 <= unpenalised.min() <= unpenalised.max() <= ids.shape[1]:
                raise _unknown(p)
        else:
            s = s._replace(**{name: getattr(p, name) for name in _WARPS if hasattr(p, name)})
    return s, unpenalised
