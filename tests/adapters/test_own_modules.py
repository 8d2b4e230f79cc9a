"""`accelerate` routes the calls of `torch.nn.functional` in hand-written modules, and changes nothing else."""

import copy
import functools
import inspect
import io
import itertools
import pickle
import pickletools
import sys
from concurrent.futures import ThreadPoolExecutor

import own_modules as own
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_within_bound, needs_torchscript
from own_modules import ATTENTION, SPELLINGS, WIDTH
from tiny_models import assert_same_gradients, trio
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fasttx
from fasttx.adapters import functional
from fasttx.ops import break_even

pytestmark = pytest.mark.filterwarnings("ignore:fasttx fused nothing")


@pytest.fixture
def routed(monkeypatch):
    """The names of fasttx's functions that ran. No call is too small for the C++ kernels."""
    names = []

    def spy(name, function):
        def noted(*args, **kwargs):
            result = function.run(*args, **kwargs)
            names.append(name)
            return result

        monkeypatch.setitem(functional.FUNCTIONS, name, function._replace(run=noted))

    for name, function in functional.FUNCTIONS.items():
        spy(name, function)
    monkeypatch.setattr(break_even, "MIN_WORK", dict.fromkeys(break_even.MIN_WORK, 0))
    return names


@pytest.fixture
def fused(request):
    """The quickest device with kernels."""
    has_cpu_kernels = fasttx.ops.backends.why_unavailable() is None and not torch.cuda.is_available()
    return request.getfixturevalue("cpu" if has_cpu_kernels else "kernels")


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_of_torch_is_routed_and_no_other_is_loaded(fused, routed):
    source = """
lazy import torch.nn.functional as F
lazy import a_module_that_is_absent

class Lazy(nn.Module):
    def forward(self, x):
        return F.layer_norm(x, x.shape[-1:]) if x.numel() else a_module_that_is_absent.norm(x)
"""
    exec(source, namespace := {"nn": nn, "__name__": "lazy_module"})
    fasttx.accelerate(namespace["Lazy"]())(own.inputs(fused))
    assert routed == ["layer_norm"]


@pytest.mark.parametrize("cls", SPELLINGS, ids=lambda cls: cls.__name__)
def test_spellings(fused, routed, cls):
    models, x = trio(cls().to(fused)), own.inputs(fused)
    outputs = [model(x.to(model.weight.dtype)) for model in models[1:]]
    assert routed == []
    outputs.insert(0, models[0](x))
    assert_within_bound(*outputs, model=True)
    for y in outputs:
        y.mul(x).sum().backward()
    assert_same_gradients(models)
    assert sorted(set(routed)) == SPELLINGS[cls]
    explanation = fasttx.explain(models[0])
    assert explanation.fallbacks == [] and explanation.fused == [f"{cls.__name__}: F.{name}" for name in SPELLINGS[cls]]


def test_the_triton_kernels_are_reached(kernels, launches):
    fasttx.accelerate(own.Imported().to(kernels))(own.inputs(kernels))
    assert "forward.forward" in launches and any(name.startswith("norm.") for name in launches)


def test_the_model_stays_the_users(fused, routed):
    stock, x = own.Derived().to(fused), own.inputs(fused)
    before = dict(vars(F)), dict(vars(own.Short)), own.Short.forward.__code__
    model = fasttx.accelerate(nn.Sequential(copy.deepcopy(stock), own.Short().to(fused)))
    assert before == (vars(F), vars(own.Short), own.Short.forward.__code__)
    assert isinstance(model[0], own.Derived) and repr(model[0]) == repr(stock)
    assert list(model[0].state_dict()) == ["weight"] and vars(model[0]).keys() == vars(stock).keys()
    assert inspect.signature(model[1].forward) == inspect.signature(own.Short().forward)
    assert model[1].forward.__doc__ == "Attends."

    saved = pickle.dumps(model)
    names = {arg for _, arg, _ in pickletools.genops(saved) if isinstance(arg, str) and "fasttx" in arg}
    assert names == {"fasttx.pickling"}
    for twin in (copy.deepcopy(model), pickle.loads(saved), fasttx.accelerate(model)):
        routed.clear()
        twin(x)
        assert routed == [ATTENTION, "layer_norm", ATTENTION]
    assert fasttx.verify(model, x).ok

    held = model[0].forward
    routed.clear()
    assert [type(m) for m in fasttx.restore(model)] == [own.Derived, own.Short]
    assert torch.equal(held(x), stock(x)) and routed == []


