"""CUDA graphs over token buckets, in inference and training."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import pickle
import signal

import pytest
import torch
from tiny_models import assert_fused, assert_same_gradients, assert_same_outputs, batch, run_all, tiny, trio

import fasttx
from fasttx.runtime import graphs as graph_cache
from fasttx.runtime.capture import CaptureError
from fasttx.runtime.packing import bucket


def small(name, device, **overrides):
    """A classifier's first loss would set `problem_type`, and any change to the config drops the graphs."""
    return tiny(name, device, num_hidden_layers=1, problem_type="single_label_classification", **overrides)


def recorded(model):
    reading = getattr(model, "base_model", model)._fasttx.reading
    return 0 if reading is None else len(reading.graphs or ())


def test_buckets_are_few_and_nearly_full():
    sizes = {n: bucket(n) for n in range(1, 16385)}
    assert len(set(sizes.values())) == 56
    assert all(n <= size <= max(n * 1.125, n + 31) for n, size in sizes.items())


@pytest.mark.parametrize("name", ["BertModel", "GPT2LMHeadModel", "ModernBertModel"])
@torch.no_grad()
def test_one_graph_serves_many_shapes(graphs, layer_calls, name):
    models = trio(small(name, graphs), skip_padding=True)
    kept = []
    for lengths, padding in (
        ((20, 7, 13), "right"),
        ((11, 30, 2, 9), "right"),
        ((12, 12, 12), "none"),
        ((14, 14, 13), "left"),
    ):
        inputs = batch(graphs, padding, lengths)
        kept.append((run_all(models, inputs), inputs["attention_mask"].bool()))
    for outputs, rows in kept:  # no later call has overwritten an earlier result
        assert_same_outputs(outputs, rows)
    assert recorded(models[0]) == 1 and len(layer_calls) == 2
    if name == "GPT2LMHeadModel":
        ours, stock = (output.past_key_values.layers[0].values.transpose(1, 2)[rows] for output in outputs[:2])
        torch.testing.assert_close(ours, stock)
    assert_fused(models[0])


def edit_in_place(model):
    model.encoder.layer[0].attention.self.key.weight.data.mul_(-2)


def replace_data(model):
    weight = model.encoder.layer[0].output.dense.weight
    weight.data = weight.data * 2


def replace_module(model):
    model.encoder.layer[0].intermediate.intermediate_act_fn = torch.nn.ReLU()


def add_hook(model):
    model.encoder.layer[0].output.dense.register_forward_hook(
        lambda module, args, y: y * torch.arange(20, device=y.device)[:, None] / 20
    )


def change_eps(model):
    model.embeddings.LayerNorm.eps = 0.5


def transpose_data(model):
    weight = model.encoder.layer[0].attention.output.dense.weight
    weight.data = weight.data.T


def edit_position_buffer(model):
    model.embeddings.position_ids.data.copy_(model.embeddings.position_ids.flip(1))


CHANGES = [edit_in_place, replace_data, transpose_data, edit_position_buffer, replace_module, add_hook, change_eps]


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changes_to_the_model_are_noticed(graphs, change):
    models, inputs = trio(small("BertModel", graphs)), batch(graphs)
    models[0](**inputs)
    for model in models:
        change(model)
    assert_same_outputs(run_all(models, inputs))
    assert_same_outputs(run_all(models, inputs))
    assert recorded(models[0]) == (change is not add_hook)


@torch.no_grad()
def test_graphs_are_dropped_by_a_cast_and_not_copied(graphs):
    model, inputs = fasttx.accelerate(small("BertModel", graphs)), batch(graphs)
    model(**inputs)
    assert [recorded(m) for m in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))] == [1, 0, 0]
    assert recorded(model.bfloat16()) == 0
    assert model(**inputs).last_hidden_state.dtype == torch.bfloat16


def test_modes_have_graphs_of_their_own(graphs):
    models, inputs = trio(small("BertModel", graphs)), batch(graphs)
    with torch.inference_mode():
        models[0](**inputs)
    for _ in range(2):
        with torch.no_grad():
            assert_same_outputs(run_all(models, inputs))
            with torch.autocast(graphs, torch.bfloat16):
                assert_same_outputs(run_all(models, inputs))
        for model in models:
            edit_in_place(model)
    assert recorded(models[0]) == 2


@torch.no_grad()
def test_graphs_can_be_refused_and_are_bounded(graphs, monkeypatch):
    monkeypatch.setattr(graph_cache, "MAX_GRAPHS", 2)
    bounded, refusing = (
        fasttx.accelerate(small("BertModel", graphs)),
        fasttx.accelerate(small("BertModel", graphs), graphs=False),
    )
    for length in (10, 40, 70):
        for model in (bounded, refusing):
            model(**batch(graphs, lengths=(length,)))
    assert (recorded(bounded), recorded(refusing)) == (2, 0)


