"""Search by cosine similarity of embeddings, beside bag-of-words and TF-IDF."""

import math
from pathlib import Path

import common
import numpy as np
import torch
import transformers
from scipy.stats import spearmanr
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity, paired_cosine_distances

import fasttx


@torch.no_grad()
def embed(name: str, texts: list[str]) -> np.ndarray:
    tokenizer = common.pretrained(transformers.AutoTokenizer, name)
    model = fasttx.accelerate(common.pretrained(transformers.AutoModel, name).to(common.DEVICE), skip_padding=True)
    means = []
    for part in common.in_batches(texts, 128, "embedding"):
        batch = tokenizer(list(part), padding=True, truncation=True, return_tensors="pt").to(common.DEVICE)
        mask = batch["attention_mask"][..., None]
        means.append((model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1))
    return torch.cat(means).float().cpu().numpy()


def read_score(path: Path, line: int, text: str) -> float:
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    common.fail(
        f"{path}, line {line}: the score {text!r} is no number such as 3.5. If it names a column, pass --header"
    )


def main() -> None:
    parser = common.parser(__doc__, "sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("pairs", type=Path, help="rows of two sentences and their similarity, as in STS-B")
    parser.add_argument("--header", action="store_true", help="the first row names the columns")
    parser.add_argument("--query", default="Someone is making music.", help="what to search the sentences for")
    args = parser.parse_args()
    rows = common.read_table(args.pairs, ["sentence", "sentence", "score"], args.header)
    scores = [read_score(args.pairs, line, row[2]) for line, row in rows]
    texts = [text for _, row in rows for text in row[:2]] + [args.query]

    for name, vectors in (
        ("bag of words", CountVectorizer().fit_transform(texts)),
        ("TF-IDF", TfidfVectorizer().fit_transform(texts)),
        ("embeddings", embed(args.model, texts)),
    ):
        correlation = spearmanr(-paired_cosine_distances(vectors[:-1:2], vectors[1::2]).round(6), scores).statistic
        nearest = texts[cosine_similarity(vectors[-1:], vectors[:-1]).argmax()]
        print(f"{name:13} Spearman {correlation:.3f}  nearest: {nearest}")


if __name__ == "__main__":
    main()
