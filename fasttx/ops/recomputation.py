"""Makes a checkpoint's recomputation repeat its forward's choices between fused and stock code.

The passes must agree, because stock code saves other tensors than fused code, and its dropout drops other elements.
Modes, hooks and wrappers may be present in only one pass. Any autograd Function counts as a checkpoint.
"""

import collections
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch.compiler import is_compiling

from fasttx import torch_internals
from fasttx.torch_internals import count_observing_modes, find_checkpoints

_RECORD = "_fasttx_record"  # an attribute of the checkpoint, so a record lives as long as its autograd graph
_recorded_checkpoints: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


class _Record:
    """The choices of one checkpoint's forward, and the progress of its current recomputation."""

    def __init__(self) -> None:
        self.first_mode_count: int | None = None  # at the forward's first call of `has_observing_mode`
        self.choices: dict[Hashable, list[Any]] = collections.defaultdict(list)  # of each owner, in call order
        self.start_recomputation(None)

    def start_recomputation(self, recomputation_id: object) -> None:
        self.recomputation_id = recomputation_id
        self.extra_mode_count: int | None = None  # negative if the forward had more modes around it
        self.call_counts: collections.Counter[Hashable] = collections.Counter()


def _get_forward_record(checkpoint: object) -> _Record:
    if _RECORD not in vars(checkpoint):
        vars(checkpoint)[_RECORD] = _Record()
        _recorded_checkpoints[id(checkpoint)] = checkpoint
    return vars(checkpoint)[_RECORD]


def _get_recomputed_record(checkpoints: torch_internals.Checkpoints) -> _Record | None:
    record = None if checkpoints.recomputed is None else vars(checkpoints.recomputed).get(_RECORD)
    if record is not None and record.recomputation_id != checkpoints.recomputation_id:
        record.start_recomputation(checkpoints.recomputation_id)
    return record


def list_recorded_checkpoints() -> list[object]:
    """Return the live checkpoints whose forward has reached fasttx."""
    return [checkpoint for reference in _recorded_checkpoints.valuerefs() if (checkpoint := reference()) is not None]


def has_observing_mode() -> bool:
    """Whether a torch mode, such as a FLOP counter, is shown this call's ops, so that stock code must run.

    A recomputation gets its forward's answer. Modes that the checkpointed function enters are present in both passes,
    so the passes' mode counts differ by a constant, which the first call of each pass determines.
    """
    mode_count = count_observing_modes()
    if is_compiling() or (checkpoints := find_checkpoints()) is None:
        return mode_count > 0
    if checkpoints.has_hidden_context:  # nothing can be recorded, so both passes run stock code
        return True
    if checkpoints.recomputed is not None:
        record = _get_recomputed_record(checkpoints)
        if record is None or record.first_mode_count is None:  # the forward ran stock code, as before `accelerate`
            mode_count = 1
        else:
            if record.extra_mode_count is None:
                record.extra_mode_count = mode_count - record.first_mode_count
            mode_count -= record.extra_mode_count
    for record in map(_get_forward_record, checkpoints.forwards):
        if record.first_mode_count is None:
            record.first_mode_count = mode_count
    return mode_count > 0


def repeat_choice[T](owner: Hashable, choice: T, select: Callable[[T, T], T] = lambda forward, _: forward) -> T:
    """Return `choice`, or in a recomputation `select(forward's choice, choice)` for the same call of `owner`."""
    if is_compiling() or (checkpoints := find_checkpoints()) is None:
        return choice
    if (record := _get_recomputed_record(checkpoints)) is not None and (earlier := record.choices.get(owner)):
        choice = select(earlier[min(record.call_counts[owner], len(earlier) - 1)], choice)
        record.call_counts[owner] += 1
    for record in map(_get_forward_record, checkpoints.forwards):
        record.choices[owner].append(choice)
    return choice
