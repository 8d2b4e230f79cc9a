"""Tracers and exporters see plain aten ops, at sizes other than the example's too."""

import io

import pytest
import torch
from helpers import needs_torchscript

import fasttx
from fasttx.ops.dispatch import is_traced

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Everything(torch.nn.Module):
    """Every public function and position module, on `x` and `memory`, both [batch, seq, 4, 8]."""

    def __init__(self):
        super().__init__()
        self.weight, self.classes = torch.nn.Parameter(torch.randn(8)), torch.nn.Parameter(torch.randn(11, 8))
        self.learned = fasttx.nn.LearnedPositionalEncoding(64, 32)
        self.sinusoidal = fasttx.nn.SinusoidalPositionalEncoding(32, batch_first=True)
        self.rotary = fasttx.nn.RotaryEmbedding(4, interleaved=True)

    def forward(self, x, memory, key_mask, bounds, lengths, target):
        kv, tokens, slopes = memory[:, :, :2], x[0], self.weight[:4].detach().abs()
        positions = torch.arange(x.shape[1], device=x.device)
        return (
            fasttx.attention(x, x, x),
            fasttx.attention(x, kv, kv, causal=True),
            fasttx.attention(x, kv, kv, key_mask=key_mask, window=(3, 1), alibi_slopes=slopes),
            *fasttx.attention(x, x, x, bias=x[0, :, 0, 0], softcap=3.0, return_lse=True),
            fasttx.attention_weights(x, kv, key_mask=key_mask),
            fasttx.varlen_attention(tokens, tokens, tokens, bounds, bounds, x.shape[1], x.shape[1], causal=True),
            fasttx.varlen_attention(tokens, tokens, tokens, bounds, bounds + 0, 8, 8),
            fasttx.decode_attention(x[:, 0], kv, kv, lengths),
            fasttx.scaled_dot_product_attention(x, x, x),
            fasttx.layer_norm(x, [8], self.weight),
            fasttx.add_layer_norm(x, x.sin(), self.weight, None),
            fasttx.rotary(x, positions),
            fasttx.sinusoidal_encoding(positions, 7),
            fasttx.linear_cross_entropy(x[0, :, 0], self.classes, target),
            self.learned(x.flatten(2)),
            self.sinusoidal(x.flatten(2)),
            self.rotary(x),
        )


class WithRmsNorms(Everything):
    """The TorchScript exporter to ONNX does not know torch's own `rms_norm`."""

    def forward(self, x, memory, key_mask, bounds, lengths, target):
        norms = fasttx.rms_norm(x, [8], self.weight), fasttx.add_rms_norm(x, x.sin(), self.weight)
        return *Everything.forward(self, x, memory, key_mask, bounds, lengths, target), *norms


def inputs(device, batch, seq, keys, bounds):
    key_mask = torch.rand(batch, keys) > 0.3
    key_mask[:, -2:] = True
    target = torch.randint(11, (seq,))
    target[seq // 2] = -100
    tensors = (torch.randn(batch, seq, 4, 8), torch.randn(batch, keys, 4, 8), key_mask, torch.tensor(bounds))
    return tuple(x.to(device) for x in (*tensors, torch.randint(1, keys + 1, (batch,)), target))


def dynamic_shapes():
    (batch, seq, keys), bounds = torch.export.dims("batch", "seq", "keys"), torch.export.Dim("bounds", min=3)
    return [{0: batch, 1: seq}, {0: batch, 1: keys}, {0: batch, 1: keys}, {0: bounds}, {0: batch}, {0: seq}]


def example(device):
    return inputs(device, 2, 6, 6, [0, 2, 6])


def assert_serves_other_sizes(run, module, device):
    other = inputs(device, 3, 9, 13, [0, 1, 1, 8, 9])
    torch.testing.assert_close(list(run(*other)), list(module(*other)), check_device=False)


@needs_torchscript
def test_jit_trace(kernels):
    module = WithRmsNorms().to(kernels)
    traced = torch.jit.trace(module, example(kernels), check_trace=False)
    assert "fasttx::" not in str(traced.inlined_graph) and "PythonOp" not in str(traced.inlined_graph)
    assert_serves_other_sizes(traced, module, kernels)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_export(kernels, strict):
    module = WithRmsNorms().to(kernels)
    program = torch.export.export(module, example(kernels), dynamic_shapes=dynamic_shapes(), strict=strict)
    assert not [node for node in program.graph.nodes if str(node.target).startswith("fasttx")]
    assert_serves_other_sizes(program.module(), module, kernels)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(kernels, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    module, names = (WithRmsNorms if dynamo else Everything)().to(kernels).eval(), [f"input{i}" for i in range(6)]
    if dynamo:
        program = torch.onnx.export(module, example(kernels), input_names=names, dynamic_shapes=dynamic_shapes())
        saved = program.model_proto.SerializeToString()
    else:
        axes = {name: list(sizes) for name, sizes in zip(names, dynamic_shapes(), strict=True)}
        file = io.BytesIO()
        torch.onnx.export(module, example(kernels), file, input_names=names, dynamic_axes=axes, dynamo=False)
        saved = file.getvalue()
    session = runtime.InferenceSession(saved)

    def run(*tensors):
        return map(torch.tensor, session.run(None, {n: x.cpu().numpy() for n, x in zip(names, tensors, strict=True)}))

    assert_serves_other_sizes(run, module, kernels)


def test_torch_compile_keeps_the_kernels(kernels):
    graphs = []

    def op(x):
        assert not is_traced()
        return fasttx.layer_norm(x, [8])

    compiled = torch.compile(op, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    compiled(torch.randn(3, 8, device=kernels))
    assert "fasttx.add_norm" in graphs[0]
