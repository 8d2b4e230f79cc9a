"""What a compiled sm90 kernel's machine code says about its speed."""

import itertools
import os
import re
import subprocess

import triton

OLDEST_TRITON = triton.__version__.startswith("3.6.")

# The hot kernels of the compile gate's cases, with the blocks that a multiprocessor must hold at once.
_HOT_TRITON = {
    "table torch.bfloat16 64 128": {"forward": 4, "query_pass": 3, "key_pass": 2},
    "table torch.bfloat16 64 512": {"forward": 2, "query_pass": 2},
    "table torch.bfloat16 128 128": {"forward": 2, "query_pass": 2, "key_pass": 2},
    "table torch.bfloat16 128 512": {"forward": 1},
    "single pass short": {"key_pass": 3},
    "single pass dropout": {"key_pass": 1},
    "single pass wide": {"key_pass": 1},
    "single pass": {"key_pass": 2},
    "dropout": {"forward": 1, "query_pass": 2, "key_pass": 2},
    "half bias": {"forward": 1},
    "matmul": {"_few_rows": 2, "_many_rows": 2},
}
_HOT_GLUON = {
    "gluon 64 128": {"forward": 4, "backward": 3},
    "gluon 128 128": {"forward": 2, "backward": 2},
    "gluon 128 512": {"forward": 1},
    "gluon persistent": {"forward": 1},
    "gluon single pass": {"backward": 1},
    "gluon dropout": {"forward": 3, "backward": 3},
}
# Disassembling a kernel takes a third of a second, so most are read under one version of Triton only.
HOT = _HOT_GLUON | (_HOT_TRITON if OLDEST_TRITON else {})


def disassemble(cubin):
    """The instructions, in order. Each takes 16 bytes."""
    tools = triton.knobs.nvidia
    environment = os.environ | {"NVDISASM_PATH": os.path.dirname(tools.nvdisasm.path)}
    text = subprocess.check_output([tools.cuobjdump.path, "-sass", cubin], env=environment, text=True)
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", text, re.MULTILINE)


def product_loops(code):
    """The innermost loops that use the tensor cores.

    A wait on a barrier retries out of line, after the last EXIT, and its jump back closes no loop.
    """
    end = max(i for i, line in enumerate(code) if "EXIT" in line)
    jumps = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)$", line), i) for i, line in enumerate(code[:end]))
    spans = [range(int(jump[1], 16) // 16, i + 1) for jump, i in jumps if jump]
    spans = [span for span in spans if any(re.search(r"\bHG?MMA", code[i]) for i in span)]
    inner = [span for span in spans if not any(x != span and x[0] in span and x[-1] in span for x in spans)]
    return [code[span.start : span.stop] for span in inner]


def count(code, pattern):
    return sum(bool(re.search(pattern, line)) for line in code)


def spills(loop):
    return count(loop, r"\b(LDL|STL)\b")


def is_serialised(code):
    """Only the last wgmma of a group sets the scoreboard, unless ptxas waits for each one (its warning C7515)."""
    return 0 < count(code, r"\bHGMMA") == count(code, r"\bHGMMA.*gsb0")


def exponentials(loop):
    """How many lie before, between and after the loop's waits for the tensor cores.

    Those after the last wait overlap no product of their own block.
    """
    waits = [i for i, line in enumerate(loop) if "WARPGROUP.DEPBAR" in line]
    return [count(loop[a:b], r"MUFU\.EX2") for a, b in itertools.pairwise([0, *waits, len(loop)])]


def awaits_inputs(code):
    """Whether the kernel waits for the one before it, and touches no global memory until then."""
    waits = [i for i, line in enumerate(code) if "ACQBULK" in line]
    return bool(waits) and not count(code[: waits[0]], r"\b(LDG|STG|UTMALDG)")


def figures(cubin):
    """The lists have an entry for each loop. An attention kernel's first loop is over the tiles that need no mask."""
    code = disassemble(cubin)
    loops = product_loops(code)
    return {
        "serialised": is_serialised(code),
        "awaits_inputs": awaits_inputs(code),
        "instructions": [len(loop) for loop in loops],
        "spills": [spills(loop) for loop in loops],
        "exponentials": [exponentials(loop) for loop in loops],
        "global_loads": [count(loop, r"\bLDG\.") for loop in loops],
    }
