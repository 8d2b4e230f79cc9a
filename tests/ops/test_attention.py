"""`attention`, `varlen_attention`, `decode_attention` and `attention_weights` against torch's op."""

import functools

import cpu_stock as stock
import pytest
import torch
from attention_cases import check, operands, packed
from helpers import DTYPES, assert_like_stock, dtype_name
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fasttx

pytestmark = pytest.mark.usefixtures("poisoned_memory")
BF16 = torch.bfloat16


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("length", [13, 100, 150])
def test_dtypes_and_lengths(device, dtype, causal, length):
    check(operands(device, length, length), dtype, causal=causal)


def test_long_rows(device):
    check(operands(device, 450, 450, batch=1, heads=1), BF16, causal=True)


@pytest.mark.parametrize(("n_q", "n_k"), [(2, 5), (5, 2), (1, 200), (200, 1), (70, 210), (210, 140)])
def test_causal_rule_is_bottom_right(device, n_q, n_k):
    check(operands(device, n_q, n_k), BF16, causal=True, return_lse=n_k == 1)


@pytest.mark.parametrize("window", [(0, 1), (5, None), (None, 70), (100, 90), (10**12, 3)])
def test_windows(device, window):
    check(operands(device, 200, 260, batch=1), BF16, window=window)


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 8), (24, 40), (64, 16), (80, 80), (128, 128), (256, 256), (320, 8)])
def test_head_sizes(device, dim, value_dim):
    check(operands(device, 70, 70, batch=1, dim=dim, value_dim=value_dim), torch.float16)


@pytest.mark.parametrize("length", [16, 40])
def test_fp32_heads_of_256(fused, length):
    """The tensor cores' truncation grows with the head. Of 8 heads, some show it; the interpreter has none."""
    check(operands(fused, length, length, batch=1, heads=8 if length == 16 else 1, dim=256), torch.float32)


@pytest.mark.parametrize("length", [40, 140])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(device, kv_heads, length):
    check(operands(device, length, length, batch=1, heads=4, kv_heads=kv_heads), BF16, causal=True)


@pytest.mark.parametrize("length", [50, 200])
def test_key_masks_with_padding_and_holes(device, length):
    at = torch.arange(length, device=device)
    key_mask = torch.stack([at < length * 0.7, at > length * 0.4, (at % 7 > 1) & (at < length - 9), at < 0])
    check(operands(device, length, length, batch=4, heads=1), BF16, key_mask=key_mask)
    check(operands(device, length, length, batch=4, heads=1), BF16, key_mask=key_mask, causal=True)


@pytest.mark.parametrize("shape", [(2, 2, 70, 140), (1, 2, 70, 140), (2, 1, 70, 140), (70, 140), (2, 1, 1, 140)])
def test_bias_and_its_gradient(device, shape):
    check([*operands(device, 70, 140), torch.randn(shape, device=device)], BF16)


def test_a_bias_with_aligned_rows(fused):
    """Whole tiles are loaded 16 bytes at a time, unmasked. Both lengths end inside a tile."""
    check([*operands(fused, 150, 144, batch=1, heads=1), torch.randn(150, 144, device=fused)], BF16, frozen={3})


