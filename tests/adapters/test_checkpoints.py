"""Real checkpoints against stock, on real text."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_within_bound
from sentence_transformers import CrossEncoder, SentenceTransformer
from tiny_models import assert_fused, computed_tokens

import fasttx

pytestmark = pytest.mark.checkpoint
TEXTS = Path(fasttx.__file__).with_name("sample.txt").read_text().splitlines()
BERT, GPT2, SMOL = "google-bert/bert-base-uncased", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM, MPNET = "sentence-transformers/all-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"


def load(name, device, cls=transformers.AutoModel):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return cls.from_pretrained(name, dtype=torch.float32).to(device), tokenizer


def encode(tokenizer, texts, side, device, longest):
    return tokenizer(
        texts, padding=True, padding_side=side, truncation=True, max_length=longest, return_tensors="pt"
    ).to(device)


OTHERS = (
    GPT2,
    "FacebookAI/xlm-roberta-base",
    "answerdotai/ModernBERT-base",
    "FacebookAI/roberta-base",
    "distilbert/distilbert-base-uncased",
    "intfloat/e5-small-v2",
    MPNET,
    "cross-encoder/nli-deberta-v3-xsmall",
    "albert/albert-base-v2",
    "EleutherAI/pythia-70m",
)


@pytest.mark.parametrize(
    "name",
    [
        BERT,
        SMOL,
        *(pytest.param(name, marks=pytest.mark.newest_only) for name in OTHERS),
    ],
)
def test_padded_and_left_padded_text(fast_device, name):
    model, tokenizer = load(name, fast_device)
    longest = 140 if "Modern" in name or "deberta" in name else 40  # past a window, or the exact distances
    for dtype in (torch.float32, torch.bfloat16) if name in (BERT, GPT2) or fast_device == "cuda" else (torch.float32,):
        for side, skip_padding in (("right", False), ("left", True)):
            fasttx.accelerate(model.to(dtype), skip_padding=skip_padding)
            batch = encode(tokenizer, TEXTS[:2] if longest > 40 else TEXTS[:3], side, fast_device, longest)
            report = fasttx.verify(model, **batch)
            assert report.ok, f"{dtype}, padded on the {side}: {report}"
            assert_fused(model)


def test_a_real_checkpoint_through_the_kernels(kernels, launches):
    model, tokenizer = load(MINILM, kernels)
    fasttx.accelerate(model.half(), skip_padding=True)
    report = fasttx.verify(
        model,
        **encode(
            tokenizer, TEXTS[2:4] if kernels == "cpu" else TEXTS, "right", kernels, 12 if kernels == "cpu" else 99
        ),
    )
    assert report.ok, report
    assert {"tokens.summarize_batch", "matmul.few_rows", "forward.forward"} <= set(launches)


@pytest.mark.parametrize(("name", "new_tokens"), [(GPT2, 100), (SMOL, 16)])
def test_greedy_text_equals_stocks(fast_device, name, new_tokens):
    model, tokenizer = load(name, fast_device, transformers.AutoModelForCausalLM)
    prompts = encode(tokenizer, [TEXTS[0], TEXTS[1], "def mean(values):"], "left", fast_device, 20)
    options = {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    expected = model.generate(**prompts, **options)
    assert torch.equal(fasttx.accelerate(model).generate(**prompts, **options), expected)
    assert_fused(model)


@pytest.mark.parametrize(("name", "texts"), [(MINILM, TEXTS), (MPNET, TEXTS[1:4])], ids=["MiniLM", "MPNet"])
def test_a_sentence_transformer_skips_padding_in_its_own_calls_only(fast_device, name, texts):
    stock = SentenceTransformer(name, device=fast_device)
    ours = fasttx.accelerate(copy.deepcopy(stock))
    assert_within_bound(
        *(model.encode(texts, convert_to_tensor=True) for model in (ours, stock, copy.deepcopy(stock).double()))
    )
    batch = stock.tokenizer(texts, padding=True, return_tensors="pt").to(fast_device)
    assert computed_tokens(ours) == batch["attention_mask"].sum()
    assert ours[0].auto_model(**batch).last_hidden_state.any(2).all()
    assert_fused(ours)


def test_a_cross_encoder(fast_device):
    model, pairs = (
        CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device=fast_device),
        [("when is the boat", text) for text in TEXTS[:5]],
    )
    expected = model.predict(pairs)
    assert fasttx.accelerate(model).predict(pairs) == pytest.approx(expected, abs=1e-4)
    assert computed_tokens(model) == sum(map(len, model.tokenizer(pairs)["input_ids"]))
    assert_fused(model)


def test_a_pipeline(fast_device):
    fill = transformers.pipeline("fill-mask", "distilbert/distilbert-base-uncased", device=fast_device)
    expected = fill("The ferry leaves at [MASK].")
    found = fasttx.accelerate(fill)("The ferry leaves at [MASK].")
    assert [guess["token"] for guess in found] == [guess["token"] for guess in expected] and computed_tokens(fill.model)


def test_t5(fast_device):
    model, tokenizer = load("google-t5/t5-small", fast_device, transformers.AutoModelForSeq2SeqLM)
    batch = encode(tokenizer, [f"translate English to German: {text}" for text in TEXTS[:3]], "right", fast_device, 30)
    expected = model.generate(**batch, max_new_tokens=10)
    assert torch.equal(fasttx.accelerate(model).generate(**batch, max_new_tokens=10), expected)
    assert fasttx.verify(model, **batch, decoder_input_ids=expected).ok
    assert_fused(model)
