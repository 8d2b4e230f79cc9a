"""What a benchmark row is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

KERNELS = "kernels"  # the series of the rows that give device time, which a used process does not change


class Setting(NamedTuple):
    device: torch.device
    tiny: bool = False  # toy sizes, which only show that a row runs

    def size(self, full: int, tiny: int) -> int:
        return min(full, tiny) if self.tiny else full


class Contender(NamedTuple):
    step: Callable[[], object]  # what is timed
    answer: Callable[[], Sequence[Tensor]]  # the same work without dropout, cut to what float64 can check


class Case(NamedTuple):
    """Each contender is built on demand, in a process of its own: a peer imports its library only then.

    The contenders' names must be the same at toy sizes, which is how they are listed.
    """

    contenders: dict[str, Callable[[], Contender]]
    stock: Callable[[], Sequence[Tensor]]
    exact: Callable[[], Sequence[Tensor]]
    outputs: int = 1  # the answers after these are gradients
    flops: float = 0
    bytes: float = 0
    calls: int = 5  # in one timed round
    model: bool = False  # whether the answers come from a whole model, which has higher floors in fp32
    labels: Sequence[str] = ()  # of the answers


def is_ours(contender: str) -> bool:
    return contender.startswith("fasttx")


def is_compiled(contender: str) -> bool:
    return contender.startswith("compile")


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    make: Callable[[Setting], Case]  # travels to other processes, so it must pickle
    must: float | None = None  # speed-ups over the fastest peer
    goal: float | None = None
    clock: Literal["wall", "device", "own"] = "wall"  # with "own", a step returns its microseconds
    options: str = ""  # those of `accelerate`
    quick: bool = False
    on_cpu: bool = False
    heavy: bool = False  # a contender may need tens of gigabytes
    must_by_default: tuple[str, float] | None = None  # a peer, and the speed-up over it with default options
    series: str = ""  # adjacent rows of a series share processes; on a CPU a contender keeps its own, with its export
    measures_memory: bool = False  # on a CPU; a GPU's rows all do
    environment: tuple[tuple[str, str], ...] = ()  # of the contenders' processes; the same throughout a series


def lengths(kind: str | int, count: int, seed: int = 0) -> list[int]:
    """Token counts like those of sentences (STS-B) or paragraphs (WikiText-2), or all the same."""
    random = np.random.default_rng(seed)
    if isinstance(kind, int):
        return [kind] * count
    if kind == "sentences":
        return random.lognormal(2.55, 0.42, count).round().clip(3, 64).astype(int).tolist()
    return random.gamma(1.8, 64, count).round().clip(4, 512).astype(int).tolist()


def fitted_lengths(kind: str, count: int, tokens: int, longest: int, seed: int) -> list[int]:
    """Lengths in the proportions of `lengths`, with this sum and this maximum."""
    drawn = lengths(kind, count, seed)
    counts, first_longest = [max(n * longest // max(drawn), 1) for n in drawn], drawn.index(max(drawn))
    step = 1 if sum(counts) < tokens else -1
    for i in list(range(count)) * longest:
        if sum(counts) != tokens and i != first_longest and 1 <= counts[i] + step <= longest:
            counts[i] += step
    return counts


def padding_mask(counts: Sequence[int], device: torch.device) -> Tensor:
    """True at tokens."""
    return (torch.arange(max(counts)) < torch.tensor(counts)[:, None]).to(device)


def forward_and_backward(fn: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor | None) -> list[Tensor]:
    """The output, and with `grad` the gradients of the inputs."""
    with torch.set_grad_enabled(grad is not None):
        out = fn(*inputs)
    return [out] if grad is None else [out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))]