@pytest.mark.parametrize("trained", range(4))
def test_one_input_needs_a_gradient(device, trained):
    check([*operands(device, 20, 140), torch.randn(20, 140, device=device)], BF16, frozen=set(range(4)) - {trained})


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_all_options_together(device, dtype):
    inputs = [*operands(device, 90, 140, heads=4, kv_heads=2, value_dim=48), torch.randn(4, 90, 140, device=device)]
    options = {"key_mask": torch.rand(2, 140, device=device) > 0.2, "alibi_slopes": torch.rand(2, 4, device=device) / 8}
    check(inputs, dtype, causal=True, window=(80, None), softcap=3.0, scale=0.3, return_lse=True, **options)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_scale_need_not_be_positive(device, scale):
    check(operands(device, 20, 20), BF16, scale=scale, return_lse=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    n_q=st.integers(1, 200),
    n_k=st.integers(2, 200),
    causal=st.booleans(),
    left=st.none() | st.integers(1, 150),
    right=st.none() | st.integers(0, 150),
)
def test_any_band(fused, n_q, n_k, causal, left, right):
    torch.manual_seed(0)
    check(
        operands(fused, n_q, n_k, batch=1, heads=1, dim=16),
        BF16,
        causal=causal,
        window=(left, right),
        return_lse=True,
    )


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (20, 3), "softcap": 5.0}], ids=["plain", "causal", "window"]
)
@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [
        ([5, 16, 1, 33, 17], None),
        ([64, 64, 130, 3], None),
        ([3, 0, 70, 20], [140, 9, 0, 65]),
        ([0, 0, 63], [0, 1, 205]),
    ],
)
def test_packed_sequences(device, lengths_q, lengths_k, options):
    lengths_k = lengths_k or lengths_q
    cu = stock.bounds(lengths_q, device), stock.bounds(lengths_k, device)
    assert_like_stock(
        lambda *qkv: fasttx.varlen_attention(*qkv, *cu, max(lengths_q), max(lengths_k), **options),
        lambda *qkv: stock.varlen_attention(*qkv, lengths_q, lengths_k, **options),
        packed(device, lengths_q, lengths_k, 2, 1),
        BF16,
    )


def test_packed_sequences_with_slopes_and_lse(device):
    cu = stock.bounds([40] * 3, device).long()
    options = {"alibi_slopes": torch.rand(3, 2, device=device), "return_lse": True}

    def padded(*qkv):
        out, lse = stock.attention(*(x.unflatten(0, (3, 40)) for x in qkv), **options)
        return out.flatten(0, 1), lse.transpose(0, 1).flatten(1)

    inputs = packed(device, [40] * 3, [40] * 3)
    assert_like_stock(
        lambda *qkv: fasttx.varlen_attention(*qkv, cu, cu, 40, 40, **options), padded, inputs, torch.float32
    )


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=dtype_name)
@pytest.mark.parametrize(
    "options", [{}, {"window": (100, 0), "softcap": 4.0, "alibi_slopes": True}], ids=["plain", "options"]
)
@pytest.mark.parametrize(("lengths", "heads", "kv_heads"), [([1, 70, 130], 4, 2), ([1100], 2, 1), ([9, 9], 20, 1)])
def test_decode(device, lengths, heads, kv_heads, options, dtype):
    if options:
        options = {**options, "alibi_slopes": torch.rand(heads, device=device) / 8}
    q, k, v = operands(device, 1, max(lengths) + 30, len(lengths), heads, kv_heads)
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = torch.nan

    def each_row(q, k, v):
        rows = [
            stock.attention(q[[i]], k[[i], :n], v[[i], :n], return_lse=True, **options) for i, n in enumerate(lengths)
        ]
        return [torch.cat(x) for x in zip(*rows, strict=True)]

    ours = functools.partial(
        fasttx.decode_attention, lengths=torch.tensor(lengths, device=device), return_lse=True, **options
    )
    assert_like_stock(ours, each_row, [q, k, v], dtype, frozen={0, 1, 2})
    assert torch.equal(ours(q[:, 0], k, v)[0], ours(q, k, v)[0][:, 0])


def test_weights_are_those_that_attention_uses(device):
    q, k, _ = operands(device, 9, 12, heads=4, kv_heads=2)
    options = {"causal": True, "key_mask": torch.rand(2, 12, device=device) > 0.3, "softcap": 2.0}
    identity = torch.eye(12, device=device)[None, :, None].expand(2, -1, 2, -1)
    assert_like_stock(
        lambda q, k: fasttx.attention_weights(q, k, **options),
        lambda q, k: stock.attention(q, k, identity.to(q.dtype), **options).transpose(1, 2),
        [q, k],
        torch.float32,
    )


def test_short_rows_take_one_backward_launch(kernels, launches):
    q, k, v = (x.bfloat16().requires_grad_() for x in operands(kernels, 100, 100))
    fasttx.attention(q, k, v).sum().backward()
    assert launches[1:] == ["backward.key_pass"]
