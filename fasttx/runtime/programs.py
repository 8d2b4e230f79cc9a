"""Recorded lists of CPU kernel calls. A replay is one native call, on any number of tokens and sequences."""

import functools
from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from fasttx.runtime.cache import CacheScratch
from fasttx.runtime.interrupts import call_in_worker_thread
from fasttx_kernels import cpu
from fasttx_kernels.cpu.program import FreedWeightError

MAX_PROGRAMS = 32  # calls that continue a cache need one for each batch size and capacity


class ProgramCache:
    """Like a `GraphCache`, it belongs to one reading of a model. Threads may replay a program at the same time."""

    def __init__(self, weights: Sequence[Tensor], workspace: cpu.Workspace | None = None) -> None:
        """`weights` are the model's tensors. `workspace` is that of the model's other programs, if it has any."""
        self._weights = weights
        self.workspace = workspace or cpu.Workspace()
        self.cache_scratch = CacheScratch()
        self._programs: dict[Hashable, cpu.Program | None] = {}

    def __len__(self) -> int:
        return sum(program is not None for program in list(self._programs.values()))

    def run(
        self,
        key: Hashable,
        fn: Callable[..., Sequence[Tensor]],
        inputs: Sequence[Tensor | None],
        fixed_lengths: bool = False,
    ) -> Sequence[Tensor]:
        """`fn(*inputs)`, for which `key` settles all that it launches.

        If `fn` does more than call kernels, as it does for dropout, it runs from Python in each call.
        """
        key = (key, *(x if x is None else x.dtype for x in inputs))
        try:
            program = self._programs[key]
        except KeyError:
            for oldest in list(self._programs)[: 1 - MAX_PROGRAMS]:
                self._programs.pop(oldest, None)
            record = functools.partial(_record, fn, inputs, fixed_lengths, self.workspace)
            if (program := call_in_worker_thread(record)) is not None:
                program.reference_weakly(self._weights)
            self._programs[key] = program
        if program is not None:
            try:
                return program(*(x for x in inputs if x is not None))
            except FreedWeightError:  # a new weight has the old address, or another thread has just replaced one
                self._programs.pop(key, None)
        return fn(*inputs)


def _record(
    fn: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], fixed_lengths: bool, workspace: cpu.Workspace
) -> cpu.Program | None:
    given = [x for x in inputs if x is not None]
    examples = (
        given if fixed_lengths else [x.new_empty((2, *x.shape[1:])) for x in given]
    )  # one row would fix the length
    try:
        with cpu.recording(*examples) as program:
            stand_ins = iter(program.inputs)
            program.returns(*fn(*(x if x is None else next(stand_ins) for x in inputs)))
    except cpu.NotRecordable:
        return None
    program.workspace = workspace
    return program
