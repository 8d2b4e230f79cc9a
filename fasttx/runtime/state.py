"""What an accelerated module remembers: its options, what its calls did, and its last reading of the model."""

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from fasttx import pickling, torch_internals
from fasttx.ops.dispatch import is_traced
from fasttx.ops.recomputation import has_observing_mode
from fasttx.runtime.checkpoints import describe_for_both_passes
from fasttx.runtime.fingerprint import STATE, Fingerprint, has_borrowed_weights
from fasttx.runtime.inspector import Inspector
from fasttx.runtime.move_locks import call_between_steps
from fasttx.runtime.unsupported import Unsupported

type Reader[T] = Callable[[Any, Inspector], T]  # from a module to its description; raises Unsupported


class Settings(NamedTuple):
    """The options of `accelerate`."""

    skip_padding: bool = False
    loss_only: bool = False
    use_graphs: bool = True


_states: "weakref.WeakValueDictionary[int, State]" = weakref.WeakValueDictionary()


class State:
    """Copies and pickles keep the settings, and start afresh with all else."""

    kind = "state"

    def __init__(self, settings: Settings = Settings(), bypassed: bool = False) -> None:  # noqa: B008
        self.skip_padding, self.loss_only, self.use_graphs = settings
        self.number = id(self)
        _states[self.number] = self
        self.bypassed = bypassed  # the instance had a `forward` of its own before `accelerate`, which never calls ours
        self.fallbacks: dict[str, None] = {}  # why calls so far ran stock code, in order
        self.tokens_attended = self.tokens_computed = 0
        self.reading: Reading[Any] | None = None  # refers to the weights, so it is dropped when one is replaced

    def get_known_tensors(self) -> list[torch.Tensor] | None:
        """Return the model's parameters and buffers as of its cached description, or None without one."""
        return None if (reading := self.reading) is None else reading.fingerprint.tensors

    def __reduce__(self) -> tuple[Any, ...]:
        settings = {name: getattr(self, name) for name in (*Settings._fields, "bypassed")}
        return pickling.rebuild, (self.kind,), settings

    def __setstate__(self, saved: dict[str, Any]) -> None:
        State.__init__(self, Settings(**{name: saved[name] for name in Settings._fields}), saved.get("bypassed", False))


def state_of(module: nn.Module) -> State | None:
    return module.__dict__.get(STATE)


def set_state(module: nn.Module, state: State | None) -> None:
    if (earlier := state_of(module)) is not None:
        earlier.reading = None  # a checkpoint of another model may outlive this one, and refer to `earlier`
    if state is None:
        module.__dict__.pop(STATE, None)
    else:
        module.__dict__[STATE] = state


def note_fallback(module: nn.Module, reason: str) -> None:
    """For `explain`."""
    if (state := state_of(module)) is not None and not (torch.compiler.is_compiling() and is_traced()):
        _note(state.number, reason)


@torch_internals.assume_constant_result
def _note(number: int, reason: str) -> None:
    """Under torch.compile this runs once, while the model compiles, and can be given only constants."""
    _states[number].fallbacks[reason] = None


def start_state(module: nn.Module, settings: Settings) -> None:
    """Call this before the module's class is swapped."""
    earlier = state_of(module)
    set_state(module, State(settings, "forward" in vars(module) and (earlier is None or earlier.bypassed)))


def require_unobserved_ops() -> None:
    if is_traced():
        raise Unsupported("a call was traced or exported, and so got stock's graph; other calls are fused")
    if has_observing_mode():
        if not torch_internals.count_observing_modes():
            raise Unsupported("a call in a checkpoint or autograd Function had to match a stock pass; others are fused")
        raise Unsupported("a call ran under a torch mode, which is shown stock's ops; other calls are fused")


class HoldsReading(torch_internals.NoticesMoves):
    def before_move(self) -> None:
        """Moving or casting the model frees its graphs, and the old weights that they pin."""
        if (state := state_of(self)) is not None:
            state.reading = None

    def run_move(self, move: Callable[[], Any]) -> Any:
        return call_between_steps(self, move)


def _read[T](root: nn.Module, read: Reader[T], inspector: Inspector) -> T:
    try:
        return read(root, inspector)
    except AttributeError as error:
        raise Unsupported(f"it lacks a part that the stock model has ({error}); put that back to fuse it") from None


