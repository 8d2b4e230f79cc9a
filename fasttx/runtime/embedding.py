"""From ids to the first layer's input."""

import torch
from torch import Tensor

from fasttx.ops.backends import Backend
from fasttx.reference.norm import Lookup
from fasttx.runtime.stack import Embedding, Stack, as_projection


def with_default_indices(
    e: object, types: Tensor | None, positions: Tensor, are_columns: bool
) -> tuple[Tensor | None, Tensor]:
    """Vectors of types and positions, with the model's own where the call gave none."""
    if not isinstance(e, Embedding):
        return types, positions
    if are_columns and e.position_ids is not None:
        positions = e.position_ids[0].index_select(0, positions)
    if types is None and e.token_type_ids is not None:
        types = e.token_type_ids[0].index_select(0, positions)
    elif types is None and e.types_are_zero:
        types = torch.zeros_like(positions)
    return types, positions


def embed(stack: Stack, backend: Backend, tokens: Tensor, types: Tensor | None, positions: Tensor | None) -> Tensor:
    """[rows, width], from vectors of indices. `tokens` may be looked up already, or be what a module has embedded."""
    x, e = tokens, stack.embedding
    if isinstance(e, Embedding):
        words = e.words
        lookups = [Lookup(x) if x.is_floating_point() else Lookup(words.weight, x, words.padding_idx, words.scale)]
        for table, rows in ((e.types, types), (e.positions, positions)):
            if table is not None and rows is not None:
                lookups.append(Lookup(table.weight, rows, table.padding_idx, table.scale))
        x = backend.embed(lookups, e.norm, e.dropout_p)
    return x if stack.projection is None else backend.project(x, [as_projection(stack.projection)])
