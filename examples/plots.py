"""Plot the sinusoidal encoding, and what a word attends to in BERT."""

from pathlib import Path

import common
import torch
import transformers
from matplotlib.figure import Figure

import fasttx


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__, "google-bert/bert-base-uncased")
    parser.add_argument(
        "--sentence", default="The elephant didn't cross the river because it was tired.", help="the text"
    )
    parser.add_argument("--word", default="it", help="the token whose attention is shown")
    parser.add_argument("--out", type=Path, default=Path("plots.png"), help="the picture to write")
    args = parser.parse_args()
    tokenizer = common.pretrained(transformers.AutoTokenizer, args.model)
    batch = tokenizer(args.sentence, truncation=True, return_tensors="pt")
    tokens = batch.tokens()
    if args.word not in tokens:
        common.fail(f"{args.word!r} is not among the tokens: {' '.join(tokens)}")
    model = common.pretrained(transformers.AutoModel, args.model, attn_implementation="eager")  # "sdpa" has no weights
    fasttx.accelerate(model.to(common.DEVICE))
    attentions = torch.cat(model(**batch.to(common.DEVICE), output_attentions=True).attentions)
    weights = attentions[:, :, tokens.index(args.word)].amax(1).float().cpu()

    figure = Figure((13, 5), layout="constrained")
    left, right = figure.subplots(1, 2)
    figure.colorbar(left.imshow(fasttx.sinusoidal_encoding(torch.arange(100), 128), cmap="RdBu", aspect="auto"))
    left.set(title="Sinusoidal encoding", xlabel="feature", ylabel="position")
    figure.colorbar(right.imshow(weights, vmin=0, vmax=1, aspect="auto"))
    right.set_title(f'What "{args.word}" attends to: the strongest head of each layer', parse_math=False)
    right.set_xticks(range(len(tokens)), tokens, rotation=60, ha="right", parse_math=False)
    right.set_yticks(range(len(weights)))
    right.set_ylabel("layer")
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
