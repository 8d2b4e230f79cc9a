"""The notes of `explain` about a model's device: its back end, and which GPU paths are on."""

import collections

from torch import nn

from fasttx.ops.backends import choose_backend
from fasttx_kernels import availability, cpu, extension, switches


def get_gpu_notes(device_index: int) -> list[str]:
    """Return why the kernels cannot run on a CUDA device, or else which paths are on and off, grouped by reason."""
    if reason := availability.get_unavailable_reason(device_index):
        return [f"the GPU kernels are not used: {reason}"]
    statuses = switches.get_path_statuses(device_index)
    groups = collections.defaultdict(list)
    for name in sorted(statuses, key=lambda name: not statuses[name].enabled):
        groups[statuses[name]].append(name)
    notes = [
        f"GPU paths {'on' if enabled else 'off'} ({', '.join(names)}): {reason}"
        for (enabled, reason), names in groups.items()
    ]
    if statuses["cuda"].enabled and (reason := extension.obstacle()):
        notes.append(f"the CUDA extension is not used: {reason}")
    return notes


def get_device_notes(root: nn.Module) -> list[str]:
    """Return the notes for the device and dtype of the first floating-point parameter of `root`."""
    if (weight := next((p for p in root.parameters() if p.is_floating_point()), None)) is None:
        return []
    notes = [f"{weight.dtype} on {weight.device} runs on {choose_backend(weight.new_empty(0)).name}"]
    if weight.is_cpu and (reason := cpu.why_unavailable()):
        notes.append(reason)
    elif weight.is_cuda:
        notes += get_gpu_notes(weight.get_device())
    return notes
