"""The rows for norms, positions and the loss."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import fasttx
from fasttx.bench.rows import KERNELS, Case, Contender, Row, Setting, forward_and_backward

Function = Callable[..., Tensor]  # of the inputs, and a dropout rate `p`


def _case(
    ours: Function, eager: Function, liger: Function | None, inputs: list[Tensor], grad: Tensor | None, p: float = 0.0
) -> Case:
    def run(fn: Function, rate: float, tensors: list[Tensor] = inputs) -> list[Tensor]:
        return forward_and_backward(functools.partial(fn, p=rate), tensors, grad)

    def build(fn: Function) -> Contender:
        if grad is None:  # nothing of the harness inside a call that may take ten microseconds
            return Contender(functools.partial(fn, *inputs, p=p), lambda: run(fn, 0.0))
        return Contender(lambda: run(fn, p), lambda: run(fn, 0.0))

    for x in inputs:
        x.requires_grad_(grad is not None)
    contenders = {
        "fasttx": lambda: build(ours),
        "eager": lambda: build(eager),
        "compile": lambda: build(torch.compile(eager, dynamic=False)),
    }
    if liger is not None:
        contenders["Liger"] = lambda: build(liger)
    return Case(
        contenders,
        lambda: run(eager, 0.0),
        lambda: run(eager, 0.0, [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]),
    )


def _randn(setting: Setting, *shapes: int | tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(shape, device=setting.device, dtype=dtype) for shape in shapes]


def _liger(name: str) -> Function:
    from liger_kernel.transformers import functional

    return getattr(functional, f"liger_{name}")


def norm_case(rows: int, width: int, backward: bool, setting: Setting, dtype: torch.dtype = torch.bfloat16) -> Case:
    *inputs, grad = _randn(setting, shape := (setting.size(rows, 8), width), width, width, shape, dtype=dtype)
    return _case(
        lambda x, w, b, p: fasttx.layer_norm(x, (width,), w, b),
        lambda x, w, b, p: F.layer_norm(x, (width,), w, b),
        lambda x, w, b, p: _liger("layer_norm")(x, w, b, 1e-5),
        inputs,
        grad if backward else None,
    )._replace(bytes=grad.nbytes * (5 if backward else 2), calls=200 if rows <= 128 else 5)


def add_norm_case(rows: int, backward: bool, setting: Setting, dtype: torch.dtype = torch.bfloat16) -> Case:
    *inputs, grad = _randn(setting, shape := (setting.size(rows, 8), 768), shape, 768, 768, shape, dtype=dtype)
    return _case(
        lambda x, r, w, b, p: fasttx.add_layer_norm(x, r, w, b, dropout_p=p),
        lambda x, r, w, b, p: F.layer_norm(F.dropout(x, p) + r, (768,), w, b),
        lambda x, r, w, b, p: _liger("layer_norm")(F.dropout(x, p) + r, w, b, 1e-5),
        inputs,
        grad if backward else None,
        0.1 * backward,
    )._replace(bytes=grad.nbytes * (8 if backward else 3))


def _rotary(setting: Setting) -> Case:
    (x,) = _randn(setting, (setting.size(8, 1), setting.size(4096, 4), 32, 128))
    positions = torch.arange(x.shape[1], device=x.device)
    angles = {
        dtype: positions[:, None, None] * 10000 ** -(torch.arange(0, 128, 2, device=x.device, dtype=exact) / 128)
        for dtype, exact in ((torch.bfloat16, torch.float32), (torch.float64, torch.float64))
    }
    tables = {dtype: (angle.cos().to(dtype), angle.sin().to(dtype)) for dtype, angle in angles.items()}

    def eager(x: Tensor, p: float) -> Tensor:
        (a, b), (cos, sin) = x.chunk(2, -1), tables[x.dtype]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return _case(lambda x, p: fasttx.rotary(x, positions), eager, None, [x], None)._replace(bytes=2 * x.nbytes)


def loss_case(rows: int, setting: Setting, dtype: torch.dtype = torch.bfloat16) -> Case:
    rows, classes = setting.size(rows, 8), setting.size(50257, 101)
    x, weight = _randn(setting, (rows, 768), (classes, 768), dtype=dtype)
    target = torch.randint(classes, (rows,), device=x.device)

    def eager(x: Tensor, w: Tensor, p: float) -> Tensor:
        return F.cross_entropy(F.linear(x, w).to(torch.promote_types(x.dtype, torch.float32)), target).to(x.dtype)

    return _case(
        lambda x, w, p: fasttx.linear_cross_entropy(x, w, target),
        eager,
        lambda x, w, p: _liger("fused_linear_cross_entropy")(x, w, target),
        [x, weight * 0.02],
        x.new_ones(()),
    )._replace(flops=6 * rows * 768 * classes)


def _row(name: str, make: Callable[[Setting], Case], must: float, goal: float, quick: bool = False) -> Row:
    row = Row(name, "Norms and positions", make, must, goal, quick=quick)
    return row if name.endswith("wall") else replace(row, clock="device", series=KERNELS)


ROWS = [
    _row("norm 32768x768 fwd", functools.partial(norm_case, 32768, 768, False), 0.97, 1.03),
    _row("norm 32768x768 fwd+bwd", functools.partial(norm_case, 32768, 768, True), 2.2, 2.7, quick=True),
    _row("norm 8192x4096 fwd", functools.partial(norm_case, 8192, 4096, False), 0.97, 1.03),
    _row("norm 8192x4096 fwd+bwd", functools.partial(norm_case, 8192, 4096, True), 1.15, 1.35),
    _row("add+norm 32768x768 fwd", functools.partial(add_norm_case, 32768, False), 0.97, 1.03, quick=True),
    _row("add+norm 32768x768 fwd+bwd", functools.partial(add_norm_case, 32768, True), 1.4, 1.7),
    _row("norm 128x768 fwd wall", functools.partial(norm_case, 128, 768, False), 1.0, 1.5, quick=True),
    _row("rotary 8x4096x32x128 fwd", _rotary, 0.97, 1.03),
    Row("loss 16384x768x50257 fwd+bwd", "Training", functools.partial(loss_case, 16384), 1.3, 1.7, heavy=True),
]
