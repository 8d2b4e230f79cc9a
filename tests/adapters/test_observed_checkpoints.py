"""A checkpoint's two passes agree, although a mode, a hook or a change of the model may affect only one of them."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from stock_twins import answers, close, labelled, twins
from tiny_models import assert_fused, batch, computed_tokens, tiny
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import fasttx
from fasttx_kernels.cpu import why_unavailable

pytestmark = pytest.mark.usefixtures("cpu")
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
MASK = batch()["attention_mask"]


def with_embeddings(model, x):
    return model(inputs_embeds=x, attention_mask=MASK)[0]


def with_loss(model, x):
    return model(inputs_embeds=x, attention_mask=MASK, labels=torch.where(MASK.cumsum(1) == 3, 5, -100)).loss


def layer():
    return nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)


MODELS = {
    "layer": (layer, nn.Module.__call__),
    "stack": (lambda: nn.TransformerEncoder(layer(), 2), nn.Module.__call__),
    "bert": (lambda: tiny("BertModel", **DROPOUT), with_embeddings),
    "classifier": (lambda: tiny("BertForSequenceClassification", **DROPOUT), with_embeddings),
    "language model": (lambda: tiny("BertForMaskedLM", **DROPOUT), with_loss),
    "t5": (
        lambda: transformers.T5EncoderModel(transformers.T5Config(vocab_size=101, d_model=64, d_ff=16, num_layers=1)),
        with_embeddings,
    ),
}


def linears(model):
    return [m for m in model.modules() if type(m) is nn.Linear]


def hooked(module):
    return module.register_forward_hook(lambda *_: None)


OBSERVERS = {
    "mode": lambda model: torch.overrides.BaseTorchFunctionMode(),
    "flop counter": lambda model: FlopCounterMode(display=False),
    "hook in a layer": lambda model: hooked(linears(model)[0]),
    "hook on the pooler": lambda model: hooked(linears(getattr(model, "base_model", model))[-1]),
    "hook on the base": lambda model: hooked(getattr(model, "base_model", model)),
}


def nested_hooks(fn, x):
    def offloaded(x):
        with torch.autograd.graph.save_on_cpu():
            y = fn(x)
        return y.sin()

    return checkpoint(offloaded, x, use_reentrant=False)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "nested hooks": nested_hooks,
    "nested": lambda fn, x: checkpoint(functools.partial(checkpoint, fn, use_reentrant=False), x, use_reentrant=True),
}


def step(model, call, kind, observer, passes):
    """The output and the input's gradient. An observer that stays for both passes is entered once for each."""
    torch.manual_seed(1)
    x = torch.randn(3, 20, 64, requires_grad=True)
    with OBSERVERS[observer](model) if "forward" in passes else contextlib.nullcontext():
        y = CHECKPOINTS[kind](functools.partial(call, model), x)
    with OBSERVERS[observer](model) if "backward" in passes else contextlib.nullcontext():
        (y * torch.randn_like(y)).sum().backward()
    return y, x.grad


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("name", MODELS)
def test_the_gradient_belongs_to_the_forward_that_ran(name, observer, kind):
    make, call = MODELS[name]
    run = functools.partial(step, fasttx.accelerate(make().train()), call, kind, observer)
    unobserved, observed = run(()), run(("forward", "backward"))
    torch.testing.assert_close(run(("forward",)), observed)
    torch.testing.assert_close(run(("backward",)), unobserved)
    torch.testing.assert_close(run(()), unobserved)


def steered(model, x):
    with model.linear1.register_forward_hook(lambda module, inputs, y: 3 * y):
        return model(x)


def first_is_hooked(run, model, x):
    with hooked(model.linear1):
        y = run(model, x)
    return y + run(model, x)


def second_is_hooked(run, model, x):
    y = run(model, x)
    with hooked(model.linear1):
        return y + run(model, x)


def hooked_and_called_after(run, model, x):
    y = run(model, x)
    hooked(model.linear1)
    with torch.no_grad():
        run(model, x)
    return y


