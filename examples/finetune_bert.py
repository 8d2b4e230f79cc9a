"""Fine-tune BERT to classify sentences, such as those of SST-2."""

import collections
from pathlib import Path

import common
import torch
import transformers
from sklearn.metrics import accuracy_score

import fasttx


def main() -> None:
    parser = common.parser(__doc__, "google-bert/bert-base-uncased", steps=400)
    parser.add_argument("train", type=Path, help="rows of sentence and label")
    parser.add_argument("test", type=Path, help="the same, to evaluate on")
    parser.add_argument("--header", action="store_true", help="the first row of each file names the columns")
    args = parser.parse_args()
    training, test = (common.read_table(path, ["sentence", "label"], args.header) for path in (args.train, args.test))
    counts = collections.Counter(label for _, (_, label) in training)
    classes = sorted(counts)
    for path, rows in ((args.train, training), (args.test, test)):
        for line, (_, label) in rows:
            if counts[label] < 2:
                common.fail(
                    f"{path}, line {line}: the label {label!r} has under two training rows. If a header, pass --header"
                )
    if len(classes) < 2:
        common.fail(f"{args.train} needs at least two labels")

    tokenizer = common.pretrained(transformers.AutoTokenizer, args.model)
    model = common.pretrained(transformers.AutoModelForSequenceClassification, args.model, num_labels=len(classes))
    fasttx.accelerate(model.to(common.DEVICE))  # a classifier cannot show padding, so it is skipped by default

    def collate(rows: list[tuple[int, list[str]]]) -> transformers.BatchEncoding:
        batch = tokenizer([text for _, (text, _) in rows], padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor([classes.index(label) for _, (_, label) in rows])
        return batch.to(common.DEVICE)

    common.train(model, training, collate, lambda batch: model(**batch).loss, args, 5e-5)
    with torch.no_grad():
        logits = torch.cat([model(**collate(rows)).logits for rows in common.in_batches(test, 64, "evaluating")])
    guesses = [classes[i] for i in logits.argmax(1).tolist()]
    print(f"accuracy {accuracy_score([label for _, (_, label) in test], guesses):.1%} on {len(test)} sentences")


if __name__ == "__main__":
    main()
