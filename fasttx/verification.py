"""`verify`: one call's error beside stock's."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fasttx.accuracy import Comparison, compare
from fasttx.adapters.swap import is_swapped
from fasttx.errors import first_line
from fasttx.explanation import format_sections
from fasttx.float64 import exact_arithmetic
from fasttx.models import explain, root_module
from fasttx.nn import STAND_INS
from fasttx.runtime.interrupts import call_with_cleanup, call_with_deferred_sigint
from fasttx.runtime.state import state_of
from fasttx.stock_twin import stock_copy, to_float64
from fasttx.torch_internals import tree_map_only

__all__ = ["Verification", "named_tensors", "stock_copy", "verify"]

Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Verification:
    outputs: dict[str, Comparison]
    fallbacks: list[str]

    @property
    def ok(self) -> bool:
        return all(comparison.ok for comparison in self.outputs.values())

    def __str__(self) -> str:
        width = max(map(len, self.outputs))
        lines = [f"{name:{width}}  {'ok' if c.ok else 'TOO LARGE'}  {c}" for name, c in self.outputs.items()]
        sections = (("Error against float64", lines), ("Not fused, and so compared with itself", self.fallbacks))
        return format_sections(sections)

    __repr__ = __str__


def named_tensors(value: object, name: str = "") -> dict[str, Tensor]:
    """The floating-point tensors in an output, however they are nested."""
    if isinstance(value, Tensor):
        return {name or "output": value} if value.is_floating_point() else {}
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, tuple | list) else ()
    return {
        path: x for key, item in items for path, x in named_tensors(item, f"{name}.{key}" if name else str(key)).items()
    }


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def copied(self, dtype: torch.dtype | None = None) -> "_Call":
        """A model may fill its arguments, as it does a cache."""

        def detached(x: Tensor) -> Tensor:
            return x.detach().to(dtype) if dtype and x.is_floating_point() else x.detach()

        return _Call(*copy.deepcopy(tree_map_only(Tensor, detached, (self.args, self.kwargs))))


def _has_tensor(value: object) -> bool:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return isinstance(value, Tensor) or any(map(_has_tensor, items))


def _forward(model: nn.Module, call: _Call) -> Outputs:
    return named_tensors(model(*call.args, **call.kwargs))


def _is_sentence_model(model: nn.Module) -> bool:
    from_library = any(cls.__module__.startswith("sentence_transformers.") for cls in type(model).__mro__)
    return from_library and (hasattr(model, "encode") or hasattr(model, "predict"))


def _on_texts(model: Any, call: _Call) -> Outputs:
    """`encode` of a SentenceTransformer, or `predict` of a CrossEncoder."""
    name, method = ("embeddings", model.encode) if hasattr(model, "encode") else ("scores", model.predict)
    result = method(*call.args, **{"show_progress_bar": False, **call.kwargs, "convert_to_tensor": True})
    # `predict` widens half precision, whose rounding the bound must know of.
    return {path: x.to_dense().to(model.dtype or x.dtype) for path, x in named_tensors(result, name).items()}


def _calls_of_pipeline(pipeline: Any, call: _Call) -> list[_Call]:
    """What the pipeline asks of its model, seen on a stock copy. A `generate` becomes one forward pass."""
    pipeline, calls = copy.copy(pipeline), []
    model = pipeline.model = stock_copy(pipeline.model)
    hook = model.register_forward_pre_hook(
        lambda _, args, kwargs: calls.append(_Call(args, kwargs).copied()), prepend=True, with_kwargs=True
    )

    def generate(stock_generate: Callable[..., Any], inputs: Tensor | None = None, **kwargs: object) -> Any:
        hook.remove()
        if inputs is not None:
            kwargs[model.main_input_name] = inputs
        result = stock_generate(**kwargs)
        prompt = {name: x for name, x in kwargs.items() if isinstance(x, Tensor) and x.dim() > 1}
        if model.config.is_encoder_decoder:
            tokens = result if isinstance(result, Tensor) else result["sequences"]
            prompt["decoder_input_ids"] = tokens[:: len(tokens) // len(prompt[model.main_input_name])]
        calls.append(_Call((), prompt).copied())
        return result

    if hasattr(model, "generate"):
        model.generate = functools.partial(generate, model.generate)
    if isinstance(results := pipeline(*call.args, **call.kwargs), Iterator):  # as for a generator or a data set
        list(results)
    if not calls:
        raise ValueError(f"{type(pipeline).__name__} made no call of its model on these inputs")
    return calls


def _require_accelerated(model: nn.Module) -> None:
    """A stock model would be compared with its own copy, and so always pass."""
    has_accelerated_module = any(
        is_swapped(module) or state_of(module) is not None or isinstance(module, tuple(STAND_INS.values()))
        for module in model.modules()
    )
    if not has_accelerated_module and not explain(model).fused:
        raise ValueError(
            f"{type(model).__name__} has no accelerated module, so verify would compare stock with stock. Call "
            "fasttx.accelerate(model) first; if that fuses nothing, fasttx.explain(model) gives the reason"
        )


def _refuse_quantized(model: nn.Module) -> None:
    """These weights ignore `double()` or lose their scales in it, so the answer would be silently wrong."""
    for name, module in model.named_modules():
        own_format = any(
            type(p) is not nn.Parameter and not p.is_floating_point() for p in module.parameters(recurse=False)
        )
        if own_format or vars(module).get("is_quantized"):
            raise ValueError(
                f"verify needs the model in float64, and the quantised weights of {name or type(model).__name__} have "
                "no such form. Verify it before quantising, or compare its outputs before and after accelerate"
            )


def _run_in_float64(twin: nn.Module, run: Callable[[nn.Module, _Call], Outputs], calls: list[_Call]) -> list[Outputs]:
    try:
        to_float64(twin)
        return [run(twin, call.copied(torch.float64)) for call in calls]
    except (RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"verify needs the model in float64, where {type(twin).__name__} fails: {first_line(error)}. The usual "
            "causes are quantised weights, a cast to a fixed dtype, and a hook or patch that uses weights from outside "
            "the model"
        ) from error


def _call_in_context[T](
    make_context: Callable[[], contextlib.AbstractContextManager[object]], fn: Callable[[], T]
) -> T:
    """Return `fn()`, which Ctrl-C may interrupt. It cannot interrupt the entry into the context, or the exit."""
    stack = contextlib.ExitStack()

    def enter_and_call() -> T:
        call_with_deferred_sigint(lambda: stack.enter_context(make_context()))
        return fn()

    return call_with_cleanup(enter_and_call, lambda: call_with_deferred_sigint(stack.close))


def _compute_results(model: Any, root: nn.Module, call: _Call) -> tuple[list[_Call], *tuple[list[Outputs], ...]]:
    """Return the calls that `call` makes of `root`, and their outputs: accelerated, stock, and stock in float64."""
    calls = [call]
    run: Callable[[nn.Module, _Call], Outputs] = _forward
    if not _has_tensor(tuple(call)):
        if _is_sentence_model(root):
            run = _on_texts
        elif model is not root and callable(model):
            calls = _calls_of_pipeline(model, call)
    ours, twin = [run(root, call.copied()) for call in calls], stock_copy(root)

    def compute_references() -> tuple[list[Outputs], list[Outputs]]:
        stock = [run(twin, call.copied()) for call in calls]
        if not any(x.numel() for x in stock[0].values()):
            raise ValueError(f"{type(root).__name__} returned no floating-point tensor to compare")
        device = next(iter(stock[0].values())).device
        return stock, _call_in_context(lambda: exact_arithmetic(device), lambda: _run_in_float64(twin, run, calls))

    # The stance is for parts that the user has compiled.
    return calls, ours, *_call_in_context(lambda: torch.compiler.set_stance("force_eager"), compute_references)


def verify(model: Any, /, *args: object, **kwargs: object) -> Verification:
    """Run `model(*args, **kwargs)` as it is, as stock, and as stock in float64, in eval mode.

    Print the result, or read `.ok`. Given texts, a SentenceTransformer runs `encode` and a CrossEncoder `predict`.
    A pipeline takes its usual inputs, and its model's outputs are compared; for one that generates, those of
    a forward pass. Padded positions that come back as zeros under `skip_padding`, or from a sentence model,
    are left out. The float64 weights need memory of their own. Raises ValueError if `model` is not accelerated.
    """
    root = root_module(model)
    _require_accelerated(root)
    _refuse_quantized(root)
    call = _Call(args, kwargs)
    calls, *results = _call_in_context(lambda: _evaluating(root), lambda: _compute_results(model, root, call))
    triples: dict[str, list[Sequence[Tensor]]] = {}
    for call, *outputs in zip(calls, *results, strict=True):
        padding = _unread_padding(root, call)
        for name in outputs[2]:
            if name not in outputs[0]:
                raise ValueError(f"stock returns {name}, and the accelerated {type(root).__name__} does not")
            triples.setdefault(name, []).append(_without_skipped([x[name] for x in outputs], padding))
    comparisons = {name: compare(*_joined(of_calls), model=True) for name, of_calls in triples.items()}
    return Verification(comparisons, explain(root).fallbacks)


def _joined(triples: list[Sequence[Tensor]]) -> Sequence[Tensor]:
    """Several calls are judged as one, because the error of a few numbers is noisy."""
    if len(triples) == 1:
        return triples[0]
    return [torch.cat([x.flatten() for x in tensors]) for tensors in zip(*triples, strict=True)]


def _without_skipped(tensors: list[Tensor], padding: list[Tensor]) -> list[Tensor]:
    """Zeros in all of `tensors` at the padded positions where the first has zeros."""
    ours = tensors[0]
    for flags in padding:
        if ours.dim() > 2 and ours.shape[:2] == flags.shape and ours.shape == tensors[-1].shape:
            skipped = flags.to(ours.device) & (ours == 0).flatten(2).all(2)
            tensors = [x.masked_fill(skipped.view(*flags.shape, *(1,) * (x.dim() - 2)), 0) for x in tensors]
    return tensors


def _unread_padding(root: nn.Module, call: _Call) -> list[Tensor]:
    """The padding masks among the arguments, True at padding, in each layout that an output may have."""
    if call.args and isinstance(call.args[0], Mapping):
        arguments = dict(call.args[0])
    elif any((state := state_of(module)) is not None and state.skip_padding for module in root.modules()):
        arguments = dict(zip(_positional_names(root), call.args, strict=False)) | call.kwargs
    else:
        return []
    masks = [
        x == 0 if name.endswith("attention_mask") else x != 0
        for name, x in arguments.items()
        if isinstance(x, Tensor) and name.endswith(("attention_mask", "padding_mask")) and x.dim() == 2
    ]
    if virtual_tokens := getattr(getattr(root, "active_peft_config", None), "num_virtual_tokens", 0):
        masks += [F.pad(mask, (virtual_tokens, 0)) for mask in masks]  # prompt tuning puts them before the text
    return masks + [mask.T for mask in masks]


def _positional_names(module: nn.Module) -> list[str]:
    """By the class, since a patch on the instance often takes only `*args`."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
