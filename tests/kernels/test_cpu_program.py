"""Recorded programs, and the threads that run the CPU kernels."""

import gc
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cpu_kernels import each_instruction_set, threads  # noqa: F401

from fasttx_kernels import cpu
from fasttx_kernels.interface import NO_HEADS, Addend, HeadGroup, Rotation

WIDTH, CLASSES = 40, 50


class Model:
    """Every kernel, in the order of a small encoder that returns some of its rows."""

    def __init__(self, layers=3):
        self.words, self.inv_freq = torch.randn(CLASSES, WIDTH), torch.rand(4)
        self.norm = ("layer", torch.randn(WIDTH), torch.randn(WIDTH), 1e-5, 0.0)
        self.layers = [(torch.randn(3 * WIDTH, WIDTH) / 6, torch.randn(WIDTH, WIDTH).T / 6) for _ in range(layers)]

    def __call__(self, ids, positions, read):
        x = cpu.embed([Addend(self.words, ids)], self.norm)
        for up, down in self.layers:
            wide = cpu.linear(x, [(up, None)], activation="gelu").unflatten(1, (-1, 8))
            turned = cpu.rotary(wide[:, 5:10], Rotation(positions, self.inv_freq, (HeadGroup(5), NO_HEADS))).flatten(1)
            x = cpu.add_norm(cpu.linear(turned, [(down, None)]), x, self.norm).y
        return x, cpu.linear(cpu.gather_rows(x, read), [(self.words, None)])

    def record(self):
        with cpu.recording(*batch(5, 2)) as program:
            program.returns(*self(*program.inputs))
        return program


def batch(tokens, read=3):
    return torch.randint(CLASSES, (tokens,)), torch.arange(tokens), torch.randint(max(tokens, 1), (read,))


def same(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


@pytest.mark.parametrize("count", [1, 2, 5])
def test_one_recording_serves_every_length(count):
    model = Model()
    program, batches = (
        model.record(),
        [batch(*sizes) for sizes in ((5, 2), (1, 1), (700, 40), (0, 0), (12, 0), (33, 9))],
    )
    with threads(count):
        results = [program(*inputs) for inputs in batches]
    assert all(same(result, model(*inputs)) for result, inputs in zip(results, batches, strict=True))


def test_a_replay_reads_the_weights_anew_and_keeps_them_alive():
    model, inputs = Model(), batch(20)
    program = model.record()
    model.layers[0][0].mul_(2)
    expected = model(*inputs)
    del model
    gc.collect()
    litter = [torch.full((rows, WIDTH), torch.nan) for rows in (1, WIDTH, CLASSES, 3 * WIDTH) * 10]
    assert same(program(*inputs), expected)
    del litter


def test_the_workspace_does_not_grow_with_the_layers(monkeypatch):
    slots = []
    monkeypatch.setattr(cpu.library.native, "Program", lambda calls, places, used: slots.append(used))
    Model(3).record()
    Model(12).record()
    assert slots[0] == slots[1]


def test_a_replay_writes_to_a_cache_and_takes_strided_inputs():
    cache = torch.zeros(9, 4)
    with cpu.recording(torch.ones(2, 4), torch.arange(2)) as program:
        cpu.scatter_rows(cache, program.inputs[1], program.inputs[0])
    assert not cache.any()
    rows = torch.randn(4, 3).T
    assert program(rows, torch.arange(9)[::4]) == []
    assert torch.equal(cache[::4], rows)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x.half(),
        lambda x: x[0, 0].item(),
        lambda x: torch.cat([x, x]),
        lambda x: torch.ones(3, 3).copy_(x),
        lambda x: torch.nn.functional.relu(x, inplace=True),
        lambda x: x[torch.tensor([1])],
        lambda x: cpu.gather_rows(x[1:], None),
        lambda x: cpu.linear(x.T, [(torch.ones(2, 3), None)]),
        lambda x: cpu.linear(x, [(torch.ones(2, 3).half(), None)]),
        lambda x: cpu.recording(torch.ones(2)).__enter__(),
    ],
)
def test_what_a_replay_would_not_repeat_is_refused(misuse):
    with pytest.raises(cpu.NotRecordable), cpu.recording(torch.ones(3, 3)) as program:
        misuse(*program.inputs)
    with pytest.raises(RuntimeError, match="ended in an error"):
        program(torch.ones(3, 3))
    assert torch.equal(cpu.gather_rows(torch.eye(3), None), torch.eye(3))


