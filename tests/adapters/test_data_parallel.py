"""DataParallel's replicas give stock's results, and the outputs of `loss_only=True` can be gathered and mapped."""

import copy
import importlib
import pickle

import pytest
import torch
from accelerate.utils import convert_to_fp32, send_to_device
from stock_twins import close, labelled, twins
from tiny_models import assert_fused, computed_tokens, tiny
from torch import nn
from torch.nn.parallel import _functions, gather
from torch.utils._pytree import tree_map
from transformers.trainer_pt_utils import nested_detach

import fasttx


@pytest.fixture
def replicate(monkeypatch):
    """Return a function that makes two replicas with torch's code. Only the copies between GPUs are replaced."""

    def broadcast(tensors, devices, detach=False):
        return [[x.detach() if detach else x.clone() for x in tensors] for _ in devices]

    module = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", broadcast)
    monkeypatch.setattr(_functions.Gather, "apply", lambda device, dim, *parts: torch.hstack(parts))
    return lambda model: module.replicate(model, [0, 1])


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_loss_only_replicas_are_gathered(device, replicate, name, return_dict):
    model, stock = (m.train() for m in twins(name, device, num_hidden_layers=1, use_cache=False))
    fasttx.accelerate(model, loss_only=True)
    batches, results = [labelled(name, device) for _ in range(2)], []
    for m in (stock, model):
        outputs = [replica(**x, return_dict=return_dict) for replica, x in zip(replicate(m), batches, strict=True)]
        gathered = gather(outputs, 0)
        gathered[0].sum().backward()
        results.append((gathered[0], [p.grad for p in m.parameters()]))
    close(*results)
    with pytest.raises(RuntimeError, match="loss_only=True"):
        list(gathered[1])
    assert computed_tokens(model) == 32
    assert_fused(model)


OUTPUT_MAPS = {
    "convert_to_fp32": convert_to_fp32,
    "send_to_device": lambda output: send_to_device(output, "cpu"),
    "nested_detach": nested_detach,
    "tree_map": lambda output: tree_map(torch.clone, output),
    "methods": lambda output: {name: x.detach().float().cpu() for name, x in output.items()},
    "deepcopy": copy.deepcopy,
    "pickle": lambda output: pickle.loads(pickle.dumps(output)),
}


@pytest.mark.parametrize("name", OUTPUT_MAPS)
@torch.no_grad()
def test_loss_only_output_can_be_mapped(cpu, name):
    output = fasttx.accelerate(tiny("GPT2LMHeadModel").train(), loss_only=True)(**labelled("GPT2"))
    mapped = OUTPUT_MAPS[name](output)
    assert mapped["loss"] == output.loss
    with pytest.raises(RuntimeError, match="loss_only=True"):
        mapped["logits"].argmax(-1)


@pytest.mark.parametrize("case", ["replica", "frozen replica", "unused parameter", "default device"])
def test_encoder_zeroes_padding_only_where_stock_does(device, replicate, case):
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).to(device).eval()
    stock.requires_grad_(case == "replica")
    if case == "unused parameter":
        stock.layers[0].unused = nn.Parameter(torch.ones(1, device=device))
    model, x = fasttx.accelerate(copy.deepcopy(stock)), torch.randn(2, 5, 16, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)

    def encode(encoder):
        if case == "default device":
            with torch.device(device):
                return encoder(x, src_key_padding_mask=padding)
        return (replicate(encoder)[0] if "replica" in case else encoder)(x, src_key_padding_mask=padding)

    actual = encode(model)
    close(actual, encode(stock))
    assert actual[padding].any() == (case in ("replica", "default device"))
    assert_fused(model)
