"""The C++ kernels for x86 processors. csrc/cpu/api.h says what each argument is. Nothing here needs Triton."""

from fasttx_kernels.cpu.library import instruction_set, instruction_sets, use_instruction_set, why_unavailable
from fasttx_kernels.cpu.norm import add_norm, embed
from fasttx_kernels.cpu.positions import project_heads, rotary
from fasttx_kernels.cpu.products import feed_forward, linear
from fasttx_kernels.cpu.program import NotRecordable, Program, Workspace, recording
from fasttx_kernels.cpu.rows import gather_rows, scatter_rows

__all__ = [
    "NotRecordable",
    "Program",
    "Workspace",
    "add_norm",
    "embed",
    "feed_forward",
    "gather_rows",
    "instruction_set",
    "instruction_sets",
    "linear",
    "project_heads",
    "recording",
    "rotary",
    "scatter_rows",
    "use_instruction_set",
    "why_unavailable",
]
