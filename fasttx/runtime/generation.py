"""The generation loop. The host stays a few tokens ahead of what it reads, so the device never idles."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fasttx.runtime import screening
from fasttx.runtime.cache import Entry
from fasttx.runtime.follower import Follower
from fasttx.runtime.move_locks import StepLock
from fasttx.runtime.session import Decoder, Request, compute_slot_bytes, keep_session, open_session
from fasttx.runtime.stack import Embedding, Stack

TOKENS_PER_GRAPH = 8
FIRST_ROOM = 512  # new tokens that the cache has room for before it doubles
# If rows can end early, that room is limited to FIRST_ROOM_BYTES, but not to fewer than MIN_FIRST_ROOM tokens.
FIRST_ROOM_BYTES, MIN_FIRST_ROOM = 2**28, 16


class Suspension(NamedTuple):
    """The state of a generation that stopped early because its model changed."""

    ended_rows: list[bool]
    entries: list[Entry]  # of the padded prompt and all new tokens but the last; empty if the caller's cache has them


class Generated(NamedTuple):
    tokens: Tensor  # [batch, made]
    outputs: dict[str, tuple[Tensor, ...]]  # the logits or scores that the request keeps
    suspension: Suspension | None = None


def context_length(stack: Stack) -> int | None:
    """How many positions there are, where a table sets a limit."""
    table = stack.embedding.positions if isinstance(stack.embedding, Embedding) else None
    return None if table is None else table.weight.shape[0]


def _compute_first_room(d: Decoder, request: Request) -> int:
    if request.end_tokens.numel() == 1 and request.criteria is None:
        return FIRST_ROOM
    return min(FIRST_ROOM, max(FIRST_ROOM_BYTES // compute_slot_bytes(d, request), MIN_FIRST_ROOM))


class Generation:
    """One call of the loop. The constructor runs the prompt and chooses the first token."""

    def __init__(self, d: Decoder, request: Request) -> None:
        self._decoder, self._request = d, request
        self._longest, context = int(request.summary.keys.max()), context_length(d.stack)
        self._limit = request.new_tokens if context is None else min(request.new_tokens, context - self._longest + 1)
        self._session = open_session(d, request, self._longest + min(self._limit, _compute_first_room(d, request)))
        self._outputs = list(self._session.prefill(d, request))
        self._screened: screening.ScreenedHead | None = None
        self._follower = Follower(request.ids, request.criteria)
        # The host follows the tokens only if one of them can end the loop or has to be streamed.
        self._follows = request.end_tokens.numel() > 1 or request.criteria is not None or request.is_streamed
        self._made = 1  # new tokens of each row, those that the device has yet to compute included

    def _update_callers_cache(self) -> None:
        """Append the tokens that the caller has received, but the last, to the cache of `request.prefilled`."""
        token_count = (self._follower.received if self._follows else self._made) - 1
        if self._request.prefilled is not None and token_count > 0:
            self._request.prefilled.extend(self._session.copy_entries(self._request.summary, 0, token_count))

    def _advance(self, steps: int) -> None:
        """Append `steps` tokens to each row."""
        d, request, session = self._decoder, self._request, self._session
        if self._longest + self._made + steps > session.cache.capacity:
            larger = open_session(d, request, min(2 * session.cache.capacity + steps, self._longest + self._limit))
            larger.continue_from(session)
            keep_session(d, request, session)
            session = self._session = larger
        elif request.has_user_code and session.cuda is not None:
            session.cuda.refresh()
        if self._made == screening.FIRST_TOKEN and self._limit >= screening.MIN_TOKENS:
            self._screened = session.screened_head(d, request)
        self._outputs += session.advance(d, request, steps, self._screened)
        if self._screened is not None and not self._screened.pays:
            session.calls_without_screen, self._screened = screening.PAUSED_CALLS, None
        if self._follows:
            self._follower.request(session.progress, self._made, self._made + steps)
        self._made += steps

    def run(
        self, step_lock: StepLock, on_token: Callable[[Tensor], None] | None, is_unchanged: Callable[[], bool] | None
    ) -> Generated:
        """Generate the other tokens, and pass each to `on_token`. Weights are read only under `step_lock`.

        Once a weight has moved, or `is_unchanged` returns False, no further step is queued. The result then has a
        `suspension`, unless the queued steps end the generation.
        """
        request, follower, limit = self._request, self._follower, self._limit
        # The host keeps in step if its criteria can end one row before another, which is padded from the next token on.
        in_step = request.end_tokens.numel() > 1 and request.criteria is not None and len(request.ids) > 1
        has_graphs = self._session.graphs is not None
        lag = 1 if (request.ids.is_cuda or has_graphs) and not in_step else 0
        stride = TOKENS_PER_GRAPH if has_graphs and not in_step else 1
        if self._follows:
            follower.request(self._session.progress, 0, 1)
        total = None
        try:
            while total is None and (self._made < limit or follower.pending):
                if len(follower.pending) > lag or self._made >= limit:
                    total = follower.receive(on_token)
                    if in_step and any(follower.ended_at):
                        self._session.progress.ended_at.copy_(torch.tensor(follower.ended_at, device="cpu"))
                    continue
                with step_lock:
                    if self._session.have_weights_moved() or not (is_unchanged is None or is_unchanged()):
                        limit = self._made
                    else:
                        self._advance(stride if limit - self._made >= stride else 1)
        finally:  # as in stock, a generation that is cut short leaves what it has shown in the caller's cache
            self._update_callers_cache()
        if total is not None or limit == request.new_tokens:
            return self._finish(total or limit, None)
        if limit == self._limit:
            raise IndexError(
                f"generation reached the end of the model's {context_length(self._decoder.stack)} positions, with a "
                f"prompt of {self._longest} tokens and {request.new_tokens} new ones asked for. "
                f"Pass max_new_tokens={limit} or fewer"
            )
        prompt = request.summary
        entries = self._session.copy_entries(prompt, -prompt.seq, limit - 1) if request.prefilled is None else []
        return self._finish(limit, Suspension([end > 0 for end in follower.ended_at], entries))

    def _finish(self, token_count: int, suspension: Suspension | None) -> Generated:
        names: tuple[str, ...] = self._request.keeps
        outputs = {name: tuple(self._outputs[i :: len(names)][:token_count]) for i, name in enumerate(names)}
        generated = Generated(self._session.progress.tokens[:, :token_count].clone(), outputs, suspension)
        keep_session(self._decoder, self._request, self._session)
        return generated
