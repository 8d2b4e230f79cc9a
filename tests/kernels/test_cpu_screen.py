"""The screen of a vocabulary: whatever the weights, it drops no logit that is among the highest."""

import pytest
import torch
import torch.nn.functional as F
from cpu_kernels import among_nans, each_instruction_set, threads  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from fasttx_kernels import cpu
from fasttx_kernels.cpu.screen import Screen


def check(x, weight, bias, keep, exempt=None):
    """Gives how many classes passed. A single row's product adds its terms in the screen's order."""
    logits = torch.cat([cpu.linear(row[None], [(weight, bias)]) for row in x])
    result = Screen(weight, bias).top_logits(x, keep, exempt)
    exempt = torch.zeros_like(logits, dtype=torch.bool) if exempt is None else exempt
    ranked = logits.masked_fill(exempt | logits.isnan(), -torch.inf)
    needed = exempt | ~(logits < ranked.topk(min(keep, len(weight))).values[:, -1:])
    shown = needed | ~result.isneginf()
    torch.testing.assert_close(result[shown], logits[shown], rtol=0, atol=0, equal_nan=True)
    return int(shown.any(0).sum())


@settings(max_examples=60)
@given(st.data())
def test_any_sizes_and_scales(data):
    pick = lambda *choices: data.draw(st.sampled_from(choices))  # noqa: E731
    rows, classes, depth = pick(1, 2, 3, 7), pick(1, 13, 256, 1031), pick(1, 9, 64, 203)
    weight = torch.randn(classes, depth) * pick(1.0, 1e-36, 1e18, torch.rand(classes, 1) ** 8, torch.rand(depth) ** 8)
    x = torch.randn(rows, depth) * pick(1.0, 0.0, 1e-30, 1e19, 1e37) + pick(0.0, 50.0)
    bias, exempt = pick(None, torch.randn(classes), torch.full((classes,), 1e7)), torch.rand(rows, classes) < 0.1
    with threads(pick(1, 2, 5)):
        check(among_nans(x), among_nans(weight), bias, pick(1, 4, 50), pick(None, exempt))


def test_most_classes_are_dropped():
    assert 5 <= check(torch.randn(1, 96), torch.randn(5000, 96), None, 5) < 50


def test_the_best_class_passes_when_every_code_is_rounded_against_it():
    weight = torch.zeros(40, 65)
    weight[:, 0], weight[7, 1:], weight[30, 1:] = 127.0, 0.499, 0.501
    weight[7, 1] = 1.0
    x = torch.ones(1, 65)
    assert F.linear(x, weight).argmax() == 7
    check(x, weight, None, 1)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("operand", range(3))
def test_numbers_that_are_not_finite_reach_the_logits(operand, value):
    operands = [torch.randn(2, 40), torch.randn(300, 40), torch.randn(300)]
    operands[operand].view(-1)[57] = value
    check(*operands, 2)


def test_a_product_that_overflows_on_its_way_is_not_dropped():
    x, weight = torch.zeros(1, 40), torch.zeros(20, 40)
    x[0, :2], weight[0, 0], weight[1, :2] = 2.0, 1e38, torch.tensor([3e38, -3e38])
    check(x, weight, None, 1)


def test_bad_arguments():
    screen, x = Screen(torch.randn(30, 8), None), torch.randn(2, 8)
    for call, message in (
        (lambda: Screen(torch.randn(30, 8).half(), None), "float32"),
        (lambda: screen.top_logits(x, 0), "at least one"),
        (lambda: screen.top_logits(x[:, 1:], 1), "8 columns"),
        (lambda: screen.top_logits(x, 1, torch.zeros(1, 30, dtype=torch.bool)), "flags of shape"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
