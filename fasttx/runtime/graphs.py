"""The CUDA graphs of one model, for inference, training and generation.

A cache belongs to one reading of the model, and goes with it when the model changes. All its graphs share
one memory pool, so memory is that of the largest. In return only one runs at a time: results are copied
out under a lock, and a training forward leases the whole pool until its backward is over. A call that
finds the pool leased, or whose capture once failed, runs without a graph.

A capture changes the stream, the generator, autocast and the collector, so Ctrl-C waits for its end.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fasttx import torch_internals
from fasttx.runtime.capture import CaptureError, Recorder
from fasttx.runtime.interrupts import call_with_deferred_sigint
from fasttx_kernels import switches

MAX_GRAPHS = 64
MAX_BYTES = 2**30  # in the inputs and results of all graphs
MAX_INFERENCE_TOKENS, MAX_TRAINING_TOKENS = 16384, 4096  # past these the device hides the host's work
# A graph that continues a cache holds a copy of it, and serves one number of new tokens.
MAX_CONTINUED_BYTES, MAX_CONTINUED_TOKENS = MAX_BYTES // 8, 8

Inputs = Sequence[Tensor | None]


def available(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and switches.is_enabled("graphs", x) and Recorder.serves(x)


def suits_training() -> bool:
    """A graph's gradients all arrive at once, which would stop DDP from overlapping them with the backward."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    several_ranks = distributed and torch.distributed.get_world_size() > 1
    return not (several_ranks or torch_internals.has_saved_tensor_hooks() or torch.is_anomaly_enabled())


def _autocast(like: Tensor) -> torch.autocast:
    """The caller's autocast, without its cache of casts, which would freeze the weights into a graph."""
    kind = like.device.type
    return torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False)


def _get_kernel_settings() -> Hashable:
    """Return the global settings by which torch chooses the kernels that a capture records."""
    cuda, matmul = torch.backends.cuda, torch.backends.cuda.matmul
    return (
        matmul.fp32_precision,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction_split_k,
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_fp16_reduced_precision_reduction_split_k,
        matmul.allow_fp16_accumulation,
        cuda.preferred_blas_library(),
        torch.get_deterministic_debug_mode(),
        # The PyTorch back end calls torch's attention where the kernels decline a call.
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    )


def _key(key: Hashable, inputs: Inputs, like: Tensor) -> Hashable:
    kind = "cuda" if like.is_cuda else "cpu"
    autocast_dtype = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    return key, autocast_dtype, _get_kernel_settings(), *(x if x is None else (x.shape, x.dtype) for x in inputs)


