"""Raises KeyboardInterrupt at a chosen bytecode, and reads the global state that must survive it."""

import gc
import signal
import sys
import threading

import torch

from fasttx.adapters import caller
from fasttx.runtime import move_locks
from fasttx_kernels.cpu import program

_TOOL_ID = 4
_INSTRUCTION = sys.monitoring.events.INSTRUCTION


def run_with_interrupt(function, is_selected, interrupt_index=None):
    """Call `function`, and return how many bytecodes this thread ran in code objects for which `is_selected` holds.

    The bytecode with `interrupt_index` raises KeyboardInterrupt. Like a signal handler, this affects no other thread.
    """
    thread_id, bytecode_count = threading.get_ident(), 0

    def count_bytecode(code, offset):
        nonlocal bytecode_count
        if not is_selected(code):
            return sys.monitoring.DISABLE
        if threading.get_ident() == thread_id:
            bytecode_count += 1
            if bytecode_count - 1 == interrupt_index:
                raise KeyboardInterrupt
        return None

    sys.monitoring.use_tool_id(_TOOL_ID, "interrupt injection")
    sys.monitoring.register_callback(_TOOL_ID, _INSTRUCTION, count_bytecode)
    sys.monitoring.restart_events()
    sys.monitoring.set_events(_TOOL_ID, _INSTRUCTION)
    try:
        function()
    finally:
        sys.monitoring.set_events(_TOOL_ID, 0)
        sys.monitoring.free_tool_id(_TOOL_ID)
    return bytecode_count


def get_global_state():
    autocast_depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    return {
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "grad": torch.is_grad_enabled(),
        "inference": torch.is_inference_mode_enabled(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), autocast_depth),
        "generator": torch.get_rng_state().numpy().tobytes(),
        "gc": gc.isenabled(),
        "sigint handler": signal.getsignal(signal.SIGINT),
        "recorder": program.current.recorder,
        "needs": caller.needs_of(None),
        "step locks": len(move_locks._modules_by_lock),
    }
