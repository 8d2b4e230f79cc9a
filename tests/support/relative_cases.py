"""Problems with a relative-position bias."""

import torch

NAMES = ("query_bias", "key_bias")


def log_buckets(farthest, exact):
    """As in DeBERTa: they fall with the distance and skip none. There are 4 * exact + 1."""
    ahead = torch.arange(-farthest, farthest + 1)
    far = exact + (exact * (ahead.abs().clamp(min=exact) / exact).log() / torch.tensor(farthest / exact).log()).round()
    return (2 * exact - torch.where(ahead.abs() < exact, ahead, far * ahead.sign())).int()


def any_buckets(farthest, count):
    return torch.randint(count, (2 * farthest + 1,), dtype=torch.int32)


def bounds(lengths, first=0):
    return torch.tensor([first, *lengths]).cumsum(0).int()


def key_range(*spans):
    return torch.tensor([[*span, 0, 0] for span in spans], dtype=torch.int32).view(-1, 1, 1, 4)


def operands(n_q=37, n_k=70, batch=2, heads=2, kv_heads=1, n_buckets=21):
    """q, k, v and both biases."""
    shapes = [
        (n_q, heads, 16),
        (n_k, kv_heads, 16),
        (n_k, kv_heads, 8),
        (n_q, heads, n_buckets),
        (n_k, heads, n_buckets),
    ]
    return [torch.randn(batch, *shape) for shape in shapes]


def with_biases(attend, o, names=NAMES):
    return lambda q, k, v, *biases: attend(q, k, v, o._replace(**dict(zip(names, biases, strict=True))))


def results(attend, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves)[0]
    return [out, *torch.autograd.grad(out, leaves, torch.arange(out.numel()).view(out.shape).sin().to(out))]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
