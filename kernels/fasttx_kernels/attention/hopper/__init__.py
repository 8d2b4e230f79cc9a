"""Attention for Hopper in Gluon: TMA loads and asynchronous wgmma, under the rules of the Triton kernels.

Blocks are small, so that several share a multiprocessor and one's softmax runs beside another's products.
"""
