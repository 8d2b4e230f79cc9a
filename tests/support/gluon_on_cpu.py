"""`hopper/gluon_api.py` for Triton's interpreter, so that the Gluon kernels' logic is tested without a GPU.

Layouts are ignored. Asynchronous work happens as late as it may: a TMA load fills its stage with NaN until its
barrier is waited for, and a product or a TMA store reads its operands only when it is waited for. The partitions of
a warp-specialised kernel take turns: one runs until it arrives at a barrier or has to wait for one.

A partition's warps run as one, so they cannot race. Instead it is an error to omit a fence or a barrier that they
would need.
"""

import contextvars
import operator
import threading
import types

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

jit = triton.jit


def _number(x):
    return int(x.handle.data.item()) if isinstance(x, tl.tensor) else int(x)


def _ignored(*args, **kwargs):
    return None


class _Warps(threading.local):
    """What the running partition has left unfinished."""

    def __init__(self):
        self.products, self.writes = [], []  # in flight
        self.stored, self.read = set(), set()  # stages that some warp may still be at, until a barrier

    def assert_in_step(self):
        assert not (self.stored or self.read), "one thread speaks for warps that have not met at a barrier"


_warps = _Warps()


def fence_async_shared():
    for stage in _warps.stored:
        stage.needs_fence = False


def barrier():
    for stage in _warps.stored:
        stage.is_visible = not stage.needs_fence
    _warps.stored, _warps.read = set(), set()


class _Stage:
    """A tile or a vector in shared memory, or a barrier."""

    def __init__(self, dtype, shape):
        self.dtype, self.is_tile, self.is_visible, self.needs_fence = dtype, len(shape) == 2, True, False
        self.value = tl.full(shape, float("nan") if dtype.is_floating() else -1, dtype)
        self.phase, self.arriving, self.count, self.arrivals = 0, None, 0, 0
        self.layout, self.stage = None, self

    def load(self, layout=None):
        self.assert_visible()
        return self.value

    def store(self, value):
        assert self not in _warps.read, "another warp's product may still read this tile"
        self.value, self.is_visible, self.needs_fence = value.to(self.dtype), False, self.is_tile
        _warps.stored.add(self)

    def assert_visible(self):
        assert self.is_visible, "a store needs a barrier, and a tile's needs a fence before that"

    def permute(self, order):
        return types.SimpleNamespace(stage=self, load=lambda: tl.trans(self.load()))


class _Partitions:
    """Each has a thread, and only the one whose semaphore was released runs."""

    running = None

    def __init__(self, calls):
        self.queue, self.errors, self.idle_turns = [threading.Semaphore(0) for _ in calls], [], 0
        threads = [
            threading.Thread(target=contextvars.copy_context().run, args=(self._run, own, *call))
            for own, call in zip(self.queue, calls, strict=True)
        ]
        _Partitions.running = self
        for thread in threads:
            thread.start()
        self.queue[0].release()
        for thread in threads:
            thread.join()
        _Partitions.running = None
        if self.errors:
            raise self.errors[0]

    def _run(self, own, function, args):
        own.acquire()
        try:
            function(*args)
        except Exception as error:
            self.errors.append(error)
        self.queue.pop(0)
        self.idle_turns = 0
        if self.queue:
            self.queue[0].release()

    def give_way(self, *, blocked):
        self.idle_turns = self.idle_turns + 1 if blocked else 0
        assert self.idle_turns <= 2 * len(self.queue), "every partition waits for another"
        own = self.queue.pop(0)
        self.queue.append(own)
        self.queue[0].release()
        own.acquire()


class _Language:
    float16, bfloat16 = tl.float16, tl.bfloat16
    BlockedLayout = SliceLayout = DotOperandLayout = NVMMADistributedLayout = staticmethod(_ignored)
    SwizzledSharedLayout = num_warps = staticmethod(_ignored)
    NVMMASharedLayout = types.SimpleNamespace(get_default_for=_ignored)

    def __init__(self):
        self.resident_blocks = 1  # more only for a kernel whose partitions do not read their program's number
        self.started = []

    def __getattr__(self, name):
        return getattr(tl, name)

    def arange(self, start, end, layout):
        return tl.arange(start, end)

    def full(self, shape, value, dtype, layout):
        return tl.full(shape, value, dtype)

    def convert_layout(self, x, layout):
        return x

    def warp_specialize(self, calls, warps, registers):
        """A block waits here until `resident_blocks` have started. The youngest then runs first."""
        self.started = [*calls, *self.started]
        if len(self.started) == self.resident_blocks * len(calls) or tl.program_id(0) == tl.num_programs(0) - 1:
            calls, self.started = self.started, []
            _Partitions(calls)

    def allocate_shared_memory(self, dtype, shape, layout):
        shape = [int(n) for n in shape]
        if len(shape) == 1:
            return _Stage(dtype, shape)
        stages = [_Stage(dtype, shape[1:]) for _ in range(shape[0])]
        return types.SimpleNamespace(dtype=dtype, shape=shape, index=lambda i: stages[_number(i)])

    def atomic_add(self, pointer, value, sem):
        if sem == "acquire":
            _Partitions.running.give_way(blocked=True)
        return tl.atomic_add(pointer, value)

    def atomic_xchg(self, pointer, value, sem):
        assert not _warps.writes, "a write is announced while it is in flight"
        return tl.atomic_xchg(pointer, value)


