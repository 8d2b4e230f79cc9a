"""Where the documents start that a collator has packed into one row, by the rule of the model's attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Only flash attention reads these. The other implementations go by `position_ids` alone.
VARLEN_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Documents(NamedTuple):
    starts: Tensor | None = None  # bool [batch, seq]
    irregular: Tensor | None = None  # a bool on the device: the call has no answer that `starts` describes


def by_positions(positions: Tensor, shape: torch.Size) -> Documents:
    """The rule of transformers' masks: a document ends wherever the positions do not count on."""
    return Documents((torch.diff(positions, prepend=positions[:, :1]) != 1).expand(shape))


def _by_bounds(cu_q: Any, cu_k: Any, longest_q: Any, longest_k: Any, *, like: Tensor) -> tuple[Tensor, Tensor]:
    """The bounds run through the flattened batch, and may end in empty documents."""
    size, device = like.shape[:2].numel(), like.device
    are_vectors = all(isinstance(x, Tensor) and x.dim() == 1 and not x.is_floating_point() for x in (cu_q, cu_k))
    starts = torch.zeros(size + 1, dtype=torch.bool, device=device)
    if not (are_vectors and len(cu_q) == len(cu_k) > 1 and cu_q.device == cu_k.device == device):
        return starts[:-1].view(like.shape[:2]), ~starts[0]
    lengths = cu_q.diff()
    wrong = (lengths < 0) | (lengths > longest_q) | (lengths > longest_k)
    irregular = wrong.any() | (cu_q != cu_k).any() | (cu_q[0] != 0) | (cu_q[-1] != size)
    return starts.index_fill_(0, cu_q.long().clamp(0, size), True)[:-1].view(like.shape[:2]), irregular


def under_flash_attention(arguments: dict[str, Any], tokens: Tensor, mask: Tensor | None, splits: bool) -> Documents:
    """A mask with padding overrules the bounds, and those the positions. Without `splits`, documents are irregular."""
    (batch, seq), positions = tokens.shape[:2], arguments.get("position_ids")
    varlen = [arguments.get(name) for name in VARLEN_ARGUMENTS]
    if all(x is not None for x in varlen):
        starts, irregular = _by_bounds(*varlen, like=tokens)
    elif positions is not None and batch == 1 and seq > 1:
        starts, irregular = positions == positions.min(), tokens.new_zeros((), dtype=torch.bool)
    else:
        return Documents()
    first = torch.arange(seq, device=tokens.device) == 0
    irregular = irregular | (~starts[:, 0] if splits else starts != first).any()
    if mask is not None:
        starts, irregular = starts & mask.all(), irregular & mask.all()
    return Documents(starts | first if splits else None, irregular)