PATTERNS = {
    "a hook inside one of two": lambda run, m, x: run(functools.partial(steered, m), x) + run(m, x),
    "two calls in one": lambda run, m, x: run(lambda x: m(x) + steered(m, x), x),
    **{pattern.__name__: pattern for pattern in (first_is_hooked, second_is_hooked, hooked_and_called_after)},
}


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "nested"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_recomputation_follows_its_own_forward(pattern, kind):
    gradients = []
    for run in (CHECKPOINTS[kind], lambda fn, x: fn(x)):
        torch.manual_seed(1)
        model, x = fasttx.accelerate(layer()), torch.randn(3, 20, 64, requires_grad=True)
        PATTERNS[pattern](run, model, x).sin().sum().backward()
        gradients.append([x.grad, *(p.grad for p in model.parameters())])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_call_between_the_passes_changes_neither():
    model = fasttx.accelerate(tiny("BertModel", **DROPOUT).train())
    gradients = []
    for calls_between in (False, True):
        torch.manual_seed(1)
        x = torch.randn(3, 20, 64, requires_grad=True)
        y = checkpoint(with_embeddings, model, x, use_reentrant=True)
        if calls_between:
            with FlopCounterMode(display=False):
                with_embeddings(model, x)
        y.sin().sum().backward()
        gradients.append(x.grad)
    assert torch.equal(*gradients)
    assert computed_tokens(model) == 4 * MASK.numel()


def test_a_global_hook_sees_a_model_that_only_a_backward_calls():
    model, seen = fasttx.accelerate(layer()), []

    class CallsInBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: model(grad))

    x = torch.randn(3, 20, 64, requires_grad=True)
    checkpoint(model, x, use_reentrant=True).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        CallsInBackward.apply(x).sin().sum().backward()
    assert model.linear1 in seen


