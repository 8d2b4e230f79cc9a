"""The rows at toy sizes, in this process. Nothing here depends on how long anything takes."""

import pickle

import pytest
import torch

import fasttx
from fasttx.bench import runner, trial, zoo
from fasttx.bench.rows import Case, Contender, Row, Setting, is_compiled, is_ours
from fasttx.bench.trial import Trial

pytestmark = pytest.mark.newest_only
ROWS = {row.name: row for row in runner.ROWS}
SAMPLE = [
    pytest.param(row, marks=[pytest.mark.slow] * (row.clock == "own"), id=row.name)
    for i, row in enumerate(runner.ROWS)
    if ("sweep" not in row.name + row.group or i % 8 == 0) and "empty kernel" not in row.name
]
CPU = torch.device("cpu")


def test_rows_have_unique_names_and_can_travel():
    assert [row.name for row in pickle.loads(pickle.dumps(runner.ROWS))] == list(ROWS)


@pytest.mark.parametrize("row", SAMPLE)
def test_every_row_runs_and_is_right(fast_device, row):
    setting = Setting(torch.device(fast_device), tiny=True)
    names = [
        name
        for name in runner.line_up(row, setting, quick=False)
        if is_ours(name) or name.endswith(("eager", "SDPA")) or (row.quick and name.endswith("by hand"))
    ]
    assert "fasttx" in names
    for name in names:
        one = Trial(row, name, setting)
        measurement = one.warm_up()
        assert 0 < measurement.get("first_result_s", 0) <= measurement["warm_up_s"], (name, measurement)
        assert one.sample() > 0


def test_later_contenders_are_checked_against_the_saved_references(tmp_path, monkeypatch):
    setting, path = Setting(CPU, tiny=True), tmp_path / "references.pt"
    assert "wrong" not in Trial(ROWS["cpu bert infer 1x12"], "fasttx", setting).warm_up(path)
    monkeypatch.setattr(zoo, "in_float64", None)
    assert "wrong" not in Trial(ROWS["cpu bert infer 1x12"], "eager", setting).warm_up(path)
    assert "wrong" in Trial(ROWS["cpu mpnet infer 1x12"], "eager", setting).warm_up(path)


def test_a_quick_run_skips_the_compiled_peers_and_says_so():
    contenders = runner.line_up(ROWS["norm 32768x768 fwd"], Setting(CPU), quick=True)
    assert [name for name, known in contenders.items() if known and "skipped" in known] == ["compile"]
    assert is_compiled("compile") and contenders["eager"] is None


def test_a_row_that_cannot_be_made_costs_only_itself():
    contenders = runner.line_up(Row("row", "Group", lambda setting: 1 / 0), Setting(CPU), quick=False)
    assert contenders["fasttx"]["failed"] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(("model", "ours", "right"), [(False, True, False), (True, True, True), (False, False, True)])
def test_model_rows_and_peers_have_their_own_bounds(model, ours, right):
    exact = torch.ones(4, dtype=torch.float64)
    case = Case({}, lambda: [exact.float()], lambda: [exact], model=model)
    assert (trial.first_error(case, [exact.float() + 4e-6], ours=ours) is None) == right


@pytest.mark.parametrize(
    "name", ["cpu bert infer 1x12", "cpu gpt2 train 2x128", "cpu nn.Transformer infer 4 paragraphs"]
)
def test_model_rows_ask_for_the_model_bound(name):
    assert ROWS[name].make(Setting(CPU, tiny=True)).model


@pytest.mark.parametrize("name", ["cpu bert finetune 16 sentences", "cpu bert pretrain 4 paragraphs"])
def test_training_rows_check_every_gradient_of_the_timed_model(reference, monkeypatch, name):
    """The fault shows only after several steps of one model, and only in a norm's gradient."""
    accelerate = fasttx.accelerate

    def loses_a_gradient(model, **options):
        steps = []
        model.bert.embeddings.LayerNorm.weight.register_hook(lambda grad: (steps.append(1), grad * (len(steps) < 5))[1])
        return accelerate(model, **options)

    monkeypatch.setattr(fasttx, "accelerate", loses_a_gradient)
    measurement = Trial(ROWS[name], "fasttx", Setting(CPU, tiny=True)).warm_up()
    assert measurement["wrong"].startswith("gradient of bert.embeddings.LayerNorm.weight: error")


def test_the_check_of_a_training_row_leaves_dropout_on(reference, monkeypatch):
    models = []
    monkeypatch.setattr(fasttx, "accelerate", lambda model, **options: (models.append(model), model)[1])
    Trial(ROWS["cpu bert finetune 16 sentences"], "fasttx", Setting(CPU, tiny=True)).warm_up()
    (model,) = models
    assert {(m.p, m.training) for m in model.modules() if isinstance(m, torch.nn.Dropout)} == {(0.1, True)}


def test_the_peak_counts_what_is_idle_in_this_devices_graph_pools(monkeypatch):
    segments = [
        {"device": device, "segment_pool_id": pool, "total_size": total, "allocated_size": 10}
        for device, pool, total in ((0, (0, 0), 5000), (0, (0, 1), 110), (0, (3, 0), 30), (1, (0, 2), 7000))
    ]
    monkeypatch.setattr(torch.cuda, "memory_snapshot", lambda: segments)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 1000)
    assert trial.peak_bytes(torch.device("cuda", 0)) == 1120


@pytest.mark.gpu
def test_the_peak_of_a_replayed_graph():
    x = torch.ones(2**24, device="cuda")

    def recorded():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            (x + 1).sum()
        return Contender(graph.replay, list)

    one = Trial(Row("row", "Group", lambda _: Case({"graph": recorded}, list, list)), "graph", Setting(x.device))
    one.warm_up()
    assert one.memory()["peak_bytes"] >= x.nbytes