def test_threads(graphs):
    ours, stock, _ = trio(small("BertModel", graphs))
    batches = [batch(graphs) for _ in range(6)]

    @torch.no_grad()
    def run(inputs):
        return ours(**inputs).last_hidden_state

    run(batches[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for inputs, found in zip(batches, pool.map(run, batches), strict=True):
            torch.testing.assert_close(found, stock(**inputs).last_hidden_state)


def classified(device, lengths=(20, 7, 13)):
    return batch(device, lengths=lengths) | {"labels": torch.arange(len(lengths), device=device) % 2}


def backward(model, inputs):
    model(**inputs).loss.backward()


def test_training_accumulates_over_replays(graphs, layer_calls):
    models = trio(small("BertForSequenceClassification", graphs).train())
    for model in models:
        model.bert.embeddings.position_embeddings.requires_grad_(False)
    for lengths in ((20, 7, 13), (9, 9, 9, 9), (5, 30, 8)):
        run_all(models, classified(graphs, lengths), backward)
    assert_same_gradients(models)
    assert recorded(models[0]) == 1 and len(layer_calls) == 2


def test_two_forwards_before_one_backward_and_backward_twice(graphs):
    models, other = trio(small("BertForSequenceClassification", graphs).train()), classified(graphs)

    def step(model, inputs):
        loss = model(**inputs).loss + model(**other).loss
        with torch.no_grad():
            model(**other)
        loss.backward(retain_graph=True)
        model(**other)
        loss.backward()

    run_all(models, classified(graphs), step)
    assert_same_gradients(models)


def test_the_lease_ends_with_the_backward_or_the_loss(graphs, layer_calls):
    model, inputs = fasttx.accelerate(small("BertForSequenceClassification", graphs).train()), classified(graphs)
    kept = model(**inputs).loss
    kept.backward()
    model(**inputs)
    gc.collect()
    model(**inputs).loss.backward()
    assert len(layer_calls) == 2


def test_each_replay_draws_new_dropout_and_fires_gradient_hooks(graphs):
    model = fasttx.accelerate(
        small("BertForSequenceClassification", graphs, hidden_dropout_prob=0.3, classifier_dropout=0.0).train()
    )
    inputs, fired, losses = classified(graphs), [], []
    model.bert.encoder.layer[0].output.dense.weight.register_hook(fired.append)
    for seed in (0, 1, 2, 1, 0):
        torch.manual_seed(seed)
        losses.append(model(**inputs).loss)
        losses[-1].backward()
    assert losses[0] != losses[1] != losses[2] and losses[1] == losses[3] and torch.equal(fired[1], fired[3])
    assert losses[0] == losses[4] and torch.equal(fired[0], fired[4])  # recording used up no random number
    assert len(fired) == 5 and recorded(model) == 1


@torch.no_grad()
def test_a_torch_encoder_replays(graphs):
    stock = (
        torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 1).to(graphs).eval()
    )
    ours = fasttx.accelerate(copy.deepcopy(stock))
    for lengths in ((20, 7, 13), (11, 30, 2, 9)):
        padding = batch(graphs, lengths=lengths)["attention_mask"] == 0
        x = torch.randn(*padding.shape, 32, device=graphs)
        torch.testing.assert_close(ours(x, src_key_padding_mask=padding), stock(x, src_key_padding_mask=padding))
    assert recorded(ours) == 1


@torch.no_grad()
def test_ids_that_only_a_resized_table_holds_are_not_refused(graphs):
    models, inputs = trio(small("BertModel", graphs)), batch(graphs)
    models[0](**inputs)
    for model in models:
        table = model.embeddings.word_embeddings.weight
        table.data = torch.cat([table.data, -table.data])
    inputs["input_ids"][0, 0] = 150
    assert_same_outputs(run_all(models, inputs))


@torch.no_grad()
def test_a_stale_replay_is_thrown_away_although_another_thread_has_read_the_model_again(graphs, monkeypatch):
    models, inputs = trio(small("BertModel", graphs)), batch(graphs)
    models[0](**inputs)
    for model in models:
        replace_data(model)
    replay = graph_cache.GraphCache.replay

    def replay_and_be_overtaken(*args):
        monkeypatch.setattr(graph_cache.GraphCache, "replay", replay)
        stale = replay(*args)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(torch.no_grad()(lambda: models[0](**inputs))).result()
        return stale

    monkeypatch.setattr(graph_cache.GraphCache, "replay", replay_and_be_overtaken)
    assert_same_outputs(run_all(models, inputs))


@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2ForSequenceClassification"])
def test_every_parameter_gets_its_gradient_in_each_step_after_zero_grad(graphs, layer_calls, name):
    models = trio(small(name, graphs, use_cache=False).train())
    for _ in range(3):
        run_all(models, classified(graphs), backward)
        assert all(p.grad is not None for p in models[0].parameters())
        assert_same_gradients(models)
        for model in models:
            model.zero_grad()
    assert recorded(models[0]) == 1 and len(layer_calls) == 2


def test_training_only_the_pooler_and_the_classifier(graphs, layer_calls):
    models = trio(small("BertForSequenceClassification", graphs).train())
    for model in models:
        for part in (model.bert.embeddings, model.bert.encoder):
            part.requires_grad_(False)
    for _ in range(2):
        run_all(models, classified(graphs), backward)
    assert_same_gradients(models)
    assert recorded(models[0]) == 1 and len(layer_calls) == 2


def test_a_double_backward_passes_through_a_replay_with_its_dropout(graphs):
    model = small("BertForSequenceClassification", graphs, hidden_dropout_prob=0.3, classifier_dropout=0.0).train()
    model, inputs, grads = fasttx.accelerate(model), classified(graphs), []
    weight = model.bert.encoder.layer[0].intermediate.dense.weight
    for create_graph in (False, True):
        torch.manual_seed(1)
        grads += torch.autograd.grad(model(**inputs).loss, weight, create_graph=create_graph)
    torch.testing.assert_close(*grads)
    grads[1].square().sum().backward()
    assert weight.grad.any() and recorded(model) == 1


@pytest.mark.parametrize("training", [False, True])
def test_a_key_whose_capture_fails_runs_without_a_graph_and_is_not_tried_again(graphs, monkeypatch, training):
    models, attempts = trio(small("BertForSequenceClassification", graphs).train(training)), []

    def fail(*_):
        attempts.append(None)
        raise CaptureError

    with torch.set_grad_enabled(training):
        with monkeypatch.context() as patch:
            patch.setattr(graph_cache.Recorder, "record", fail)
            for _ in range(2):
                assert_same_outputs(run_all(models, batch(graphs)))
        assert len(attempts) == 1 and recorded(models[0]) == 0
        assert_same_outputs(run_all(models, batch(graphs, lengths=(5,))))
    assert recorded(models[0]) == 1


@torch.no_grad()
def test_an_edit_that_the_old_reading_cannot_survive(graphs):
    models, inputs = trio(small("RobertaModel", graphs)), batch(graphs)
    models[0](**inputs)

    class Holder(torch.nn.Module):
        def forward(self, **kwargs):
            return self.inner(**kwargs)

    for model in models:
        inner, model.embeddings = model.embeddings, Holder()
        model.embeddings.inner = inner
    assert_same_outputs(run_all(models, inputs))


MATMUL_FLAGS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)


