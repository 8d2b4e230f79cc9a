"""Reads modules as parts of the block, and refuses whatever cannot be shown to be stock.

A module is read as data if it is stock and nothing hooks it. One that is known to treat each token alone is
called as it is, on packed tokens. Any other makes the whole call run stock code.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from fasttx import torch_internals
from fasttx.ops.dispatch import is_plain
from fasttx.ops.linear import Opaque, Weights
from fasttx.reference.norm import NO_NORM, Norm
from fasttx.runtime import provenance
from fasttx.runtime.forward_wrappers import find_forward_autocasts
from fasttx.runtime.graphs import GraphCache
from fasttx.runtime.known_modules import READERS, SCALED_BY_BATCH, SEE_NO_TOKENS, TOKEN_WISE, TOKEN_WISE_LORA, hooks_on
from fasttx.runtime.programs import ProgramCache
from fasttx.runtime.stack import Layer, Linear, NormPart, Stack, Table, WeightsView
from fasttx.runtime.unsupported import Unsupported
from fasttx.runtime.verdicts import Judged, judge_function, judge_method


def patched_code(path: str, patched: str) -> Unsupported:
    return Unsupported(f"{path} runs {patched}, which is not its library's code; use the stock one to fuse it")


def _class_name(m: object) -> str:
    package = type(m).__module__.partition(".")[0]
    return type(m).__name__ + ("" if package in ("torch", "transformers", "__main__") else f" from {package}")


def _is_overridden(m: Any, name: str, allow_autocast: bool) -> bool:
    if not provenance.is_shadowed(m, name):
        return False
    return not (allow_autocast and name == "forward" and find_forward_autocasts(m) is not None)


def is_observed(m: nn.Module, allow_autocast: bool = False) -> bool:
    """Whether someone else's code sees what goes into `m` and what comes out.

    With `allow_autocast`, the wrappers in `forward_wrappers` do not count: the caller applies their effect.
    """
    is_wrapped = _is_overridden(m, "forward", allow_autocast) or judge_method(type(m)).patched is not None
    return is_wrapped or hooks_on(m) == "unknown" or torch_internals.has_global_hooks()


def patched_method(m: nn.Module) -> str | None:
    """For a module that is checked in every call, once that has reached fasttx's `forward`: what is not stock."""
    verdict = judge_method(type(m), entered=True)
    for name in verdict.methods:
        if provenance.is_shadowed(m, name):
            return name
    return verdict.patched


def named_activation(fn: object) -> str | None:
    if isinstance(fn, functools.partial) and not fn.args and fn.keywords == {"approximate": "tanh"}:
        return "gelu_tanh" if named_activation(fn.func) == "gelu" else None
    for name in ("gelu", "relu", "silu"):
        if fn is getattr(F, name):
            return name if _is_torchs(name) else None
    return None


@torch_internals.assume_constant_result
def _is_torchs(name: str) -> bool:
    fn = getattr(F, name)
    return fn.__name__ == name and (inspect.isbuiltin(fn) or provenance.judge_function(fn).patched is None)


