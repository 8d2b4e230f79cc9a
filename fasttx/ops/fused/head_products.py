"""Each head's products with a table, with a backward."""

from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.ops.dispatch import needs_grad
from fasttx.ops.op import Gradients, Op, Tensors, Wanted
from fasttx.reference import positions as reference
from fasttx_kernels import cpu


class ProjectHeadsArgs(NamedTuple):
    x: Tensor  # [rows, heads, dim]
    table: Tensor  # [n, heads, dim]
    scale: float
    train: bool = True


class ProjectHeadsOp(Op[ProjectHeadsArgs, tuple[Tensor]]):
    """On the C++ kernels. Both gradients are the same product, on transposed views."""

    Args = ProjectHeadsArgs

    def allocate(self, a: ProjectHeadsArgs) -> tuple[Tensor]:
        return (a.x.new_empty((*a.x.shape[:2], a.table.shape[0]), dtype=reference.get_score_dtype(a.x.dtype)),)

    def forward(self, a: ProjectHeadsArgs, outputs: tuple[Tensor]) -> None:
        cpu.project_heads(a.x, a.table, a.scale, outputs[0])

    def backward(self, a: ProjectHeadsArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (dout,), dx, dtable = grads, want.new("x"), want.new("table")
        assert dout is not None
        if dx is not None:
            cpu.project_heads(dout, a.table.transpose(0, 2), a.scale, dx)
        if dtable is not None:
            cpu.project_heads(dout.transpose(0, 2), a.x.transpose(0, 2), a.scale, dtable)
        return {"x": dx, "table": dtable}

    def reference(self, a: ProjectHeadsArgs, kept: Tensors) -> Tensors:
        return (reference.project_heads(a.x.float(), a.table.float(), a.scale),)


class ProjectFp16HeadsOp(ProjectHeadsOp):
    """On torch's matmuls. Only the result is fp32, so on a GPU all three products use the fp16 tensor cores."""

    def allocate(self, a: ProjectHeadsArgs) -> tuple[Tensor]:
        (rows, heads, _), n = a.x.shape, a.table.shape[0]
        return (a.x.new_empty_strided((rows, heads, n), (n, rows * n, 1), dtype=torch.float32),)

    def forward(self, a: ProjectHeadsArgs, outputs: tuple[Tensor]) -> None:
        x, table, out = a.x.transpose(0, 1), (a.table * a.scale).permute(1, 2, 0), outputs[0].transpose(0, 1)
        if x.is_cuda:
            torch.bmm(x, table, torch.float32, out=out)
        else:  # only CUDA has out_dtype
            torch.bmm(x.float(), table.float(), out=out)

    def backward(self, a: ProjectHeadsArgs, kept: Tensors, grads: Tensors, want: Wanted) -> Gradients:
        (dout,) = grads
        assert dout is not None
        scaled = torch.mul(dout, a.scale, out=torch.empty_like(dout, dtype=a.x.dtype))
        dx, dtable = want.new("x"), want.new("table")
        if dx is not None:
            dx.copy_(torch.einsum("rhn,nhd->rhd", scaled, a.table))
        if dtable is not None:
            dtable.copy_(torch.einsum("rhn,rhd->nhd", scaled, a.x))
        return {"x": dx, "table": dtable}


project_heads_op, project_fp16_heads_op = ProjectHeadsOp("project_heads"), ProjectFp16HeadsOp("project_fp16_heads")


def project_heads(x: Tensor, table: Tensor, scale: float) -> Tensor:
    return project_heads_op(ProjectHeadsArgs(x=x, table=table, scale=float(scale)))[0]


def project_fp16_heads(x: Tensor, table: Tensor, scale: float) -> Tensor:
    return project_fp16_heads_op(ProjectHeadsArgs(x=x, table=table, scale=float(scale), train=needs_grad(x, table)))[0]
