"""Masks and lengths in the forms in which people have them."""

import numpy as np
import pytest
import torch

import fasttx


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_key_mask_takes_a_tokenizers_mask(device, dtype):
    q, k, v = torch.randn(3, 2, 5, 2, 16, device=device)
    mask = torch.tensor([[1, 1, 1, 0, 0], [0, 2, 0, 1, 1]], dtype=dtype, device=device)
    for function, operands in ((fasttx.attention, (q, k, v)), (fasttx.attention_weights, (q, k))):
        assert torch.equal(function(*operands, key_mask=mask), function(*operands, key_mask=mask != 0))


def operands(device):
    q, (k, v) = torch.randn(2, 2, 16, device=device), torch.randn(2, 2, 9, 2, 16, device=device)
    return q, k, v


@pytest.mark.parametrize("length", [5, np.int64(5), torch.tensor(5)], ids=["int", "numpy", "scalar"])
def test_decode_attention_takes_one_length_for_all_rows(device, length):
    q, k, v = operands(device)
    k[:, 5:] = torch.nan
    expected = fasttx.decode_attention(q, k, v, torch.tensor([5, 5], device=device))
    assert torch.equal(fasttx.decode_attention(q, k, v, length), expected)


@pytest.mark.parametrize(
    ("length", "message"), [(10, "the cache's 9 slots"), (-1, "between 0"), (5.0, "got a float"), ([5, 5], "a list")]
)
def test_a_bad_length_is_named(length, message):
    with pytest.raises(ValueError, match=message):
        fasttx.decode_attention(*operands("cpu"), length)


def test_a_growing_length_does_not_compile_again(cpu):
    graphs, tensors = [], operands(cpu)
    step = torch.compile(
        lambda n: fasttx.decode_attention(*tensors, n), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    for length in range(2, 8):
        torch.testing.assert_close(step(length), fasttx.decode_attention(*tensors, length))
    assert len(graphs) <= 2
