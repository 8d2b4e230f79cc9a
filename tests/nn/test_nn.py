"""`fasttx.nn` against torch.nn, on the sample inputs that torch ships and on its known traps."""

import copy
import inspect
import pickle

import changes
import pytest
import torch
from helpers import assert_like_stock, assert_within_bound, needs_torchscript
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import fasttx
from fasttx.nn import STAND_INS
from fasttx.verification import stock_copy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def slow_path():
    """Where torch's two paths disagree, the slow one counts."""
    torch.backends.mha.set_fastpath_enabled(False)
    yield
    torch.backends.mha.set_fastpath_enabled(True)


def results(module, args, kwargs):
    outputs = [y for y in tree_leaves(module(*args, **kwargs)) if y is not None]
    leaves = [x for x in (*tree_leaves((args, kwargs)), *module.parameters()) if torch.is_tensor(x) and x.requires_grad]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True) if leaves else ()


def without_dropout(module):
    for m in module.modules():
        for name in ("p", "dropout"):
            if isinstance(getattr(m, name, None), float):
                setattr(m, name, 0.0)
    return module


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "info", [info for info in module_db if info.module_cls in STAND_INS], ids=lambda info: info.name
)
def test_torchs_sample_inputs(device, slow_path, info, training):
    """The samples have a few elements each, too few for a ratio of errors: they are compared in float64 instead."""
    samples = info.module_inputs_func(info, device=device, dtype=torch.float32, requires_grad=True, training=training)
    if device == "cpu" and fasttx.ops.dispatch.triton_on_cpu:  # the interpreter takes a second for each Transformer
        samples = samples[training :: max(len(samples) // 6, 1)]
    for sample in samples:
        made, call = sample.constructor_input, sample.forward_input
        ours = without_dropout(STAND_INS[info.module_cls](*made.args, **made.kwargs).to(device).train(training))
        exact = tree_map_only(
            torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, (call.args, call.kwargs)
        )
        found, stock, expected = (
            results(ours, call.args, call.kwargs),
            results(stock_copy(ours), call.args, call.kwargs),
            results(stock_copy(ours).double(), *exact),
        )
        assert [None if x is None else (x.shape, x.dtype) for x in tree_leaves(found)] == [
            None if x is None else (x.shape, x.dtype) for x in tree_leaves(stock)
        ]
        for a, b in zip(tree_leaves(found), tree_leaves(expected), strict=True):
            if a is not None and a.numel():
                torch.testing.assert_close(a.double(), b, atol=1e-4 * max(b.abs().max().item(), 1), rtol=0)


@pytest.mark.parametrize(
    "info",
    [info for info in module_db if info.module_cls in STAND_INS and info.module_error_inputs_func],
    ids=lambda info: info.name,
)
def test_torchs_error_inputs(kernels, info):
    for case in info.module_error_inputs_func(
        info, device=kernels, dtype=torch.float32, requires_grad=False, training=True
    ):
        made, call = case.module_error_input.constructor_input, case.module_error_input.forward_input
        with pytest.raises(case.error_type, match=case.error_regex):
            STAND_INS[info.module_cls](*made.args, **made.kwargs)(*call.args, **call.kwargs)


BUILDERS = {
    "LayerNorm": lambda lib: lib.LayerNorm((3, 8)),
    "RMSNorm": lambda lib: lib.RMSNorm(8),
    "MultiheadAttention": lambda lib: lib.MultiheadAttention(8, 2, kdim=4, add_bias_kv=True),
    "TransformerEncoderLayer": lambda lib: lib.TransformerEncoderLayer(8, 2, 16),
    "TransformerDecoderLayer": lambda lib: lib.TransformerDecoderLayer(8, 2, 16),
    "TransformerEncoder": lambda lib: lib.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 2),
    "TransformerDecoder": lambda lib: lib.TransformerDecoder(lib.TransformerDecoderLayer(8, 2, 16), 2),
    "Transformer": lambda lib: lib.Transformer(8, 2, 1, 1, 16),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_changing_the_import_is_the_whole_migration(name):
    ours, stock = ((torch.manual_seed(0), BUILDERS[name](lib))[1] for lib in (fasttx.nn, nn))
    assert isinstance(ours, type(stock)) and repr(ours) == repr(stock)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), atol=0, rtol=0)
    for method in ("__init__", "forward"):
        a, b = (inspect.signature(getattr(m, method)).parameters.values() for m in (ours, stock))
        assert [(p.name, p.default, p.kind) for p in a] == [(p.name, p.default, p.kind) for p in b]
    assert type(pickle.loads(pickle.dumps(ours))) is type(ours)
    assert not any(type(m) in STAND_INS for m in ours.modules()) and fasttx.explain(ours).fallbacks == []


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"kdim": 6, "vdim": 10}, {"add_bias_kv": True, "add_zero_attn": True}, {"bias": False, "batch_first": True}],
    ids=str,
)
def test_attention_masks(device, slow_path, options, need_weights):
    ours = fasttx.nn.MultiheadAttention(16, 2, **options).to(device)
    q, k, v = (
        torch.randn(n, 3, width, device=device, requires_grad=True)
        for n, width in ((5, 16), (7, ours.kdim), (7, ours.vdim))
    )
    args = [x.transpose(0, 1) for x in (q, k, v)] if ours.batch_first else (q, k, v)
    padding, causal = (
        torch.arange(7, device=device) >= torch.tensor([[7], [3], [5]], device=device),
        torch.ones(5, 7, device=device).triu(1) > 0,
    )
    for kwargs in (
        {"key_padding_mask": padding, "attn_mask": causal},
        {
            "key_padding_mask": torch.randn(3, 7, device=device),
            "attn_mask": torch.randn(6, 5, 7, device=device, requires_grad=True),
        },
        {"attn_mask": causal, "is_causal": True, "average_attn_weights": False},
    ):
        kwargs["need_weights"] = need_weights
        torch.testing.assert_close(results(ours, args, kwargs), results(stock_copy(ours), args, kwargs))


