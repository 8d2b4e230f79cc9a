"""A CUDA device that has only a name, an architecture and a driver, for the code that chooses its defaults."""

import types

import pytest
import torch

from fasttx_kernels import availability, qualification_record, switches


@pytest.fixture
def fake_gpus(monkeypatch, tmp_path):
    """Two GPUs, an empty cache directory and no FASTTX_PATHS. `restart()` forgets what a process reads once."""

    def restart():
        monkeypatch.setattr(switches, "_default_statuses", {})
        monkeypatch.setattr(switches, "_default_paths", {-1: frozenset()})

    machine = types.SimpleNamespace(names=["H100", "A100"], driver="580.1", restart=restart)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: machine.names[index])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: [(9, 0), (8, 0)][index])
    monkeypatch.setattr(qualification_record, "_get_driver_version", lambda: machine.driver)
    monkeypatch.setattr(availability, "_unavailable_reasons", {0: None, 1: None})
    monkeypatch.setattr(switches, "override", None)
    monkeypatch.setattr(switches, "DEFAULT_PATHS", {})
    restart()
    return machine
