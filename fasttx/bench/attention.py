"""The attention rows, and a sweep over shapes that no table was tuned on."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fasttx
from fasttx.bench import attention_peers as peers
from fasttx.bench.rows import KERNELS, Case, Contender, Row, Setting, forward_and_backward, lengths, padding_mask
from fasttx.flash_attn import flash_attn_func


class Problem(NamedTuple):
    batch: int
    length: int | str
    heads: int = 12
    dim: int = 64
    causal: bool = False
    dtype: torch.dtype = torch.bfloat16
    bias: bool = False
    dropout: float = 0.0
    backward: bool = False
    stand_in: bool = False  # our scaled_dot_product_attention against torch's alone
    flash_attn: bool = False  # our flash_attn_func takes the place of our other functions
    outlier: int = 0  # the length of one more sequence


def _contenders(
    p: Problem, counts: list[int], key_mask: Tensor | None, device: torch.device
) -> dict[str, Callable[[], peers.Attention]]:
    longest = max(counts)
    if p.stand_in:
        pairs = (("fasttx", fasttx.scaled_dot_product_attention), ("SDPA", F.scaled_dot_product_attention))
        return {name: functools.partial(peers.through_sdpa, sdpa, p.causal, key_mask) for name, sdpa in pairs}
    if key_mask is not None:
        cu = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device)
        return {
            "fasttx": lambda: (
                lambda q, k, v, *, p: fasttx.varlen_attention(q, k, v, cu, cu, longest, longest, dropout_p=p)
            ),
            "FA2 varlen": lambda: peers.flash2_varlen(cu, longest),
            "efficient varlen": lambda: peers.efficient_varlen(cu, longest),
            "FA3 varlen": lambda: peers.flash3(False, cu, longest),
        }
    causal = p.causal
    return {
        "fasttx": lambda: (
            lambda q, k, v, bias=None, *, p: fasttx.attention(q, k, v, bias=bias, causal=causal, dropout_p=p)
        ),
        **{
            name: functools.partial(peers.on_backend, backend, causal, None) for name, backend in peers.BACKENDS.items()
        },
        "FA3": lambda: peers.flash3(causal),
        "compile FlexAttention": lambda: peers.flex(longest, causal, device),
    }


def _through_flash_attn(causal: bool) -> peers.Attention:
    return lambda q, k, v, *, p: flash_attn_func(q, k, v, p, causal=causal)


def attention_case(p: Problem, setting: Setting) -> Case:
    device, heads = setting.device, setting.size(p.heads, 2)
    counts = [setting.size(n, 40) for n in (*lengths(p.length, setting.size(p.batch, 3)), p.outlier) if n]
    key_mask, longest = padding_mask(counts, device) if isinstance(p.length, str) else None, max(counts)
    packed = key_mask is not None and not p.stand_in
    shape = (sum(counts),) if packed else (len(counts), longest)
    *inputs, grad = (torch.randn(*shape, heads, p.dim, device=device, dtype=p.dtype) for _ in range(4))
    if key_mask is not None and not packed:
        grad *= key_mask[..., None, None]
    inputs += [torch.randn(1, heads, longest, longest, device=device, dtype=p.dtype)] * p.bias
    inputs = [x.requires_grad_(p.backward) for x in inputs]

    def get_corner(x: Tensor, end: int) -> Tensor:
        """Return [1, tokens, 1, dim]: the first head of the first sequence for `end` 0, the last of the last for -1."""
        sequence = x.split(counts)[end] if packed else x[end, : counts[end]]
        return sequence[None, :, end, None]

    def join_corners(compute: Callable[[int], list[Tensor]]) -> list[Tensor]:
        return [torch.cat(pair, 1) for pair in zip(compute(0), compute(-1), strict=True)]

    def build(make: Callable[[], peers.Attention]) -> Contender:
        attention = make()

        def run(rate: float) -> list[Tensor]:
            return forward_and_backward(functools.partial(attention, p=rate), inputs, grad if p.backward else None)

        def compute_answer() -> list[Tensor]:
            results = run(0.0)[:4]
            return join_corners(lambda end: [get_corner(x, end) for x in results])

        return Contender(lambda: run(p.dropout), compute_answer)

    def compute_stock_corner(dtype: torch.dtype, end: int) -> list[Tensor]:
        qkv = [get_corner(x, end).detach().to(dtype).contiguous().requires_grad_(p.backward) for x in inputs[:3]]
        bias = inputs[3].detach()[:, end, None].to(dtype) if p.bias else None
        sdpa = functools.partial(peers.through_sdpa(F.scaled_dot_product_attention, p.causal, None), bias=bias, p=0.0)
        return forward_and_backward(sdpa, qkv, get_corner(grad, end) if p.backward else None)

    def stock(dtype: torch.dtype) -> list[Tensor]:
        return join_corners(functools.partial(compute_stock_corner, dtype))

    makers = _contenders(p, counts, key_mask, device)
    if p.flash_attn:
        makers["fasttx"] = lambda: _through_flash_attn(p.causal)
    contenders: dict[str, Callable[[], Contender]] = {
        name: functools.partial(build, make) for name, make in makers.items()
    }
    flops = 4 * sum(n * n for n in counts) * heads * p.dim * (3.5 if p.backward else 1) / (1 + p.causal)
    moved = sum(counts) * heads * p.dim * grad.element_size() * (12 if p.backward else 4)
    return Case(contenders, lambda: stock(p.dtype), lambda: stock(torch.float64), flops=flops, bytes=moved)


def long_head_case(tokens: int, backward: bool, setting: Setting) -> Case:
    """One causal head with dropout, for which torch's own would hold all scores. Its last tokens are checked."""
    tokens, last = setting.size(tokens, 40), setting.size(128, 16)
    *inputs, grad = (torch.randn(1, tokens, 1, 64, device=setting.device) for _ in range(4))

    def run(attention: Callable[..., Tensor], queries: int, dtype: torch.dtype) -> list[Tensor]:
        qkv = [x.detach().to(dtype).requires_grad_(backward) for x in (inputs[0][:, -queries:], *inputs[1:])]
        return [x[:, -last:] for x in forward_and_backward(attention, qkv, grad[:, -queries:] if backward else None)]

    def ours(rate: float) -> list[Tensor]:
        return run(functools.partial(fasttx.attention, causal=True, dropout_p=rate), tokens, torch.float32)

    def sdpa(*qkv: Tensor) -> Tensor:
        sees = torch.ones(last, tokens, dtype=torch.bool, device=setting.device).tril(tokens - last)
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, sees).transpose(1, 2)

    return Case(
        {"fasttx": lambda: Contender(lambda: ours(0.1), lambda: ours(0.0))},
        lambda: run(sdpa, last, torch.float32),
        lambda: run(sdpa, last, torch.float64),
        calls=1,
    )


