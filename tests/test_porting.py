"""The hand-written GPT of the examples gives stock's loss and gradients, accelerated and ported."""

import importlib
from pathlib import Path

import pytest
import torch
from helpers import assert_within_bound
from tiny_models import trio

import fasttx


@pytest.mark.newest_only
def test_each_form_keeps_the_bound(fast_device, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    example = importlib.import_module("port_gpt")
    accelerated, stock, exact = trio(example.GPT(example.Shape(300, 128, 2, 2, 128)).to(fast_device))
    ported, ids = example.port(stock), torch.randint(300, (2, 129), device=fast_device)
    results = []
    for model in (accelerated, ported, stock, exact):
        model(ids[:, :-1], ids[:, 1:]).backward()
        rename = str if model is ported else example.ported_name
        results.append({rename(name): p.grad for name, p in model.named_parameters()} | {"logits": model(ids[:, 1:])})
    for ours in results[:2]:
        for name, x in ours.items():
            assert_within_bound(x, results[2][name], results[3][name], name, gradient=name != "logits", model=True)
    assert fasttx.explain(accelerated).fused == [
        "Norm: F.layer_norm (x5)",
        "Attention: F.scaled_dot_product_attention (x2)",
    ]
    assert fasttx.explain(ported).fallbacks == [] and "TransformerEncoder" in fasttx.explain(ported).fused