@pytest.mark.parametrize("output", [lambda x: x, lambda x: torch.ones(3), lambda x: cpu.gather_rows(x, None)[:, 1:]])
def test_an_output_must_be_a_kernels(output):
    with pytest.raises(cpu.NotRecordable, match="output"), cpu.recording(torch.ones(3, 3)) as program:
        program.returns(output(*program.inputs))


def test_bad_inputs_are_refused():
    program, (ids, positions, read) = Model().record(), batch(6)
    for inputs in ((ids, positions), (ids.int(), positions, read), (ids[:, None], positions, read)):
        with pytest.raises(ValueError, match="dtype"):
            program(*inputs)
    with pytest.raises(ValueError, match="wrong length"):
        program(ids, positions[:5], read)


@pytest.mark.parametrize(
    ("example", "code"),
    [
        (torch.ones(1, 4), lambda x: cpu.gather_rows(x, None)),
        (torch.ones(3, 4), lambda x: cpu.linear(torch.ones(2, 4), [(x, None)])),
        (torch.ones(3, 4), lambda x: cpu.add_norm(x, torch.ones(3, 4), ("rms", None, None, 1e-5, 0.0))),
    ],
)
def test_a_length_that_the_recording_fixed_cannot_change(example, code):
    with cpu.recording(example) as program:
        code(*program.inputs)
    program(example)
    with pytest.raises(ValueError, match="wrong length"):
        program(torch.ones(2, 4))


def test_an_error_in_one_thread_ends_the_replay_and_harms_no_later_one():
    model, inputs = Model(), batch(900)
    program, ids = model.record(), inputs[0].clone()
    ids[-1] = CLASSES
    with threads(4):
        with pytest.raises(IndexError, match=f"index {CLASSES}"):
            program(ids, *inputs[1:])
        assert same(program(*inputs), model(*inputs))


def test_concurrent_callers():
    model = Model()
    program, batches = model.record(), [batch(tokens) for tokens in (3, 20, 150, 400) * 10]
    expected = [model(*inputs) for inputs in batches]
    calls = [program, model, lambda *inputs: model.record()(*inputs)]
    with threads(2), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: calls[i % 3](*batches[i]), range(len(batches))))
    assert all(map(same, results, expected))


def test_repeats_are_bitwise_equal():
    program, inputs = Model().record(), batch(30)
    with threads(2):
        first = program(*inputs)
        assert all(same(program(*inputs), first) for _ in range(250))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_without_its_parents_threads():
    program, inputs = Model().record(), batch(100)
    with threads(2):
        expected = [y.tolist() for y in program(*inputs)]
        child = multiprocessing.get_context("fork").Process(
            target=lambda: os._exit([y.tolist() for y in program(*inputs)] != expected)
        )
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_the_process_has_one_openmp_runtime():
    """A copy under another name, which scikit-learn's wheel brings, serves only its owner."""
    mapped = Path("/proc/self/maps").read_text().splitlines()
    assert len({line.split()[-1] for line in mapped if "/libgomp.so" in line}) == 1


def test_switching_the_kernels_off():
    cpu.use_instruction_set("none")
    assert "switched off" in cpu.why_unavailable()
    with pytest.raises(RuntimeError, match="switched off"):
        cpu.gather_rows(torch.ones(2, 2), None)
    with pytest.raises(ValueError, match="avx2, avx512; got 'neon'"):
        cpu.use_instruction_set("neon")


@pytest.mark.slow
def test_the_variable_chooses_and_triton_is_not_needed():
    code = "import sys; sys.modules['triton'] = None; from fasttx_kernels import cpu; print(cpu.instruction_set())"
    env = {**os.environ, "FASTTX_CPU": cpu.instruction_set()}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip() == cpu.instruction_set()
