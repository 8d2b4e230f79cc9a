"""The host's side of generation: it reads the tokens as they arrive, streams them, and tells when all rows ended."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.reference.tokens import Progress

Criteria = Callable[[Tensor], Tensor]  # from the text so far, on the host, to a bool for each row: it ends here


class _Snapshot(NamedTuple):
    """Tokens on their way to the host."""

    first: int
    data: Tensor  # each row's `ended_at`, and then its tokens
    arrival: torch.cuda.Event | None


class Follower:
    def __init__(self, prompt: Tensor, criteria: Criteria | None) -> None:
        self.criteria = criteria
        self.text = prompt if criteria is None else prompt.cpu()
        self.ended_at = [0] * len(prompt)  # as in `Progress`, but for the criteria too
        self.received = 0  # the tokens that the criteria and `on_token` have been given
        self.pending: collections.deque[_Snapshot] = collections.deque()

    def request(self, p: Progress, first: int, end: int) -> None:
        """Starts the copy of these tokens, and does not wait for it."""
        on_gpu = p.tokens.is_cuda
        data = torch.cat([p.ended_at[:, None], p.tokens[:, first:end]], 1).to("cpu", non_blocking=on_gpu)
        arrival = torch.cuda.current_stream(p.tokens.device).record_event() if on_gpu else None
        self.pending.append(_Snapshot(first, data, arrival))

    def _stops(self, token: Tensor) -> list[bool]:
        if self.criteria is None:
            return [False] * len(token)
        self.text = torch.cat([self.text, token[:, None]], 1)
        return self.criteria(self.text).tolist()

    def receive(self, on_token: Callable[[Tensor], None] | None) -> int | None:
        """Waits for the oldest request. Gives the number of tokens in all, once every row has ended."""
        first, data, arrival = self.pending.popleft()
        if arrival is not None:
            arrival.synchronize()
        by_end_token = data[:, 0].tolist()
        for made, token in enumerate(data[:, 1:].T, first + 1):
            self.received = made
            rows = zip(self.ended_at, by_end_token, self._stops(token), strict=True)
            self.ended_at = [earlier or (made if stops or at == made else 0) for earlier, at, stops in rows]
            if on_token is not None:
                on_token(token.contiguous())
            if all(self.ended_at):
                return made
        return None
