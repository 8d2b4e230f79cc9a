"""Makes a move of a model's weights wait for the generation steps that other threads are running on them.

`share_memory` frees the memory inside a storage, so a reference to the storage does not protect a running kernel.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from fasttx.runtime.interrupts import call_with_cleanup

type StepLock = contextlib.AbstractContextManager[Any]

# Each running generation has its own lock, so that generations do not wait for each other.
_modules_by_lock: dict[StepLock, Sequence[nn.Module]] = {}
if hasattr(os, "register_at_fork"):  # a forked child lacks the threads that would release these locks
    os.register_at_fork(after_in_child=_modules_by_lock.clear)


def call_with_step_lock[T](modules: Sequence[nn.Module], function: Callable[[StepLock], T]) -> T:
    """Return `function(lock)`. None of `modules` is moved while `lock` is held."""
    lock = threading.RLock()

    def call_function() -> T:
        _modules_by_lock[lock] = modules
        return function(lock)

    return call_with_cleanup(call_function, lambda: _modules_by_lock.pop(lock, None))


def call_between_steps[T](module: nn.Module, move: Callable[[], T]) -> T:
    """Return `move()`, which runs while every generation on `module` is between two steps."""
    locks = [lock for lock, modules in _modules_by_lock.copy().items() if any(x is module for x in modules)]

    def call_with_locks(index: int) -> T:
        if index == len(locks):
            return move()
        with locks[index]:
            return call_with_locks(index + 1)

    return call_with_locks(0) if locks else move()
