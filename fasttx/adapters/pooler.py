"""Reads a base model's pooler, and gives its output."""

import functools
from collections.abc import Callable

from torch import Tensor, nn
from transformers import PreTrainedModel

from fasttx.adapters.family import Pooler, at
from fasttx.ops.backends import Backend
from fasttx.ops.linear import Weights
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.unsupported import Unsupported

# The weights before a tanh, or what has to be called on the last states.
PoolerPart = Weights | Callable[[Tensor], Tensor]


def _call_modules(dense: nn.Module, activation: nn.Module, states: Tensor) -> Tensor:
    return activation(dense(states[:, 0]))


def _weights(base: PreTrainedModel, paths: Pooler, inspector: Inspector) -> Weights:
    family, activation = base.fasttx_family, at(base, paths.activation)
    if paths.module is not None:
        inspector.require(at(base, paths.module), paths.module, family.origin(family.classes[paths.module]))
    inspector.require(activation, paths.activation, "torch.nn.modules.activation.Tanh.forward")
    if not isinstance(dense := inspector.linear(at(base, paths.dense), paths.dense), Weights):
        raise Unsupported(f"{paths.dense} is called as it is")
    return dense


def read_pooler(base: PreTrainedModel, inspector: Inspector) -> PoolerPart | None:
    """It has a reading of its own, so that the layers are recorded whatever it is."""
    paths, own = base.fasttx_family.pooler, Inspector()
    if paths is None or (module := at(base, paths.module or paths.dense)) is None:
        return None
    try:
        return _weights(base, paths, own)
    except (Unsupported, AttributeError):
        return module if paths.module else functools.partial(_call_modules, module, at(base, paths.activation))
    finally:
        inspector.code += own.code


def pool(pooler: PoolerPart, states: Tensor, projected: Tensor | None, backend: Backend) -> Tensor:
    """`projected` is the product with the pooler's weights, if a recording has made it."""
    if not isinstance(pooler, Weights):
        return pooler(states)
    return (backend.project(states[:, 0], [pooler]) if projected is None else projected).tanh()
