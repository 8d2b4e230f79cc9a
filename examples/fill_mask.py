"""Fill the [MASK] in each text with BERT."""

from pathlib import Path

import common
import transformers

import fasttx


def main() -> None:
    parser = common.parser(__doc__, "google-bert/bert-base-uncased")
    parser.add_argument("text", nargs="?", type=Path, help="a file with a text on each line")
    args = parser.parse_args()
    tokenizer = common.pretrained(transformers.AutoTokenizer, args.model)
    texts = common.read_lines(args.text) if args.text else ["The capital of France is [MASK]."]
    for text in texts:
        if text.count("[MASK]") != 1:
            common.fail(f"each line needs one [MASK]; this has {text.count('[MASK]')}: {text[:80]}")

    model = fasttx.accelerate(common.pretrained(transformers.AutoModelForMaskedLM, args.model), skip_padding=True)
    fill = transformers.pipeline("fill-mask", model, tokenizer=tokenizer, device=common.DEVICE, top_k=3)
    for batch in common.in_batches(texts, 32, "filling"):
        found = fill([text.replace("[MASK]", tokenizer.mask_token) for text in batch], batch_size=32)
        for text, guesses in zip(batch, found if len(batch) > 1 else [found], strict=True):
            print(text, *(f"{guess['token_str']} ({guess['score']:.0%})" for guess in guesses), sep="\n  ")


if __name__ == "__main__":
    main()
