"""Records kernel calls once, and replays them in one native call on any number of rows."""

import contextlib
import math
import operator
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fasttx_kernels.cpu import library


class NotRecordable(RuntimeError):
    """The code under `recording` did something that a replay would not repeat."""


class FreedWeightError(RuntimeError):
    """A replay was refused before any kernel ran."""


@dataclass
class _Buffer:
    """An input, or a kernel's output. It has another address and length in each replay."""

    number: int
    example: Tensor
    count: int  # which of a replay's counts is its length
    row_multiple: int
    first_step: int = -1
    last_step: int = -1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.example.shape[1:]) * self.example.element_size()

    @property
    def slot(self) -> tuple[int, int, int]:
        return self.count, self.row_bytes, self.row_multiple


def _storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class Recorder:
    """The calls made so far. A count is the length of an input, or after those a fixed length."""

    def __init__(self, examples: Sequence[Tensor]) -> None:
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        self.buffers: dict[int, _Buffer] = {}  # by the address of their storage
        self.constants: dict[int, torch.UntypedStorage] = {}
        self.copies: dict[int, tuple[str, Tensor]] = {}  # what PyTorch made of other tensors, and by which function
        self.counts = [len(x) for x in examples]
        self.equal_counts: set[tuple[int, int]] = set()
        self.inputs = tuple(self._add(x.new_empty(x.shape), count) for count, x in enumerate(examples))
        for x in self.inputs:
            if len(x) == 1:  # a view of one row does not keep the distance to the next
                self.fix_length(x)

    def _add(self, x: Tensor, count: int, row_multiple: int = 1) -> Tensor:
        if not x.numel():
            raise NotRecordable(f"a recording needs examples that are not empty; got shape {list(x.shape)}")
        self.buffers[_storage(x)] = _Buffer(len(self.buffers), x, count, row_multiple)
        return x

    def find(self, x: Tensor) -> _Buffer | None:
        """The buffer of which `x` is a view. It must keep the buffer's rows, if their number can change."""
        buffer = self.buffers.get(_storage(x))
        if buffer is not None and len(buffer.example) > 1:
            rows_kept = x.dim() > 0 and len(x) == len(buffer.example)
            if not (rows_kept and x.stride(0) * x.element_size() == buffer.row_bytes):
                raise NotRecordable(
                    f"a view of a recorded tensor must keep its first dimension; got {list(x.shape)} "
                    f"of {list(buffer.example.shape)}"
                )
        return buffer

    def _fixed_count(self, length: int) -> int:
        if length not in self.counts[len(self.inputs) :]:
            self.counts.append(length)
        return self.counts.index(length, len(self.inputs))

    def _count_of(self, x: Tensor) -> int:
        buffer = self.find(x)
        return self._fixed_count(len(x)) if buffer is None or len(x) != len(buffer.example) else buffer.count

    def fix_length(self, x: Tensor) -> None:
        if self.find(x) is not None:
            self.equal_counts.add((self._count_of(x), self._fixed_count(len(x))))

    def count(self, tensors: Sequence[Tensor]) -> int:
        first, *others = map(self._count_of, tensors)
        self.equal_counts.update((first, other) for other in others if other != first)
        return -1 - first

    def address(self, x: Tensor) -> int:
        buffer = self.find(x)
        if buffer is None:
            if _storage(x) in self.copies:
                raise NotRecordable(
                    f"a kernel reads the result of PyTorch's {self.copies[_storage(x)][0]}, which would go stale"
                )
            self.constants[_storage(x)] = x.untyped_storage()
            return x.data_ptr()
        buffer.last_step = len(self.calls)
        if buffer.first_step < 0:
            buffer.first_step = buffer.last_step
        offset = x.data_ptr() - _storage(x)
        return library.native.RELATIVE | buffer.number << library.native.OFFSET_BITS | offset

    def add_output(self, x: Tensor, like: Tensor, row_multiple: int) -> Tensor:
        return self._add(x, self._count_of(like), row_multiple)

    def place(self, external: Sequence[_Buffer]) -> tuple[list[int], list[tuple[int, int, int]]]:
        """Each buffer's place and the workspace's slots, as csrc/cpu/program.h defines them.

        A buffer takes over the slot of its size that was last vacated, which is the likeliest to be in the cache.
        """
        places = {buffer.number: place for place, buffer in enumerate(external)}
        tenants: list[_Buffer] = []
        for buffer in sorted(self.buffers.values(), key=lambda buffer: buffer.first_step):
            if buffer.number in places:
                continue
            vacated = [
                (tenant.last_step, slot)
                for slot, tenant in enumerate(tenants)
                if tenant.last_step < buffer.first_step and tenant.slot == buffer.slot
            ]
            slot = max(vacated)[1] if vacated else len(tenants)
            tenants[slot : slot + 1] = [buffer]
            places[buffer.number] = len(external) + slot
        return [places[number] for number in range(len(places))], [tenant.slot for tenant in tenants]


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


