"""The Triton, Gluon and CUDA C++ kernels of fasttx, with their launchers and tile tables.

A launcher takes checked tensors, writes into the outputs that it is given and never waits for the
device. Nothing here is public: use the functions in `fasttx`.
"""
