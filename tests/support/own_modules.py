"""Hand-written modules, one for each way in which people spell a call of `torch.nn.functional`."""

import functools

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import rms_norm
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

WIDTH = 16
HAS_FLASH = True
calls = 0


def inputs(device="cpu"):
    return torch.randn(2, 2, 12, WIDTH, device=device)


class Weighted(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)


class Short(Weighted):
    def forward(self, x: torch.Tensor, causal: bool = True) -> torch.Tensor:
        """Attends."""
        return F.scaled_dot_product_attention(x * self.weight, x, x, is_causal=causal)


class Long(Weighted):
    def forward(self, x):
        return torch.nn.functional.scaled_dot_product_attention(query=x * self.weight, key=x, value=torch.tanh(x))


class ThroughNN(Weighted):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.weight.shape, self.weight, None, 1e-5)


class Imported(Weighted):
    def forward(self, x):
        return sdpa(rms_norm(x, (WIDTH,), self.weight), x, x, is_causal=x is not None)


def norm(x, times=2):
    return x if times == 0 else norm(F.rms_norm(x, (x.size(-1),)), times - 1)


def attend(x, *, scale=0.5):
    global calls
    calls += 1
    return F.scaled_dot_product_attention(norm(x), x, x, scale=scale)


class HelperFunction(Weighted):
    def forward(self, x):
        return attend(x * self.weight)


class HelperMethods(Weighted):
    @staticmethod
    def normed(x):
        return F.layer_norm(x, [WIDTH])

    def _attend(self, x):
        return F.scaled_dot_product_attention(x * self.weight, x, x)

    def forward(self, x):
        return self._attend(self.normed(x))


class Nested(Weighted):
    def forward(self, x):
        function = F.scaled_dot_product_attention if HAS_FLASH else None
        return sum([F.rms_norm(function(y, y, y), [WIDTH], self.weight) for y in (x, -2 * x)])


class Derived(Short):
    def forward(self, x):
        return F.layer_norm(super().forward(x), [WIDTH])


class NamesItsParent(Short):
    def forward(self, x):
        return Short.forward(self, x, False)


def doubled(method):
    def wrapper(*args):
        return 2 * method(*args)

    return wrapper


class Decorated(Weighted):
    @torch.autocast("cpu", enabled=False)
    @doubled
    def forward(self, x):
        return F.scaled_dot_product_attention(x * self.weight, x, x)


class Checkpointed(HelperMethods):
    def forward(self, x):
        return checkpoint(attend, checkpoint(self._attend, x, use_reentrant=False), use_reentrant=False)


class Fp32Norm(nn.LayerNorm):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps).to(x.dtype)


class Branching(Weighted):
    def __init__(self, flash=True):
        super().__init__()
        self.flash = flash

    def by_hand(self, q, x):
        return torch.softmax(q @ x.mT / 4, -1) @ x

    def forward(self, x):
        if not self.flash:
            return self.by_hand(x * self.weight, x)
        return F.scaled_dot_product_attention(x * self.weight, x, x)


ATTENTION = "scaled_dot_product_attention"
SPELLINGS = {
    Short: [ATTENTION],
    Long: [ATTENTION],
    ThroughNN: ["layer_norm"],
    Imported: ["rms_norm", ATTENTION],
    HelperFunction: ["rms_norm", ATTENTION],
    HelperMethods: ["layer_norm", ATTENTION],
    Nested: ["rms_norm", ATTENTION],
    Derived: ["layer_norm", ATTENTION],
    NamesItsParent: [ATTENTION],
    Decorated: [ATTENTION],
    Checkpointed: ["rms_norm", ATTENTION],
    Fp32Norm: ["layer_norm"],
    Branching: [ATTENTION],
}


class Calls(nn.Module):
    """Passes any arguments on."""

    def forward(self, name, *args, **kwargs):
        if name == ATTENTION:
            return F.scaled_dot_product_attention(*args, **kwargs)
        return F.layer_norm(*args, **kwargs) if name == "layer_norm" else F.rms_norm(*args, **kwargs)


class Breaks(nn.Module):
    def forward(self, x):
        return F.layer_norm(F.scaled_dot_product_attention(x, x, x[:, :, x[0, 0, :, 0].argsort().tolist()]), [WIDTH])


class HoldsIt(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = functools.partial(F.scaled_dot_product_attention, is_causal=True)

    def forward(self, x):
        return self.attend(x, x, x)


class ImportsIt(nn.Module):
    def forward(self, x):
        from torch.nn.functional import scaled_dot_product_attention

        return scaled_dot_product_attention(x, x, x)


class ComparesIt(nn.Module):
    def forward(self, x):
        self.kept = F.layer_norm
        assert self.kept is F.layer_norm and F.layer_norm is self.kept and self.kept in (F.rms_norm, F.layer_norm)
        return F.layer_norm(x, [WIDTH])


class Einsum(nn.Module):
    def __init__(self):
        super().__init__()
        self.weigh = nn.Softmax(-1)

    def forward(self, x):
        return torch.matmul(self.weigh(torch.einsum("bhid,bhjd->bhij", x, x)), x)


class Classifier(Weighted):
    def forward(self, x):
        return (x @ self.weight).softmax(-1)
