"""Ways to change global or thread-local state that a KeyboardInterrupt at any bytecode cannot leave changed.

A `with` statement is not enough if its context manager is written in Python: the interrupt may arrive inside
`__enter__` or `__exit__`. A generator-based manager then also runs its cleanup whenever it is garbage-collected.
"""

import _thread
import operator
import signal
import threading
from collections.abc import Callable
from types import FrameType

import torch


def call_with_cleanup[T](function: Callable[[], T], cleanup: Callable[[], object]) -> T:
    """Return `function()` and run `cleanup`, which is repeated if an interrupt may have cut it short.

    `cleanup` must be idempotent, and valid at any point of `function`, even before its start.
    """
    try:
        try:
            return function()
        finally:
            cleanup()
    except BaseException:
        cleanup()
        raise


class _ThreadRole(threading.local):
    is_worker = False


_thread_role = _ThreadRole()


class _WorkerCall[T]:
    """One call in a worker thread. It uses `_thread`, because `threading.Thread.start` is not interrupt-safe."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function: Callable[[], T] | None = function
        self._inference_mode = torch.is_inference_mode_enabled()
        self._running, self._finished = _thread.allocate_lock(), _thread.allocate_lock()
        self._results: list[T] = []
        self._errors: list[BaseException] = []

    def _run_function(self) -> None:
        with self._running:
            try:
                with torch.inference_mode(self._inference_mode), torch.no_grad():
                    if (function := self._function) is not None:
                        self._results.append(function())
            except BaseException as error:
                self._errors.append(error)
            function = self._function = None  # the caller may delete its model before this thread exits

    def _run_in_worker(self) -> None:
        _thread_role.is_worker = True
        self._run_function()
        self._finished.release()

    def run(self) -> T:
        self._finished.acquire()
        try:
            _thread.start_new_thread(self._run_in_worker, ())
        except RuntimeError:  # the interpreter is shutting down, or the process has reached its thread limit
            self._run_function()
            self._finished.release()
        self._finished.acquire()
        if self._errors:
            raise self._errors.pop()
        return self._results.pop()

    def cancel_or_join(self) -> None:
        """A thread that is still inside torch when the interpreter exits would abort the process."""
        self._function = None
        if self._running.locked():
            with self._running:
                pass


def call_in_worker_thread[T](function: Callable[[], T]) -> T:
    """Return `function()`, computed without gradients in a new thread, where Python never runs a signal handler.

    That thread has the caller's inference mode, no autocast and empty mode stacks, and its thread-local state ends with
    it. An interrupt of the caller is raised once `function` has returned, so `function` must be short.
    """
    if _thread_role.is_worker:
        return function()
    call = _WorkerCall(function)
    return call_with_cleanup(call.run, call.cancel_or_join)


def _get_autocast_depth() -> int:
    """torch has no getter. `map` makes both calls within one bytecode, so no interrupt separates them."""
    return min(map(operator.call, (torch.autocast_increment_nesting, torch.autocast_decrement_nesting)))


def call_with_autocast_restored[T](function: Callable[[], T]) -> T:
    """Return `function()`. If it raises, undo any `torch.autocast` for a CPU or for CUDA that it left entered."""
    states = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")]
    depth, is_cache_enabled = _get_autocast_depth(), torch.is_autocast_cache_enabled()

    def restore_autocast() -> None:
        for device_type, is_enabled, dtype in states:
            torch.set_autocast_enabled(device_type, is_enabled)
            torch.set_autocast_dtype(device_type, dtype)
        torch.set_autocast_cache_enabled(is_cache_enabled)
        while _get_autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        if depth == 0:
            torch.clear_autocast_cache()

    try:
        return function()
    except BaseException:
        call_with_cleanup(lambda: None, restore_autocast)
        raise


def call_with_deferred_sigint[T](function: Callable[[], T]) -> T:
    """Return `function()`, and handle a Ctrl-C only after it. A second Ctrl-C is handled at once.

    This is for code that needs the calling thread's CUDA stream or autograd state, and so cannot use a worker thread.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        return function()
    deferred_signals: list[int] = []

    def defer_signal(signal_number: int, frame: FrameType | None) -> None:
        deferred_signals.append(signal_number)
        if len(deferred_signals) > 1:
            deferred_signals.clear()
            handler(signal_number, frame)

    def call_function() -> T:
        signal.signal(signal.SIGINT, defer_signal)
        return function()

    def restore_handler() -> None:
        signal.signal(signal.SIGINT, handler)
        if deferred_signals:
            handler(deferred_signals.pop(), None)

    return call_with_cleanup(call_function, restore_handler)
