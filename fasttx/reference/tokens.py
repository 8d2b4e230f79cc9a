"""The summary of a padded batch and the choice of the next token."""

from typing import NamedTuple

import torch
from torch import Tensor


def _extent(flags: Tensor) -> list[Tensor]:
    """Each row's first flag and the end of its last; without a flag, the row's length and 0."""
    columns = torch.arange(flags.shape[1], device=flags.device)
    return [torch.where(flags, columns, flags.shape[1]).amin(1), torch.where(flags, columns + 1, 0).amax(1)]


def summarize_batch(flags: tuple[Tensor | None, ...], indices: list[tuple[Tensor, int]], like: Tensor) -> Tensor:
    nothing = like.new_zeros(like.shape[:2], dtype=torch.bool)
    mask, read, labelled = (
        default if x is None else x.to(like.device, torch.bool)
        for x, default in zip(flags, (~nothing, nothing, nothing), strict=True)
    )
    outside = nothing
    for index, size in indices:
        outside = outside | ((index < 0) | (index >= size)).to(like.device)
    columns = [*_extent(mask), mask.sum(1), *_extent(mask | read | labelled), labelled.sum(1), outside.any(1).long()]
    return torch.stack(columns, 1)


class Progress(NamedTuple):
    """Generation's state on the device, one entry a row."""

    tokens: Tensor  # int64 [batch, capacity]: those generated
    made: Tensor  # int32: how many
    current: Tensor  # int64: the newest, which the next step reads
    lengths: Tensor  # int32: the row's tokens, the newest included
    ended_at: Tensor  # int32: how many were made when an end token came, or 0
    end_tokens: Tensor  # int64 [1 + n]: the padding token, then the n end tokens


def choose(scores: Tensor, p: Progress) -> None:
    token = scores.argmax(1)
    p.current.copy_(torch.where(p.ended_at > 0, p.end_tokens[0], token))
    p.tokens.scatter_(1, p.made[:, None].long(), p.current[:, None])
    p.made.add_(1)
    p.lengths.add_(1)
    p.ended_at.copy_(torch.where((p.ended_at == 0) & (token[:, None] == p.end_tokens[1:]).any(1), p.made, p.ended_at))