def test_hooks_and_other_threads_get_torchs_functions(fused, routed):
    model, other, x, seen = fasttx.accelerate(own.Short().to(fused)), own.Short().to(fused), own.inputs(fused), []
    with ThreadPoolExecutor(2) as pool:
        with model.register_forward_hook(lambda _, args, y: seen.append(args) or pool.submit(other, y).result()):
            torch.testing.assert_close(model(x), other(own.Short.forward(model, x)))
        assert routed == [ATTENTION] and seen[0][0] is x
        assert all(torch.equal(y, model(x)) for y in pool.map(model, [x] * 4))
    assert len(routed) == 9


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


def other_code(x, *, scale):
    return F.scaled_dot_product_attention(x, x, -x)


PATCHES = {
    "F": (own.Short, lambda patch: patch(F, ATTENTION, halved(F.scaled_dot_product_attention))),
    "F, after an import": (own.Imported, lambda patch: patch(F, ATTENTION, None)),
    "under F": (own.ThroughNN, lambda patch: patch(torch, "layer_norm", halved(torch.layer_norm))),
    "imported name": (own.Imported, lambda patch: patch(own, "sdpa", halved(own.sdpa))),
    "helper": (own.HelperFunction, lambda patch: patch(own, "norm", torch.tanh)),
    "code": (own.HelperFunction, lambda patch: patch(own.attend, "__code__", other_code.__code__)),
    "defaults": (own.HelperFunction, lambda patch: patch(own.attend, "__kwdefaults__", {"scale": 2.0})),
    "method": (own.Short, lambda patch: patch(own.Short, "forward", halved(own.Short.forward))),
    "parent's method": (own.Derived, lambda patch: patch(own.Short, "forward", lambda self, x: x * x)),
    "static method": (own.HelperMethods, lambda patch: patch(own.HelperMethods, "normed", staticmethod(torch.sin))),
}


@pytest.mark.parametrize(
    ("name", "when"),
    [
        *itertools.product(PATCHES, ["before", "after"]),
        *(pytest.param(name, "compiled", marks=pytest.mark.slow) for name in ("F", "helper", "method")),
    ],
)
def test_patches_take_effect(cpu, routed, name, when):
    cls, change = PATCHES[name]
    stock, x = cls(), own.inputs()
    model, unpatched = copy.deepcopy(stock), stock(x)
    if when != "before":
        fasttx.accelerate(model)
        model = torch.compile(model, backend="eager") if when == "compiled" else model
        model(x)
    with pytest.MonkeyPatch.context() as monkeypatch:
        change(monkeypatch.setattr)
        if when == "before":
            fasttx.accelerate(model)
        torch.testing.assert_close(model(x), stock(x))
        assert torch.equal(stock(x), unpatched) == (name == "F, after an import")
    torch.testing.assert_close(model(x), unpatched)


def test_a_helper_writes_to_the_real_globals(cpu):
    model, count = fasttx.accelerate(own.HelperFunction()), own.calls
    model(own.inputs())
    assert own.calls == count + 1


def test_a_function_that_is_compared_or_stored_is_torchs(cpu, routed):
    model = fasttx.accelerate(own.ComparesIt())
    model(own.inputs())
    assert model.kept is F.layer_norm and routed == ["layer_norm"]


def test_a_function_that_is_passed_on_is_torchs_and_is_named(cpu):
    class Lazy(nn.Module):
        def forward(self, x):
            self.attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)
            return F.layer_norm(self.attend(x, x, x), x.shape[-1:])

    model = fasttx.accelerate(Lazy())
    assert f"F.{ATTENTION} stays torch's" in fasttx.explain(model).fallbacks[0]
    model(own.inputs())
    assert model.attend.func is F.scaled_dot_product_attention


