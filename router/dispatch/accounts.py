"""What each tenant holds and has used, and whether it may send another request.

Output is charged once for each KV block and when an attempt ends, and never for a single token.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from router.dispatch.fair_queue import FairQueue, expected_output_tokens
from router.dispatch.request import ParentRequest, Request
from router.errors import TenantLimitError
from router.tenants import TenantTable


@dataclass(eq=False, slots=True)
class Account:
    name: str
    _table: TenantTable
    queue: FairQueue = field(default_factory=FairQueue)
    requests: int = 0  # So many of its clients' requests have not ended.
    placed: dict[Request, None] = field(default_factory=dict)
    placed_priorities: Counter[int] = field(default_factory=Counter)
    # Only these can lose a choice to an equal request: they have several on workers, or are bulk.
    preemptible: dict[ParentRequest, None] = field(default_factory=dict)
    service: float = 0.0  # This is its tokens over its weight. See TenantQueue.
    expected_tokens: int = 0  # Its running choices are expected to add so many soon.
    is_newcomer: bool = False  # It has begun to wait, and has not yet been found to have no room.
    # These tokens count against `tokens_per_minute`. They drain at that rate.
    _recent_tokens: float = 0.0
    _drained_at: float = 0.0

    @property
    def weight(self) -> float:
        return self._table.limits(self.name).weight

    def require_within_limits(self, now: float) -> None:
        limits = self._table.limits(self.name)
        per_minute, elapsed_s = limits.tokens_per_minute, now - self._drained_at
        drained = per_minute * elapsed_s / 60 if per_minute else math.inf
        self._recent_tokens, self._drained_at = max(self._recent_tokens - drained, 0), now
        if per_minute and self._recent_tokens >= per_minute:
            wait_s = math.floor(60 * (self._recent_tokens - per_minute) / per_minute) + 1
            message = (
                f"The tenant `{self.name}` has used its {per_minute:,} tokens a minute"
                f" (`tokens_per_minute`). Try again in {wait_s} s."
            )
            raise TenantLimitError(message, "tenant_tokens", wait_s)
        if (most := limits.max_concurrent_requests) and self.requests >= most:
            message = (
                f"The tenant `{self.name}` has reached its limit of {most:,} at once"
                " (`max_concurrent_requests`). Try again when one of its requests has ended."
            )
            raise TenantLimitError(message, "tenant_requests")

    def charge_prompt(self, tokens: int) -> None:
        """A prompt counts against the rate on arrival, or a burst would pass the limit whole."""
        self._recent_tokens += tokens

    def charge(self, request: Request) -> None:
        """Brings the account up to date with a choice that is on workers, or has just left them.

        A prompt is charged once, however often it is computed. Until it yields a token or is given
        up, it is only expected, since the tenants that begin to wait meanwhile are delayed by it.
        """
        output = due = len(request.output)
        prompt = len(request.record.prompt_ids) if request.key.choice == 0 else 0
        expected = expected_output_tokens(request, output) if request.is_placed else 0
        if output or request.state == "ended":
            due += prompt
        elif request.is_placed:
            expected += prompt
        self.service += (due - request.charged_tokens) / self.weight
        self._recent_tokens += output - request.charged_output
        self.expected_tokens += expected - request.expected_tokens
        request.charged_tokens, request.charged_output = due, output
        request.expected_tokens = expected

    def add_placed(self, request: Request) -> None:
        self.placed[request] = None
        self.placed_priorities[request.parent.priority] += 1
        self.charge(request)

    def remove_placed(self, request: Request) -> None:
        del self.placed[request]
        self.placed_priorities[priority := request.parent.priority] -= 1
        if not self.placed_priorities[priority]:
            del self.placed_priorities[priority]
        self.charge(request)


class Accounts(dict[str, Account]):
    """An account opens when its name is first looked up."""

    def __init__(self, table: TenantTable) -> None:
        self._table = table

    def __missing__(self, name: str) -> Account:
        return self.setdefault(name, Account(name, self._table))
