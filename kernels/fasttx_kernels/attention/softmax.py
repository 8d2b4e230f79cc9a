"""The online softmax and its gradient, on one tile of scores.

A row's statistics are its highest score and log2 of its sum, kept apart: added into one
log-sum-exp, the sum is lost in a row whose scores are all near `finfo.min`.
"""

import triton
import triton.language as tl

from fasttx_kernels.attention.rules import LN2, Keys, Rule, Sequence, drop_weights, keep_scale, scores, to_log2
from fasttx_kernels.dropout import kept
from fasttx_kernels.elementary import tanh


@triton.jit
def advance(s: tl.tensor, top: tl.tensor, total: tl.tensor, rule: Rule) -> tuple[tl.tensor, ...]:
    """Take in a tile: its weights, the factor for earlier weights, and the new top and total."""
    higher = tl.maximum(top, tl.max(s, 1))
    base = tl.where(higher == -float("inf"), 0.0, higher)
    p = tl.exp2((s - base[:, None]) * to_log2(rule))
    shrink = tl.exp2((top - base) * to_log2(rule))
    return p, shrink, higher, total * shrink + tl.sum(p, 1)


@triton.jit
def finish(top: tl.tensor, total: tl.tensor, rule: Rule, seq: Sequence) -> tuple[tl.tensor, ...]:
    """The factor for the output, the two statistics and the log-sum-exp.

    A row that saw no key gets a zero output, and statistics under which every weight is zero.
    """
    blind = total == 0
    factor = tl.where(blind, seq.fill, keep_scale(rule) / total)
    lse = top * (to_log2(rule) * LN2) + tl.log(total) + seq.fill
    return factor, tl.where(blind, 0.0, top), tl.where(blind, float("inf"), tl.log2(total)), lse


@triton.jit
def gradients(
    qk: tl.tensor,
    dp: tl.tensor,
    row: tl.tensor,
    draws: tl.tensor,
    rule: Rule,
    seq: Sequence,
    head: tl.tensor,
    qi: tl.tensor,
    ki: tl.tensor,
    keys: Keys,
    S: tl.constexpr,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The kept weights, the gradient of the scores, and that of `qk` but for the scale.

    `row` is (top, log2 total, delta), shaped like `qi`; delta is sum(out * dout) - dlse. A tile that
    holds all keys, as its rows, has that sum at hand and unrounded, and is given the rest of delta only.
    """
    s = scores(qk, rule, seq, head, qi, ki, keys, EDGE)
    p = tl.exp2((s - row[0]) * to_log2(rule) - row[1])
    if rule.drop is not None:
        dp = tl.where(kept(rule.drop, draws), dp, 0.0) * rule.drop.scale
    delta = row[2]
    if S.single_pass:
        delta += tl.sum(p * dp, 0)[None, :]
    ds = p * (dp - delta)
    dqk = ds
    if rule.softcap is not None:
        capped = tanh(qk * (rule.scale / rule.softcap))
        dqk *= 1 - capped * capped
    return drop_weights(p, rule, draws), ds, dqk
