"""Replaced weights and deleted models are freed at once, without another call or the cycle collector."""

import gc
import weakref

import pytest
import torch
from stock_twins import labelled
from tiny_models import assert_fused, batch, tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

import fasttx
from fasttx.ops import dispatch


@pytest.fixture(autouse=True)
def disable_collector():
    gc.disable()
    yield
    gc.enable()


def get_storage_references(module):
    return [weakref.ref(p.untyped_storage()) for p in module.parameters()]


def get_live_storage_ids(references):
    if dispatch.triton_on_cpu:  # Triton's interpreter leaves each argument's storage in a cycle of closures
        gc.collect(1)
    return {id(storage) for reference in references if (storage := reference()) is not None}


@torch.no_grad()
def run_inference(model):
    inputs = batch(model.device, "left", (4, 3))
    model(**inputs)
    model.generate(**inputs, max_new_tokens=2)


def assign_state_dict(model):
    model.load_state_dict({name: x.clone() for name, x in model.state_dict().items()}, assign=True)


def get_last_projection(model):
    return model.model.layers[-1].mlp.up_proj


REPLACEMENTS = {
    "parameter": lambda m: setattr(get_last_projection(m), "weight", nn.Parameter(get_last_projection(m).weight + 1)),
    "data": lambda m: setattr(get_last_projection(m).weight, "data", get_last_projection(m).weight.data + 1),
    "cast of a submodule": lambda m: get_last_projection(m).double(),
    "state dict": assign_state_dict,
    "submodule": lambda m: setattr(m.model.layers[-1].mlp, "up_proj", nn.Linear(64, 96, device=m.device)),
    "sliced layers": lambda m: setattr(m.model, "layers", m.model.layers[:1]),
    "deleted layer": lambda m: m.model.layers.__delitem__(1),
    "head": lambda m: setattr(m, "lm_head", nn.Linear(64, 101, device=m.device)),
    "base model": lambda m: delattr(m, "model"),
    "cast": nn.Module.double,
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_replaced_weights_are_freed_before_the_next_call(device, name):
    model = fasttx.accelerate(tiny("LlamaForCausalLM", device))
    run_inference(model)
    assert_fused(model)
    references = get_storage_references(model)
    REPLACEMENTS[name](model)
    current = {id(p.untyped_storage()) for p in model.parameters()}
    live = get_live_storage_ids(references)
    assert live <= current and len(live) < len(references)


@torch.no_grad()
def test_program_is_not_replayed_after_its_storage_is_freed(cpu):
    """Both storages wrap one NumPy array, so the fingerprint sees no change of address."""
    model, inputs = tiny("LlamaForCausalLM"), batch("cpu")
    weight = get_last_projection(model).weight
    array = weight.numpy(force=True).copy()
    weight.data = torch.from_numpy(array)
    expected = fasttx.accelerate(model)(**inputs).logits
    references = get_storage_references(get_last_projection(model))
    weight.data = torch.from_numpy(array)
    assert not get_live_storage_ids(references)
    for _ in range(3):
        torch.testing.assert_close(model(**inputs).logits, expected)
    assert_fused(model)


def test_unrelated_assignments_keep_the_description(cpu):
    model, other = (fasttx.accelerate(tiny("GPT2LMHeadModel")) for _ in range(2))
    run_inference(model)
    reading = model._fasttx.reading
    model.tie_weights()
    assign_state_dict(other)
    assert model._fasttx.reading is reading is not None


def test_compiled_module_can_assign_a_buffer(cpu):
    class Accumulator(nn.Module):
        def forward(self, x):
            self.total = self.total + x
            return self.total

    assert_fused(fasttx.accelerate(tiny("GPT2Model")))
    accumulator = Accumulator()
    accumulator.register_buffer("total", torch.zeros(()))
    compiled = torch.compile(accumulator, fullgraph=True, backend="eager")
    assert [compiled(torch.ones(())).item() for _ in range(2)] == [1, 2]


def train(model):
    model.train()(**labelled("Llama", model.device), use_cache=False).loss.backward()


def train_with_checkpointed_layers(model):
    model.gradient_checkpointing_enable()
    train(model)


def train_in_checkpoint(model):
    inputs = labelled("Llama", model.device)
    checkpoint(lambda: model(**inputs, use_cache=False).loss, use_reentrant=False).backward()


def run_with_hook(model):
    get_last_projection(model).register_forward_hook(lambda *_: None)
    run_inference(model)


def run_with_invalid_id(model):
    with pytest.raises(IndexError):
        model(torch.tensor([[1000]], device=model.device))


@pytest.mark.parametrize(
    "run",
    [run_inference, train, train_with_checkpointed_layers, train_in_checkpoint, run_with_hook, run_with_invalid_id],
)
def test_deleted_model_is_freed(device, run):
    model = fasttx.accelerate(tiny("LlamaForCausalLM", device, num_hidden_layers=1))
    assert_fused(model)
    run(model)
    references = get_storage_references(model)
    del model
    assert not get_live_storage_ids(references)


@pytest.mark.parametrize("grad", [False, True])
def test_deleted_torch_transformer_is_freed(device, grad):
    model = fasttx.accelerate(nn.Transformer(16, 2, 1, 1, 32, batch_first=True, device=device).train(grad))
    with torch.set_grad_enabled(grad):
        model(*torch.randn(2, 2, 3, 16, device=device))
    assert_fused(model)
    references = get_storage_references(model)
    del model
    assert not get_live_storage_ids(references)
