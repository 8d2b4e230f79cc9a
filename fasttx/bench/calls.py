"""Rows for the ways of generating that go beyond a plain `generate`: each continues a key-value cache."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import fasttx
from fasttx.bench import zoo
from fasttx.bench.generation import regret, tie
from fasttx.bench.rows import Case, Contender, Row, Setting

Prepare = Callable[[zoo.Pretrained], zoo.Pretrained]


class Setup(NamedTuple):
    stock: zoo.Pretrained
    prepare: Prepare  # makes a model the contender's
    model: zoo.Pretrained
    prompt: Tensor
    new_tokens: int

    def generate(self, model: "zoo.Pretrained | None" = None, **options: Any) -> Any:
        """The end token is one that no model can choose."""
        limits = {"max_new_tokens": self.new_tokens, "eos_token_id": self.model.config.vocab_size, "pad_token_id": 0}
        return (model or self.model).generate(
            self.prompt, attention_mask=torch.ones_like(self.prompt), **limits | options
        )

    def greedy(self, step: Callable[[], Tensor]) -> Contender:
        return Contender(step, lambda: regret(self.stock, step(), self.new_tokens))


def _second_turn(s: Setup) -> Contender:
    """The first half of the prompt is in a cache that the caller keeps."""
    cache = transformers.DynamicCache(config=s.model.config)
    s.model(s.prompt[:, : s.prompt.shape[1] // 2], past_key_values=cache)
    return s.greedy(lambda: s.generate(past_key_values=copy.deepcopy(cache)))


def _own_loop(s: Setup) -> Contender:
    def loop() -> Tensor:
        pieces, cache = [s.prompt], transformers.DynamicCache(config=s.model.config)
        for _ in range(s.new_tokens):
            pieces.append(s.model(pieces[-1], past_key_values=cache).logits[:, -1:].argmax(2))
        return torch.cat(pieces, 1)

    return s.greedy(loop)


def _processor(s: Setup) -> Contender:
    processors = transformers.LogitsProcessorList([lambda ids, scores: -scores])
    step = functools.partial(s.generate, logits_processor=processors)
    return Contender(step, lambda: regret(s.stock, step(), s.new_tokens, torch.neg))


def _stop_strings(s: Setup) -> Contender:
    """The string is the word that the model says last, and the limit is twice as far."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}x" for i in range(5, s.model.config.vocab_size))]
    tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate([*words[:-1], "abcdef"])})
    said = s.generate()[0, -s.new_tokens :].tolist()
    count, options = said.index(said[-1]) + 1, {"stop_strings": [words[said[-1]]], "tokenizer": tokenizer}
    step = functools.partial(s.generate, max_new_tokens=2 * s.new_tokens, **options)

    def answer() -> list[Tensor]:
        text = step()
        return [regret(s.stock, text, count)[0] + abs(text.shape[1] - s.prompt.shape[1] - count)]

    return Contender(step, answer)


def _assisted(s: Setup) -> Contender:
    """The assistant has two layers. With random weights it is hardly ever right."""
    config = copy.deepcopy(s.model.config)
    config.num_hidden_layers = 2
    assistant = s.prepare(type(s.stock)(config).to(s.model.device, s.model.dtype).eval())
    return s.greedy(lambda: s.generate(assistant_model=assistant))


def _beams(s: Setup) -> Contender:
    def shortfall() -> list[Tensor]:
        """How far the mean log-probability of the text lies below that of stock's."""
        texts = torch.cat([s.generate(s.stock, num_beams=4), s.generate(num_beams=4)])
        logits = zoo.in_float64(lambda model: [model(texts[:, :-1]).logits[:, -s.new_tokens :]], s.stock)[0]
        stocks, own = logits.log_softmax(2).gather(2, texts[:, -s.new_tokens :, None]).mean((1, 2))
        return [(stocks - own).clamp(min=0).float()]

    return Contender(lambda: s.generate(num_beams=4), shortfall)


CALLS: dict[str, Callable[[Setup], Contender]] = {
    "second turn": _second_turn,
    "own loop": _own_loop,
    "logits processor": _processor,
    "stop strings": _stop_strings,
    "assisted": _assisted,
    "4 beams": _beams,
}


def _compiled(model: zoo.Pretrained) -> zoo.Pretrained:
    model.forward = torch.compile(model.forward, dynamic=True)
    return model


def call_case(name: str, call: str, new_tokens: int, setting: Setting) -> Case:
    stock, new_tokens = zoo.decoder(name, setting), setting.size(new_tokens, 3)
    prompt = zoo.batch([setting.size(32, 8)], setting.device)["input_ids"]

    @torch.no_grad()
    def build(prepare: Prepare) -> Contender:
        torch.manual_seed(0)
        step, answer = CALLS[call](Setup(stock, prepare, prepare(copy.deepcopy(stock)), prompt, new_tokens))
        return Contender(torch.no_grad()(step), torch.no_grad()(answer))

    prepares: dict[str, Prepare] = {"fasttx": fasttx.accelerate, "eager": lambda model: model}
    if setting.device.type == "cuda":
        prepares["compile"] = _compiled
    return Case(
        {contender: functools.partial(build, prepare) for contender, prepare in prepares.items()},
        lambda: tie(stock, Setup(stock, copy.copy, stock, prompt, new_tokens).generate()),
        lambda: [torch.zeros((), dtype=torch.float64, device=setting.device)],
        calls=1,
    )


ROWS = [
    Row(f"smollm2 generate 1x128 {call}", "Calls", functools.partial(call_case, "smollm2", call, 128), 1.0)
    for call in CALLS
]
