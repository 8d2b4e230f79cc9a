"""Each back end against the reference, what it declines, and what it must leave alone."""

import collections
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from fasttx.ops import backends
from fasttx.ops.attention import constant_bounds
from fasttx.ops.backends import PLAIN, PLAIN_CPU, choose_backend
from fasttx.ops.linear import Weights
from fasttx.ops.tokens import Sampling
from fasttx.reference import attention as reference
from fasttx.reference.attention import UNBOUNDED, Options
from fasttx.reference.norm import NO_NORM, Lookup, Norm
from fasttx.reference.tokens import Progress
from fasttx_kernels import cpu


class Subclass(torch.Tensor):
    pass


def test_the_choice(kernels, monkeypatch):
    x = torch.zeros(2, device=kernels)
    assert choose_backend(x, None, x) is backends.GPU
    assert choose_backend(x.as_subclass(Subclass)) is choose_backend(x.to("meta")) is PLAIN
    assert choose_backend(x.double()).name == "plain PyTorch"
    assert choose_backend(x, x.as_subclass(Subclass)) is not backends.GPU
    monkeypatch.setattr("fasttx.ops.dispatch.triton_on_cpu", False)
    assert choose_backend(x.cpu()) is (PLAIN_CPU if cpu.why_unavailable() else backends.CPU)
    assert choose_backend(x.cpu().double()) is PLAIN_CPU


def bounds(lengths, first=0):
    return torch.tensor([*itertools.accumulate(lengths, initial=first)], dtype=torch.int32)


