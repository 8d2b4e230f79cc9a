"""On a CPU, a model replays one recorded list of kernel calls for every batch."""

import concurrent.futures

import pytest
import torch
from helpers import freed, off_by_one
from tiny_models import assert_fused, assert_same_outputs, batch, run_all, tiny, trio

import fasttx
from fasttx_kernels import cpu as kernels

pytestmark = pytest.mark.skipif(kernels.why_unavailable() is not None, reason="needs the CPU kernels")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name", ["BertModel", "RobertaForSequenceClassification", "ModernBertModel", "GPT2LMHeadModel", "LlamaModel"]
)
@torch.no_grad()
def test_one_program_serves_every_shape(cpu, layer_calls, monkeypatch, name, dtype):
    monkeypatch.setattr("fasttx.ops.fused.launchers._HAS_AMX", False)
    models, kept = trio(tiny(name, num_labels=30).to(dtype)), []
    for lengths, padding in (((20, 7, 13), "right"), ((33,), "none"), ((14, 1, 13, 70), "left"), ((1,) * 9, "none")):
        kept.append(run_all(models, batch(cpu, padding, lengths)))
    for outputs in kept:  # no later call has overwritten an earlier result
        assert_same_outputs(outputs)
    assert len(layer_calls) == 2
    assert_fused(models[0])


@torch.no_grad()
def test_a_replay_hands_out_stocks_cache(cpu, layer_calls):
    ours, stock, _ = trio(tiny("LlamaModel"))
    for inputs in (batch(), batch(padding="left")):
        caches = (model(**inputs).past_key_values for model in (ours, stock))
        torch.testing.assert_close(*([(x.keys, x.values) for x in cache.layers] for cache in caches))
    assert len(layer_calls) == 2


@torch.no_grad()
def test_edits_take_effect_in_the_next_replay(cpu):
    models, inputs = trio(tiny("GPT2Model")), batch()
    for edit in (lambda w: None, lambda w: w.data.neg_(), lambda w: setattr(w, "data", w.data.T)):
        for model in models:
            edit(model.h[0].attn.c_proj.weight)
        assert_same_outputs(run_all(models, inputs))


@torch.no_grad()
def test_dropout_draws_anew_in_each_call(cpu):
    model, inputs = fasttx.accelerate(tiny("BertModel", hidden_dropout_prob=0.5).train()), batch()
    assert not torch.equal(model(**inputs).last_hidden_state, model(**inputs).last_hidden_state)


def test_generations_share_their_recordings(cpu, layer_calls):
    ours, stock, _ = trio(tiny("LlamaForCausalLM"))
    options = batch(padding="left") | {"max_new_tokens": 9, "eos_token_id": None}
    for inputs in (options, options | batch(padding="left", lengths=(3, 30, 8))):
        assert torch.equal(ours.generate(**inputs), stock.generate(**inputs))
    assert len(layer_calls) == 4  # one recording for prompts, and one for steps


def test_threads_replay_one_program_at_once(cpu):
    ours, stock, _ = trio(tiny("BertModel"))
    batches = [batch(lengths=(n, 30 - n)) for n in range(1, 25)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(torch.no_grad()(lambda inputs: ours(**inputs)[0]), batches))
    torch.testing.assert_close(outputs, [stock(**inputs)[0] for inputs in batches])


@torch.no_grad()
def test_a_move_that_moves_nothing_keeps_the_recording(cpu, layer_calls):
    model, inputs = fasttx.accelerate(tiny("BertModel")), batch()
    for _ in range(3):
        model.to("cpu").float()(**inputs)
    assert len(layer_calls) == 2


@pytest.mark.parametrize("place", [torch.clone, off_by_one])
@torch.no_grad()
def test_a_weight_whose_memory_was_freed_raises(cpu, place):
    model, inputs = fasttx.accelerate(tiny("BertModel")), batch()
    weight = model.encoder.layer[1].output.dense.weight
    weight.data = place(weight.data)
    model(**inputs)
    freed(weight)
    with pytest.raises(RuntimeError, match="storage may have been freed"):
        model(**inputs)


def test_the_default_device_may_be_another(cpu):
    ours, stock, _ = trio(tiny("LlamaForCausalLM"))
    options = batch(padding="left") | {"max_new_tokens": 4, "repetition_penalty": 1.3}
    with torch.device("meta"):
        tokens = ours.generate(**options)
    assert torch.equal(tokens, stock.generate(**options))
    assert_fused(ours)


@pytest.mark.parametrize("wrong", [-1, 10**6])
def test_single_texts_of_one_length_share_a_packing_but_not_their_checks(cpu, wrong):
    models = trio(tiny("BertModel"))
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            ids = torch.randint(3, 30, (1, 11))
            assert_same_outputs(run_all(models, {"input_ids": ids}))
            assert_same_outputs(run_all(models, {"input_ids": ids, "attention_mask": ids != ids[0, 4]}))
            with pytest.raises(IndexError, match=f"input_ids must lie between .* got {wrong}"):
                models[0](ids.index_fill(1, torch.tensor(3), wrong))
