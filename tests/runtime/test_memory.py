"""Memory follows the request, and nothing large outlives a call beyond its cap, or outlives its model."""

import ctypes
import gc
import weakref

import psutil
import pytest
import torch
from cache_cases import CACHE, Collector, assert_fast_loop
from tiny_models import batch, tiny, trio

import fasttx
from fasttx.runtime import generation, screening, session
from fasttx.runtime.cache import KVCache
from fasttx_kernels.cpu import Workspace, why_unavailable
from fasttx_kernels.cpu.screen import Screen

needs_cpu_kernels = pytest.mark.skipif(bool(why_unavailable()), reason="needs the CPU kernels")


def record_results(monkeypatch, owner, name, record):
    original = getattr(owner, name)

    def call_and_record(*args, **kwargs):
        record(result := original(*args, **kwargs), *args)
        return result

    monkeypatch.setattr(owner, name, call_and_record)


@pytest.mark.parametrize(("end_token", "new_tokens", "max_capacity"), [(None, 3, 8), (list(range(101)), 500, 24)])
def test_capacity_of_large_cache_follows_the_request(cpu, monkeypatch, end_token, new_tokens, max_capacity):
    monkeypatch.setattr(session, "SPARE_CACHE_BYTES", 2048)
    monkeypatch.setattr(generation, "FIRST_ROOM_BYTES", 2048)
    capacities = []
    record_results(monkeypatch, KVCache, "empty", lambda cache, *_: capacities.append(cache.capacity))
    model, stock, _ = trio(tiny("LlamaForCausalLM"))
    options = batch(cpu, "left", (5, 3, 4)) | {"max_new_tokens": new_tokens, "eos_token_id": end_token}
    assert torch.equal(model.generate(**options), stock.generate(**options))
    assert len(capacities) == 1 and capacities[0] <= max_capacity
    assert_fast_loop(model)


@needs_cpu_kernels
def test_shorter_request_reuses_larger_session(cpu, monkeypatch, layer_calls):
    monkeypatch.setattr(session, "SPARE_CACHE_BYTES", 0)
    model, stock, _ = trio(tiny("LlamaForCausalLM"))
    for length in (30, 4):
        layer_calls.clear()
        options = batch(cpu, "left", (length, 3)) | {"max_new_tokens": 4, "eos_token_id": None}
        assert torch.equal(model.generate(**options), stock.generate(**options))
    assert layer_calls == []


@needs_cpu_kernels
@torch.no_grad()
def test_buffers_are_freed_with_the_model(cpu, monkeypatch, request):
    monkeypatch.setattr(screening, "MIN_HEAD_BYTES", 0)
    references = {"workspace": [], "cache": [], "screen": []}

    def track(kind, value):
        references[kind].append(weakref.ref(value))

    record_results(monkeypatch, Workspace, "get_arena", lambda arena, *_: track("workspace", arena))
    record_results(monkeypatch, KVCache, "empty", lambda cache, *_: track("cache", cache.memory.untyped_storage()))
    record_results(monkeypatch, Screen, "top_logits", lambda _, screen, *rest: track("screen", screen))
    model, ids = fasttx.accelerate(tiny("LlamaForCausalLM")), batch(cpu, "none", (5,))["input_ids"]
    gc.disable()  # a reference cycle would keep them until a collection
    request.addfinalizer(gc.enable)
    model(ids[:, :1], **{CACHE: model(ids)[CACHE]})
    for streamer in (None, Collector()):
        model.generate(ids, max_new_tokens=9, eos_token_id=None, streamer=streamer)
    references["weight"] = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    assert all(references.values()) and references["workspace"][-1]() is not None
    del model
    assert [kind for kind, group in references.items() if any(reference() is not None for reference in group)] == []


@needs_cpu_kernels
def test_scratch_above_its_cap_is_released(cpu):
    def get_resident_bytes():
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        return psutil.Process().memory_info().rss

    def run_backward(key_count):
        keys = torch.zeros(1, key_count, 1, 64)
        fasttx.attention(torch.ones(1, 64, 1, 64, requires_grad=True), keys, keys).sum().backward()

    run_backward(1000)
    resident_bytes = get_resident_bytes()
    run_backward(200_000)  # its sums for the keys and values take 98 MiB
    assert get_resident_bytes() - resident_bytes < 2**25
