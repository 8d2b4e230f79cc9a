"""How the next token is chosen from logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.reference.tokens import Progress
from fasttx.torch_internals import assert_async


class Sampling(NamedTuple):
    """Applied in this order. Without `sample`, the best token is taken."""

    repetition_penalty: float = 1.0
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    sample: bool = False


def _truncate(scores: Tensor, s: Sampling) -> Tensor:
    if s.top_k:
        scores = scores.masked_fill(scores < scores.topk(min(s.top_k, scores.shape[1])).values[:, -1:], -torch.inf)
    if s.top_p < 1:
        rising, order = scores.sort()
        dropped = rising.softmax(1).cumsum(1) <= 1 - s.top_p
        dropped[:, -1] = False
        scores = scores.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)
    if s.min_p:
        probabilities = scores.softmax(1)
        scores = scores.masked_fill(probabilities < s.min_p * probabilities.amax(1, keepdim=True), -torch.inf)
    return scores


def processed_scores(logits: Tensor, s: Sampling, progress: Progress, seen: Tensor) -> Tensor:
    """The logits of the distribution that the next token comes from."""
    scores = logits if s == Sampling() else logits.to(torch.promote_types(logits.dtype, torch.float32))
    if s.repetition_penalty != 1:
        penalised = torch.where(scores < 0, scores * s.repetition_penalty, scores / s.repetition_penalty)
        scores = torch.where(seen, penalised, scores)
    if s.min_new_tokens:
        is_end = (torch.arange(scores.shape[1], device=scores.device)[:, None] == progress.end_tokens[1:]).any(1)
        scores = scores.masked_fill(is_end & (progress.made[:, None] < s.min_new_tokens), -torch.inf)
    if s.temperature != 1:
        scores = scores / s.temperature
    return _truncate(scores, s)


def token_scores(logits: Tensor, s: Sampling, progress: Progress, seen: Tensor) -> Tensor:
    """Scores whose highest in each row is the next token."""
    scores = processed_scores(logits, s, progress, seen)
    if s.sample:  # the race of exponential clocks, with the same draws as torch.multinomial
        probabilities = scores.softmax(1)
        # As torch.multinomial does, and in its words. A softmax makes all of a row NaN or none.
        assert_async((probabilities[:, 0] >= 0).all(), "probability tensor contains either `inf`, `nan` or element < 0")
        scores = probabilities / torch.empty_like(scores).exponential_()
    return scores
