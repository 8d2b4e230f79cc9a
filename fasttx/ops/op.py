"""One description of a kernel's forward and backward, for eager autograd and for torch.compile.

A custom op costs twice the host time of a plain launch, so eager calls go around it.
"""

import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from fasttx.torch_internals import backward_keeps_graph, disable_autocast, is_lazy

Tensors = tuple[Tensor | None, ...]
Gradients = dict[str, Tensor | None]  # by the name of the input
Context = Any  # autograd's, which takes any attribute

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "SymInt",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    torch.dtype | None: "ScalarType?",
}
_ABSENT = torch.uint8  # a custom op cannot return None: it returns an empty tensor of this dtype


def differentiate(reference: Callable[..., Tensors], inputs: dict[str, Tensor], grads: Tensors) -> Gradients:
    """The backward of `reference(**inputs)` as autograd's own ops, which can be differentiated in turn."""
    # Aliases, so that inputs which are one tensor, or come from each other, each get their own share.
    aliases = {name: x.view_as(x) for name, x in inputs.items()}
    with disable_autocast(next(iter(inputs.values())).device.type):
        pairs = [
            (y, grad.to(y.dtype))
            for y, grad in zip(reference(**aliases), grads, strict=True)
            if y is not None and y.requires_grad and grad is not None
        ]
        if not pairs:
            return {}
        outputs, cotangents = zip(*pairs, strict=True)
        results = torch.autograd.grad(outputs, list(aliases.values()), cotangents, create_graph=True, allow_unused=True)
    return dict(zip(aliases, results, strict=True))


class Spec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype


class Wanted:
    """The inputs that need a gradient, and room for each."""

    def __init__(self, likes: Mapping[str, Tensor | Spec], device: torch.device, may_consume: bool = False) -> None:
        self._likes = likes  # a tensor to fill, or what to allocate
        self._device = device
        self.may_consume = may_consume  # whether kept outputs are dead after this backward

    def __contains__(self, name: str) -> bool:
        return name in self._likes

    def shape(self, name: str) -> torch.Size:
        return self._likes[name].shape

    def new(self, name: str) -> Tensor | None:
        like = self._likes.get(name)
        if isinstance(like, Spec):
            return torch.empty(like.shape, dtype=like.dtype, device=self._device)
        return like


class Arguments(Protocol):
    """A NamedTuple of types that a schema can name. Its first field is a tensor."""

    @property
    def train(self) -> bool:
        """Whether a backward may follow."""

    def __iter__(self) -> Iterator[Any]: ...