def _bound_by_the_host(setting: Setting) -> Case:
    return attention_case(Problem(1, 128, stand_in=True), setting)._replace(calls=200)


Target = tuple[float, float | None]


def _rows(name: str, p: Problem, forward: Target | None, backward: Target | None, quick: bool = False) -> list[Row]:
    passes = (("fwd", p, forward), ("fwd+bwd", p._replace(backward=True), backward))
    return [
        Row(
            f"attn {name} {label}",
            "Attention",
            functools.partial(attention_case, problem),
            *target,
            clock="device",
            quick=quick,
            series=KERNELS,
        )
        for label, problem, target in passes
        if target is not None
    ]


def _sweep() -> list[Row]:
    draw, rows = random.Random(7), []
    for length, dim in itertools.product((1, 7, 33, 100, 197, 384, 777, 1500, 3001, 8192), (32, 64, 80, 128, 256)):
        batch = draw.choice([n for n in (1, 3, 16, 70, 512) if n * length <= 40000])
        p = Problem(
            batch,
            length,
            draw.choice((4, 8, 16)),
            dim,
            draw.random() < 0.5,
            draw.choice((torch.float16, torch.bfloat16)),
        )
        p = p._replace(backward=draw.random() < 0.5, stand_in=True)
        words = f"{batch}x{length} h{p.heads} d{dim} {str(p.dtype)[6:]}{' causal' * p.causal} fwd{'+bwd' * p.backward}"
        make = functools.partial(attention_case, p)
        rows.append(Row(f"attn sweep {words}", "Attention sweep", make, 0.85, clock="device", series=KERNELS))
    return rows


_SENTENCES, _PARAGRAPHS, _BERT, _GPT2 = (
    Problem(1024, "sentences"),
    Problem(256, "paragraphs"),
    Problem(64, 512),
    Problem(16, 1024, causal=True),
)
ROWS = [
    *_rows("sentences 1024 padded", _SENTENCES, (3.0, 3.8), (2.7, 4.0)),
    *_rows("paragraphs 256 padded", _PARAGRAPHS, (1.7, 2.2), (2.2, 3.0), quick=True),
    *_rows("paragraphs 256 padded dropout", _PARAGRAPHS._replace(dropout=0.1), None, (2.0, 2.7)),
    *_rows("sentences 1024 padded sdpa", _SENTENCES._replace(stand_in=True), (2.0, None), (2.0, None)),
    *_rows("paragraphs 256 padded sdpa", _PARAGRAPHS._replace(stand_in=True), (2.0, None), (2.0, None)),
    *_rows("bert 256x128", Problem(256, 128), (1.0, 1.1), (1.5, 2.0)),
    *_rows("bert 64x512", _BERT, (1.05, 1.25), (1.25, 1.6), quick=True),
    *_rows("bert 64x512 flash_attn_func", _BERT._replace(flash_attn=True), (1.05, 1.25), None),
    *_rows("bert 64x512 dropout", _BERT._replace(dropout=0.1), None, (1.25, 2.0)),
    *_rows("bert 64x512 bias", _BERT._replace(bias=True), (1.2, 1.6), (2.0, 3.0)),
    *_rows("bert 64x512 fp32", _BERT._replace(dtype=torch.float32), (1.5, 2.5), (1.3, 2.0)),
    *_rows("gpt2 16x1024 causal", _GPT2, (1.02, 1.25), (1.12, 1.4), quick=True),
    *_rows("gpt2 16x1024 causal dropout", _GPT2._replace(dropout=0.1), None, (1.15, 1.6)),
    *_rows("long 4x4096 d64", Problem(4, 4096, 32), (1.0, 1.15), (1.03, 1.2)),
    *_rows("long 4x4096 d128 causal", Problem(4, 4096, 16, 128, True), (0.9, 1.05), (0.9, 1.1)),
    *_rows("long 1x16384 d128 causal", Problem(1, 16384, 16, 128, True), (0.9, 1.05), (0.9, 1.1)),
    Row("attn 1x128 fwd wall", "Attention", _bound_by_the_host, 0.67),
    *_sweep(),
]