@contextlib.contextmanager
def toggle_kernel_setting(name):
    if name == "deterministic":
        get_value, set_value = torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms
    elif name == "flash_sdp":
        get_value, set_value = torch.backends.cuda.flash_sdp_enabled, torch.backends.cuda.enable_flash_sdp
    else:
        get_value, set_value = (functools.partial(f, torch.backends.cuda.matmul, name) for f in (getattr, setattr))
    earlier = get_value()
    set_value(not earlier)
    try:
        yield
    finally:
        set_value(earlier)


@pytest.mark.parametrize("setting", [*MATMUL_FLAGS, "deterministic", "flash_sdp"])
def test_graph_is_not_replayed_under_other_kernel_settings(graphs, setting):
    cache, x = graph_cache.GraphCache(), torch.ones(2, device=graphs)
    cache.run("key", lambda x: (x + 1,), [x], x)
    with toggle_kernel_setting(setting):
        assert cache.replay("key", [x], x) is None
    assert cache.replay("key", [x], x)[0].tolist() == [2, 2]


@pytest.mark.parametrize("trains", [False, True])
def test_ctrl_c_waits_for_the_end_of_a_capture(graphs, trains):
    weight = torch.ones(2, device=graphs, requires_grad=trains)
    cache, calls = graph_cache.GraphCache([weight]), []

    def compute(weights):
        if not calls:
            signal.raise_signal(signal.SIGINT)
        calls.append(None)
        return weights[0] * 2

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            if trains:
                cache.train("key", compute, [weight], [], weight)
            else:
                cache.run("key", lambda: (compute([weight]),), [], weight)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(calls) == 2  # the warm-up and the capture
