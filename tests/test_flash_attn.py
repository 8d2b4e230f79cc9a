"""`fasttx.flash_attn` keeps the signatures and semantics of flash-attn 2."""

import functools
import inspect

import pytest
import stock_attention as stock
import torch
from helpers import assert_like_stock

import fasttx
from fasttx import flash_attn

OPTIONS = {
    "dropout_p": 0.0,
    "softmax_scale": None,
    "causal": False,
    "window_size": (-1, -1),
    "softcap": 0.0,
    "alibi_slopes": None,
    "deterministic": False,
    "return_attn_probs": False,
}
BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
OPERANDS = {
    "flash_attn_func": "q k v",
    "flash_attn_kvpacked_func": "q kv",
    "flash_attn_qkvpacked_func": "qkv",
    "flash_attn_varlen_func": f"q k v {BOUNDS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {BOUNDS}",
    "flash_attn_varlen_qkvpacked_func": "qkv cu_seqlens max_seqlen",
}


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_signatures(name):
    expected = dict.fromkeys(OPERANDS[name].split(), inspect.Parameter.empty) | OPTIONS
    expected |= {"block_table": None} if name == "flash_attn_varlen_func" else {}
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert [(p.name, p.default) for p in parameters] == list(expected.items())
    assert all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def compare(name, device, theirs, ours):
    """`theirs` are flash-attn's options, and `ours` the same in the words of `fasttx.attention`."""
    is_joined, is_varlen = "qkv" in name, "varlen" in name
    n_q = [9, 0, 4]
    n_k, kv_heads = (n_q, 2) if is_joined else ([5, 3, 11], 1)
    rows_q, rows_k = ((sum(n),) if is_varlen else (2, n[-1]) for n in (n_q, n_k))
    inputs = [torch.randn(*rows, h, 16, device=device) for rows, h in ((rows_q, 2), *[(rows_k, kv_heads)] * 2)]
    cu_q, cu_k = stock.bounds(n_q, device), stock.bounds(n_k, device)
    bounds = () if not is_varlen else (cu_q, 9) if is_joined else (cu_q, cu_k, 9, 11)

    def call(q, k, v):
        operands = [torch.stack([q, k, v], -3)] if is_joined else [q, torch.stack([k, v], -3)]
        out = getattr(flash_attn, name)(*(operands if "packed" in name else (q, k, v)), *bounds, **theirs)
        assert out.is_contiguous()
        return out

    answer = functools.partial(stock.varlen_attention, lengths_q=n_q, lengths_k=n_k) if is_varlen else stock.attention
    assert_like_stock(call, functools.partial(answer, **ours), inputs, torch.bfloat16)


@pytest.mark.parametrize("name", flash_attn.__all__)
def test_every_option_reaches_the_kernels(device, name):
    slopes = torch.tensor([0.5, 0.1], device=device)
    theirs = {"softmax_scale": 0.4, "window_size": (3, 2), "deterministic": True}
    shared = {"causal": True, "softcap": 2.0, "alibi_slopes": slopes}
    compare(name, device, theirs | shared, {"scale": 0.4, "window": (3, None)} | shared)


@pytest.mark.parametrize("name", flash_attn.__all__)
@pytest.mark.parametrize(("window_size", "window"), [((-1, -1), None), ((-1, 1), (None, 1)), ([0, -1], (0, None))])
def test_a_negative_side_of_the_window_is_unbounded(cpu, name, window_size, window):
    compare(name, cpu, {"window_size": window_size}, {"window": window})


def test_return_attn_probs_gives_the_log_sum_exp(cpu):
    q, k, v = torch.randn(1, 5, 2, 16), torch.randn(1, 2, 2, 16), torch.randn(1, 2, 2, 16)
    out, lse, probabilities = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    expected, expected_lse = stock.attention(q, k, v, causal=True, return_lse=True)
    torch.testing.assert_close((out, lse[..., 3:]), (expected, expected_lse[..., 3:]))
    assert lse[..., :3].isposinf().all() and not out[:, :3].any() and probabilities.numel() == 0

    qkv = torch.randn(1, 5, 3, 2, 16)
    packed = flash_attn.flash_attn_varlen_qkvpacked_func(qkv[0], stock.bounds([5], cpu), 5, return_attn_probs=True)
    torch.testing.assert_close(packed[:2], [x[0] for x in stock.attention(*qkv.unbind(2), return_lse=True)])


