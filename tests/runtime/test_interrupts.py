"""A KeyboardInterrupt at any bytecode leaves the global state intact, and the model's next call right."""

import contextlib
import random
import signal
import threading

import pytest
import torch
from interrupt_injection import get_global_state, run_with_interrupt
from tiny_models import assert_fused, batch, tiny, trio

from fasttx.runtime import interrupts

# Files that change global or thread-local state, and so get most of the interrupts.
STATEFUL_FILES = (
    *("/interrupts.py", "/move_locks.py", "/caller.py", "/programs.py", "/cpu/program.py", "/forward_wrappers.py"),
    *("/torch/overrides.py", "/grad_mode.py", "/autocast_mode.py", "/contextlib.py"),
)


def is_stateful(code):
    return code.co_filename.endswith(STATEFUL_FILES)


def is_in_fasttx(code):
    return "/fasttx/" in code.co_filename or "/fasttx_kernels/" in code.co_filename


def assert_state_survives(function, is_selected, sample_count=None, prepare=lambda: None, check=lambda: None):
    """Interrupt `function` at `sample_count` seeded random bytecodes, or at each one."""
    for _ in range(2):  # the first call also fills process-wide caches
        prepare()
        bytecode_count = run_with_interrupt(function, is_selected)
    indices = range(bytecode_count)
    expected, interrupt_count = get_global_state(), 0
    for index in indices if sample_count is None else random.Random(0).sample(indices, sample_count):
        prepare()
        try:
            run_with_interrupt(function, is_selected, index)
        except KeyboardInterrupt:
            interrupt_count += 1
            assert get_global_state() == expected, index  # while the traceback keeps the frames alive
        assert get_global_state() == expected, index
        check()
    assert interrupt_count > 0.8 * (sample_count or bytecode_count)


def invalidate_recordings(model):
    parameter = next(model.base_model.parameters())
    parameter.data = parameter.data.clone()


@pytest.mark.parametrize("is_selected", [is_stateful, is_in_fasttx])
@pytest.mark.parametrize("device_fixture", ["cpu", "reference"])
@torch.inference_mode()
def test_first_call_of_classifier(request, device_fixture, is_selected):
    device = request.getfixturevalue(device_fixture)
    model, stock, _ = trio(tiny("BertForSequenceClassification", num_hidden_layers=1))
    inputs = batch(device, lengths=(5, 3))
    expected = stock.bert(**inputs).last_hidden_state

    def check_base_model():
        torch.testing.assert_close(model.bert(**inputs).last_hidden_state, expected)

    assert_state_survives(
        lambda: model(**inputs), is_selected, 60, lambda: invalidate_recordings(model), check_base_model
    )
    assert_fused(model)


@pytest.mark.parametrize("is_selected", [is_stateful, is_in_fasttx])
@pytest.mark.parametrize("device_fixture", ["cpu", "reference"])
@pytest.mark.parametrize("is_first_call", [True, False])
@torch.inference_mode()
def test_generate(request, device_fixture, is_selected, is_first_call):
    device = request.getfixturevalue(device_fixture)
    model, stock, _ = trio(tiny("LlamaForCausalLM", num_hidden_layers=1))
    options = batch(device, "left", (5, 3)) | {"max_new_tokens": 3, "eos_token_id": None}
    expected = stock.generate(**options)

    def check_tokens():
        assert torch.equal(model.generate(**options), expected)

    prepare = (lambda: invalidate_recordings(model)) if is_first_call else lambda: None
    assert_state_survives(lambda: model.generate(**options), is_selected, 25, prepare, check_tokens)
    assert_fused(model)


def test_each_bytecode_of_autocast_entry_and_exit():
    def enter_autocast():
        with torch.autocast("cpu", torch.float16):
            pass

    assert_state_survives(lambda: interrupts.call_with_autocast_restored(enter_autocast), is_stateful)


def test_each_bytecode_of_worker_thread_call():
    def enter_mode():
        torch.device("meta").__enter__()

    assert_state_survives(lambda: interrupts.call_in_worker_thread(enter_mode), is_stateful)


def test_each_bytecode_of_sigint_deferral():
    assert_state_survives(lambda: interrupts.call_with_deferred_sigint(list), is_stateful)


def test_worker_thread_returns_results_and_raises_errors():
    assert interrupts.call_in_worker_thread(threading.get_ident) != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        interrupts.call_in_worker_thread(lambda: 1 / 0)


@pytest.mark.parametrize(("signal_count", "expected_events"), [(1, ["returned"]), (2, [])])
def test_only_the_first_sigint_is_deferred(request, signal_count, expected_events):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    events = []

    def send_signals():
        for _ in range(signal_count):
            signal.raise_signal(signal.SIGINT)
        events.append("returned")

    with contextlib.suppress(KeyboardInterrupt):
        interrupts.call_with_deferred_sigint(send_signals)
        events.append("not interrupted")
    assert events == expected_events and signal.getsignal(signal.SIGINT) is signal.default_int_handler
