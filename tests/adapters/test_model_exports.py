"""A trace or an export of an accelerated model gets stock's graph, and a torch mode stock's ops."""

import copy
import io

import pytest
import torch
import transformers
from helpers import needs_torchscript
from tiny_models import batch, tiny
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fasttx

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = {"vocab_size": 101, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(101, 16)
        self.layers = torch.nn.TransformerEncoder(
            torch.nn.TransformerEncoderLayer(16, 2, 24), 1, torch.nn.LayerNorm(16)
        )

    def forward(self, input_ids, attention_mask):
        return (self.layers(self.words(input_ids.T), src_key_padding_mask=attention_mask == 0),)


MODELS = {
    "bert": lambda: tiny("BertForSequenceClassification", num_hidden_layers=1),
    "llama": lambda: tiny("LlamaForCausalLM", num_hidden_layers=1, use_cache=False),
    "mpnet": lambda: tiny("MPNetModel", num_hidden_layers=1),
    "ernie": lambda: transformers.ErnieModel(transformers.ErnieConfig(**SIZE)),
    "t5": lambda: transformers.T5EncoderModel(transformers.T5Config(vocab_size=101, d_model=16, d_ff=16, num_layers=1)),
    "torch.nn": Encoder,
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask)[0]


def jit_trace(model, example):
    traced = torch.jit.trace(model, example, check_trace=False)
    return traced, [node.kind() for node in traced.inlined_graph.nodes() if node.kind().startswith(("aten", "fasttx"))]


def export(model, example, strict=False):
    program = torch.export.export(model, example, strict=strict)
    return program.module(), [str(node.target) for node in program.graph.nodes if node.op == "call_function"]


@pytest.mark.parametrize(
    "exporter",
    [
        pytest.param(jit_trace, marks=needs_torchscript),
        export,
        pytest.param(lambda *args: export(*args, strict=True), marks=pytest.mark.slow, id="strict"),
    ],
)
@pytest.mark.parametrize("name", MODELS)
def test_the_graph_is_stocks(kernels, name, exporter):
    stock = FirstOutput(MODELS[name]()).to(kernels).eval()
    ours = fasttx.accelerate(copy.deepcopy(stock), skip_padding=True)
    example, other = (tuple(batch(kernels, lengths=lengths).values()) for lengths in ((9, 5, 2), (3, 9, 9)))
    (exported, ops), (_, stock_ops) = exporter(ours, example), exporter(stock, example)
    assert ops == stock_ops
    torch.testing.assert_close(exported(*other), stock(*other))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(kernels, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    stock, file = FirstOutput(MODELS["bert"]()).to(kernels).eval(), io.BytesIO()
    example, other = (tuple(batch(kernels, lengths=lengths).values()) for lengths in ((9, 5, 2), (3, 9, 9)))
    ours = fasttx.accelerate(copy.deepcopy(stock))
    program = torch.onnx.export(ours, example, None if dynamo else file, input_names=["ids", "mask"], dynamo=dynamo)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString() if dynamo else file.getvalue())
    (logits,) = session.run(None, {"ids": other[0].cpu().numpy(), "mask": other[1].cpu().numpy()})
    torch.testing.assert_close(torch.from_numpy(logits), stock(*other).cpu())


@pytest.mark.parametrize("pre_dispatch", [False, True])
@torch.no_grad()
def test_make_fx_sees_every_op(cpu, pre_dispatch):
    model = fasttx.accelerate(tiny("BertModel", num_hidden_layers=1))

    def call(ids):
        x = model(ids).last_hidden_state
        heads = fasttx.rms_norm(x, (64,)).unflatten(2, (2, 32))
        return fasttx.attention(heads, heads, heads)

    first, second = (batch(cpu, "none")["input_ids"] for _ in range(2))
    torch.testing.assert_close(make_fx(call, pre_dispatch=pre_dispatch)(first)(second), call(second))


class DoubledNorms(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func in (torch.nn.functional.layer_norm, torch.rsqrt) else result


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_torch_mode_acts_as_it_does_on_stock(cpu, name):
    stock, inputs = MODELS[name]().eval(), batch()
    ours = fasttx.accelerate(copy.deepcopy(stock))
    without = ours(**inputs)[0]
    with DoubledNorms():
        result, expected = ours(**inputs)[0], stock(**inputs)[0]
    assert torch.equal(result, expected)
    assert not torch.allclose(result, without, atol=1e-4)


@torch.no_grad()
def test_a_torch_mode_acts_on_a_compiled_model(cpu):
    stock, inputs = MODELS["bert"]().eval(), batch()
    ours, stock = (torch.compile(x, backend="eager") for x in (fasttx.accelerate(copy.deepcopy(stock)), stock))
    without = ours(**inputs)[0]
    with DoubledNorms():
        result, expected = ours(**inputs)[0], stock(**inputs)[0]
    torch.testing.assert_close(result, expected)
    assert not torch.allclose(result, without, atol=1e-4)


@pytest.mark.parametrize("name", ["bert", "torch.nn"])
def test_checkpointing_survives_a_mode_that_sees_only_its_forward(cpu, name):
    stock, inputs = MODELS[name]().eval(), batch()
    ours = fasttx.accelerate(copy.deepcopy(stock))
    for model in (ours, stock):
        with torch.overrides.BaseTorchFunctionMode():
            checkpoint(model, **inputs, use_reentrant=False)[0][0].sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (ours, stock)), atol=1e-4, rtol=1e-4)
