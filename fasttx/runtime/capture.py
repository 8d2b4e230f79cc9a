"""Capturing CUDA graphs, and leaving torch in working order when a capture fails."""

import contextlib
import ctypes
import gc
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fasttx import torch_internals

CU_STREAM_NON_BLOCKING = 1
_FAULT_OF_CAPTURE = re.compile("captur|out of memory", re.IGNORECASE)  # in the messages of CUDA, torch and Triton

# Held from a capture's start to its end. The collector and cuBLAS's workspaces belong to the process, not to a device.
_capture_underway = threading.Lock()
_retired: list[torch.cuda.CUDAGraph] = []  # unreferenced, and waiting for a moment with no capture
_half_captured: list[torch.cuda.CUDAGraph] = []  # never destroyed: see `Recorder._recover`
_unused_offsets = itertools.count(2**62, 2**32)  # stretches of the Philox sequence that no program reaches


class CaptureError(RuntimeError):
    """The work cannot be recorded. None of it was executed, so it can run without a graph."""


def _new_stream(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream()` deals out the same 32 streams to everyone, and a capture would take in their work.

    The stream must be non-blocking, or any use of the default stream would invalidate a capture on it. torch's
    binding of cudaStreamCreate takes no flags, so this asks the driver, in the thread's current context.
    """
    driver, handle = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"), ctypes.c_void_p()
    if status := driver.cuStreamCreate(ctypes.byref(handle), CU_STREAM_NON_BLOCKING):
        raise CaptureError(f"cuStreamCreate failed on {device} with CUDA error {status}")
    return torch.cuda.ExternalStream(handle.value, device)


class _CaptureStream:
    """What all recorders of one device share."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.RLock()
        with torch.inference_mode(False):
            self.scratch = torch.ones(1, device=device)  # this launch also makes the device's context current
        self.stream = _new_stream(device)


_capture_streams: dict[torch.device, _CaptureStream] = {}
_capture_streams_lock = threading.Lock()


def _capture_stream(device: torch.device) -> _CaptureStream:
    with _capture_streams_lock:
        if device not in _capture_streams:
            _capture_streams[device] = _CaptureStream(device)
        return _capture_streams[device]


class _Replay:
    """Owns a graph, and puts off its destruction, which would invalidate a capture, until none is underway."""

    def __init__(self, graph: torch.cuda.CUDAGraph) -> None:
        self.graph = graph

    def __call__(self) -> None:
        self.graph.replay()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _retired.append(vars(self).pop("graph"))
            _destroy_retired()


def _destroy_retired() -> None:
    """Never waits for the lock: a finalizer may run in the thread that holds it."""
    if _retired and not torch.cuda.is_current_stream_capturing() and _capture_underway.acquire(blocking=False):
        try:
            _retired.clear()
        finally:
            _capture_underway.release()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """No collection runs and no graph of ours is destroyed, and cuBLAS takes its workspace from the capture's pool.

    torch keeps one workspace for each stream. One from before the capture could be freed under the graph, by a
    `reduce-overhead` compile or, on torch 2.14, by the destruction of any graph. One from the pool is an
    intermediate like any other, and is dropped afterwards so that no work outside the pool's graphs uses it.
    """
    try:
        with _capture_underway:
            collecting = gc.isenabled()
            try:
                gc.disable()
                torch_internals.clear_cublas_workspaces()
                yield
            finally:
                if collecting:
                    gc.enable()
                torch_internals.clear_cublas_workspaces()
    finally:
        _destroy_retired()


def _end_capture(graph: torch.cuda.CUDAGraph) -> bool:
    """Ends the capture if the stream is still in it, and says whether it was valid up to here."""
    if not torch.cuda.is_current_stream_capturing():
        return False
    try:
        graph.capture_end()
    except Exception:
        return False
    return True


class Recorder:
    """Records graphs that share one memory pool on one GPU, and orders their replays."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last_stream = torch.cuda.current_stream(device)
        self._start_pool()

    def _start_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._first_graph: _Replay | None = None  # torch refuses to capture into a pool whose graphs have all gone

    @staticmethod
    def serves(x: Tensor) -> bool:
        """Inside someone else's capture, the launches must go into their graph."""
        return (
            x.is_cuda
            and torch.version.hip is None
            and x.get_device() == torch_internals.current_cuda_device()
            and not torch.cuda.is_current_stream_capturing()
        )

    def take_turn(self) -> None:
        """Order this stream after the one that last used the pool."""
        current = torch.cuda.current_stream(self.device)
        if current != self._last_stream:
            current.wait_stream(self._last_stream)
            self._last_stream = current

    def between_captures(self) -> contextlib.AbstractContextManager[object]:
        """On torch 2.11 a capture takes the generator from all threads, so a draw or a replay must wait for its end."""
        return _capture_stream(self.device).lock

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Runs the body alone on the device's capture stream, in order with the caller's stream.

        Memory that the body allocates returns to that stream when freed, so a tensor that is used outside
        should be made outside. A backward stays in this thread, because autograd's own thread may be waiting for
        the lock. `torch.inference_mode(False)` undoes that, so enter it first.
        """
        shared, caller = _capture_stream(self.device), torch.cuda.current_stream(self.device)
        with shared.lock, torch.autograd.set_multithreading_enabled(False):
            shared.stream.wait_stream(caller)
            try:
                with torch.cuda.stream(shared.stream):
                    yield
            finally:
                caller.wait_stream(shared.stream)

    @contextlib.contextmanager
    def keeping_random_state(self) -> Iterator[None]:
        """What the body draws from the device's generator does not count.

        All threads share the generator, so a plain rewind would deal out again what others drew meanwhile. The body
        draws from a far stretch of the sequence, used only once. If someone sets the state meanwhile, theirs stands.
        """
        generator = torch.cuda.default_generators[self.device.index]
        with _capture_stream(self.device).lock, torch.autograd.set_multithreading_enabled(False):  # as in `capturing`
            offset, far = generator.get_offset(), next(_unused_offsets)
            try:
                generator.set_offset(far)
                yield
            finally:
                if generator.get_offset() >= far:
                    generator.set_offset(offset)

    def record[T](self, run: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """The replay of `run`, and its result, whose tensors each replay fills. Call this inside `capturing`.

        Nothing is executed and no random number is used up. Raises `CaptureError` if CUDA or torch rejects the
        capture or memory runs out. After any exception the generator, the allocator and the stream work as before.
        """
        if torch.cuda.current_stream(self.device) != _capture_stream(self.device).stream:
            raise RuntimeError("Recorder.record must be called inside Recorder.capturing()")
        with _undisturbed():
            graph = torch.cuda.CUDAGraph()
            try:
                # torch 2.11 makes the generator's seed tensor here, and every replay of any graph may write to it.
                with torch.inference_mode(False):
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                with torch.autograd.set_multithreading_enabled(False):
                    result = run()
                graph.capture_end()
            except BaseException as error:
                valid = _end_capture(graph)
                self._recover(graph)
                if isinstance(error, Exception) and (not valid or _is_fault_of_capture(error)):
                    raise CaptureError(f"the CUDA graph could not be captured: {error}") from error
                raise
            replay = _Replay(graph)
            self._first_graph = self._first_graph or replay
        return replay, result

    def _recover(self, graph: torch.cuda.CUDAGraph) -> None:
        """On torch 2.11, `capture_end` of an invalidated capture raises before it has undone anything."""
        graph.reset()  # all that torch 2.14 needs, so it goes first
        if torch_internals.end_allocation_to_pool(self.device.index, self._pool):
            # The allocator of pinned memory keeps a pointer to the graph, and Python has no call to remove it.
            _half_captured.append(graph)
        self._start_pool()
        # Only a capture that succeeds takes the generator out of capture mode. A fresh state would not do:
        # graphs hold on to the one that they were captured with.
        trivial = torch.cuda.CUDAGraph()
        with torch.inference_mode():  # the seed tensor may be another library's inference tensor
            trivial.capture_begin(capture_error_mode="thread_local")
            try:
                _capture_stream(self.device).scratch.fill_(1)  # an empty graph draws a warning
            finally:
                trivial.capture_end()


def _is_fault_of_capture(error: Exception) -> bool:
    """Running out of memory, and what torch refuses before CUDA sees it, leave the capture valid."""
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and _FAULT_OF_CAPTURE.search(str(error)) is not None
    )
