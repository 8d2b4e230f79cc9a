"""Packing, CUDA graphs, the one transformer block and the decode loop."""