class Op[ArgsT: Arguments, OutputsT: Tensors]:
    """A kernel. One that has a backward also gives `keep`, `backward` and `reference`."""

    Args: Callable[..., ArgsT]  # the NamedTuple
    n_outputs: ClassVar[int] = 1
    unsaved: ClassVar[tuple[str, ...]] = ()  # inputs that `backward` does not read, and sees as None

    def allocate(self, a: ArgsT) -> OutputsT:
        raise NotImplementedError

    def forward(self, a: ArgsT, outputs: OutputsT) -> None:
        raise NotImplementedError

    def keep(self, a: ArgsT, outputs: OutputsT) -> Tensors:
        """What the backward reads besides the saved inputs."""
        return ()

    def backward(self, a: ArgsT, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        raise NotImplementedError

    def reference(self, a: ArgsT, kept: Tensors) -> Tensors:
        """The outputs in plain PyTorch, with the forward's dropout. create_graph=True differentiates this.

        Each unsaved input is zeros here, and stands for a change to the real one. Where the real
        values matter, `kept` must hold their effect, and `backward` must take a gradient for it.
        """
        raise NotImplementedError

    def __init__(self, name: str) -> None:
        self.name = name
        types = {field: _SCHEMA_TYPES[kind] for field, kind in typing.get_type_hints(self.Args).items()}
        self._fields = tuple(types)
        self._tensor_fields = [(i, field) for i, field in enumerate(types) if types[field].startswith("Tensor")]
        self._saved_indices = [i for i, field in self._tensor_fields if field not in self.unsaved]
        self.registered = self._register(", ".join(f"{kind} {field}" for field, kind in types.items()))

        def forward(ctx: Context, *args: object) -> OutputsT:
            a = self.Args(*args)
            outputs = self._run(a)
            self._remember(ctx, a, outputs)
            return outputs

        def backward(ctx: Context, *grads: Tensor | None) -> Tensors:
            return self._backward(ctx, grads, self._launch_backward)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        self._apply: Callable[..., OutputsT] = type(type(self).__name__, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def __call__(self, a: ArgsT) -> OutputsT:
        if torch.compiler.is_compiling():
            return self._unfill(self.registered(*a))
        return self._apply(*a) if a.train else self._run(a)

    def _run(self, a: ArgsT) -> OutputsT:
        outputs = self.allocate(a)
        self.forward(a, outputs)
        return outputs

    def _unfill(self, results: Tensor | Sequence[Tensor]) -> OutputsT:
        outputs = [results] if isinstance(results, Tensor) else results
        return tuple(None if x.dtype == _ABSENT else x for x in outputs)  # type: ignore[return-value]

    def _remember(self, ctx: Context, a: ArgsT, outputs: OutputsT) -> None:
        ctx.set_materialize_grads(False)
        values, needs_grad = list(a), ctx.needs_input_grad
        ctx.save_for_backward(*[values[i] for i in self._saved_indices], *self.keep(a, outputs))
        ctx.device = values[0].device
        wanted, unsaved = ctx.wanted, ctx.unsaved = {}, {}
        for i, field in self._tensor_fields:
            if (x := values[i]) is not None:
                values[i] = None
                if needs_grad[i]:
                    wanted[field] = Spec(x.shape, x.dtype)
                elif field in self.unsaved:
                    unsaved[field] = Spec(x.shape, x.dtype)
        ctx.constants = values

    def _backward(
        self, ctx: Context, grads: Tensors, first_order: Callable[[Context, ArgsT, Tensors, Tensors], Gradients]
    ) -> Tensors:
        values, saved = list(ctx.constants), ctx.saved_tensors
        for i, tensor in zip(self._saved_indices, saved, strict=False):
            values[i] = tensor
        kept = saved[len(self._saved_indices) :]
        if all(grad is None for grad in grads):
            gradients: Gradients = {}
        elif torch.is_grad_enabled():
            gradients = self._differentiate_reference(ctx, dict(zip(self._fields, values, strict=True)), kept, grads)
        else:
            gradients = first_order(ctx, self.Args(*values), kept, grads)
        return tuple([gradients.get(field) if field in ctx.wanted else None for field in self._fields])

    def _launch_backward(self, ctx: Context, a: ArgsT, kept: Tensors, grads: Tensors) -> Gradients:
        grads = tuple(
            [x.clone() if x is not None and is_lazy(x) else x for x in grads]
        )  # as from `sgn`, or `abs` twice
        return self.backward(a, kept, grads, Wanted(ctx.wanted, ctx.device, not backward_keeps_graph()))

    def _differentiate_reference(self, ctx: Context, args: dict[str, Any], kept: Tensors, grads: Tensors) -> Gradients:
        for field, spec in (ctx.wanted | ctx.unsaved).items():
            if field in self.unsaved:
                zero = torch.zeros((), dtype=spec.dtype, device=ctx.device, requires_grad=field in ctx.wanted)
                args[field] = zero.expand(spec.shape)

        def reference(**inputs: Tensor) -> Tensors:
            return self.reference(self.Args(**(args | inputs)), kept)

        return differentiate(reference, {field: args[field] for field in ctx.wanted}, grads)

    def _register(self, parameters: str) -> torch.library.CustomOpDef:
        def filled(run: Callable[[ArgsT], OutputsT]) -> Callable[..., Tensor | tuple[Tensor, ...]]:
            def call(first: Tensor, *rest: object) -> Tensor | tuple[Tensor, ...]:
                outputs = [first.new_empty(0, dtype=_ABSENT) if x is None else x for x in run(self.Args(first, *rest))]
                return tuple(outputs) if self.n_outputs > 1 else outputs[0]

            return call

        def fill_gradients(*args: Any) -> None:
            *values, kept, grads, names, into = args
            buffers = dict(zip(names.split(), into, strict=True))
            gradients = self.backward(self.Args(*values), tuple(kept), tuple(grads), Wanted(buffers, into[0].device))
            for field, buffer in buffers.items():
                if (gradient := gradients.get(field)) is None:
                    buffer.zero_()
                elif gradient is not buffer:
                    buffer.copy_(gradient)

        returns = ", ".join(["Tensor"] * self.n_outputs)
        op = torch.library.custom_op(
            f"fasttx::{self.name}", filled(self._run), mutates_args=(), schema=f"({parameters}) -> ({returns})"
        )
        op.register_fake(filled(self.allocate))
        extra = "Tensor?[] kept, Tensor?[] grads, str names, Tensor(a!)[] into"
        schema = f"({parameters.replace('Tensor ', 'Tensor? ')}, {extra}) -> ()"
        backward_op = torch.library.custom_op(
            f"fasttx::{self.name}_backward", fill_gradients, mutates_args=("into",), schema=schema
        )

        def setup_context(ctx: Context, inputs: Sequence[object], output: Tensor | Sequence[Tensor]) -> None:
            self._remember(ctx, self.Args(*inputs), self._unfill(output))

        def call_backward_op(ctx: Context, a: ArgsT, kept: Tensors, grads: Tensors) -> Gradients:
            want = Wanted(ctx.wanted, ctx.device)
            buffers = {field: want.new(field) for field in ctx.wanted}
            backward_op(*a, list(kept), list(grads), " ".join(buffers), list(buffers.values()))
            return buffers

        def backward(ctx: Context, *grads: Tensor | None) -> Tensors:
            return self._backward(ctx, grads, call_backward_op)

        op.register_autograd(backward, setup_context=setup_context)
        return op


def zeros_like(x: Tensor) -> Tensor:
    """A gradient that never arrived, without the memory."""
    return x.new_zeros(()).expand(x.shape)
