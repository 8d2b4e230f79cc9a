"""The workloads of `fasttx qualify` at toy sizes: they pass, reach their paths, and notice a fault."""

import pytest
import torch

from fasttx.bench import zoo
from fasttx.bench.rows import Setting
from fasttx.qualification import measurements
from fasttx.qualification.workloads import WORKLOADS
from fasttx.runtime import graphs as graph_cache
from fasttx_kernels import extension, switches

pytestmark = pytest.mark.newest_only
ROWS = {workload.row.name: workload.row for workload in WORKLOADS}


@pytest.fixture
def find_error(monkeypatch):
    monkeypatch.setattr(switches, "override", switches.override)
    monkeypatch.setattr(measurements, "BITWISE_REPEATS", 1)

    def run_check(name, device, *paths):
        measurer = measurements.Measurer(Setting(torch.device(device), tiny=True))
        return measurer.find_error(ROWS[name], frozenset(paths), frozenset(paths))

    return run_check


def test_every_path_is_required_and_timed():
    for field in ("required_paths", "timed_paths"):
        assert frozenset().union(*(getattr(x, field) for x in WORKLOADS)) == set(switches.PATHS)
    assert all(x.timed_paths <= x.checked_paths <= set(switches.PATHS) for x in WORKLOADS)


@pytest.mark.parametrize("name", ROWS)
def test_workload_is_correct_and_repeatable(fast_device, find_error, name):
    assert find_error(name, fast_device) is None


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert finetune 32 sentences", "bert infer 32 sentences"])
def test_graph_workload_notices_a_stale_input(graphs, find_error, monkeypatch, name):
    assert find_error(name, graphs, "graphs") is None
    launch = graph_cache._Graph.launch
    monkeypatch.setattr(graph_cache._Graph, "launch", lambda graph, inputs: launch(graph, graph.inputs))
    assert "allowed" in find_error(name, graphs, "graphs")


@pytest.mark.slow
def test_generation_workload_notices_a_wrong_decode_step(graphs, cuda_kernels, find_error, monkeypatch):
    assert find_error("smollm2 generate 4x32", graphs, "graphs", "cuda") is None
    attend = extension.attend
    monkeypatch.setattr(extension, "attend", lambda q, out, *args: (attend(q, out, *args), out.zero_())[0])
    assert find_error("smollm2 generate 4x32", graphs, "cuda").startswith("logits: error")


def test_half_precision_workload_uses_the_matmul_path(kernels, find_error, monkeypatch):
    monkeypatch.setattr(zoo, "dtype", lambda setting: torch.bfloat16)
    assert find_error("bert infer 1x128", kernels, "matmul") is None
