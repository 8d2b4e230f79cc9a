"""Child processes with time limits, so that a hang or a crash costs one of them and nothing else."""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import IO, Any, Literal

from fasttx.errors import first_line

POSIX = os.name == "posix"
# A process group lets one signal reach all that a child starts, such as torch.compile's workers.
_OWN_GROUP: dict[str, Any] = {"process_group": 0} if POSIX else {}
_OUT_OF_MEMORY = ("out of memory", "alloc_failed", "allocation_failed", "status_not_initialized", "sigkill")
_running: set["Process"] = set()


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Failure(Exception):
    """How a child's work ended without a result. `log` is what the child printed."""

    def __init__(self, kind: Literal["raised", "crashed", "timed out"], message: str, log: str) -> None:
        super().__init__(message)
        self.kind, self.log = kind, log


def suggests_lack_of_memory(message: str) -> bool:
    return any(words in message.lower() for words in _OUT_OF_MEMORY)


class Process:
    """A command, with `environment` on top of ours. Closing it kills all that it started."""

    def __init__(
        self,
        command: Sequence[str | Path],
        environment: Mapping[str, str],
        *,
        folder: Path | None = None,
        pipes: bool = False,
    ) -> None:
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._child = subprocess.Popen(
            command,
            stdin=subprocess.PIPE if pipes else subprocess.DEVNULL,
            stdout=subprocess.PIPE if pipes else self._log,
            stderr=self._log,
            cwd=folder,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUNBUFFERED": "1", **environment},
            **_OWN_GROUP,
        )
        _running.add(self)

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def wait(self, limit_s: float) -> int:
        """The exit status. Raises `Failure` if a signal or the limit ends the command."""
        try:
            status = self._child.wait(limit_s)
        except subprocess.TimeoutExpired:
            raise self._timed_out(limit_s) from None
        if status < 0:
            raise Failure("crashed", f"crashed with {signal.Signals(-status).name}", self.log())
        return status

    def _timed_out(self, limit_s: float) -> Failure:
        self.kill()
        return Failure("timed out", f"timed out after {limit_s:.0f} s", self.log())

    def _signal(self, name: str) -> None:
        if POSIX and self in _running:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, getattr(signal, name))

    def kill(self) -> None:
        self._signal("SIGKILL")
        self._child.kill()
        _running.discard(self)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver may hold it for long
            self._child.wait(10)

    def close(self) -> None:
        self.kill()
        self._log.close()
        if self._child.stdin is not None:
            with contextlib.suppress(OSError):
                self._child.stdin.close()


class Worker(Process):
    """A fresh interpreter that holds a pickled copy of `target`, and calls its methods."""

    def __init__(self, target: object, environment: Mapping[str, str]) -> None:
        self._unsent: bytes | None = pickle.dumps(target)
        super().__init__([sys.executable, "-c", f"from {__name__} import serve; serve()"], environment, pipes=True)
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=_forward, args=(self._child.stdout, self._replies), daemon=True).start()

    def hold(self, target: object) -> None:
        """Later calls go to a copy of this one. What the process has imported and cached stays."""
        self._unsent = pickle.dumps(target)

    def call(self, method: str, *args: object, limit_s: float) -> Any:
        """What the method returns. After a crash or a time-out the worker is dead."""
        assert self._child.stdin is not None
        with contextlib.suppress(OSError):  # it has died, which the reply will show
            _send(self._child.stdin, (self._unsent, method, args, limit_s))
        self._unsent = None
        try:
            reply = self._replies.get(timeout=max(limit_s, 0))
        except queue.Empty:
            raise self._timed_out(limit_s) from None
        if reply is None:
            try:
                raise Failure("crashed", f"crashed with exit status {self.wait(10)}", self.log())
            finally:
                self.kill()
        result, error = pickle.loads(reply)
        if error is not None:
            raise Failure("raised", error, self.log())
        return result

    def pause(self) -> None:
        """Idle OpenMP threads spin for a while, on the cores that the next contender needs."""
        self._signal("SIGSTOP")

    def resume(self) -> None:
        self._signal("SIGCONT")


def _send(pipe: IO[bytes], message: object) -> None:
    pickle.dump(pickle.dumps(message), pipe)  # as bytes, so that the thread which reads it imports nothing
    pipe.flush()


def _forward(pipe: IO[bytes], messages: "queue.SimpleQueue[bytes | None]") -> None:
    with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(None)


def serve() -> None:
    """The worker's side. It ends when its parent does, even in the middle of a call."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    faulthandler.enable()
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def listen() -> None:
        _forward(incoming, requests)
        if POSIX and os.getpgrp() == os.getpid():
            os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    target = None
    while (request := requests.get()) is not None:
        reply: tuple[object, str | None]
        try:
            pickled, method, args, limit_s = pickle.loads(request)
            faulthandler.dump_traceback_later(max(limit_s - 15, limit_s / 2, 0.1))  # shows where a call hangs
            target = target if pickled is None else pickle.loads(pickled)
            reply = getattr(target, method)(*args), None
        except Exception as error:
            traceback.print_exc()
            reply = None, f"{type(error).__name__}: {first_line(error)}"
        faulthandler.cancel_dump_traceback_later()
        _send(outgoing, reply)


def in_parallel[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], jobs: int
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, as they finish. `work` runs in threads, and should wait for a child."""
    with ThreadPoolExecutor(max(jobs, 1)) as threads:
        pending = {threads.submit(work, item): item for item in items}
        try:
            for future in as_completed(pending):
                yield pending[future], future.result()
        except BaseException:  # Ctrl-C does not reach other process groups
            threads.shutdown(wait=False, cancel_futures=True)
            for process in list(_running):
                process.kill()
            raise
