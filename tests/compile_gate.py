"""Compile the kernels for a GPU that need not be present: `python tests/compile_gate.py 90`.

Real calls go through the ops and launchers on CPU tensors, under a Triton driver that compiles each
kernel, reads its resource usage and does not run it. Prints a JSON line for each kernel compiled. Each launch
is then made twice more, directly and through Triton, and the two must hand the driver the same things.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from support import sass
from triton.backends.compiler import GPUTarget

import fasttx
from fasttx.ops import dispatch
from fasttx.ops.backends import GPU
from fasttx.ops.linear import Weights
from fasttx.reference.attention import Options
from fasttx.reference.loss import Labels
from fasttx.reference.norm import NO_NORM, Lookup, Norm
from fasttx.reference.tokens import Progress
from fasttx_kernels import launch, switches, tokens
from fasttx_kernels.attention import tiles
from fasttx_kernels.attention.tiles import Tile

SHARED_MEMORY = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}
BF16 = torch.bfloat16


class Driver:
    def __init__(self, arch):
        self.arch, self.utils, self.case, self.started = arch, self, "", []

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_MEMORY[self.arch]}

    def launcher_cls(self, source, metadata):
        def start(x, y, z, stream, function, packed_metadata, for_hooks, before, after, *args):
            self.started.append(
                (before is None, metadata.hash, x, y, z, stream, function, packed_metadata, *map(id, args))
            )

        return start

    def unload_module(self, module):
        pass

    def load_binary(self, name, binary, shared, device):
        with tempfile.NamedTemporaryFile() as file:
            file.write(binary)
            file.flush()
            report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = (int(re.search(rf"{field}:(\d+)", report)[1]) for field in ("REG", "STACK"))
        self.loaded = {"case": self.case, "kernel": name, "registers": registers, "stack": stack, "shared": shared}
        return object(), 0, registers, stack // 4, 1024

    def report(self, module, function, name, files, key):
        """Triton calls this once it has loaded a kernel."""
        text = {Path(path).suffix: Path(path) for path in files.values()}
        ptx, ttir = text[".ptx"].read_text(), text[".ttir"].read_text() if ".ttir" in text else ""
        # A product with 1/3 times a power of two, as 1/768 is, or a division that is not correctly rounded.
        inexact = re.findall(r"0f[3B][0-9A-F][2A]AAAAB|div\.(?:full|approx)", ptx)
        depths = [int(n) for n in re.findall(r"tf32x3 : tensor<(?:\d+x)+(\d+)xf32>", ttir)]
        figures = {"inexact_divisions": len(inexact), "tf32_depth": max(depths, default=0)}
        if self.arch == 90 and name in sass.HOT.get(self.case, ()):
            warps = int(re.search(r"\.reqntid (\d+)", ptx)[1]) // 32
            blocks = launch.resident_blocks(self.loaded["registers"], warps, self.loaded["shared"], launch.SIMULATED)
            figures |= {"blocks": blocks, **sass.figures(text[".cubin"])}
        print(json.dumps(self.loaded | figures), flush=True)


def empty(*shape, dtype=BF16, grad=True):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def both_ways(out):
    outs = out if isinstance(out, tuple) else (out,)
    torch.autograd.backward(outs, [torch.empty_like(y) for y in outs])


def padded(dtype, dim, length, **options):
    both_ways(fasttx.attention(*(empty(2, length, 4, dim, dtype=dtype) for _ in "qkv"), **options))


def packed(dtype, dim, mean, longest, **options):
    cu = torch.zeros(17, dtype=torch.int32)
    both_ways(
        fasttx.varlen_attention(
            *(empty(16 * mean, 4, dim, dtype=dtype) for _ in "qkv"), cu, cu, longest, np.int64(longest), **options
        )
    )


def relative(dtype, dim, mean, longest, query_bias, key_bias=None, **options):
    cu, buckets = torch.zeros(17, dtype=torch.int32), torch.zeros(257, dtype=torch.int32)
    o = Options(0.1, cu_q=cu, cu_k=cu, longest_k=longest, buckets=buckets, **options)
    qkv = empty(16 * mean, 12, dim, dtype=dtype)
    both_ways(GPU.attend_packed(qkv, 4, o._replace(query_bias=query_bias, key_bias=key_bias)))


def tile_table():
    """Each entry for this GPU. Entries that repeat a tile compile nothing new."""
    for dtype, dim, mean in itertools.product((BF16, torch.float32), (64, 128, 256), (16, 128, 512)):
        yield f"table {dtype} {dim} {mean}", lambda a=(dtype, dim, mean, 512): packed(*a)


def attention_options():
    every = {"softcap": 30.0, "alibi_slopes": torch.empty(4), "dropout_p": 0.1, "return_lse": True}
    key_mask = torch.empty(2, 512, dtype=torch.bool)
    yield "single pass short", lambda: packed(BF16, 64, 16, 60)
    yield "single pass dropout", lambda: padded(torch.float16, 64, 128, dropout_p=0.1)
    yield "single pass wide", lambda: padded(BF16, 128, 64)
    if launch.SIMULATED.arch == 90 and sass.OLDEST_TRITON:  # these two are here for their machine code
        yield "single pass", lambda: padded(BF16, 64, 128)
        x = empty(2, 512, 4, 64, grad=False)
        yield "half bias", lambda: fasttx.attention(x, x, x, bias=empty(512, 512, grad=False))
    yield "dropout", lambda: padded(BF16, 64, 512, dropout_p=0.1)
    yield (
        "everything",
        lambda: padded(BF16, 40, 512, key_mask=key_mask, bias=empty(512, 512, dtype=torch.float32), **every),
    )
    yield "wide bias", lambda: padded(BF16, 128, 512, bias=empty(4, 512, 512, dtype=torch.float32, grad=False))
    mask = torch.empty(2, 1, 512, 512, dtype=torch.bool)
    yield (
        "mask",
        lambda: both_ways(
            fasttx.scaled_dot_product_attention(*(empty(2, n, 512, 64) for n in (4, 2, 2)), mask, enable_gqa=True)
        ),
    )
    for dtype, dim in ((BF16, 64), (torch.float32, 256)):
        q, cache = empty(1, 8, dim, dtype=dtype, grad=False), empty(1, 1024, 2, dim, dtype=dtype, grad=False)
        yield (
            "decode",
            lambda q=q, cache=cache: fasttx.decode_attention(
                q, cache, cache, torch.ones(1, dtype=torch.int32), alibi_slopes=torch.empty(8)
            ),
        )


def relative_bias():
    table = empty(32, 4, dtype=torch.float32).T[None, None]
    yield "shared bias", lambda: relative(BF16, 64, 16, 60, table)
    yield "bias by token", lambda: relative(BF16, 64, 512, 512, *[empty(8192, 4, 512)] * 2, dropout_p=0.1)


def other_kernels():
    def norm(width):
        parameters = Norm(
            "layer", empty(width, dtype=torch.float32), empty(width, dtype=torch.float32), np.float32(1e-5)
        )
        stream = empty(64, width, dtype=torch.float32)
        both_ways(
            tuple(
                GPU.add_norm(
                    empty(64, width),
                    stream,
                    parameters,
                    shift=empty(width),
                    dropout_p=0.1,
                    cast_dtype=BF16,
                    keep_total=True,
                )
            )
        )

    def rotate(heads, dim, pairs, norms, by_head=False):
        x = empty(2, 32, heads, dim)
        both_ways(GPU.rotate_heads(x, norms, ids, torch.empty(pairs), scale=1.0, by_head=by_head))

    ids, flags = torch.zeros(2, 32, dtype=torch.int64), torch.zeros(2, 32, dtype=torch.bool)
    yield "norm", lambda: [norm(768), norm(4096), both_ways(fasttx.rms_norm(empty(2, 20000), [20000], empty(20000)))]
    yield (
        "embedding",
        lambda: both_ways(
            GPU.embed(
                [Lookup(empty(9, 768), ids[0])] * 3, Norm("layer", empty(768), empty(768), np.float64(1e-12)), 0.1
            )
        ),
    )
    for kind, gated in (("gelu", False), ("gelu_tanh", False), ("silu", True), ("relu", False)):
        yield "activation", lambda a=(kind, gated, 0.1): both_ways(GPU.activation(empty(64, 3072), empty(3072), *a))
    yield (
        "rotary",
        lambda: [
            both_ways(fasttx.rotary(empty(2, 32, 32, 128), ids, interleaved=i, rotary_dim=128 - 64 * i))
            for i in (False, True)
        ],
    )
    yield "sinusoid", lambda: fasttx.sinusoidal_encoding(ids, 512)
    for options in ({}, {"weight": torch.empty(50257), "label_smoothing": 0.1, "ignore_index": np.int64(-1)}):
        yield (
            "loss",
            lambda o=options: both_ways(fasttx.linear_cross_entropy(empty(32, 8), empty(50257, 8), ids[0], **o)),
        )
    yield "loss", lambda: both_ways(GPU.cross_entropy(empty(32, 50257), Labels(ids[0])))
    if launch.SIMULATED.arch == 90:  # nothing in these depends on the GPU
        qk, gemma = (Norm("rms", empty(width), None, 1e-6, 1.0) for width in (128, 2304))
        yield "rotary", lambda: [rotate(48, 128, 64, [(32, qk), (8, qk)]), rotate(96, 128, 16, [(64, NO_NORM)], True)]
        yield (
            "embedding",
            lambda: both_ways(GPU.embed([Lookup(empty(9, 2304), ids[0], scale=torch.empty(()))], gemma, 0.1)),
        )
        yield "loss", lambda: both_ways(GPU.cross_entropy(empty(32, 50257), Labels(ids[0], softcap=30.0)))
    weights = Weights(empty(768, 768, grad=False), empty(768, grad=False))
    x = empty(1024, 768, grad=False)
    yield "matmul", lambda: [GPU.project(x[:rows], [weights] * 3) for rows in (128, 512)]
    for w in (weights, weights._replace(weight=weights.weight.T)):
        yield (
            "matmul",
            lambda w=w: [GPU.feed_forward(x[:rows], [w], "gelu", False, w, (0.0, 0.0)) for rows in (128, 1024)],
        )
    yield (
        "summarize_batch",
        lambda: tokens.summarize_batch(
            (ids, flags, flags), [(ids, 9), (ids, 2)], torch.empty(2, 7, dtype=torch.int32), 32
        ),
    )
    yield (
        "summarize_batch",
        lambda: tokens.summarize_batch((None, None, None), [], torch.empty(2, 7, dtype=torch.int32), 32),
    )
    counts = ids[:, 0].int()
    yield (
        "choose",
        lambda: tokens.choose(torch.empty(2, 50257), Progress(ids, counts, ids[0], counts, counts, ids[0, :3])),
    )


def many_lengths():
    def run():
        for length in range(1, 700, 7):
            x = empty(1 + length % 3, length, 4, 64, grad=False)
            fasttx.attention(x, x, x, causal=bool(length % 2), window=(np.int64(length // 2), None))
            fasttx.layer_norm(x, [64])
            fasttx.rotary(x, torch.arange(length))

    yield "100 lengths", run


def with_tiles(**candidates):
    lookup = tiles.lookup
    return mock.patch.object(tiles, "lookup", lambda key: lookup(key) | candidates)


def persistent():
    x = empty(2, 512, 4, 128, grad=False)
    with with_tiles(gluon_persistent_forward=Tile(128, 128, 4, 2)):
        fasttx.attention(x, x, x, causal=True)


def single_pass():
    """Its forward has been compiled already."""
    with with_tiles(gluon_single_pass=Tile(64, 128, 8, 2)):
        packed(BF16, 128, 512, 512)


def hopper():
    switches.override |= {"gluon"}
    for dim, mean in itertools.product((64, 128), (128, 512)):
        yield f"gluon {dim} {mean}", lambda a=(BF16, dim, mean, 512): packed(*a)
    yield "gluon persistent", persistent
    yield "gluon single pass", single_pass
    yield "gluon dropout", lambda: padded(torch.float16, 64, 512, dropout_p=0.1)
    options = {
        "softcap": 30.0,
        "alibi_slopes": torch.empty(4),
        "return_lse": True,
        "bias": empty(4, 512, 512, grad=False),
    }
    yield "gluon everything", lambda: padded(BF16, 64, 512, key_mask=torch.empty(2, 512, dtype=torch.bool), **options)


GROUPS = {
    group.__name__: group
    for group in (tile_table, attention_options, relative_bias, other_kernels, many_lengths, hopper)
}


def check_direct_launches(driver, launches):
    for made, args in launches:
        launch.launch(made.kernel, made.grid, torch.empty(0), *args, **made.options)
        made.kernel[made.grid](*args, enable_fp_fusion=True, **made.options)
        (was_direct, *direct), (_, *through_triton) = driver.started[-2:]
        assert was_direct and direct == through_triton, driver.case


def main(arch, groups):
    driver = Driver(arch)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_end_hook.add(driver.report)
    launch.SIMULATED = launch.Hardware(arch, 132, SHARED_MEMORY[arch])
    dispatch.triton_on_cpu = True
    for group in groups:
        switches.override = frozenset({"matmul"})
        for driver.case, run in GROUPS[group]():
            with launch.watched() as launches:
                run()
            check_direct_launches(driver, launches)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or GROUPS)
