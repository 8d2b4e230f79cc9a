"""Reads the embeddings of a Hugging Face base model, through its family's table."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fasttx.adapters.family import Family, at
from fasttx.reference.norm import Norm
from fasttx.runtime.inspector import Inspector, features
from fasttx.runtime.stack import Embedding, EmbeddingModule, Linear, Table
from fasttx.runtime.unsupported import Unsupported


class TableSizes(NamedTuple):
    words: int
    types: int | None
    positions: int | None
    columns: int | None  # the longest input that gets positions of the model's own


def _call_holder(module: nn.Module, names: tuple[str | None, ...], tokens: Tensor, *indices: Tensor | None) -> Tensor:
    """The stock module that holds the tables, and calls them as stock does."""
    ids, embeds = (None, tokens) if tokens.is_floating_point() else (tokens, None)
    given = {name: x for name, x in zip(names, indices, strict=True) if name is not None}
    return module(input_ids=ids, inputs_embeds=embeds, **given)


def _call_tables(
    tables: list[Any], dropout: nn.Module, tokens: Tensor, types: Tensor | None, positions: Tensor | None
) -> Tensor:
    x = tokens if tokens.is_floating_point() else tables[0](tokens)
    if tables[2] is not None:
        x = x + tables[2](torch.arange(x.shape[1], device=x.device)[None] if positions is None else positions)
    x = x if types is None or tables[1] is None else x + tables[1](types)
    return x if dropout is None else dropout(x)


def _table_paths(base: nn.Module, family: Family) -> list[str | None]:
    """Of the words, the types and the positions; None for a table that this model does not add."""
    paths = family.embeddings
    positions = paths.positions if paths.adds_positions is None or at(base, paths.adds_positions) else None
    return [None if at(base, name) is None else name for name in (paths.words, paths.types, positions)]


def read_embedding(base: nn.Module, family: Family, inspector: Inspector, width: int) -> Embedding | EmbeddingModule:
    """Tables that are not plain are called on the padded ids, and their sum is packed afterwards."""
    paths = family.embeddings
    names = _table_paths(base, family)
    modules, holder = [at(base, name) for name in names], at(base, paths.module)
    tables = [None if name is None else inspector.read(m, name) for m, name in zip(modules, names, strict=True)]
    inner = at(base, paths.inner_projection)
    norm = inspector.norm(at(base, paths.norm), paths.norm or "", getattr(inner, "out_features", width))
    dropout_p = inspector.dropout(at(base, paths.dropout), paths.dropout or "")
    are_plain = [
        name is None or (isinstance(x, Table) and x.weight.shape[1:] == (width,))
        for name, x in zip(names, tables, strict=True)
    ]
    if paths.module is not None:
        inspector.require(holder, paths.module, family.origin(family.classes[paths.module]), may_be_sharded=True)
    if inner is not None:
        inspector.calls(inner, paths.inner_projection)
    elif all(are_plain) and isinstance(norm, Norm):
        buffers = [
            None if name is None else inspector.tensor(at(base, name), name)
            for name in (names[2] and paths.position_ids, paths.token_type_ids)
        ]
        if all(x is None or (x.dim() == 2 and x.shape[0] == 1 and x.dtype == torch.int64) for x in buffers):
            return Embedding(*tables, norm, dropout_p, *buffers, paths.types_are_zero and bool(names[1]))  # type: ignore[arg-type, call-arg]
    for module, name, is_plain in zip(modules, names, are_plain, strict=True):
        inspector.calls(module, None if is_plain else name)
    if holder is None:
        return functools.partial(_call_tables, modules, at(base, paths.dropout))
    return functools.partial(
        _call_holder, holder, (paths.types and "token_type_ids", paths.positions and "position_ids")
    )


def _size(table: Any) -> int | None:
    if table is None:
        return None
    weight = getattr(table, "weight", None)
    return weight.shape[0] if isinstance(weight, Tensor) else table.num_embeddings


def table_sizes(base: nn.Module, family: Family) -> TableSizes:
    paths = family.embeddings
    words, types, positions = (_size(at(base, name)) for name in _table_paths(base, family))
    columns = positions if positions is None or paths.position_ids is None else at(base, paths.position_ids).shape[-1]
    return TableSizes(words or 0, types, positions, columns)


def read_projection(base: nn.Module, family: Family, inspector: Inspector, width: int) -> tuple[Linear | None, int]:
    """What follows embeddings of this width, and the width of the layers."""
    paths = family.embeddings
    if (inner := at(base, paths.inner_projection)) is not None:
        return None, features(inspector.linear(inner, paths.inner_projection or ""))[1] or width
    holder, _, name = (paths.projection or "").rpartition(".")
    if (module := getattr(at(base, holder) if holder else base, name, None)) is None:
        return None, width
    projection = inspector.linear(module, paths.projection or "")
    if features(projection)[0] not in (None, width):
        raise Unsupported(f"{paths.projection} does not fit the embeddings; make their sizes agree to fuse it")
    return projection, features(projection)[1] or width
