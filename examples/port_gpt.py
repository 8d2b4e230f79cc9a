"""Train a hand-written GPT on characters, and show that its accelerated and ported forms give the same loss."""

import copy
from pathlib import Path
from typing import NamedTuple

import common
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fasttx

CONTEXT = 64


class Shape(NamedTuple):
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float = 0.0


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(shape.width, 3 * shape.width), nn.Linear(shape.width, shape.width)
        self.heads, self.dropout = shape.heads, shape.dropout

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0.0, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2 = Norm(shape.width), Attention(shape), Norm(shape.width)
        self.up, self.down = nn.Linear(shape.width, 4 * shape.width), nn.Linear(4 * shape.width, shape.width)
        self.drop = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attention(self.norm1(x)))
        return x + self.drop(self.down(F.gelu(self.up(self.norm2(x)))))


class GPT(nn.Module):
    """In plain PyTorch. With targets it gives the loss, and without them the logits of the next token."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.drop = shape, nn.Dropout(shape.dropout)
        self.tokens, self.positions = (nn.Embedding(n, shape.width) for n in (shape.vocabulary, shape.context))
        self.blocks, self.norm = self.make_blocks(), Norm(shape.width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def make_blocks(self) -> nn.Module:
        return nn.Sequential(*(Block(self.shape) for _ in range(self.shape.layers)))

    def run_blocks(self, x: Tensor) -> Tensor:
        return self.blocks(x)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, self.tokens.weight), targets)

    def forward(self, ids: Tensor, targets: Tensor | None = None) -> Tensor:
        x = self.norm(self.run_blocks(self.drop(self.tokens(ids) + self.positions.weight[: ids.shape[1]])))
        if targets is None:
            return F.linear(x[:, -1], self.tokens.weight)
        return self.loss(x.flatten(0, 1), targets.flatten())


class PortedGPT(GPT):
    """The same model with fasttx's blocks and loss."""

    def make_blocks(self) -> nn.Module:
        s = self.shape
        layer = fasttx.nn.TransformerEncoderLayer(
            s.width, s.heads, 4 * s.width, s.dropout, "gelu", batch_first=True, norm_first=True
        )
        layer.dropout.p = 0.0  # torch's layer also drops after the activation, and `Block` does not
        return fasttx.nn.TransformerEncoder(layer, s.layers, enable_nested_tensor=False)

    def run_blocks(self, x: Tensor) -> Tensor:
        later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu_(1)
        return self.blocks(x, later, is_causal=True)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return fasttx.linear_cross_entropy(x, self.tokens.weight, targets)


RENAMED = {
    "blocks.": "blocks.layers.",
    ".attention.qkv.": ".self_attn.in_proj_",
    ".attention.out.": ".self_attn.out_proj.",
    ".up.": ".linear1.",
    ".down.": ".linear2.",
}


def ported_name(name: str) -> str:
    for old, new in RENAMED.items():
        name = name.replace(old, new)
    return name


def port(model: GPT) -> PortedGPT:
    ported = PortedGPT(model.shape).to(model.tokens.weight).train(model.training)
    ported.load_state_dict({ported_name(name): x for name, x in model.state_dict().items()})
    return fasttx.accelerate(ported)


def main() -> None:
    parser = common.parser(__doc__, steps=300)
    parser.add_argument("text", type=Path, help="a text file; its last tenth is held out")
    common.add_model_size(parser)
    args = parser.parse_args()
    text = "\n".join(common.read_lines(args.text))
    if len(text) < 10 * (CONTEXT + 1):
        common.fail(f"{args.text} is too short: it needs {10 * (CONTEXT + 1)} characters")
    numbers = {character: i for i, character in enumerate(sorted(set(text)))}
    ids, cut = torch.tensor([numbers[character] for character in text]), len(text) * 9 // 10
    windows, held_out = ids[:cut].unfold(0, CONTEXT + 1, 1), ids[cut:].unfold(0, CONTEXT + 1, CONTEXT)

    def loss(model: GPT, rows: Tensor) -> Tensor:
        rows = rows.to(common.DEVICE)
        return model(rows[:, :-1], rows[:, 1:])

    shape = Shape(len(numbers), CONTEXT, args.layers, args.heads, 64 * args.heads, dropout=0.1)
    model = fasttx.accelerate(GPT(shape).to(common.DEVICE))
    print(fasttx.explain(model))
    common.train(model, windows, torch.stack, lambda rows: loss(model, rows), args, 2e-3)
    forms = {"stock": fasttx.restore(copy.deepcopy(model)), "accelerated": model, "ported": port(model)}
    with torch.no_grad():
        for name, form in forms.items():
            total = sum(loss(form, rows).item() * len(rows) for rows in held_out.split(args.batch_size))
            print(f"held-out loss, {name}: {total / len(held_out):.3f}")


if __name__ == "__main__":
    main()
