"""What the scheduler asks the model runner to do in one step, and what comes of it."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from engine.protocol.messages import AttemptId, Logprob, Returned, SamplingParams
from engine.scheduling.block_pool import SCRATCH_BLOCK

# Padding and warm-up steps use this request row. No request is ever given it.
SCRATCH_ROW = 0


class GrammarMatcher(Protocol):
    """The scheduler only hands a matcher to its sequence's steps. See sampling/grammar.py."""

    is_abandoned: bool
    mask_s: float

    @property
    def is_complete(self) -> bool: ...

    @property
    def can_look_ahead(self) -> bool: ...

    def mask(self, position: int, previous_id: int) -> bytes: ...

    def look_ahead(self, draft: Sequence[int]) -> list[tuple[bytes, bool]]: ...


class KVLocation(msgspec.Struct, frozen=True, array_like=True):
    """Where a worker keeps one sequence's cache."""

    blocks: tuple[int, ...]
    state: int = SCRATCH_ROW  # A recurrent model keeps a sequence's state in its request row.


class Row(msgspec.Struct, frozen=True, gc=False):
    """One request's part of a step.

    From its admission to its end, a request owns one request row of the device's tables: its block
    table, sampling parameters, token counts and recurrent state. So a Row brings only what those
    lack. With the defaults, it brings everything.
    """

    key: AttemptId
    start: int  # The position of its first token. Every token before that is in the cache.
    token_ids: list[int]
    blocks: Sequence[int]
    is_prefill: bool
    params: SamplingParams
    # The first output position that this row samples. None for a chunk that ends inside the prompt.
    samples: int | None
    request_row: int
    known_blocks: int = 0  # The request row already holds this many of `blocks`.
    is_first_sample: bool = True  # The request row does not hold `params` or any counts yet.
    # For a penalty: the tokens that the counts lack, up to the first input that samples. That input
    # is included only if it belongs to the prompt.
    history: Sequence[int] = ()
    # If not negative, the first token is not known yet: it is this sample of the step before.
    feed_row: int = -1
    matcher: GrammarMatcher | None = None
    # To score a prompt: the prompt token that follows each of `token_ids`, if any does.
    targets: Sequence[int] = ()
    drafted: int = 0  # So many of the last tokens are draft tokens. It samples after each one too.
    # The request's draft in the step before. Unless all of that is accepted, this row is void.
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


class BlockUpdate(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """New entries for the block table of one of a step's rows."""

    row: int  # Its index in the step.
    first: int
    blocks: list[int]


class ModelInput(msgspec.Struct, frozen=True):
    """All that the model's layers need of a step. Every rank gets it."""

    # These have an entry for each row.
    request_rows: list[int]
    starts: list[int]
    token_counts: list[int]
    sample_counts: list[int]
    feed_rows: list[int]
    # These have an entry for each token.
    token_ids: list[int]
    slots: list[int]

    block_updates: list[BlockUpdate]
    decode_only: bool  # By phase, not by shape: a one-token prompt is still prefill.
    scores_prompts: bool


class SchedulerOutput(msgspec.Struct, frozen=True):
    rows: Sequence[Row]  # Only the rank that samples gets these.
    model_input: ModelInput

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int) -> "SchedulerOutput":
        prefills = [row for row in rows if row.is_prefill]
        model_input = ModelInput(
            request_rows=[row.request_row for row in rows],
            starts=[row.start for row in rows],
            token_counts=[len(row.token_ids) for row in rows],
            sample_counts=[0 if row.samples is None else 1 + row.drafted for row in rows],
            feed_rows=[row.feed_row for row in rows],
            token_ids=[token_id for row in rows for token_id in row.token_ids],
            slots=[
                row.blocks[position // block_size] * block_size + position % block_size
                for row in rows
                for position in range(row.start, row.start + len(row.token_ids))
            ],
            block_updates=[
                BlockUpdate(index, row.known_blocks, list(row.blocks[row.known_blocks :]))
                for index, row in enumerate(rows)
                if row.known_blocks < len(row.blocks)
            ],
            decode_only=not prefills,
            scores_prompts=any(row.targets for row in prefills),
        )
        return cls(rows, model_input)

    @property
    def tokens(self) -> int:
        return len(self.model_input.token_ids)

    @property
    def prompt_tokens(self) -> int:
        return 0 if self.decode_only else sum(len(r.token_ids) for r in self.rows if r.is_prefill)

    @property
    def decode_only(self) -> bool:
        return self.model_input.decode_only


class StepResult(msgspec.Struct, frozen=True):
    token_ids: list[int]  # Each row's samples, end to end.
    logprobs: dict[int, Logprob] = {}  # By the index in `token_ids`.
    prompt_logprobs: dict[AttemptId, list[Logprob]] = {}  # One for each of a row's targets.
    grammar_failures: dict[AttemptId, Returned] = {}


def scratch_row(tokens: int = 1, drafted: int = 0) -> Row:
    """Returns a row for a warm-up step. All of its positions fall in the scratch block."""
    return Row(
        key=AttemptId(""),
        start=0,
        token_ids=[0] * tokens,
        blocks=[SCRATCH_BLOCK] * tokens,
        is_prefill=False,
        params=SamplingParams(1),
        samples=0,
        request_row=SCRATCH_ROW,
        known_blocks=tokens,
        is_first_sample=False,
        drafted=drafted,
    )