def with_gradients(fn, tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    out, lse = fn(*tensors)
    loss = out.sin().sum() + (0 if lse is None else lse.clamp(min=-99).sum())
    return out, lse, torch.autograd.grad(loss, tensors, materialize_grads=True)


@st.composite
def packed_problems(draw):
    torch.manual_seed(draw(st.integers(0, 999)))
    lengths = st.lists(st.integers(0, 3), max_size=40) | st.lists(st.integers(0, 12), max_size=4)
    n_k = draw(st.permutations([*draw(lengths), draw(st.integers(1, 30))]))
    same = draw(st.booleans())
    n_q = n_k if same else [draw(st.integers(0, 4)) for _ in n_k]
    cu_k = bounds(n_k, first=draw(st.integers(0, 2)))
    cu_q = cu_k if same else bounds(n_q)
    keys = int(cu_k[-1]) + draw(st.integers(0, 2))
    o = Options(
        scale=0.4,
        left=draw(st.sampled_from([UNBOUNDED, 2])),
        right=draw(st.sampled_from([UNBOUNDED, 0, 1])),
        softcap=draw(st.sampled_from([None, 2.0])),
        slopes=draw(st.sampled_from([None, torch.rand(1, 1, 2, 1), torch.rand(len(n_k), 1, 2, 1)])),
        key_mask=torch.rand(1, 1, 1, keys) > 0.3 if draw(st.booleans()) else None,
        cu_q=cu_q,
        cu_k=cu_k,
        longest_k=draw(st.sampled_from([max(n_k), UNBOUNDED])),
        longest_q=draw(st.sampled_from([max(n_q), 0])),
    )
    if draw(st.booleans()):
        ranges = [[*sorted(torch.randint(n + 1, (2,)).tolist()), o.key_mask is None, 0] for n in n_k]
        o = o._replace(key_range=torch.tensor(ranges, dtype=torch.int32).view(-1, 1, 1, 4))
    sizes = ((keys if same else int(cu_q[-1]) + 1, 2), (keys, 1), (keys, 1))
    return [torch.randn(1, rows, heads, 8, dtype=torch.float64) for rows, heads in sizes], o, draw(st.booleans())


@pytest.mark.parametrize("backend", [PLAIN, PLAIN_CPU], ids=["in slots", "by sequence"])
@given(packed_problems())
def test_packed_attention_is_the_reference(backend, problem):
    qkv, o, lse = problem

    def expected(*qkv):
        out, log = reference.attention(*qkv, o)
        return out, log if lse else None

    torch.testing.assert_close(
        with_gradients(lambda *qkv: backend.attend(*qkv, o, lse), qkv), with_gradients(expected, qkv)
    )


class Watch(TorchDispatchMode):
    """Counts ops and notes the largest result. On the meta device, reading any value is an error too."""

    def __init__(self):
        super().__init__()
        self.ops, self.largest = collections.Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op.__name__.split(".")[0] not in ("_local_scalar_dense", "nonzero", "masked_select"), op
        self.ops[op.__name__] += 1
        result = op(*args, **(kwargs or {}))
        self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def watch_layers(lengths, device="cpu", layers=1):
    cu, n = constant_bounds(bounds(lengths).to(device)), len(lengths)
    key_range = torch.tensor([[0, length, 1, 0] for length in lengths], device=device).view(n, 1, 1, 4)
    o = Options(0.3, key_range=key_range, cu_q=cu, cu_k=cu, longest_k=max(lengths))
    qkv, watches = torch.randn(1, sum(lengths), 6, 8, device=device, requires_grad=True), []
    for _ in range(layers):
        with Watch() as watch:
            PLAIN.attend_fused(qkv, 2, o).sum().backward()
        watches.append(watch)
    return watches


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_packed_attention_takes_a_fixed_number_of_ops_and_no_wait(device):
    (few,), (many,) = watch_layers([5, 9, 7], device), watch_layers([5 + i % 7 for i in range(200)], device)
    assert few.ops == many.ops


def test_layers_share_one_layout():
    first, second = watch_layers([5, 9, 7], layers=2)
    assert first.ops["cumsum.default"] and not second.ops["cumsum.default"]


def test_one_long_sequence_does_not_pad_all_the_others():
    lengths = [2] * 1000 + [1000]
    (watch,) = watch_layers(lengths)
    assert watch.largest < 20 * sum(lengths) * 2 * 8  # all padded to the longest would be 333 times the queries
    assert sum(count for name, count in watch.ops.items() if "scaled_dot_product" in name) <= 2 * 5


def test_slots_keep_nan_in_its_sequence_and_give_nan_for_bad_bounds():
    x, cu = torch.randn(1, 12, 1, 8), bounds([3, 0, 5, 2], first=1)
    o = Options(0.3, cu_q=cu, cu_k=cu, longest_k=5)
    clean, _, (clean_grad,) = with_gradients(lambda x: PLAIN.attend(x, x, x, o), [x])
    x[:, [0, 4, 11]] = torch.nan
    out, _, (grad,) = with_gradients(lambda x: PLAIN.attend(x, x, x, o), [x])
    others = [0, 1, 2, 3, 9, 10, 11]
    assert torch.equal(out[:, others], clean[:, others]) and torch.equal(grad[:, others], clean_grad[:, others])
    for cu, longest in (([0, 6, 4, 12], 12), ([0, 99], 99), ([-1, 12], 99), ([0, 12], 5)):
        cu, x = torch.tensor(cu), torch.ones_like(x)
        assert PLAIN.attend(x, x, x, Options(0.3, cu_q=cu, cu_k=cu, longest_k=longest))[0].isnan().all()


def test_the_summary_of_a_batch_is_the_same_everywhere_and_needs_no_wait(kernels):
    flags, ids = tuple(torch.rand(3, 6, 5) > 0.8), torch.randint(-1, 12, (6, 5))
    for some in (flags, (None, flags[1], None)):
        expected = PLAIN_CPU.summarize_batch(some, [(ids, 11)], ids).tolist()
        for backend, device in ((PLAIN, "cpu"), (backends.GPU, kernels), (PLAIN, "meta")):
            moved = tuple(None if x is None else x.to(device) for x in some)
            summary = backend.summarize_batch(moved, [(ids.to(device), 11)], ids.to(device))
            assert summary.shape == (6, 7) if device == "meta" else summary.tolist() == expected


@pytest.mark.parametrize("option", ["key_mask", "mask", "bias", "key_range", "dropout_p"])
def test_attention_on_a_cache_ignores_no_option(device, option):
    q, cache = torch.randn(2, 1, 2, 16, device=device), torch.randn(2, 6, 2, 16, device=device)
    odd = (torch.arange(6, device=device) % 2 == 1).view(1, 1, 1, 6)
    key_range = torch.tensor([1, 3, 1, 0], device=device).view(1, 1, 1, 4)
    values = {"key_mask": odd, "mask": odd, "bias": odd.float(), "key_range": key_range, "dropout_p": 1.0}
    o = Options(0.25, **{option: values[option]})
    out, _ = choose_backend(q).attend_cache(q, cache, cache, torch.tensor([4, 4], device=device), o)
    if option in ("key_mask", "mask", "bias"):
        o = o._replace(**{option: values[option][..., :4]})
    expected, _ = reference.attention(q, cache[:, :4], cache[:, :4], o)
    torch.testing.assert_close(out, expected)


def test_the_kernels_decline_what_they_lack(kernels, launches):
    x, wide = torch.randn(4, 16, device=kernels), torch.randn(1, 3, 1, 272, device=kernels)
    parts, norm = torch.randn(2, 4, 16, device=kernels, requires_grad=True), Norm("rms", eps=1e-6)
    for call in (
        lambda b: b.attend(wide, wide, wide, Options(0.1))[0],
        lambda b: b.add_norm(x, x.double(), norm).y,
        lambda b: b.add_norm(x, x, norm, shift=x[0].as_subclass(Subclass)).y,
        lambda b: b.add_norm(parts, x, norm).y,
        lambda b: b.embed([Lookup(x)] * 4, NO_NORM),
        lambda b: b.project(x.half(), [Weights(x.half().as_subclass(Subclass), None)] * 2),
    ):
        assert torch.equal(call(backends.GPU), call(PLAIN))
    assert not launches


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("opaque", ["up", "activation", "down"])
def test_what_a_module_was_given_or_returned_is_never_overwritten(device, opaque, gated):
    held = []

    def module(x):
        y = x * 2
        held.extend((t, t.clone()) for t in (x, y))
        return y

    x, weights = torch.randn(5, 16, device=device), Weights(torch.randn(16, 16, device=device), None)
    up, down = (module if opaque == name else weights for name in ("up", "down"))
    backend = choose_backend(x)
    branch = backend.feed_forward(
        x, [up] * (1 + gated), module if opaque == "activation" else "gelu", gated, down, (0, 0)
    )
    backend.add_norm(branch.value, x, Norm("layer", eps=1e-5), shift=branch.shift)
    assert held and all(torch.equal(now, before) for now, before in held)


def test_a_choice_and_packed_attention_compile_whole(device):
    def layer(x, weight, cu):
        backend = choose_backend(x)
        qkv = backend.project(x, [Weights(weight, None)] * 3).view(1, -1, 3, 16)
        out = backend.attend_fused(qkv, 1, Options(0.25, right=0, cu_q=cu, cu_k=cu, longest_k=5)).view(x.shape)
        branch = backend.feed_forward(out, [Weights(weight, None)], "gelu", False, Weights(weight, None), (0.0, 0.0))
        return backend.add_norm(branch.value, x, Norm("layer", eps=1e-5), shift=branch.shift).y

    args = (torch.randn(8, 16, device=device), torch.randn(16, 16, device=device) / 4, bounds([3, 5]).to(device))
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="eager")(*args), layer(*args))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_sampling_from_bad_logits_raises_as_torch_does(bad):
    logits, counts, ids = torch.randn(2, 9), torch.zeros(3, 2, dtype=torch.int32), torch.zeros(2, 4, dtype=torch.long)
    logits[1, 5] = bad
    progress = Progress(ids, counts[0], ids[:, 0].clone(), counts[1], counts[2], torch.tensor([0]))
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        choose_backend(logits).next_token(logits, Sampling(sample=True), progress, logits > 9)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_a_scale_that_is_not_positive_keeps_later_keys_hidden_on_plain_pytorch(scale):
    q, k, v = torch.randn(3, 2, 9, 2, 8, dtype=torch.float64)
    o = Options(scale, right=0)
    expected = reference.weigh(reference.weights(q, k, o), v, o)
    torch.testing.assert_close(PLAIN.attend(q, k, v, o)[0], expected)