def _copied(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.detach().clone()


class _Graph(NamedTuple):
    inputs: list[Tensor | None]
    replay: Callable[[], None]
    outputs: tuple[Tensor, ...]
    grad_output: Tensor | None = None
    replay_backward: Callable[[], None] | None = None
    reached: frozenset[int] = frozenset()  # the weights that get a gradient

    def launch(self, inputs: Inputs) -> None:
        for static, x in zip(self.inputs, inputs, strict=True):
            if static is not None and x is not None:
                static.copy_(x)
        self.replay()
        switches.used_paths.add("graphs")


class GraphCache:
    def __init__(self, weights: Sequence[Tensor] = ()) -> None:
        """`weights` is every tensor of the model that a graph may read."""
        self.weights = weights
        self.lock = threading.RLock()
        self._graphs: dict[Hashable, _Graph] = {}
        self.refused: dict[Hashable, str] = {}  # why a capture failed
        self._recorder: Recorder | None = None
        self._pinned: list[Tensor] = []  # the weights' memory: a replay that starts before a change is seen reads it
        self._gradients: Tensor | None = None  # all training graphs write to this one buffer
        self._lease: Callable[[], object] = lambda: None

    def __len__(self) -> int:
        return len(self._graphs)

    def take_turn(self, like: Tensor) -> Recorder:
        if self._recorder is None:
            self._recorder = Recorder(like.device)
        self._recorder.take_turn()
        return self._recorder

    @property
    def is_full(self) -> bool:
        held = (x for graph in list(self._graphs.values()) for x in (*graph.inputs, *graph.outputs, graph.grad_output))
        return len(self) + len(self.refused) >= MAX_GRAPHS or sum(x.nbytes for x in held if x is not None) >= MAX_BYTES

    def _may_record(self, key: Hashable) -> bool:
        return not self.is_full and key not in self.refused and self._lease() is None

    @contextlib.contextmanager
    def _recording(self, like: Tensor, grad: bool) -> Iterator[Recorder]:
        """Outside inference mode, whose tensors a later call could not refill."""
        self._pinned = self._pinned or [x.detach() for x in self.weights]
        with torch.inference_mode(False), torch.set_grad_enabled(grad), _autocast(like):
            recorder = self.take_turn(like)
            with recorder.between_captures():
                yield recorder

    def replay(self, key: Hashable, inputs: Inputs, like: Tensor) -> tuple[Tensor, ...] | None:
        """The results of a graph that `run` has recorded, or None."""
        with self.lock:
            graph = self._graphs.get(_key(key, inputs, like))
            if graph is None or self._lease() is not None:
                return None
            with self.take_turn(like).between_captures():
                graph.launch(inputs)
            return tuple(x.clone() for x in graph.outputs)

    def run(
        self, key: Hashable, fn: Callable[..., tuple[Tensor, ...]], inputs: Inputs, like: Tensor
    ) -> tuple[Tensor, ...]:
        """`fn(*inputs)` without gradients, executed once. `key` and the shapes must settle all that `fn` launches."""
        with self.lock:
            if (results := self.replay(key, inputs, like)) is not None:
                return results
            if self._may_record(key := _key(key, inputs, like)):
                return call_with_deferred_sigint(lambda: self._run_and_capture(key, fn, inputs, like))
        return fn(*inputs)

    def _run_and_capture(
        self, key: Hashable, fn: Callable[..., tuple[Tensor, ...]], inputs: Inputs, like: Tensor
    ) -> tuple[Tensor, ...]:
        with self._recording(like, False) as recorder:
            static = [_copied(x) for x in inputs]
            results = fn(*static)  # this call's results, and the warm-up that compiles the kernels
            try:
                with recorder.capturing():
                    self._graphs[key] = _Graph(static, *recorder.record(lambda: fn(*static)))
            except CaptureError as error:
                self.refused[key] = str(error)
        return results

    def train(
        self, key: Hashable, fn: Callable[..., Tensor], weights: Sequence[Tensor], inputs: Inputs, like: Tensor
    ) -> Tensor:
        """`fn(weights, *inputs)`, with gradients for `weights`, which are the same in every call."""
        with self.lock:
            key = _key(("train", key), inputs, like)
            if key not in self._graphs and self._may_record(key) and len({x.dtype for x in weights}) == 1:
                try:
                    self._graphs[key] = call_with_deferred_sigint(
                        lambda: self._record_training(fn, weights, inputs, like)
                    )
                except (
                    CaptureError,
                    torch.OutOfMemoryError,
                ) as error:  # a graph needs a second buffer for the gradients
                    self.refused[key] = str(error)
            if key in self._graphs and self._lease() is None:
                with self.take_turn(like).between_captures():
                    return _TrainingReplay.apply(self, self._graphs[key], _Rerun(fn, inputs, like), *weights)
        return fn(weights, *inputs)

    def _record_training(
        self, fn: Callable[..., Tensor], weights: Sequence[Tensor], inputs: Inputs, like: Tensor
    ) -> _Graph:
        reached: set[int] = set()
        no_autocast = torch.autocast(like.device.type, enabled=False)
        with self._recording(like, True) as recorder:
            if self._gradients is None:
                self._gradients = weights[0].new_empty(sum(_slot_sizes(weights)))
            slots, static = _slots(self._gradients, weights), [_copied(x) for x in inputs]

            def aliases() -> list[Tensor]:
                """Stand-ins on the same memory, so that a capture meets no hook, gradient or stream of the weights."""
                stand_ins = [x.detach().requires_grad_() for x in weights]
                for index, alias in enumerate(stand_ins):

                    def collect(alias: Tensor, index: int = index) -> None:
                        assert alias.grad is not None
                        slots[index].copy_(alias.grad)
                        reached.add(index)
                        alias.grad = None  # the pool gets its memory back at once

                    alias.register_post_accumulate_grad_hook(collect)
                return stand_ins

            with recorder.keeping_random_state():
                output = fn(aliases(), *static)
                grad_output = torch.zeros_like(output)
                with no_autocast:
                    output.backward(grad_output)
            with recorder.capturing():
                replay, output = recorder.record(lambda: fn(aliases(), *static))
                with no_autocast:  # retained, so that the backward can replay twice
                    replay_backward, _ = recorder.record(lambda: output.backward(grad_output, retain_graph=True))
        return _Graph(static, replay, (output.detach(),), grad_output, replay_backward, frozenset(reached))


def _slot_sizes(weights: Sequence[Tensor]) -> list[int]:
    return [-(-x.numel() // 64) * 64 for x in weights]


def _slots(flat: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    pieces = zip(flat.split_with_sizes(_slot_sizes(weights)), weights, strict=True)
    return [(piece if piece.numel() == x.numel() else piece[: x.numel()]).view(x.shape) for piece, x in pieces]


class _Rerun:
    """The forward once more without a graph, with the same dropout, for a backward that is itself differentiated."""

    def __init__(self, fn: Callable[..., Tensor], inputs: Inputs, like: Tensor) -> None:
        self.fn, self.inputs, self.autocast = fn, inputs, _autocast(like)
        self.generator = torch.cuda.default_generators[like.get_device()] if like.is_cuda else torch.default_generator
        self.random_state = self.generator.get_state()

    def __call__(self, weights: Sequence[Tensor]) -> Tensor:
        return call_with_deferred_sigint(lambda: self._run_forward(weights))

    def _run_forward(self, weights: Sequence[Tensor]) -> Tensor:
        now = self.generator.get_state()
        try:
            self.generator.set_state(self.random_state)
            with self.autocast:
                return self.fn(weights, *self.inputs)
        finally:
            self.generator.set_state(now)


class _TrainingReplay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cache: GraphCache, graph: _Graph, rerun: _Rerun, *weights: Tensor) -> Tensor:
        # Autograd drops saved tensors when no backward can follow any more, and that ends the lease.
        token = torch.empty(0, device="cpu")
        cache._lease = weakref.ref(token.untyped_storage())
        ctx.save_for_backward(token, *weights)
        ctx.cache, ctx.graph, ctx.rerun = cache, graph, rerun
        graph.launch(rerun.inputs)
        return graph.outputs[0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cache, graph, weights = ctx.cache, ctx.graph, ctx.saved_tensors[1:]
        if torch.is_grad_enabled():
            views = [x.view_as(x) for x in weights]  # the weights' own hooks fire once, in the outer backward
            return (
                None,
                None,
                None,
                *torch.autograd.grad(ctx.rerun(views), views, grad, create_graph=True, allow_unused=True),
            )
        with cache.lock, cache.take_turn(grad).between_captures():
            graph.grad_output.copy_(grad)
            graph.replay_backward()
            slots = _slots(cache._gradients.clone(), weights)
        return None, None, None, *(slot if i in graph.reached else None for i, slot in enumerate(slots))
