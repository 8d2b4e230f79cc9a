"""The last layer computes only the positions that are read."""

import pytest
import torch
from stock_twins import close, twins
from tiny_models import assert_fused, assert_same_gradients, assert_same_outputs, batch, run_all, tiny, trio

import fasttx
from fasttx.ops.backends.plain_cpu import PlainCpuBackend
from fasttx.runtime import read_rows


@pytest.fixture
def projected(reference, monkeypatch):
    """The rows and the columns of each product."""
    shapes, project = [], PlainCpuBackend.project

    def noted(self, x, projections):
        y = project(self, x, projections)
        shapes.append((y.shape[:-1].numel(), y.shape[-1]))
        return y

    monkeypatch.setattr(PlainCpuBackend, "project", noted)
    return shapes


@pytest.mark.parametrize(("padding", "tokens"), [("right", 40), ("none", 60)])
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "GPT2ForSequenceClassification"])
def test_only_the_pooled_rows_get_a_query(projected, name, padding, tokens):
    trio(tiny(name, num_hidden_layers=1, use_cache=False))[0](**batch("cpu", padding))
    assert projected[:5] == [(3, 64), (tokens, 128), (3, 64), (3, 96), (3, 64)]


@pytest.mark.parametrize("padding", ["right", "left", "holes", "none"])
@pytest.mark.parametrize("prefix", ["Bert", "Mistral", "GPTNeoX"])
def test_a_classifier_keeps_the_bound(device, prefix, padding):
    models = trio(tiny(f"{prefix}ForSequenceClassification", device, num_hidden_layers=1, use_cache=False))
    inputs = batch(device, padding, (12, 3, 9))
    inputs["input_ids"][0, 8:] = 1  # a decoder pools column 7, although the mask goes on

    def step(model, inputs):
        with torch.no_grad():
            replayed = model(**inputs).logits
        trained = model(**inputs).logits
        trained.square().sum().backward()
        return replayed, trained

    assert_same_outputs(run_all(models, inputs, step))
    assert_same_gradients(models)
    assert_fused(models[0])


@pytest.mark.parametrize("padding", ["right", "none"])
def test_a_masked_token_loss_finishes_only_the_labelled_rows_and_the_pooled(projected, padding):
    models = trio(tiny("BertForPreTraining", num_hidden_layers=1).train(), loss_only=True)
    inputs = batch("cpu", padding) | {
        "labels": torch.full((3, 20), -100),
        "next_sentence_label": torch.tensor([0, 1, 1]),
    }
    inputs["labels"][[0, 0, 1, 2], [0, 5, 9, 2]] = 7  # one is pooled too, and one may lie in the padding
    run_all(models, inputs, lambda model, inputs: model(**inputs).loss.backward())
    assert projected[1:4] == [(7, 64), (7, 96), (7, 64)]
    assert_same_gradients(models)


@pytest.mark.parametrize("loss_only", [False, True])
def test_sparse_labels_on_a_device_without_nonzero_static(device, monkeypatch, loss_only):
    monkeypatch.setattr(read_rows, "STATIC_NONZERO_DEVICES", ())
    monkeypatch.delattr(torch, "nonzero_static")
    model, stock = (m.train() for m in twins("BertForMaskedLM", device, num_hidden_layers=1))
    inputs = batch(device, lengths=(9, 5))
    inputs["labels"] = torch.full_like(inputs["input_ids"], -100)
    inputs["labels"][:, [1, 4]] = 7
    close(fasttx.accelerate(model, loss_only=loss_only)(**inputs).loss, stock(**inputs).loss)
    assert_fused(model)