@pytest.mark.parametrize(
    "kwargs",
    [
        {"attn_mask": torch.zeros(4, 4)},
        {"is_causal": True},
        {"key_padding_mask": torch.zeros(3, 5, dtype=torch.int64)},
        {"key_padding_mask": torch.zeros(5, 3)},
    ],
)
def test_errors_are_torchs(cpu, kwargs):
    x, errors = torch.randn(5, 3, 8), []
    for lib in (fasttx.nn, nn):
        with pytest.raises((RuntimeError, AssertionError)) as caught:
            lib.MultiheadAttention(8, 2)(x, x, x, **kwargs)
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


def padding_mask(device, kind="right"):
    mask = torch.arange(12, device=device) >= torch.tensor([[12], [4], [9]], device=device)
    return mask.flip(1) if kind == "left" else mask


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_whole_transformer_keeps_the_bound(device, dtype, norm_first):
    ours = fasttx.nn.Transformer(32, 2, 2, 2, 48, 0.0, "gelu", norm_first=norm_first).to(device, dtype)
    masks = {
        "src_key_padding_mask": padding_mask(device),
        "memory_key_padding_mask": padding_mask(device),
        "tgt_mask": torch.ones(9, 9, device=device).triu(1) > 0,
    }
    inputs = [torch.randn(n, 3, 32, device=device) for n in (12, 9)]
    assert_like_stock(
        lambda *x: ours(*x, **masks), lambda *x: stock_copy(ours).to(x[0].dtype)(*x, **masks), inputs, dtype
    )


@pytest.mark.parametrize("final_norm", [False, True])
@pytest.mark.parametrize("kind", ["right", "left", "float", "finite"])
@pytest.mark.parametrize("grad", [False, True])
def test_an_encoder_zeroes_padding_exactly_where_torchs_does(device, grad, kind, final_norm):
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    ours = fasttx.nn.TransformerEncoder(layer, 2, nn.LayerNorm(32) if final_norm else None).to(device).eval()
    x, padding = torch.randn(3, 12, 32, device=device), padding_mask(device, kind)
    if kind in ("float", "finite"):
        padding = torch.where(padding, -torch.inf if kind == "float" else -1e9, 0.0)
    with torch.set_grad_enabled(grad):
        found = ours(x, src_key_padding_mask=padding)
        torch.testing.assert_close(found, stock_copy(ours)(x, src_key_padding_mask=padding))
    assert bool((found == 0).any()) == (not grad and kind != "left")


@pytest.mark.parametrize("kind", ["right", "left"])
def test_skip_padding_packs_both_stacks(device, kind):
    stock = nn.Transformer(32, 2, 1, 2, 48, 0.0).to(device)
    ours, padding = fasttx.accelerate(copy.deepcopy(stock), skip_padding=True), padding_mask(device, kind)
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding) | {
        "tgt_key_padding_mask": padding.flip(0)
    }
    masks["tgt_mask"], shown = torch.ones(12, 12, device=device).triu(1) > 0, ~padding.flip(0).T[..., None]
    src, tgt = (torch.randn(12, 3, 32, device=device, requires_grad=True) for _ in "ab")
    found, expected = ours(src, tgt, **masks), stock(src, tgt, **masks) * shown
    grads = [
        torch.autograd.grad(y, (src, tgt, *m.parameters()), tgt.detach()) for y, m in ((found, ours), (expected, stock))
    ]
    torch.testing.assert_close((found, grads[0]), (expected, grads[1]), atol=2e-5, rtol=1e-5)
    assert fasttx.verify(ours, src, tgt, **masks).ok and fasttx.explain(ours).fallbacks == []


class Tagged(nn.TransformerEncoderLayer):
    tag = "mine"


class Doubled(nn.TransformerEncoderLayer):
    def _ff_block(self, x):
        return 2 * super()._ff_block(x)


