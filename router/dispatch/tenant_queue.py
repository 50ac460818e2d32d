"""The order in which tenants get workers. Each tenant's own requests are in its FairQueue.

The waiting tenant with the least service, which is its tokens over its weight, goes next. A tenant
that begins to wait is first brought level with the others, so it saves up nothing while it is idle.
It is then a newcomer until it is left without room, and a newcomer may run ahead by the slack. So a
tenant that asks for less than its share never waits for its turn.
"""

import itertools

from router.dispatch.accounts import Account, Accounts
from router.dispatch.request import ParentRequest, Request

# This covers a few chats at once. It is also how far behind a busy tenant falls before it preempts.
SLACK_TOKENS = 8192
# The search for room ends after so many tenants, so that its time does not grow with their number.
_MOST_TENANTS_TRIED = 8


class TenantQueue:
    def __init__(self, accounts: Accounts, slack_tokens: int) -> None:
        self._accounts, self._slack_tokens = accounts, slack_tokens
        self._waiting: dict[Account, None] = {}
        self._first: Account | None = None  # It was this tenant's turn in the last `candidates`.
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(len(account.queue) for account in self._waiting)

    @property
    def unserved(self) -> int:
        """The number of requests that wait with no choice on a worker."""
        return sum(len(account.queue.unserved) for account in self._waiting)

    def join(self, parent: ParentRequest) -> None:
        """Puts a parent behind all that have come so far."""
        parent.arrival = next(self._arrivals)
        self.update(parent)

    def update(self, parent: ParentRequest) -> None:
        """Must follow every change to a parent's choices."""
        account = self._accounts[parent.tenant]
        if account not in self._waiting:
            if parent.is_paused or not parent.queued:
                return
            account.service, account.is_newcomer = max(account.service, self._level()), True
            self._waiting[account] = None
        account.queue.update(parent)

    def park(self, parent: ParentRequest) -> None:
        self._accounts[parent.tenant].queue.park(parent)

    def unpark(self) -> None:
        for account in self._waiting:
            account.queue.unpark()

    def candidates(self) -> list[Request]:
        """Returns the request whose turn it is, and then those that may go if it has no room."""
        self._waiting = {account: None for account in self._waiting if account.queue}
        ready = [account for account in self._waiting if account.queue.head]
        ready.sort(key=self._turn)
        self._first = ready[0] if ready else None
        tried = ready[:_MOST_TENANTS_TRIED]
        return [request for account in tried for request in account.queue.candidates()]

    def claim_free_room(self, request: Request) -> bool:
        """Returns whether a candidate may pass its tenant's head, and the head of all tenants."""
        own, first = self._accounts[request.parent.tenant], self._first
        if first is None or first is own:
            return own.queue.claim_free_room(request)
        may_pass = not first.queue.is_head_overdue and own.queue.claim_free_room(request)
        return may_pass and first.queue.claim_free_room(request)

    def note_full(self) -> None:
        """Hears that no candidate has room."""
        for account in self._waiting:
            account.is_newcomer = False

    def may_preempt(self, account: Account, other: Account) -> bool:
        """Busy tenants pass each other all the time, so only a large lag is worth a preemption."""
        slack = self._slack_tokens / account.weight
        return account.service - other.service < (slack if account.is_newcomer else -slack)

    def _turn(self, account: Account) -> float:
        """Without the expected tokens, a tenant that is just behind would take every free row."""
        slack_tokens = self._slack_tokens if account.is_newcomer else 0
        return account.service + (account.expected_tokens - slack_tokens) / account.weight

    def _level(self) -> float:
        """What tenants take while nobody waits is not held against them."""
        if waiting := [account.service for account in self._waiting if account.queue]:
            return min(waiting)
        return max(account.service for account in self._accounts.values())