def compute_flash_lse(q, k, slopes, window, uses_key_index):
    """One sequence's [heads, q], with the ALiBi term of flash-attn's causal kernel or that of its other kernels."""
    keys = torch.arange(len(k), device=q.device)
    distances = torch.arange(len(q), device=q.device)[:, None] + len(k) - len(q) - keys
    scores = torch.einsum("qhd,khd->hqk", q, k) / 4
    scores = scores + slopes[:, None, None] * (keys if uses_key_index else -distances.abs())
    lse = scores.masked_fill((distances > window[0]) | (-distances > window[1]), -torch.inf).logsumexp(2)
    return lse.masked_fill(lse.isneginf(), torch.inf)


@pytest.mark.parametrize("is_varlen", [False, True])
@pytest.mark.parametrize("slopes_shape", [(2,), (3, 2)], ids=str)
@pytest.mark.parametrize(
    ("options", "window", "uses_key_index"),
    [
        ({"causal": True}, (99, 0), True),
        ({"window_size": (-1, 0)}, (99, 0), True),
        ({"causal": True, "window_size": (11, 5)}, (11, 0), True),
        ({"causal": True, "window_size": (10, 0)}, (10, 0), False),
        ({}, (99, 99), False),
    ],
)
def test_alibi_log_sum_exp_matches_flash_attn(device, options, window, uses_key_index, slopes_shape, is_varlen):
    query_counts, key_counts = ([9, 0, 4], [5, 3, 11]) if is_varlen else ([4] * 3, [11] * 3)
    q, k = (torch.randn(sum(counts), 2, 16, device=device) for counts in (query_counts, key_counts))
    slopes = torch.rand(slopes_shape, device=device)
    options = options | {"alibi_slopes": slopes, "return_attn_probs": True}
    sequences = zip(q.split(query_counts), k.split(key_counts), slopes.expand(3, 2), strict=True)
    expected = [compute_flash_lse(*sequence, window, uses_key_index) for sequence in sequences]
    if is_varlen:
        bounds = stock.bounds(query_counts, device), stock.bounds(key_counts, device), 9, 11
        actual, expected = flash_attn.flash_attn_varlen_func(q, k, k, *bounds, **options)[1], torch.cat(expected, 1)
    else:
        operands = (x.unflatten(0, (3, -1)) for x in (q, k, k))
        actual, expected = flash_attn.flash_attn_func(*operands, **options)[1], torch.stack(expected)
    torch.testing.assert_close(actual, expected)


def test_joined_operands_get_one_gradient_and_the_dropout_of_separate_ones(cpu):
    qkv = torch.randn(2, 20, 3, 2, 16, requires_grad=True)
    torch.manual_seed(1)
    with torch.profiler.profile() as profile:
        out = flash_attn.flash_attn_qkvpacked_func(qkv, 0.5)
        out.sum().backward()
    torch.manual_seed(1)
    assert torch.equal(out, fasttx.attention(*qkv.unbind(2), dropout_p=0.5))
    has_kernels = "C++" in fasttx.ops.backends.choose_backend(qkv).name
    assert not has_kernels or not {"aten::stack", "aten::cat"} & {event.name for event in profile.events()}


def test_slopes_that_are_a_parameter_get_no_gradient(cpu):
    q, slopes = torch.randn(1, 4, 2, 16, requires_grad=True), torch.nn.Parameter(torch.rand(2))
    flash_attn.flash_attn_func(q, q, q, alibi_slopes=slopes).sum().backward()
    assert q.grad is not None and slopes.grad is None


X, CU = torch.zeros(4, 2, 16), torch.tensor([0, 4], dtype=torch.int32)
REFUSALS = {
    "cannot honour block_table": lambda: flash_attn.flash_attn_varlen_func(X, X, X, CU, CU, 4, 4, block_table=CU),
    "cannot honour return_attn_probs": lambda: flash_attn.flash_attn_func(*[X[None]] * 3, 0.1, return_attn_probs=True),
    r"qkv must be \[batch, seq, 3, heads, dim\]": lambda: flash_attn.flash_attn_qkvpacked_func(X[None, :, None]),
    r"kv must be \[tokens, 2, heads, dim\]": lambda: flash_attn.flash_attn_varlen_kvpacked_func(X, X, CU, CU, 4, 4),
    "window_size must be": lambda: flash_attn.flash_attn_func(*[X[None]] * 3, window_size=4),
    "must be a vector of int32": lambda: flash_attn.flash_attn_varlen_func(X, X, X, [0, 4], CU, 4, 4),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises(ValueError, match=message):
        REFUSALS[message]()
