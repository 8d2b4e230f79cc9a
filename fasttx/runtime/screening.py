"""Where generation on a CPU reads only the highest logits, it screens the vocabulary and computes only those."""

import torch
from torch import Tensor

from fasttx.ops.linear import Projection, Weights
from fasttx.ops.tokens import Sampling
from fasttx_kernels.cpu.screen import Screen

MIN_HEAD_BYTES = 2**24  # a smaller head costs little, and may stay in the cache
MAX_ROWS, MAX_LOGITS = 8, 256  # of a step; past these, the arithmetic or the candidates cost what the bytes save
# The copy takes as long as three tokens save. So it waits for as many, in case one ends the text.
FIRST_TOKEN, MIN_TOKENS = 3, 8
MAX_EXCESS = 0.5  # of the vocabulary: the classes that may pass, over some steps, beyond those that break even
PAUSED_CALLS = 16  # after a call in which screening did not pay


def _logits_read(s: Sampling, end_tokens: int) -> int | None:
    """How many of a row's highest logits settle its next token, beside those that are penalised. None for all."""
    highest = s.top_k if s.sample else 1
    is_level = s.temperature > torch.finfo(torch.float32).max  # then all logits tie
    return highest + end_tokens * (s.min_new_tokens > 0) if highest and not is_level else None


class ScreenedHead:
    """It lasts for one call of `generate`, so its copy of the weights cannot go stale between calls."""

    def __init__(self, head: Weights, keep: int, penalises: bool) -> None:
        self._screen, self._keep, self._penalises = Screen(*head), keep, penalises
        self._excess = 0.0

    @staticmethod
    def of(head: Projection, rows: int, s: Sampling, end_tokens: int) -> "ScreenedHead | None":
        """None where it cannot pay. Half precision would save only half its bytes, and rounds many logits to ties."""
        keep = _logits_read(s, end_tokens)
        if keep is None or rows > MAX_ROWS or rows * keep > MAX_LOGITS or not isinstance(head, Weights):
            return None
        weight, bias = head
        is_dense = weight.stride(1) == 1 and (bias is None or bias.is_contiguous())
        suits = is_dense and weight.dtype == torch.float32 and weight.nbytes >= MIN_HEAD_BYTES
        return ScreenedHead(head, keep, s.repetition_penalty != 1) if suits else None

    @property
    def pays(self) -> bool:
        """False once too many classes have passed, as they do where states are large beside the logits' gaps."""
        return self._excess < MAX_EXCESS

    def __call__(self, states: Tensor, seen: Tensor) -> Tensor:
        logits = self._screen.top_logits(states, self._keep, seen if self._penalises else None)
        rows, classes = logits.shape
        passed = 1 - int(logits[0].isneginf().count_nonzero()) / classes
        break_even = 0.5 / (rows + 1)  # measured: about a quarter of the classes for one row, and 6% for eight
        self._excess = max(self._excess + passed - break_even, 0.0)
        return logits