class Inspector:
    """One reading of a model. It gathers what the reading depends on, for the fingerprint.

    Each `path` names a module in messages.
    """

    def __init__(self, use_graphs: bool = False, is_for_one_call: bool = True) -> None:
        self.use_graphs, self.is_for_one_call = use_graphs, is_for_one_call
        self.graphs: GraphCache | None = None
        self.settings: list[dict[Any, Any]] = []
        self.code: list[provenance.Bindings] = []
        self.called: list[str] = []  # the parts that are called as they are
        self.scaled_by_batch: str | None = None  # a part whose result depends a little on the other tokens
        self._tensors: list[Tensor] = []
        self._is_all_data = True
        self._verdicts: dict[tuple[type, str, bool], Judged] = {}

    def _noted(self, verdict: Judged) -> Judged:
        if verdict.bindings is not None:
            self.code.append(verdict.bindings)
        return verdict

    def _verdict(self, cls: type, method: str, entered: bool) -> Judged:
        key = (cls, method, entered)
        if key not in self._verdicts:
            self._verdicts[key] = self._noted(judge_method(*key))
        return self._verdicts[key]

    def class_origin(self, cls: type, path: str, method: str = "forward", entered: bool = False) -> str:
        """Where the stock `method` is defined. Raises if it, or anything that it reaches, is not stock."""
        origin, patched, _, _ = self._verdict(cls, method, entered)
        if patched is not None:
            raise patched_code(path, patched)
        return origin

    def origin(
        self, m: object, path: str, method: str = "forward", entered: bool = False, allow_autocast: bool = False
    ) -> str:
        """The same for an instance. `entered` is for a module whose call has reached fasttx already.

        `allow_autocast` is as in `is_observed`.
        """
        origin = self.class_origin(type(m), path, method, entered)
        for name in self._verdict(type(m), method, entered).methods:
            if _is_overridden(m, name, allow_autocast):
                raise Unsupported(f"{path} has a {name} of its own on the instance; delete that attribute to fuse it")
        if isinstance(m, nn.Module) and not entered and torch_internals.is_compiled(m):
            raise Unsupported(f"{path} is compiled; compile the whole model or none of it")
        return origin

    def methods(self, m: nn.Module) -> Collection[str]:
        """The methods and properties that the `forward` of an entered module reaches."""
        return self._verdict(type(m), "forward", True).methods

    def function(self, fn: object, what: str) -> str:
        """Where the stock function `fn` is defined."""
        origin, patched, _, _ = self._noted(judge_function(fn))
        if patched is not None:
            raise patched_code(what, patched)
        return origin

    def require(self, m: nn.Module, path: str, origin: str, may_be_sharded: bool = False) -> None:
        """`m` is a container whose `forward`, defined at `origin`, the caller restates."""
        if self.origin(m, path) != origin:
            expected = origin.split(".")[-2]
            raise Unsupported(f"{path} is a {type(m).__name__}; only a stock {expected} is fused there")
        self._require_hooks(m, path, ("none", "sharding") if may_be_sharded else ("none",))

    def _require_hooks(self, m: nn.Module, path: str, allowed: Collection[str]) -> None:
        if hooks_on(m) not in allowed:
            raise Unsupported(f"{path} has a hook, which must see stock's tensors; remove it to fuse the model")

    def require_token_wise(self, m: nn.Module, path: str, containers: Collection[str] = ()) -> None:
        """`m` and all inside it treat each token alone, or are among the `containers` that the caller knows."""
        self._require_hooks(m, path, ("none", "sharding", "token-wise"))
        if type(m) not in (nn.ModuleDict, nn.ModuleList, nn.ParameterDict):
            origin = self.origin(m, path)
            variants = [type(x).__name__ for x in vars(m).get("lora_variant", {}).values()]
            if origin in SCALED_BY_BATCH:
                self.scaled_by_batch = self.scaled_by_batch or path
            known = origin in READERS or origin in TOKEN_WISE or origin in containers
            if (
                not known
                or len(vars(m).get("normalized_shape", ())) > 1
                or any(x not in TOKEN_WISE_LORA for x in variants)
            ):
                raise Unsupported(
                    f"{path} is a {_class_name(m)}, which may mix tokens; use a stock module there to fuse the model"
                )
        for name, child in torch_internals.children(m).items():
            if child is not None and name not in SEE_NO_TOKENS:
                self.require_token_wise(child, f"{path}.{name}", containers)

    def require_independent_tokens(self) -> None:
        """Leaving out a token, in the parts that were read so far, changes nothing for the others."""
        if self.scaled_by_batch is not None:
            raise Unsupported(
                f"{self.scaled_by_batch} is quantised by the whole batch; use float weights to skip padding"
            )

    def read(self, m: nn.Module, path: str) -> Any:
        """What `m` computes, as data, or None if it has to be called."""
        if not isinstance(m, nn.Module):
            raise Unsupported(f"{path} is a {_class_name(m)}, which may mix tokens; use a stock module there")
        self.require_token_wise(m, path)
        reader = READERS.get(self.origin(m, path))
        if reader is None or hooks_on(m) != "none" or torch_internals.children(m):
            return None
        self._is_all_data = self._is_all_data and not torch_internals.is_sharded(m)
        part = reader(m)
        tensors = [x for x in part if isinstance(x, Tensor)] if isinstance(part, tuple) else []
        if not all(is_plain(x) for x in tensors):
            if not torch_internals.is_sharded(m):  # a quantised weight, which may quantise its input too
                self.scaled_by_batch = self.scaled_by_batch or path
            return None
        self._tensors += tensors
        return part

    def tensor(self, x: Tensor, path: str) -> Tensor:
        """A parameter or buffer that the caller reads itself."""
        if not is_plain(x):
            raise Unsupported(f"{path} is a {type(x).__name__}; only a plain tensor is fused there")
        self._tensors.append(x)
        return x

    def matrix(self, m: nn.Module, path: str, shape: tuple[int, int]) -> Tensor:
        """The weight of a table whose rows the caller picks itself."""
        table = self.read(m, path)
        if not isinstance(table, Table) or table[1:] != (None, None) or table.weight.shape != shape:
            raise Unsupported(f"{path} is no plain {shape[0]} x {shape[1]} Embedding; use one to fuse the model")
        return table.weight

    def calls(self, m: Any, path: str | None = None) -> Any:
        """`m` will be called, so no recording can hold the stack. With a `path`, `explain` says so."""
        self._is_all_data = False
        if path is not None and not torch_internals.is_sharded(m):
            self.called.append(f"{path} ({_class_name(m)})")
        return m

    def linear(self, m: nn.Module, path: str) -> Linear:
        part = self.read(m, path)
        if not isinstance(part, Weights | WeightsView):
            return self.calls(m, path)
        if part.weight.dim() != 2 or (part.bias is not None and part.bias.shape != (features(part)[1],)):
            raise Unsupported(f"the weight and bias of {path} do not fit each other; give them matching shapes")
        return part

    def norm(self, m: nn.Module | None, path: str, width: int | None) -> NormPart:
        part = NO_NORM if m is None else self.read(m, path)
        if not isinstance(part, Norm):
            return self.calls(m, path)
        shapes = [x.shape for x in (part.weight, part.bias) if x is not None]
        if m is not None and "normalized_shape" in vars(m):
            shapes.append(vars(m)["normalized_shape"])
        return part if all(tuple(shape) == (width,) for shape in shapes) else self.calls(m, path)

    def activation(self, m: Any, path: str) -> str | Opaque:
        name = named_activation(m) if not isinstance(m, nn.Module) else None
        if name is None and not isinstance(m, nn.Module):
            raise Unsupported(f"{path} is a function that fasttx does not know; use a stock activation module there")
        part = name or self.read(m, path)
        return part if isinstance(part, str) else self.calls(m, path)

    def dropout(self, m: nn.Module | None, path: str) -> float:
        part = NO_NORM if m is None else self.read(m, path)
        if not (part is NO_NORM or (isinstance(part, float) and 0 <= part <= 1)):
            raise Unsupported(f"{path} is a {type(m).__name__}; only a plain Dropout or Identity is fused there")
        return part if isinstance(part, float) else 0.0

    def require_fitting_widths(self, layer: Layer, width: int, path: str) -> None:
        """Where shapes do not fit, stock code raises the error, or broadcasts."""
        a, f = layer.attention, layer.feed_forward
        inner = [features(linear)[1] or 0 for linear in f.up]
        attended = sum(features(linear)[1] or 0 for linear in a.qkv) - 2 * a.kv_heads * a.head_dim
        expected: list[tuple[Linear, tuple[int | None, int | None]]]
        expected = [(linear, (width, None)) for linear in (*a.qkv, *f.up)]
        expected += [(a.out, (attended, width)), (f.down, (sum(inner) // (1 + f.gated) or None, width))]
        for linear, shape in expected:
            if len(set(inner)) > 1 or any(x and y and x != y for x, y in zip(features(linear), shape, strict=True)):
                raise Unsupported(f"the projections of {path} do not fit each other; make their sizes agree to fuse it")

    @property
    def has_one_dtype(self) -> bool:
        """Of the matrices that were read."""
        return len({x.dtype for x in self._tensors if x.dim() == 2 and x.is_floating_point()}) <= 1

    def finish(self, stack: Stack) -> Stack:
        """`stack` with what the reading has gathered: the weights that train, and a place for recordings."""
        if any(x.device != stack.like.device for x in self._tensors):
            raise Unsupported("its weights lie on several devices; move the model to one")
        if self.is_for_one_call or not self._is_all_data:
            return stack
        weights = tuple({id(x): x for x in self._tensors}.values())
        self.graphs = GraphCache(weights) if self.use_graphs else None
        trained = tuple(x for x in weights if x.requires_grad)
        return stack._replace(
            graphs=self.graphs, programs=ProgramCache(weights), trained=trained, may_widen=self.has_one_dtype
        )


def features(linear: Linear) -> tuple[int | None, int | None]:
    """The widths of a projection's input and output, where they are known."""
    if isinstance(linear, Weights | WeightsView):
        rows, columns = linear.weight.shape
        return (rows, columns) if isinstance(linear, WeightsView) and linear.transposed else (columns, rows)
    if hasattr(linear, "out_features"):
        return getattr(linear, "in_features", None), linear.out_features
    return getattr(linear, "nx", None), getattr(linear, "nf", None)