def test_attention_by_hand_may_span_methods_and_a_router_is_none():
    class Split(nn.Module):
        def weights(self, x):
            return (x @ x.mT).softmax(-1)

        def forward(self, x):
            return F.layer_norm(self.weights(x) @ x, x.shape[-1:])

    class Router(nn.Module):
        def forward(self, x):
            return F.layer_norm(torch.einsum("te,edf,td->tf", (x @ self.gate).softmax(-1), self.w, x), x.shape[-1:])

    assert "matmul and softmax" in lines(Split())[1][0] and lines(Router())[1] == []


def test_a_registry_of_subclasses_sees_none_of_ours(cpu, routed):
    registry = {}

    class Registered(nn.Module):
        def __init_subclass__(cls, *, key):
            registry[key] = cls

    class Parent(Registered, key="parent"):
        def forward(self, x):
            return F.layer_norm(x, [WIDTH])

    class Child(Parent, key="child"):
        pass

    fasttx.accelerate(Child())(own.inputs())
    assert registry == {"parent": Parent, "child": Child} and routed == ["layer_norm"]


X = torch.randn(2, 2, 12, WIDTH)
ODD_CALLS = {
    "mask and causal": (ATTENTION, X, X, X, torch.rand(12, 12) > 0.3, 0.0, True),
    "mask of one dimension": (ATTENTION, X, X, X, torch.zeros(12)),
    "integer mask": (ATTENTION, X, X, X, torch.ones(12, 12, dtype=torch.long)),
    "mask too large": (ATTENTION, X, X, X, torch.zeros(13, 12)),
    "causal as a number": (ATTENTION, X, X, X, None, 0.0, 1),
    "scale by position": (ATTENTION, X, X, X, None, 0.0, False, 0.5),
    "dropout past one": (ATTENTION, X, X, X, None, 1.5),
    "two dtypes": (ATTENTION, X, X.bfloat16(), X),
    "two widths": (ATTENTION, X, X[..., :8], X),
    "two batches": (ATTENTION, X, X.repeat(2, 1, 1, 1), X.repeat(2, 1, 1, 1)),
    "no keys": (ATTENTION, X, X[:, :, :0], X[:, :, :0]),
    "no tensor": (ATTENTION, X, None, X),
    "shape as a number": ("rms_norm", X, WIDTH),
    "wrong shape": ("rms_norm", X, [8]),
    "wrong weight": ("layer_norm", X, [WIDTH], torch.ones(8)),
    "weight in another dtype": ("layer_norm", X, [WIDTH], torch.ones(WIDTH).half()),
    "tensor as a size": ("rms_norm", X, [torch.tensor(WIDTH)]),
    "float64": ("rms_norm", X.double(), [WIDTH]),
    "integers": ("rms_norm", X.long(), [WIDTH]),
}


@pytest.mark.parametrize("name", ODD_CALLS)
def test_odd_calls_get_torchs_answer_or_error(device, routed, name):
    def outcome(model):
        try:
            return model(*(x.to(device) if torch.is_tensor(x) else x for x in ODD_CALLS[name])).tolist()
        except (RuntimeError, TypeError, IndexError) as error:
            return type(error), str(error)

    assert outcome(fasttx.accelerate(own.Calls())) == outcome(own.Calls())


QUERIES = {
    "contiguous": X,
    "transposed": X.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": X.repeat(1, 1, 1, 2)[..., :WIDTH],
    "sequence first": X.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "expanded": X[:1].expand_as(X),
    "three dimensions": X[0].transpose(0, 1).contiguous().transpose(0, 1),
}


@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("name", QUERIES)
def test_attention_on_a_cpu_has_torchs_layout(cpu, routed, name, dropout_p):
    q = QUERIES[name].detach().requires_grad_()
    ours, stock = (m(ATTENTION, q, q, q, None, dropout_p) for m in (fasttx.accelerate(own.Calls()), own.Calls()))
    assert ours.stride() == stock.stride()
    if dropout_p:
        ours.mul_(2).sum().backward()


