"""Train a small GPT, and compare its perplexity with an n-gram model's on the same tokens."""

import math
from pathlib import Path

import common
import nltk.lm
import torch
import transformers
from tqdm import tqdm

import fasttx

CONTEXT = 64


def trigram_perplexity(training: list[int], blocks: torch.Tensor, vocabulary: int) -> float:
    """Witten-Bell smoothing, with each token counted once more so that none is impossible."""
    model = nltk.lm.WittenBellInterpolated(3)
    words, every = list(map(str, training)), list(map(str, range(vocabulary)))
    model.fit([nltk.everygrams(words, max_len=3), nltk.ngrams(every, 1)], every)
    rows = (list(map(str, row)) for row in tqdm(blocks.tolist(), "trigrams"))
    return model.perplexity(tuple(row[max(i - 2, 0) : i + 1]) for row in rows for i in range(1, CONTEXT))


def main() -> None:
    parser = common.parser(__doc__, steps=1000)
    parser.add_argument("text", type=Path, help="a text file; its last tenth is held out")
    common.add_model_size(parser)
    args = parser.parse_args()
    lines = common.read_lines(args.text)
    cut = len(lines) * 9 // 10
    tokenizer = common.train_tokenizer(lines[:cut], 2000)
    training, held_out = (tokenizer.encode("\n".join(part)).ids for part in (lines[:cut], lines[cut:]))
    if min(len(training), len(held_out)) < CONTEXT:
        common.fail(f"{args.text} is too short: its last tenth of lines, and the rest, each need {CONTEXT} tokens")
    windows, blocks = torch.tensor(training).unfold(0, CONTEXT, 1), torch.tensor(held_out).unfold(0, CONTEXT, CONTEXT)

    shape = {"n_embd": 64 * args.heads, "n_layer": args.layers, "n_head": args.heads, "n_positions": CONTEXT}
    config = transformers.GPT2Config(vocab_size=tokenizer.get_vocab_size(), bos_token_id=1, eos_token_id=2, **shape)
    model = fasttx.accelerate(transformers.GPT2LMHeadModel(config).to(common.DEVICE), loss_only=True)

    def loss(ids: torch.Tensor) -> torch.Tensor:
        ids = ids.to(common.DEVICE)
        return model(ids, labels=ids).loss

    common.train(model, windows, torch.stack, loss, args, 2e-3)
    with torch.no_grad():
        total = sum(loss(ids).item() * len(ids) for ids in common.in_batches(blocks, args.batch_size, "evaluating"))
    trigram = trigram_perplexity(training, blocks, config.vocab_size)
    print(f"held-out perplexity a token: GPT {math.exp(total / len(blocks)):.1f}, trigram {trigram:.1f}")


if __name__ == "__main__":
    main()
