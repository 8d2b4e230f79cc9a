"""Compile a BERT layer's small kernels for Hopper, and print a JSON line for each launch with its machine code."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton

sys.path.insert(0, str(Path(__file__).parents[1]))

from compile_gate import SHARED_MEMORY, Driver, both_ways, empty
from support import sass

import fasttx
from fasttx.ops import dispatch
from fasttx.ops.backends import GPU
from fasttx.ops.linear import Weights
from fasttx.reference.attention import Options
from fasttx_kernels import launch, switches


def attention():
    """Packed, with a relative-position bias and dropout. Triton would tell these counts apart."""
    buckets, table = torch.zeros(257, dtype=torch.int32), empty(1, 1, 4, 32, grad=False)
    for n, longest, shared in ((1, 512, True), (16, 1, False), (5, 77, True)):
        cu = torch.zeros(n + 1, dtype=torch.int32)
        o = Options(0.1, cu_q=cu, cu_k=cu if shared else cu.clone(), longest_k=longest, dropout_p=0.1)
        GPU.attend_packed(empty(128 * n, 12, 64, grad=False), 4, o._replace(buckets=buckets, query_bias=table))


def calls():
    attention()
    for dtype, rows in ((torch.bfloat16, 128), (torch.float32, 1024)):
        weights = Weights(empty(768, 768, dtype=dtype, grad=False), empty(768, dtype=dtype, grad=False))
        GPU.project(empty(rows, 768, dtype=dtype, grad=False), [weights] * 3)
    both_ways(fasttx.layer_norm(empty(4096, 768), [768], empty(768), empty(768)))
    for _ in ("through Triton", "direct"):
        both_ways(GPU.activation(empty(4096, 3072), empty(3072), "gelu", False, 0.0))
    fasttx.linear_cross_entropy(empty(2, 8), empty(50257, 8), torch.zeros(2, dtype=torch.int64))


def disassemble(binary):
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


@functools.cache
def product_loops(compiled):
    return sass.product_loops(
        sass.disassemble(next(x for x in compiled.metadata_group.values() if x.endswith("cubin")))
    )


def main():
    triton.runtime.driver.set_active(Driver(90))
    launch.SIMULATED = launch.Hardware(90, 132, SHARED_MEMORY[90])
    dispatch.triton_on_cpu, switches.override = True, frozenset({"matmul", "fp32"})
    with launch.watched() as launches:
        calls()
    for made, args in launches:
        name, compiled = made.kernel.fn.__name__, made.compiled
        report = {"kernel": name, "grid": made.grid, "registers": compiled.n_regs, "spills": compiled.n_spills}
        if name in ("_few_rows", "_forward", "_product"):
            report |= {"code": disassemble(compiled.asm["cubin"]), "is_dependent": compiled.metadata.launch_pdl}
        if name == "forward":
            report |= {"hash": compiled.hash, "loops": product_loops(compiled)}
        if name == "_finish_sums":
            report["shares"] = args[made.kernel.arg_names.index("programs")]
        print(json.dumps(report))


if __name__ == "__main__":
    main()
