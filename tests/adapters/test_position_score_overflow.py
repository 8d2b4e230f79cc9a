"""DeBERTa in fp16, with position scores that pass 65504 before scaling. Stock gives NaN there."""

import copy

import pytest
import torch
from tiny_models import assert_fused, batch, tiny

import fasttx


@pytest.mark.parametrize("key_sign", [1, -1])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_output_and_gradient_are_right(device, uses_autocast, key_sign):
    baseline, inputs = tiny("DebertaV2Model", device, num_hidden_layers=1).eval(), batch(device, lengths=(20, 20))
    attention = baseline.encoder.layer[0].attention.self
    head_size = attention.attention_head_size
    for projection, value in ((attention.query_proj, 256), (attention.key_proj, 384 * key_sign)):
        projection.weight.data[::head_size], projection.bias.data[::head_size] = 0, value
    output_gradient = torch.randn(2, 20, baseline.config.hidden_size, device=device)

    def compute_results(model):
        with torch.autocast(device, torch.float16, enabled=uses_autocast and model.dtype == torch.float32):
            output = model(**inputs)[0].double()
        (gradient,) = torch.autograd.grad(output, model.embeddings.word_embeddings.weight, output_gradient.double())
        with torch.no_grad(), torch.autocast(device, torch.float16, enabled=uses_autocast):
            return output, gradient.double(), model(**inputs)[0].double()

    model = baseline if uses_autocast else baseline.half()
    expected_results = compute_results(copy.deepcopy(model).double())
    assert compute_results(model)[0].isnan().all()
    for actual, expected in zip(compute_results(fasttx.accelerate(model)), expected_results, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()
    assert_fused(model)
