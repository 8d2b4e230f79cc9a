"""Pre-train a small BERT on masked tokens and next sentences."""

import itertools
import random
from pathlib import Path

import common
import nltk
import torch
import transformers

import fasttx


def sentence_pairs(paragraphs: list[str]) -> list[tuple[str, str, int]]:
    """Neighbours with label 0, or half of the time a sentence from elsewhere with label 1."""
    split, draw = nltk.PunktSentenceTokenizer().tokenize, random.Random(0)
    pairs = [pair for paragraph in paragraphs for pair in itertools.pairwise(split(paragraph))]
    return [(a, b, 0) if draw.random() < 0.5 else (a, draw.choice(pairs)[1], 1) for a, b in pairs]


def main() -> None:
    parser = common.parser(__doc__, steps=1000)
    parser.add_argument("text", type=Path, help="a file with a paragraph on each line; the last tenth is held out")
    common.add_model_size(parser)
    args = parser.parse_args()
    paragraphs = common.read_lines(args.text)
    cut = len(paragraphs) * 9 // 10
    training, held_out = sentence_pairs(paragraphs[:cut]), sentence_pairs(paragraphs[cut:])
    if not (training and held_out):
        common.fail(f"{args.text} needs more lines that have two or more sentences")

    tokenizer = transformers.BertTokenizer().train_new_from_iterator(paragraphs[:cut], 4000, show_progress=False)
    # 15% of the tokens are chosen. Of those, 80% are masked, 10% made random and 10% kept.
    masker = transformers.DataCollatorForLanguageModeling(
        tokenizer, mlm_probability=0.15, mask_replace_prob=0.8, random_replace_prob=0.1
    )

    def collate(pairs: list[tuple[str, str, int]]) -> transformers.BatchEncoding:
        rows = [
            {**tokenizer(a, b, truncation=True, max_length=128), "next_sentence_label": label} for a, b, label in pairs
        ]
        return masker(rows).to(common.DEVICE)

    width = 64 * args.heads
    shape = {
        "hidden_size": width,
        "num_hidden_layers": args.layers,
        "num_attention_heads": args.heads,
        "intermediate_size": 4 * width,
    }
    model = transformers.BertForPreTraining(transformers.BertConfig(vocab_size=len(tokenizer), **shape)).to(
        common.DEVICE
    )
    fasttx.accelerate(model, skip_padding=True, loss_only=True)
    common.train(model, training, collate, lambda batch: model(**batch).loss, args, 1e-3)

    tokens, sentences = [], []
    with torch.no_grad():
        for batch in map(collate, common.in_batches(held_out, args.batch_size, "evaluating")):
            output = model(**batch)
            tokens.append((output.prediction_logits.argmax(2) == batch["labels"])[batch["labels"] != -100])
            sentences.append(output.seq_relationship_logits.argmax(1) == batch["next_sentence_label"])
    print(
        f"held-out accuracy: chosen tokens {torch.cat(tokens).float().mean():.1%}, "
        f"next sentence {torch.cat(sentences).float().mean():.1%}"
    )


if __name__ == "__main__":
    main()