def test_autocast(fused, routed):
    models, x = trio(own.Imported().to(fused)), own.inputs(fused).bfloat16()
    with torch.autocast(fused, torch.bfloat16):
        outputs = [model(x) for model in models[:2]]
    assert outputs[0].dtype == outputs[1].dtype and routed == ["rms_norm", ATTENTION]
    assert_within_bound(*outputs, models[2](x.double()))


def test_modes_see_torchs_ops(fused, routed):
    model, x = fasttx.accelerate(own.Short().to(fused)), own.inputs(fused)
    with FlopCounterMode(display=False), torch.no_grad():
        model(x)
    with torch.overrides.BaseTorchFunctionMode():
        model(x)
    assert routed == []
    with torch.device(fused):
        model(x)
    assert routed == [ATTENTION]


@pytest.mark.parametrize("cls", [own.Imported, own.HelperMethods, own.Derived], ids=lambda cls: cls.__name__)
def test_torch_compile_keeps_the_kernels(kernels, cls):
    stock, x, graphs = cls().to(kernels), own.inputs(kernels), []
    model = fasttx.accelerate(copy.deepcopy(stock))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), stock(x))
    assert len(graphs) == 1 and "fasttx.attention" in graphs[0].code


def test_a_graph_break_in_a_routed_method(cpu):
    stock, x = own.Breaks(), own.inputs()
    torch.testing.assert_close(torch.compile(fasttx.accelerate(own.Breaks()), backend="eager")(x), stock(x))


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "jit.trace": lambda model, x: torch.jit.trace(model, x),
    "jit.script": lambda model, x: torch.jit.script(model),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", [pytest.param(x, marks=[needs_torchscript] * ("jit" in x)) for x in TRACERS])
def test_tracers_get_torchs_graph(kernels, launches, name):
    stock, x = nn.Sequential(own.Long(), own.ThroughNN()).to(kernels), own.inputs(kernels)
    for part in (stock, stock[0]):
        traced = TRACERS[name](fasttx.accelerate(copy.deepcopy(part)), x)
        launches.clear()
        assert torch.equal(traced(x), part(x)) and launches == []
        if name.startswith("jit"):
            torch.jit.save(traced, io.BytesIO())


def lines(model):
    explanation = fasttx.explain(fasttx.accelerate(model))
    return explanation.fused, explanation.fallbacks


@pytest.mark.parametrize("model", [own.Branching(flash=False), own.Einsum()], ids=["branch", "einsum"])
def test_attention_by_hand_is_named(model):
    with pytest.warns(UserWarning, match="fused nothing.*attention written as matmul and softmax"):
        fused, (_,) = lines(model)
    assert fused == [] and lines(own.Classifier()) == ([], [])


@pytest.mark.parametrize("cls", [own.HoldsIt, own.ImportsIt])
def test_a_call_out_of_reach_is_named(cls):
    fused, (reason,) = lines(model := cls())
    assert fused == [] and f"F.{ATTENTION} stays torch's, because no plain method" in reason and type(model) is cls


def test_other_obstacles_are_named(monkeypatch):
    class Reduces(own.Short):
        def __reduce__(self):
            return own.Short, ()

    class Recurses(own.Short):
        def forward(self, x):
            return super(self.__class__, self).forward(x)

    for cls, reason in ((Reduces, "its class has a metaclass"), (Recurses, "depends on the module's exact class")):
        assert reason in lines(model := cls())[1][0] and type(model) is cls
    early, late = own.Short(), fasttx.accelerate(own.Short())
    for model in (early, late):
        model.forward = functools.partial(model.forward)
    assert "call accelerate again, before" in lines(early)[1][0] and lines(late) == ([f"Short: F.{ATTENTION}"], [])
    monkeypatch.setattr(F, ATTENTION, halved(F.scaled_dot_product_attention))
    assert lines(late)[0] == [] and "that function is patched" in lines(late)[1][0]


def test_modules_of_torch_are_not_the_users():
    model = fasttx.accelerate(nn.Sequential(nn.GroupNorm(1, 2), torch.ao.nn.quantizable.MultiheadAttention(8, 2)))
    assert not any("F." in line for line in fasttx.explain(model).fused)
