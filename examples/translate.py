"""Train `fasttx.nn.Transformer` to translate, with sinusoidal positions, and report BLEU."""

from pathlib import Path

import common
import sacrebleu
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import fasttx

PAD, START, END, LONGEST = 0, 1, 2, 64


class Translator(torch.nn.Module):
    def __init__(self, vocabulary: int, heads: int, layers: int) -> None:
        super().__init__()
        width = 64 * heads
        self.words = torch.nn.Embedding(vocabulary, width)
        torch.nn.init.normal_(self.words.weight, std=width**-0.5)
        self.positions = fasttx.nn.SinusoidalPositionalEncoding(width, 0.1, batch_first=True)
        self.transformer = fasttx.nn.Transformer(width, heads, layers, layers, 4 * width, batch_first=True)

    def embed(self, ids: Tensor) -> Tensor:
        return self.positions(self.words(ids) * self.words.embedding_dim**0.5)

    def encode(self, source: Tensor) -> Tensor:
        return self.transformer.encoder(self.embed(source), src_key_padding_mask=source == PAD)

    def decode(self, target: Tensor, memory: Tensor, source: Tensor) -> Tensor:
        later = torch.ones(target.shape[1], target.shape[1], dtype=torch.bool, device=target.device).triu(1)
        return self.transformer.decoder(self.embed(target), memory, later, None, target == PAD, source == PAD, True)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        states = self.decode(target[:, :-1], self.encode(source), source).flatten(0, 1)
        return fasttx.linear_cross_entropy(
            states, self.words.weight, target[:, 1:].flatten(), ignore_index=PAD, label_smoothing=0.1
        )

    @torch.no_grad()
    def translate(self, source: Tensor) -> Tensor:
        memory, target = self.encode(source), torch.full_like(source[:, :1], START)
        while target.shape[1] < LONGEST and not (ended := (target == END).any(1)).all():
            best = (self.decode(target, memory, source)[:, -1] @ self.words.weight.T).argmax(1)
            target = torch.cat([target, best.masked_fill(ended, PAD)[:, None]], 1)
        return target


def read_pairs(source: Path, target: Path) -> list[tuple[str, str]]:
    sides = [common.read_lines(path, keep_blank=True) for path in (source, target)]
    if len(sides[0]) != len(sides[1]):
        common.fail(f"{source} has {len(sides[0])} lines, but {target} has {len(sides[1])}")
    pairs = [pair for pair in zip(*sides, strict=True) if all(pair)]
    return pairs or common.fail(f"{source} and {target} have no line with text in both")


def main() -> None:
    parser = common.parser(__doc__, steps=3000)
    for name in ("source", "target", "test_source", "test_target"):
        parser.add_argument(name, type=Path, help="a sentence on each line")
    common.add_model_size(parser)
    args = parser.parse_args()
    training, test = read_pairs(args.source, args.target), read_pairs(args.test_source, args.test_target)
    tokenizer = common.train_tokenizer((text for pair in training for text in pair), 6000)

    def collate(pairs: list[tuple[str, str]]) -> list[Tensor]:
        sides = (
            [torch.tensor([START, *tokenizer.encode(text).ids[:LONGEST], END]) for text in side]
            for side in zip(*pairs, strict=True)
        )
        return [pad_sequence(side, batch_first=True).to(common.DEVICE) for side in sides]

    model = fasttx.accelerate(
        Translator(tokenizer.get_vocab_size(), args.heads, args.layers).to(common.DEVICE), skip_padding=True
    )
    common.train(model, training, collate, lambda batch: model(*batch), args, 1e-3)
    batches = common.in_batches(test, 64, "translating")
    found = [text for pairs in batches for text in tokenizer.decode_batch(model.translate(collate(pairs)[0]).tolist())]
    print(
        f"{test[0][0]}\n  {found[0]}\nBLEU {sacrebleu.corpus_bleu(found, [[target for _, target in test]]).score:.1f}"
    )


if __name__ == "__main__":
    main()