def _drop_reading(state_number: int) -> None:
    if (state := _states.get(state_number)) is not None:
        state.reading = None


def _release_replaced_part(module: nn.Module, name: str, replacement: object) -> None:
    """torch calls this before it assigns a parameter, buffer or submodule of any module."""
    if torch.compiler.is_compiling():
        return
    for table in (*torch_internals.tensor_tables(module), torch_internals.children(module)):
        if name in table and (part := table[name]) is not None and part is not replacement:
            for state in filter(None, map(operator.call, _states.valuerefs())):
                if (reading := state.reading) is not None and id(part) in reading.fingerprint.part_ids:
                    state.reading = None


@functools.cache
def _register_replacement_hooks() -> None:
    """The hooks are global, because a hook on a module would end up in its copies and pickles."""
    nn.modules.module.register_module_parameter_registration_hook(_release_replaced_part)
    nn.modules.module.register_module_buffer_registration_hook(_release_replaced_part)
    nn.modules.module.register_module_module_registration_hook(_release_replaced_part)


class Reading[T]:
    """A module's description, or the reason why it has none, with the fingerprint under which that holds."""

    def __init__(self, root: nn.Module, read: Reader[T], state: State, without: nn.Module | None) -> None:
        inspector, self._refusal = Inspector(state.use_graphs, is_for_one_call=False), None
        try:
            self._description = _read(root, read, inspector)
        except Unsupported as reason:
            self._refusal = str(reason)
        self.graphs = inspector.graphs
        on_deletion = functools.partial(_drop_reading, state.number)
        self.fingerprint = Fingerprint(root, without, inspector.settings, inspector.code, on_deletion)
        _register_replacement_hooks()

    def description(self) -> T:
        if self._refusal is not None:
            raise Unsupported(self._refusal)
        return self._description


def _current[T](
    root: nn.Module, state: State, read: Reader[T], without: nn.Module | None, require_unobserved: Callable[[], None]
) -> T:
    require_unobserved()
    if (reading := state.reading) is None or not reading.fingerprint.matches(root):
        state.reading = reading = None  # the old graphs and weights go first
        if has_borrowed_weights(root):
            return _read(root, read, Inspector())
        state.reading = reading = Reading(root, read, state, without)
    return reading.description()


def _require_no_global_hooks() -> None:
    if torch_internals.has_global_hooks():
        raise Unsupported("a hook is registered for all modules; remove it to fuse the model")


def describe[T](
    root: nn.Module,
    read: Reader[T],
    without: nn.Module | None = None,
    require_unobserved: Callable[[], None] = _require_no_global_hooks,
) -> T:
    """`read(root)`, or its last result if nothing but `without` has changed. Raises Unsupported as `read` does.

    `require_unobserved` raises for the hooks that the fingerprint does not see.
    """
    state = state_of(root)
    if state is None or torch.compiler.is_compiling() or torch_internals.is_replica(root):
        require_unobserved()
        return _read(root, read, Inspector())
    if torch_internals.find_checkpoints() is None:
        return _current(root, state, read, without, require_unobserved)
    describe_now = functools.partial(_current, root, state, read, without, require_unobserved)
    return describe_for_both_passes(state, describe_now, state.get_known_tensors)


class _OutOfDate(Exception):
    pass


def with_description[T, R](root: nn.Module, read: Reader[T], call: Callable[[T, Callable[[], None]], R]) -> R:
    """`call(description, confirm)`, where `confirm` is for the runner.

    A model with graphs starts on its last reading, so that the host checks the fingerprint while the device
    replays. If the model has changed, the result is thrown away and the call starts again.
    """
    state = None if torch.compiler.is_compiling() else state_of(root)
    reading = None if state is None else state.reading
    if (
        reading is not None
        and reading.graphs
        and not (torch_internals.is_replica(root) or torch_internals.has_global_hooks())
        and torch_internals.find_checkpoints() is None
    ):
        fingerprint = reading.fingerprint

        def confirm() -> None:
            if not fingerprint.matches(root):
                raise _OutOfDate

        with contextlib.suppress(_OutOfDate):
            try:
                return call(reading.description(), confirm)
            except Exception:  # it may come of an old reading
                confirm()
                raise
    reading = None
    return call(describe(root, read), lambda: None)
