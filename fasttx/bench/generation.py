"""Generation rows, with a hand-written compiled decoder for a peer."""

import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fasttx
from fasttx.bench import engines, zoo
from fasttx.bench.rows import Case, Contender, Row, Setting
from fasttx.torch_internals import mark_static_address


def by_hand(model: zoo.Pretrained, prompt: Tensor, new_tokens: int) -> Callable[[], Tensor]:
    """Greedy GPT-2 on a static cache, one compiled graph a token. Its prefill is done here, and is not timed."""
    base, (batch, length), heads = model.transformer, prompt.shape, model.config.n_head
    slots = torch.arange(length + new_tokens, device=prompt.device)
    caches = [
        base.wte.weight.new_zeros(batch, heads, len(slots), model.config.n_embd // heads)
        for _ in range(2 * len(base.h))
    ]
    for cache in caches:
        mark_static_address(cache)

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        x, visible = base.wte(ids) + base.wpe(positions), slots <= positions[:, None]
        for layer, keys, values in zip(base.h, caches[::2], caches[1::2], strict=True):
            q, k, v = layer.attn.c_attn(layer.ln_1(x)).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
            keys[:, :, positions], values[:, :, positions] = k, v
            x = x + layer.attn.c_proj(
                F.scaled_dot_product_attention(q, keys, values, visible).transpose(1, 2).flatten(2)
            )
            x = x + layer.mlp(layer.ln_2(x))
        return model.lm_head(base.ln_f(x[:, -1:])).argmax(-1)

    with torch.no_grad():
        first = step(prompt, slots[:length])
    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True) if prompt.is_cuda else step

    @torch.no_grad()
    def generate() -> Tensor:
        tokens = [first]
        for position in range(length, length + new_tokens - 1):
            tokens.append(compiled(tokens[-1], slots[position : position + 1].clone()).clone())
        return torch.cat([prompt, *tokens], 1)

    return generate


def _select_checked_texts(texts: Tensor) -> Tensor:
    """Return the first and the last sequence, which is what float64 can afford."""
    return texts[:: max(len(texts) - 1, 1)]


@torch.no_grad()
def regret(
    stock: zoo.Pretrained, texts: Tensor, new_tokens: int, process: Callable[[Tensor], Tensor] = lambda logits: logits
) -> list[Tensor]:
    """How far each greedy token's float64 logit lies below the best: zero but at ties."""
    texts = _select_checked_texts(texts)
    logits = zoo.in_float64(lambda model: [process(model(texts[:, :-1]).logits[:, -new_tokens:])], stock)[0]
    return [(logits.amax(2) - logits.gather(2, texts[:, -new_tokens:, None])[..., 0]).amax().float()]


@torch.no_grad()
def tie(stock: zoo.Pretrained, texts: Tensor) -> list[Tensor]:
    """The regret that stock's own rounding can cause: its error on one logit, and on the other."""
    texts = _select_checked_texts(texts)
    exact = zoo.in_float64(lambda model: [model(texts).logits], stock)[0]
    return [2 * (stock(texts).logits - exact).abs().amax().float()]


def generation_case(
    name: str, setting: Setting, *, batch: int, length: int, new_tokens: int, sample: bool, peer: str | None
) -> Case:
    """`peer` names the one that is not Hugging Face's `generate`, and decodes greedily."""
    stock = zoo.decoder(name, setting)
    inputs, new_tokens = (
        zoo.batch([setting.size(length, 8)] * setting.size(batch, 2), setting.device),
        setting.size(new_tokens, 3),
    )
    options = {**inputs, "max_new_tokens": new_tokens, "eos_token_id": None, "pad_token_id": 0}

    def build(model: zoo.Pretrained, **extra: str) -> Contender:
        generate = functools.partial(model.generate, **options, **extra)
        return Contender(
            functools.partial(generate, do_sample=True, top_p=0.9) if sample else generate,
            lambda: regret(stock, generate(), new_tokens),
        )

    def greedy_peer(decoder: Callable[[zoo.Pretrained, Tensor, int], Callable[[], Tensor]]) -> Contender:
        generate = decoder(stock, inputs["input_ids"], new_tokens)
        return Contender(generate, lambda: regret(stock, generate(), new_tokens))

    contenders = {"fasttx": lambda: build(fasttx.accelerate(copy.deepcopy(stock))), "eager": lambda: build(stock)}
    if setting.device.type == "cuda":
        contenders["compile Hugging Face"] = lambda: build(copy.deepcopy(stock), cache_implementation="static")
    if peer is not None:
        decoder = {"compile by hand": by_hand, "CTranslate2": engines.ctranslate2_greedy}[peer]
        contenders[peer] = lambda: greedy_peer(decoder)
    moved = new_tokens * sum(p.nbytes for p in stock.parameters())
    return Case(
        contenders,
        lambda: tie(stock, stock.generate(**options)),
        lambda: [torch.zeros((), dtype=torch.float64, device=setting.device)],
        bytes=moved,
        calls=1,
    )


def _row(
    name: str,
    batch: int,
    must: float = 1.0,
    goal: float | None = None,
    *,
    prompt: int = 32,
    new: int = 128,
    sample: bool = False,
    quick: bool = False,
) -> Row:
    label = f"{name} generate {batch}x{new}{' sampled' * sample}{f' after {prompt}' * (prompt != 32)}"
    peer = "compile by hand" if "gpt2" in name and not sample else None
    make = functools.partial(
        generation_case, name, batch=batch, length=prompt, new_tokens=new, sample=sample, peer=peer
    )
    return Row(label, "Generation", make, must, goal, quick=quick, heavy=name in zoo.LARGE)


ROWS = [
    _row("gpt2", 1, 2.2, 3.3, quick=True),
    _row("gpt2", 16, 1.6, 2.5),
    _row("gpt2", 64),
    _row("gpt2", 1, sample=True),
    _row("gpt2", 1, prompt=900, new=100),
    _row("gpt2-xl", 1),
    *(_row(name, 1) for name in zoo.DECODERS),
]
