"""What callers of the back ends' attention share."""

import torch
from torch import Tensor

from fasttx.ops.dispatch import is_traced
from fasttx.reference.attention import Options


def split_heads(qkv: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    """q, k and v from [..., query heads + 2 * kv_heads, dim]."""
    return tuple(qkv.split_with_sizes([qkv.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], -2))


def _check_relative_bias(o: Options, q: Tensor, n_k: int) -> None:
    if o.buckets is None or o.buckets.dtype != torch.int32 or o.buckets.dim() != 1 or o.buckets.shape[0] % 2 == 0:
        given = None if o.buckets is None else f"{o.buckets.dtype} of shape {list(o.buckets.shape)}"
        raise ValueError(f"a relative-position bias needs buckets, int32 of shape [2 n + 1]; got {given}")
    n_buckets = max(x.shape[-1] for x in (o.query_bias, o.key_bias) if x is not None)
    for name, bias, rows in (("query_bias", o.query_bias, q.shape[1]), ("key_bias", o.key_bias, n_k)):
        if bias is None:
            continue
        full = [q.shape[0], rows, q.shape[2], n_buckets]
        fits = bias.dim() == 4 and all(bias.shape[i] in (1, full[i]) for i in range(3))
        if not (fits and bias.shape[3] == n_buckets > 0 and bias.is_floating_point()):
            raise ValueError(
                f"{name} must be floats of shape {full}, where the first three sizes may be 1 and the last is not 0; "
                f"got {bias.dtype} of shape {list(bias.shape)}"
            )


def with_checked_biases(o: Options, q: Tensor, n_k: int) -> Options:
    """Checks the relative-position bias, and gives a packed one, [tokens, heads, buckets], its batch of 1."""
    if o.query_bias is o.key_bias is None:
        return o if o.buckets is None else o._replace(buckets=None)
    query_bias, key_bias = (x[None] if x is not None and x.dim() == 3 else x for x in (o.query_bias, o.key_bias))
    o = o._replace(query_bias=query_bias, key_bias=key_bias)
    if not is_traced():
        _check_relative_bias(o, q, n_k)
    return o


def constant_bounds(cu_q: Tensor) -> Tensor:
    """Promise that these bounds, and the keys' bounds and masks that go with them, do not change.

    In plain PyTorch, the layers that attend with them then share their layout.
    """
    vars(cu_q)["layouts"] = {}
    return cu_q
