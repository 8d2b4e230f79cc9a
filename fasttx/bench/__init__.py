"""Workloads and peers, shared by `fasttx bench` and the pytest-benchmark suite."""
