"""What a scheduler asks the model runner to do in one step, and what comes of it."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from engine.protocol.messages import AttemptId, Logprob, SamplingParams


class GrammarMatcher(Protocol):
    """See engine/sampling/grammar.py. A scheduler only hands it to the steps of its sequence."""

    @property
    def is_complete(self) -> bool: ...

    @property
    def can_look_ahead(self) -> bool: ...

    def mask(self, position: int, previous_id: int) -> bytes: ...

    def look_ahead(self, draft: Sequence[int]) -> list[tuple[bytes, bool]]: ...


class KVLocation(msgspec.Struct, frozen=True, array_like=True):
    """Where a worker keeps one sequence's cache."""

    blocks: tuple[int, ...]
    state: int = 0


class Row(msgspec.Struct, frozen=True):
    key: AttemptId
    start: int  # The position of its first token: everything before is in the cache.
    token_ids: list[int]
    blocks: tuple[int, ...]
    is_prefill: bool
    params: SamplingParams
    # The first output position that this row samples. None for a chunk that ends inside the prompt.
    samples: int | None
    # If not negative, the row's first token is not known yet: it is this sample of the step before.
    feed_row: int = -1
    # For a row with a penalty: the sequence's tokens before the first one that samples.
    history: Sequence[int] = ()
    matcher: GrammarMatcher | None = None
    # For a row that scores its prompt: the prompt token that follows each of its own, if any does.
    targets: Sequence[int] = ()
    state: int = 0  # Where a recurrent model keeps its state. 0 is scratch.
    # So many of its last tokens are guesses. It samples after each of them too.
    drafted: int = 0
    # The draft of its row in the step before. Unless all of that holds, this row is void.
    assumes: Sequence[int] = ()

    @property
    def draft(self) -> list[int]:
        return self.token_ids[len(self.token_ids) - self.drafted :]

    @property
    def sample_count(self) -> int:
        return 0 if self.samples is None else 1 + self.drafted

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class SchedulerOutput(msgspec.Struct, frozen=True):
    rows: tuple[Row, ...]

    @property
    def tokens(self) -> int:
        return sum([len(row.token_ids) for row in self.rows])

    @property
    def decode_only(self) -> bool:
        """By phase, not by shape: a one-token prompt is still prefill."""
        return not any(row.is_prefill for row in self.rows)


class StepResult(msgspec.Struct, frozen=True):
    token_ids: list[int]  # Each row's samples, end to end.
    logprobs: dict[int, Logprob] = {}  # By the place in `token_ids`.
    prompt_logprobs: dict[AttemptId, list[Logprob]] = {}  # One for each of a row's targets.
    grammar_failures: dict[AttemptId, str] = {}