class _OnlyViews(TorchFunctionMode):
    """Refuses PyTorch's own work on recorded tensors: they hold no values yet, and a replay would leave it out."""

    ACCESS_VALUES = frozenset(
        {
            "item",
            "tolist",
            "numpy",
            "equal",
            "__array__",
            "__bool__",
            "__int__",
            "__index__",
            "__float__",
            "__setitem__",
        }
    )

    # These read no values, and are most of what a launcher calls. `__get__` is any property, such as `shape`.
    HARMLESS = frozenset(
        {"__get__", "__len__", "dim", "numel", "stride", "is_contiguous", "element_size"}
        | {"data_ptr", "untyped_storage", "storage_offset"}
    )

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.buffers, self.copies = recorder.buffers, recorder.copies

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", str(func))
        if name in self.HARMLESS:
            return func(*args, **kwargs)
        if name == "new_empty":  # no kernel may use it, unless `new_rows` makes it a buffer
            empty = func(*args, **kwargs)
            self.copies[_storage(empty)] = name, empty
            return empty
        if name == "randint":  # before it advances the generator
            raise NotRecordable("a replay would not draw a new seed")
        given = {_storage(x) for x in _tensors_in([args, *kwargs.values()])}
        if given.isdisjoint(self.buffers):
            result = func(*args, **kwargs)
            if given:
                self.copies.update({_storage(x): (name, x) for x in _tensors_in(result) if _storage(x) not in given})
            return result
        writes = (name.endswith("_") and not name.endswith("__")) or "out" in kwargs or kwargs.get("inplace")
        indexes = name == "__getitem__" and any(_tensors_in(args[1:]))
        if not (writes or indexes or name in self.ACCESS_VALUES or name in ("embedding", "index_select", "gather")):
            result = func(*args, **kwargs)
            if all(_storage(x) in self.buffers for x in _tensors_in(result)):
                return result
        raise NotRecordable(f"PyTorch's {name} cannot be recorded; only the CPU kernels and views can")


class Workspace(threading.local):
    """Memory for the intermediates of replays: up to 256 MiB for each calling thread, freed with this object."""

    arena: Any = None

    def get_arena(self) -> Any:
        if self.arena is None:
            self.arena = library.native.Arena()
        return self.arena


class Program:
    """What `recording` gives. Calling it replays the kernels on new inputs, and returns fresh outputs.

    It reads anew in each replay the memory of every other tensor that a kernel was given, and keeps that memory alive
    unless it is passed to `reference_weakly`. It does not notice a weight that was moved or replaced, so the caller
    must check their addresses before a replay: `share_memory_` and `resize_` free the memory inside a storage. Threads
    may replay one program at the same time.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.inputs = recorder.inputs  # stand-ins for the recorded code to use; they hold no values
        self._returned: Sequence[Tensor] = ()
        self._native: Any = None
        self._weak_storages: list[weakref.ref[torch.UntypedStorage]] = []
        self.workspace = Workspace()  # the programs of one model may share one

    def returns(self, *outputs: Tensor) -> None:
        """Name the kernels' outputs that a replay hands out. All others lie in a workspace."""
        self._returned = outputs

    def _finish(self, recorder: Recorder) -> None:
        external = list(recorder.buffers.values())[: len(self.inputs)]
        self._outputs: list[tuple[int, torch.Size, torch.dtype]] = []
        for x in self._returned:
            buffer = recorder.find(x)
            if buffer is None or any(buffer is other for other in external):
                raise NotRecordable("each output of a program must be a different output of a recorded kernel")
            if not x.is_contiguous() or x.nbytes != buffer.example.nbytes:
                raise NotRecordable("an output of a program must be the whole of a kernel's output")
            external.append(buffer)
            self._outputs.append((buffer.count, x.shape[1:], x.dtype))
        self._signature = [(x.shape[1:], x.dtype, True) for x in self.inputs]
        self._fixed_counts, self._equal_counts = recorder.counts[len(self.inputs) :], recorder.equal_counts
        self._constants = recorder.constants
        self._native = library.native.Program(recorder.calls, *recorder.place(external))
        self.inputs = self._returned = ()

    def reference_weakly(self, weights: Sequence[Tensor]) -> None:
        """Keep the storages of `weights` alive only during a replay, so that `p.data = ...` frees the old one."""
        storages = (self._constants.pop(_storage(x), None) for x in weights)
        self._weak_storages += [weakref.ref(storage) for storage in storages if storage is not None]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self._native is None:
            raise RuntimeError("this program's recording has not ended, or ended in an error")
        pinned_storages = list(map(operator.call, self._weak_storages))
        if None in pinned_storages:
            raise FreedWeightError("a weight that this program reads has been freed")
        signature = [(x.shape[1:], x.dtype, x.is_cpu) for x in inputs]
        if signature != self._signature:
            raise ValueError(f"each input's (shape of a row, dtype, is_cpu) must be {self._signature}; got {signature}")
        counts = [x.shape[0] for x in inputs] + self._fixed_counts
        for a, b in self._equal_counts:
            if counts[a] != counts[b]:
                raise ValueError(f"an input has the wrong length: the recording needs {counts[a]} == {counts[b]}")
        tensors = [x.contiguous() for x in inputs]
        outputs = [torch.empty((counts[i], *row), dtype=dtype, device="cpu") for i, row, dtype in self._outputs]
        addresses = [x.data_ptr() for x in tensors + outputs]
        self._native.replay(*library.target(parallel=True), self.workspace.get_arena(), addresses, counts)
        return outputs


class _Current(threading.local):
    recorder: Recorder | None = None


current = _Current()


@contextlib.contextmanager
def recording(*examples: Tensor) -> Iterator[Program]:
    """Record this thread's kernel calls instead of running them.

        with recording(ids) as program:
            program.returns(gather_rows(table, *program.inputs))
        (rows,) = program(other_ids)

    An input's first dimension may have any length in a replay, and the tensors made from it follow. Only
    an example of one row fixes that length, and such an input may be viewed in any way.

    An interrupt can leave the recording's mode on torch's mode stack, so record in a thread that gets no signals.
    """
    if current.recorder is not None:
        raise NotRecordable("recordings cannot be nested")
    if (reason := library.why_unavailable()) is not None:
        raise NotRecordable(reason)
    if any(x.dim() == 0 for x in examples):
        raise NotRecordable("an input of a program needs at least one dimension")
    recorder = current.recorder = Recorder(examples)
    program = Program(recorder)
    try:
        with _OnlyViews(recorder):
            yield program
    finally:
        current.recorder = None
    program._finish(recorder)
