"""Keeps a model's description, classes and state the same in both passes of a checkpoint."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fasttx import torch_internals
from fasttx.ops.recomputation import list_recorded_checkpoints, repeat_choice
from fasttx.runtime.interrupts import call_with_cleanup
from fasttx.runtime.unsupported import Unsupported

_ABSENT = object()


class _Outcome(NamedTuple):
    description: Any
    fallback_reason: str | None
    weights: Sequence[Tensor] | None  # all tensors of the model, if they are known


def _select_outcome(forward: _Outcome, current: _Outcome) -> _Outcome:
    """The forward's, unless both are fused and `functional_call` or FSDP may have put other weights in the model."""
    if forward.fallback_reason is not None or current.fallback_reason is not None:
        return forward
    if forward.weights is None or current.weights is None:
        return current
    return forward if list(map(id, forward.weights)) == list(map(id, current.weights)) else current


def describe_for_both_passes[T](
    owner: Hashable, describe: Callable[[], T], get_weights: Callable[[], Sequence[Tensor] | None] = lambda: None
) -> T:
    """Return `describe()` or raise its Unsupported. A recomputation gets the result of the same call in its forward."""
    try:
        outcome = _Outcome(describe(), None, get_weights())
    except Unsupported as reason:
        outcome = _Outcome(None, reason.args[0], None)
    outcome = repeat_choice(owner, outcome, _select_outcome)
    if outcome.fallback_reason is not None:
        raise Unsupported(outcome.fallback_reason)
    return outcome.description


class _ObjectState(NamedTuple):
    """The class and some attributes of a module or config. An attribute that is not set has the value `_ABSENT`."""

    reference: weakref.ref[Any]
    cls: type
    attributes: dict[str, object]


def _apply_states(states: Sequence[_ObjectState]) -> None:
    for reference, cls, attributes in states:
        if (instance := reference()) is not None:
            object.__setattr__(instance, "__class__", cls)
            for name, value in attributes.items():
                if value is _ABSENT:
                    vars(instance).pop(name, None)
                else:
                    vars(instance)[name] = value


def _call_with_states[T](states: Sequence[_ObjectState], function: Callable[[], T]) -> T:
    current_states = [
        _ObjectState(reference, type(instance), {name: vars(instance).get(name, _ABSENT) for name in attributes})
        for reference, _, attributes in states
        if (instance := reference()) is not None
    ]

    def call_function() -> T:
        _apply_states(states)
        return function()

    return call_with_cleanup(call_function, functools.partial(_apply_states, current_states))


def change_model(root: nn.Module, change: Callable[[], None]) -> None:
    """Call `change`, which swaps classes and attributes in `root`. Undo that while an earlier checkpoint recomputes.

    After `restore`, such a recomputation would not reach fasttx at all.
    """
    if not (checkpoints := list_recorded_checkpoints()):
        change()
        return
    candidates = (x for module in root.modules() for x in (module, vars(module).get("config")))
    instances = {id(x): x for x in candidates if hasattr(x, "__dict__") and hasattr(x, "__weakref__")}.values()
    earlier = [(instance, type(instance), dict(vars(instance))) for instance in instances]
    change()
    states = []
    for instance, cls, attributes in earlier:
        values = {name: attributes.get(name, _ABSENT) for name in attributes.keys() | vars(instance).keys()}
        changed = {name: value for name, value in values.items() if value is not vars(instance).get(name, _ABSENT)}
        if changed or cls is not type(instance):
            states.append(_ObjectState(weakref.ref(instance), cls, changed))
    for checkpoint in checkpoints:
        torch_internals.wrap_recomputation(checkpoint, functools.partial(_call_with_states, states))