class Users(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.Sequential(Tagged(8, 2, 16, 0.0), Doubled(8, 2, 16, 0.0), nn.RMSNorm(8))

    def forward(self, x):
        return self.parts(x)


def test_accelerate_converts_modules_inside_a_users_model(device):
    stock, x = Users().to(device), torch.randn(5, 2, 8, device=device)
    ours = pickle.loads(pickle.dumps(fasttx.accelerate(copy.deepcopy(stock))))
    assert isinstance(ours.parts[0], fasttx.nn.TransformerEncoderLayer) and ours.parts[0].tag == "mine"
    assert isinstance(ours.parts[1], Doubled) and isinstance(ours.parts[1].self_attn, fasttx.nn.MultiheadAttention)
    (reason,) = fasttx.explain(ours).fallbacks
    assert reason.startswith("Doubled: it runs Doubled._ff_block")
    torch.testing.assert_close(ours(x), stock(x))
    assert [type(m) for m in fasttx.restore(ours).modules()] == [type(m) for m in stock.modules()]


def test_hooks_inside_a_stack_fire(device):
    ours, seen = fasttx.nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0), 2).to(device), []
    x = torch.randn(5, 2, 8, device=device)
    expected = ours(x)
    for module in (ours.layers[0], ours.layers[1].linear1):
        module.register_forward_hook(lambda module, args, y: seen.append(y.shape))
    torch.testing.assert_close(ours(x), expected)
    assert seen == [(5, 2, 8), (5, 2, 16)] and fasttx.explain(ours).fallbacks


@needs_torchscript
def test_scripting_says_what_to_do():
    model = fasttx.accelerate(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    with pytest.raises(RuntimeError, match=r"fasttx\.restore"):
        torch.jit.script(model)
    torch.jit.script(fasttx.restore(model))


def test_a_model_with_nothing_to_fuse_warns():
    with pytest.warns(UserWarning, match="fused nothing in Linear"):
        fasttx.accelerate(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="got str"):
        fasttx.accelerate("bert")


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_added_positions(device, learned, batch_first):
    module = (
        fasttx.nn.LearnedPositionalEncoding(20, 8, batch_first=batch_first)
        if learned
        else fasttx.nn.SinusoidalPositionalEncoding(8, batch_first=batch_first)
    )
    module.to(device)
    table = module.weight if learned else fasttx.sinusoidal_encoding(torch.arange(20, device=device), 8)
    x, positions = (
        torch.randn(2, 5, 8, device=device),
        torch.tensor([[3], [9]], device=device) + torch.arange(5, device=device),
    )

    def run(**kwargs):
        return module(x, **kwargs) if batch_first else module(x.transpose(0, 1), **kwargs).transpose(0, 1)

    torch.testing.assert_close((run(), run(offset=4), module(x[0])), (x + table[:5], x + table[4:9], x[0] + table[:5]))
    torch.testing.assert_close((run(positions=positions), run(offset=positions[:, 0])), (x + table[positions],) * 2)
    if learned:
        run(offset=4).sum().backward()
        assert module.weight.grad[:, 0].tolist() == [0] * 4 + [2] * 5 + [0] * 11
        with pytest.raises(IndexError, match="16 to 20 do not fit a table of max_len=20"):
            run(offset=16)


@pytest.mark.parametrize(
    "make", [lambda: fasttx.nn.RotaryEmbedding(16), lambda: fasttx.nn.SinusoidalPositionalEncoding(16)]
)
def test_positions_stay_accurate_after_half(device, make):
    x = torch.randn(4, 2, 16, device=device).half()
    exact = make()(x.double(), offset=8188)
    assert_within_bound(make().half()(x, offset=8188), exact.half(), exact)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("change", [*changes.CODE_CHANGES, changes.edit_attributes, changes.edit_weights])
@pytest.mark.parametrize(
    "path",
    [
        "encoder.layers.0",
        "encoder.layers.0.self_attn",
        "encoder.norm",
        "decoder.layers.0.linear2",
        "decoder.layers.0.norm2",
    ],
)
def test_a_changed_transformer_gives_its_stock_twins_answer(cpu, monkeypatch, path, change, when):
    stock = nn.Transformer(16, 2, 1, 1, 24, 0.0)
    ours, inputs = copy.deepcopy(stock), (torch.randn(12, 3, 16), torch.randn(5, 3, 16))
    masks = dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), padding_mask("cpu"))
    if when == "after":
        fasttx.accelerate(ours)(*inputs, **masks)
    for model in (ours, stock):
        change(model, path, monkeypatch)
    if when == "before":
        fasttx.accelerate(ours)
    torch.testing.assert_close(ours(*inputs, **masks), stock(*inputs, **masks), equal_nan=True)


@pytest.mark.parametrize("method", ["_ff_block", "_sa_block"])
def test_a_subclass_of_a_stand_in_keeps_its_own_blocks(device, method):
    def build(base):
        torch.manual_seed(0)
        halved = {method: lambda *args, **kwargs: getattr(base, method)(*args, **kwargs) / 2}
        return type("Halved", (base,), halved)(16, 2, 24, 0.0).to(device)

    x = torch.randn(5, 2, 16, device=device)
    torch.testing.assert_close(build(fasttx.nn.TransformerEncoderLayer)(x), build(nn.TransformerEncoderLayer)(x))