class RecomputingFunction(torch.autograd.Function):
    """Another library's checkpoint."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function, ctx.x, ctx.rng_state = function, x.detach(), torch.get_rng_state()
        return function(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad(), torch.random.fork_rng([]):
            torch.set_rng_state(ctx.rng_state)
            ctx.function(x := ctx.x.requires_grad_()).backward(grad)
        return None, x.grad


class SetupContextFunction(RecomputingFunction):
    @staticmethod
    def forward(function, x, rng_state):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function, ctx.x, ctx.rng_state = inputs[0], inputs[1].detach(), inputs[2]

    @staticmethod
    def backward(ctx, grad):
        return *RecomputingFunction.backward(ctx, grad), None


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def call_in_composable_checkpoints(function, x):
    inner = composable_checkpoint(FunctionModule(function))
    return composable_checkpoint(FunctionModule(lambda x: inner(x).sin()))(x)


def make_selective_contexts():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default, torch.ops.aten.mm.default])


ALL_CHECKPOINTS = CHECKPOINTS | {
    "function": RecomputingFunction.apply,
    "setup_context": lambda function, x: SetupContextFunction.apply(function, x, torch.get_rng_state()),
    "composable": call_in_composable_checkpoints,
    "selective": functools.partial(checkpoint, use_reentrant=False, context_fn=make_selective_contexts),
}


class UserBlock(nn.Module):
    """Has a rewritten call and a `torch.nn` replacement, neither of which keeps a state."""

    def __init__(self):
        super().__init__()
        self.attention, self.linear = nn.MultiheadAttention(64, 2, 0.2, batch_first=True), nn.Linear(64, 64)

    def forward(self, x):
        x = self.linear(self.attention(x, x, x, need_weights=False)[0])[:, None]
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.2)


ALL_MODELS = MODELS | {"user block": (UserBlock, nn.Module.__call__)}


class ScaleLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {}) * 0.5 if function is F.linear else function(*args, **kwargs or {})


class LogOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ops.append(function)
        return function(*args, **kwargs or {})


def run_step(model, call, kind, between_passes=lambda model: None, forward_context=contextlib.nullcontext):
    """Return the output and all gradients."""
    torch.manual_seed(1)
    model.zero_grad()
    x = torch.randn(3, 20, 64, requires_grad=True)
    with forward_context():
        y = ALL_CHECKPOINTS[kind](functools.partial(call, model), x)
    grad = torch.randn_like(y)
    between_passes(model)
    y.backward(grad)
    return y, x.grad, [p.grad for p in model.parameters()]


def make_model_pair(name):
    make, call = ALL_MODELS[name]
    stock = make().train()
    return fasttx.accelerate(copy.deepcopy(stock)), stock, call


@pytest.mark.parametrize("kind", ALL_CHECKPOINTS)
@pytest.mark.parametrize("name", ["stack", "language model", "t5", "user block"])
def test_function_mode_around_checkpoint_gives_stock_result(name, kind):
    *models, call = make_model_pair(name)
    close(*(run_step(model, call, kind, forward_context=ScaleLinear) for model in models))


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "function"])
@pytest.mark.parametrize("name", ["stack", "language model", "t5", "user block"])
def test_dispatch_mode_is_shown_stock_ops_in_both_passes(name, kind):
    *models, call = make_model_pair(name)
    modes = LogOps(), LogOps()
    for model, mode in zip(models, modes, strict=True):
        with mode:
            run_step(model, call, kind)
    assert modes[0].ops == modes[1].ops


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "nested"])
@pytest.mark.parametrize("name", ["layer", "user block"])
def test_mode_around_one_of_two_calls_in_a_checkpoint(name, kind):
    model, _, call = make_model_pair(name)

    def call_twice(x):
        y = call(model, x)
        with ScaleLinear():
            return y + call(model, x)

    torch.manual_seed(1)
    x = torch.randn(3, 20, 64, requires_grad=True)
    rng_state = torch.get_rng_state()
    (expected,) = torch.autograd.grad(call_twice(x).sin().sum(), x)
    torch.set_rng_state(rng_state)
    loss = CHECKPOINTS[kind](call_twice, x).sin().sum()
    for backward_context in (LogOps(), contextlib.nullcontext()):
        x.grad = None
        with backward_context:
            loss.backward(retain_graph=True)
        close(x.grad, expected)


@pytest.mark.parametrize("kind", ["selective", "setup_context"])
def test_checkpoint_that_needs_stock_ops_gets_them(kind):
    *models, call = make_model_pair("bert")
    close(*(run_step(model, call, kind) for model in models))
    assert not computed_tokens(models[0])


def test_selective_checkpointing_of_layers_runs_stock(device):
    model, stock = (m.train() for m in twins("BertForMaskedLM", device, **DROPOUT))
    fasttx.accelerate(model)
    inputs, results = labelled("BertForMaskedLM", device), []
    for m in (model, stock):
        m.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": make_selective_contexts})
        torch.manual_seed(1)
        results.append(answers(m, inputs))
    close(*results)
    assert "context_fn" in str(fasttx.explain(model).fallbacks)


def wrap_forwards(modules):
    def wrap(forward):
        return lambda *args, **kwargs: forward(*args, **kwargs)

    for module in modules:
        module.forward = wrap(module.forward)


MODEL_CHANGES = {
    "restore": fasttx.restore,
    "accelerate": functools.partial(fasttx.accelerate, skip_padding=True, loss_only=True),
    "restore and accelerate": lambda model: fasttx.accelerate(fasttx.restore(model), skip_padding=True),
    "wrap every forward": lambda model: wrap_forwards(model.modules()),
    "wrap the last linear": lambda model: wrap_forwards(linears(getattr(model, "base_model", model))[-1:]),
}


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "function"])
@pytest.mark.parametrize("change", MODEL_CHANGES)
@pytest.mark.parametrize("name", ["stack", "classifier", "language model", "t5", "user block"])
def test_change_between_passes_does_not_affect_gradients(name, change, kind):
    if name in ("t5", "user block") and why_unavailable():
        pytest.skip("needs the CPU kernels: without them this model's dropout is stock's")
    model, stock, call = make_model_pair(name)
    expected = run_step(model, call, kind)
    assert not torch.equal(expected[0], run_step(stock, call, kind)[0]), "fused dropout draws other masks"
    torch.testing.assert_close(run_step(model, call, kind, MODEL_CHANGES[change]), expected)
    if change == "restore":
        assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
        assert [vars(m).keys() for m in model.modules()] == [vars(m).keys() for m in stock.modules()]


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant", "composable"])
@pytest.mark.parametrize("name", ["stack", "language model", "t5", "user block"])
def test_first_accelerate_between_passes_does_not_affect_gradients(name, kind):
    _, stock, call = make_model_pair(name)
    torch.testing.assert_close(run_step(stock, call, kind), run_step(stock, call, kind, fasttx.accelerate))


PATCH_TARGETS = {
    "replaced class": ("user block", nn.MultiheadAttention, "forward"),
    "rewritten class": ("user block", UserBlock, "forward"),
    "rewritten function": ("user block", F, "scaled_dot_product_attention"),
    "layer": ("stack", nn.TransformerEncoderLayer, "forward"),
    "pooler": ("classifier", transformers.models.bert.modeling_bert.BertPooler, "forward"),
    "norm": ("t5", transformers.models.t5.modeling_t5.T5LayerNorm, "forward"),
    "attention function": ("t5", F, "scaled_dot_product_attention"),
}


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("target", PATCH_TARGETS)
def test_patch_between_passes_does_not_affect_gradients(monkeypatch, target, kind):
    name, owner, attribute = PATCH_TARGETS[target]
    model, _, call = make_model_pair(name)
    original = getattr(owner, attribute)

    def apply_patch(model):
        monkeypatch.setattr(owner, attribute, lambda *args, **kwargs: original(*args, **kwargs))

    torch.testing.assert_close(run_step(model, call, kind), run_step(model, call, kind, apply_patch))


@pytest.mark.parametrize("reentrant", [False, True])
def test_change_between_passes_of_checkpointed_layers(device, reentrant):
    inputs, gradients = labelled("BertForMaskedLM", device), []
    original = tiny("BertForMaskedLM", device, num_hidden_layers=1, **DROPOUT).train()
    for change in (assert_fused, fasttx.restore, MODEL_CHANGES["wrap every forward"]):
        model = fasttx.accelerate(copy.deepcopy(original))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(1)
        loss = model(**inputs).loss
        change(model)
        loss.backward()
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


def test_functional_call_in_a_reentrant_checkpoint_gets_its_gradient():
    model, gradients = fasttx.accelerate(layer()), []
    x, weight = torch.randn(3, 20, 64), torch.randn(96, 64, requires_grad=True)
    for run in (CHECKPOINTS["reentrant"], lambda function, x: function(x)):
        torch.manual_seed(1)
        run(lambda w: torch.func.functional_call(model, {"linear1.weight": 2 * w}, x), weight).sin().sum().backward()
        gradients.append(weight.grad)
        weight.grad = None
    close(*gradients)
    assert_fused(model)


@pytest.mark.parametrize("kind", ["reentrant", "non-reentrant"])
def test_checkpoint_keeps_no_restored_model_alive(request, kind):
    request.addfinalizer(gc.enable)
    gc.disable()
    models, x = [fasttx.accelerate(layer()) for _ in range(2)], torch.randn(3, 20, 64, requires_grad=True)
    outputs = [CHECKPOINTS[kind](model, x) for model in models]
    storages = [weakref.ref(fasttx.restore(model).linear1.weight.untyped_storage()) for model in models]
    for storage in storages:
        del models[0], outputs[0]
        assert storage() is None


def test_checkpointed_layers_under_torch_compile():
    torch._dynamo.reset()
    model, stock = (m.train() for m in twins("BertForMaskedLM", num_hidden_layers=1))
    fasttx.accelerate(model).gradient_checkpointing_enable()
    model.disable_input_require_grads()
    inputs = labelled("BertForMaskedLM")
    model.compile(fullgraph=True, backend="aot_eager")
    close(answers(model, inputs), answers(stock, inputs))
    assert_fused(model)


@pytest.fixture
def single_rank_mesh(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("reentrant", [False, True])
def test_change_between_passes_of_sharded_layers(single_rank_mesh, reentrant):
    inputs, gradients = labelled("LlamaForCausalLM") | {"use_cache": False}, []
    original = tiny("LlamaForCausalLM", attention_dropout=0.2).train()
    for change in (lambda model: None, fasttx.restore, lambda model: wrap_forwards(linears(model))):
        model = copy.deepcopy(original)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=single_rank_mesh)
        torch.manual_seed(1)
        loss = fasttx.accelerate(model)(**inputs).loss
        assert computed_tokens(model)
        change(model)
        loss.backward()
        gradients.append([p.grad.to_local() for p in model.parameters()])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)
