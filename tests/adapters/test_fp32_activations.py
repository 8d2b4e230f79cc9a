"""Where a CPU multiplies 16-bit weights in fp32, the layers round nothing between their input and their output."""

import pytest
import torch
from helpers import dtype_name
from tiny_models import CONFIGS, assert_fused, assert_same_outputs, base_name, batch, run_all, tiny, trio
from torch import nn

from fasttx.ops.fused import launchers
from fasttx_kernels.cpu import instruction_sets, use_instruction_set

pytestmark = [
    pytest.mark.skipif(not instruction_sets(), reason="needs the CPU kernels"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=dtype_name),
]


@pytest.fixture(autouse=True)
def _no_16_bit_products(cpu, monkeypatch):
    monkeypatch.setattr(launchers, "_HAS_AMX", False)
    earlier = use_instruction_set("avx2")
    with torch.no_grad():
        yield
    use_instruction_set(earlier)


@pytest.mark.parametrize("strided_bias", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_the_result_is_the_answer_rounded_once(dtype, norm_first, strided_bias):
    layer = nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True, norm_first=norm_first)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(dtype).eval()
    ours, _, exact = trio(model)
    if strided_bias:  # which the kernels do not read
        for linear in (ours.layers[1].linear1, ours.layers[2].linear2):
            linear.bias.data = linear.bias.repeat_interleave(2)[::2]
    x = torch.randn(3, 20, 64).to(dtype)
    result = ours(x)
    assert result.dtype == dtype
    torch.testing.assert_close(result.double(), exact(x.double()), rtol=torch.finfo(dtype).eps / 2, atol=1e-5)
    assert_fused(ours)


def test_a_layer_alone_rounds_once_too(dtype):
    ours, _, exact = trio(nn.TransformerEncoderLayer(64, 2, 96).to(dtype).eval())
    x = torch.randn(20, 3, 64).to(dtype)
    torch.testing.assert_close(ours(x).double(), exact(x.double()), rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize("other", [torch.float32, torch.float64], ids=dtype_name)
def test_weights_of_two_dtypes_raise_as_in_stock(dtype, other):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 96), 2, enable_nested_tensor=False).to(dtype).eval()
    model.layers[1].linear1.to(other)
    for twin in trio(model)[:2]:
        with pytest.raises(RuntimeError, match="dtype"):
            twin(torch.randn(20, 3, 64).to(dtype))


@pytest.mark.parametrize("prefix", CONFIGS)
def test_every_family_is_replayed_and_hands_out_its_own_dtype(dtype, prefix, layer_calls):
    models, inputs = trio(tiny(base_name(prefix), use_cache=False).to(dtype)), batch(padding="none")
    outputs = run_all(models, inputs | {"output_hidden_states": True})
    assert_same_outputs(outputs)
    models[0](**inputs)
    layer_calls.clear()
    assert torch.equal(models[0](**inputs).last_hidden_state, outputs[0].last_hidden_state)
    assert not layer_calls
    assert_fused(models[0])
