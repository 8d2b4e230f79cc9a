"""Rows for the ways in that fuse less than a family does: a hand-written model, and an attention's name."""

import copy
import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fasttx
from fasttx.bench import zoo
from fasttx.bench.rows import Case, Contender, Row, Setting


class HandWrittenBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.gains = nn.Parameter(torch.ones(2, width))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(F.layer_norm(x, x.shape[-1:], self.gains[0]))
        q, k, v = qkv.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(F.layer_norm(x, x.shape[-1:], self.gains[1]))))


def _case[Model: nn.Module](stock: Model, fuse: Callable[[Model], Model], call: Callable[[Model], Tensor]) -> Case:
    answer = torch.no_grad()(lambda model: [call(model)])

    def build(model: Callable[..., object]) -> Contender:
        return Contender(lambda: answer(model), lambda: answer(model))

    contenders = {"fasttx": lambda: build(fuse(copy.deepcopy(stock))), "eager": lambda: build(stock)}
    if next(stock.parameters()).is_cuda:
        contenders["compile"] = lambda: build(torch.compile(stock))
    return Case(contenders, lambda: answer(stock), lambda: zoo.in_float64(answer, stock), calls=1, model=True)


def hand_written_case(size: int, length: int, setting: Setting) -> Case:
    """Blocks of GPT-2's size, of which `accelerate` routes the attention and the norms."""
    width = setting.size(768, 64)
    x = torch.randn(setting.size(size, 1), setting.size(length, 24), width).to(setting.device, zoo.dtype(setting))
    stock = nn.Sequential(*(HandWrittenBlock(width) for _ in range(setting.size(12, 1)))).to(x)
    return _case(stock, fasttx.accelerate, lambda model: model(x.to(next(model.parameters()).dtype)))


def named_attention_case(size: int, length: int, setting: Setting) -> Case:
    def by_name(model: zoo.Pretrained) -> zoo.Pretrained:
        importlib.import_module("fasttx.hf")
        model.set_attn_implementation("fasttx")
        return model

    stock = zoo.shared("gpt2", "Model", setting, zoo.dtype(setting), use_cache=False)
    inputs = zoo.batch([setting.size(length, 24)] * setting.size(size, 1), setting.device)
    return _case(stock, by_name, lambda model: model(**inputs).last_hidden_state)


CASES = {"hand-written gpt infer {}": hand_written_case, "gpt2 infer {} attn_implementation": named_attention_case}
ROWS = [Row(name.format("4x1024"), "Calls", functools.partial(make, 4, 1024)) for name, make in CASES.items()]
