"""`SentenceTransformer.encode` and a pipeline, tokenising included, on models with random weights."""

import copy
import functools
import random
import tempfile
from typing import Any

import torch
import transformers
from torch import Tensor

import fasttx
from fasttx.bench import engines, zoo
from fasttx.bench.rows import Case, Contender, Row, Setting, lengths

WORDS = [f"w{i}" for i in range(900)]


def _texts(count: int) -> list[str]:
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=n - 2)) for n in lengths("sentences", count)]


def _tokenizer() -> "transformers.BertTokenizer":
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    return transformers.BertTokenizer({word: i for i, word in enumerate(vocabulary)})


def _on_openvino(model: Any) -> Any:
    """The same tokenising and pooling, around the exported base model."""
    base = model[0].auto_model
    encode = engines.openvino(base, None)

    def forward(input_ids: Tensor, attention_mask: Tensor, **_: object) -> dict[str, Tensor]:
        return {"last_hidden_state": encode({"input_ids": input_ids, "attention_mask": attention_mask})}

    base.forward = forward
    return model


def encode_case(name: str, count: int, setting: Setting, *, openvino: bool = False) -> Case:
    from sentence_transformers import SentenceTransformer

    texts = _texts(setting.size(count, 6))
    with tempfile.TemporaryDirectory() as folder:
        zoo.build(name, "Model", setting, torch.float32).save_pretrained(folder)
        _tokenizer().save_pretrained(folder)
        stock = SentenceTransformer(folder, device=str(setting.device)).to(
            torch.float16 if setting.device.type == "cuda" else torch.float32
        )

    def answer(model: SentenceTransformer) -> list[Tensor]:
        return [model.encode(texts[:64], convert_to_tensor=True)]

    def build(model: SentenceTransformer) -> Contender:
        return Contender(lambda: model.encode(texts), lambda: answer(model))

    contenders = {"fasttx": lambda: build(fasttx.accelerate(copy.deepcopy(stock))), "eager": lambda: build(stock)}
    if openvino:
        contenders["OpenVINO"] = lambda: build(_on_openvino(copy.deepcopy(stock)))
    return Case(contenders, lambda: answer(stock), lambda: zoo.in_float64(answer, stock), calls=1, model=True)


def pipeline_case(count: int, setting: Setting) -> Case:
    """Text classification, one text at a time, which is a pipeline's default."""
    texts = _texts(setting.size(count, 6))
    stock = zoo.build("minilm", "ForSequenceClassification", setting, torch.float32)

    def build(model: zoo.Pretrained) -> Contender:
        classify = transformers.pipeline("text-classification", model, tokenizer=_tokenizer(), device=setting.device)

        def logits() -> list[Tensor]:
            scores = classify(texts[:8], top_k=None, function_to_apply="none")
            return [torch.tensor([[s["score"] for s in sorted(text, key=lambda s: s["label"])] for text in scores])]

        return Contender(lambda: classify(texts), logits)

    def answer(model: zoo.Pretrained) -> list[Tensor]:
        return list(build(model).answer())

    contenders = {"fasttx": lambda: build(fasttx.accelerate(copy.deepcopy(stock))), "eager": lambda: build(stock)}
    return Case(contenders, lambda: answer(stock), lambda: zoo.in_float64(answer, stock), calls=1, model=True)


ROWS = [
    Row(f"{name} encode 4096 sentences fp16", "Families", functools.partial(encode_case, name, 4096), 2.0)
    for name in ("minilm", "mpnet")
]