gl = _Language()


class TensorDescriptor:
    def __init__(self, base, shape, strides, block_shape, layout):
        assert base.data_ptr() % 16 == 0 and strides[0] * base.element_size() % 16 == 0 and min(shape) > 0
        self.base, self.shape, self.strides, self.layout = base, shape, strides, layout
        self.dtype = getattr(tl, str(base.dtype)[6:])
        self.block_type = types.SimpleNamespace(
            shape=block_shape, nbytes=block_shape[0] * block_shape[1] * base.element_size()
        )

    def part(self, row, col):
        rows, cols = self.block_type.shape
        assert row >= 0 and col % 8 == 0
        return self.base.detach().as_strided(self.shape, self.strides)[row : row + rows, col : col + cols]

    def tile(self, row, col, fill=None):
        rows, cols = self.block_type.shape
        data, part = np.zeros((rows, cols), np.float32), self.part(row, col).float().numpy()
        data[: part.shape[0], : part.shape[1]] = part if fill is None else fill
        return tl.tensor(TensorHandle(data, tl.float32), tl.block_type(tl.float32, [rows, cols])).to(self.dtype)


def tma_load(source, corner, filled, stage, wanted):
    if wanted:
        assert filled.arriving is None, "a stage is refilled before its last tile was waited for"
        _warps.assert_in_step()
        stage.value = source.tile(*map(_number, corner), np.nan)
        filled.arriving = lambda: setattr(stage, "value", source.tile(*map(_number, corner)))


def tma_store(target, corner, stage, operation=np.copyto):
    stage.assert_visible()
    _warps.writes.append(lambda: operation(target.part(*map(_number, corner)).numpy(), stage.load().handle.data))


def tma_add(target, corner, stage):
    tma_store(target, corner, stage, operator.iadd)


def await_tma_writes():
    _Partitions.running.give_way(blocked=False)
    while _warps.writes:
        _warps.writes.pop(0)()


fence_async_global = _ignored


def _init(barrier, count):
    barrier.count = int(count)
    _warps.__init__()  # a new block has nothing in flight, even after a test that failed


def _arrive(barrier):
    _warps.assert_in_step()
    barrier.arrivals += 1
    if barrier.arrivals == barrier.count:
        barrier.phase, barrier.arrivals = barrier.phase + 1, 0
    _Partitions.running.give_way(blocked=False)


def _wait(barrier, parity):
    while barrier.phase % 2 == _number(parity):
        if barrier.arriving is None:
            assert _Partitions.running is not None, "this wait would never end"
            _Partitions.running.give_way(blocked=True)
        else:
            barrier.arriving()
            barrier.phase, barrier.arriving = barrier.phase + 1, None
    if _Partitions.running is not None:
        _Partitions.running.idle_turns = 0


def _invalidate(filled):
    assert filled.arriving is None, "a load is still in flight"


mbarrier = types.SimpleNamespace(
    MBarrierLayout=_ignored, init=_init, expect=_ignored, arrive=_arrive, wait=_wait, invalidate=_invalidate
)


def mma(a, b, acc, *, use_acc=True, is_async):
    stages = [x.stage for x in (a, b) if not isinstance(x, tl.tensor)]
    for stage in stages:
        stage.assert_visible()

    def finish():
        product.result = tl.dot(a if isinstance(a, tl.tensor) else a.load(), b.load(), acc if use_acc else None)
        _warps.read.update(stages)

    product = types.SimpleNamespace(finish=finish, result=None)
    _warps.products.append(product)
    return product


def mma_wait(outstanding, deps):
    while len(_warps.products) > outstanding:
        _warps.products.pop(0).finish()
    results = [x if isinstance(x, tl.tensor) else x.result for x in deps]
    assert not any(x is None for x in results), "this wait leaves one of its products in flight"
    return results[0] if len(results) == 1 else results
