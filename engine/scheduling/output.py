"""What the scheduler asks the model runner to do in one step, and what comes of it."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Protocol

import msgspec
from msgspec.structs import replace

from engine.protocol.messages import AttemptId, Logprob, Returned, SamplingParams
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK

# Padding and warm-up steps use this request row. No request is ever given it.
SCRATCH_ROW = 0
NO_ADAPTER = -1  # It stands for the LoRA slot of a row that has the base model.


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


class ImageFeatures(Protocol):
    """The scheduler only hands an image's features to the steps that have its tokens."""

    @property
    def nbytes(self) -> int: ...


class ImageRun(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The tokens that one row has of one of an image's spans."""

    start: int
    end: int
    span_start: int
    first_feature: int  # Its first token takes this row of the image's features.
    columns: int  # With M-RoPE, the image has so many tokens side by side.


class KVLocation(msgspec.Struct, frozen=True, array_like=True):
    """Where a worker keeps one sequence's cache."""

    blocks: tuple[int, ...]
    state: int = SCRATCH_ROW  # A recurrent model keeps a sequence's state in its request row.
    window_blocks: tuple[int, ...] = ()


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
    # Layers with a window have these instead of `blocks`. Those behind the window are stale.
    window_blocks: Sequence[int] = ()
    known_window_blocks: int = 0
    # Saved states are numbered from 1. Unless this is 0, the row starts from that one.
    first_state: int = 0
    saved_states: Sequence[tuple[int, int]] = ()  # Each is a count of tokens, and the state for it.
    images: Sequence[tuple[ImageRun, ImageFeatures]] = ()
    rope_positions: Sequence[int] = ()  # Under M-RoPE, a request with images has these.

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


class StepSize(msgspec.Struct, frozen=True, array_like=True):
    """What the other groups of a replica must know of one group's step."""

    rows: int
    tokens: int
    decode_only: bool
    is_dummy: bool = False


class Drafting(msgspec.Struct, frozen=True):
    """What a drafter's model does after a step. Its lists have an entry for each row."""

    next_ids: list[int]  # This token follows a row that does not sample.
    passes: int = 0  # Each proposes one token for a row. With none, it only writes its KV.
    limits: Sequence[int] = ()  # A row's passes may write the positions below this one.
    catch_up: "ModelInput | None" = None  # Before the step, a draft model computes these rows.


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
    scored_counts: list[int]  # If any row scores its prompt, these are the rows' counts of targets.
    is_dummy: bool = False  # The step has no request, and runs only because other groups' steps do.
    sizes: Sequence[StepSize] = ()  # In lockstep, these are the steps of all the replica's groups.
    drafting: Drafting | None = None
    adapter_slots: Sequence[int] = ()  # If any row may have an adapter, each row has an entry.
    image_runs: Sequence[tuple[int, ImageRun]] = ()  # Each comes with its row's index.
    rope_positions: Sequence[int] = ()  # If any row has its own, each token has an entry.

    # A model without windows or recurrent layers leaves these empty.
    window_slots: Sequence[int] = ()
    window_updates: Sequence[BlockUpdate] = ()
    first_states: Sequence[tuple[int, int]] = ()  # Each is a row's index, and a saved state.
    saved_states: Sequence[tuple[int, int]] = ()  # Each is a token's index, and a saved state.


class SchedulerOutput(msgspec.Struct, frozen=True):
    rows: Sequence[Row]  # Only the rank that samples gets these.
    model_input: ModelInput

    @classmethod
    def of(cls, rows: Sequence[Row], block_size: int) -> "SchedulerOutput":
        prefills = [row for row in rows if row.is_prefill]
        is_scoring = any(row.targets for row in prefills)
        model_input = ModelInput(
            request_rows=[row.request_row for row in rows],
            starts=[row.start for row in rows],
            token_counts=[len(row.token_ids) for row in rows],
            sample_counts=[0 if row.samples is None else 1 + row.drafted for row in rows],
            feed_rows=[row.feed_row for row in rows],
            token_ids=[token_id for row in rows for token_id in row.token_ids],
            slots=_slots(rows, [row.blocks for row in rows], block_size),
            block_updates=_updates((row.blocks, row.known_blocks) for row in rows),
            decode_only=not prefills,
            scored_counts=[len(row.targets) for row in rows] if is_scoring else [],
        )
        if rows and rows[0].window_blocks:
            model_input = replace(
                model_input,
                window_slots=_slots(rows, [row.window_blocks for row in rows], block_size),
                window_updates=_updates((r.window_blocks, r.known_window_blocks) for r in rows),
            )
        if any(row.first_state or row.saved_states for row in rows):
            firsts = itertools.accumulate(model_input.token_counts, initial=0)
            model_input = replace(
                model_input,
                first_states=[
                    (i, row.first_state) for i, row in enumerate(rows) if row.first_state
                ],
                saved_states=[
                    (first + end - 1 - row.start, state)
                    for first, row in zip(firsts, rows, strict=False)
                    for end, state in row.saved_states
                ],
            )
        if any(row.images or row.rope_positions for row in rows):
            model_input = _with_images(model_input, rows)
        return cls(rows, model_input)

    @property
    def size(self) -> StepSize:
        step = self.model_input
        return StepSize(len(step.starts), self.tokens, self.decode_only, step.is_dummy)

    def with_input(self, **changes: object) -> "SchedulerOutput":
        return SchedulerOutput(self.rows, replace(self.model_input, **changes))

    @property
    def tokens(self) -> int:
        return len(self.model_input.token_ids)

    @property
    def prompt_tokens(self) -> int:
        return 0 if self.decode_only else sum(len(r.token_ids) for r in self.rows if r.is_prefill)

    @property
    def decode_only(self) -> bool:
        return self.model_input.decode_only


def _with_images(step: ModelInput, rows: Sequence[Row]) -> ModelInput:
    runs = [(index, run) for index, row in enumerate(rows) for run, _ in row.images]
    if not any(row.rope_positions for row in rows):
        return replace(step, image_runs=runs)
    by_row = (row.rope_positions or range(row.start, row.end) for row in rows)
    return replace(step, image_runs=runs, rope_positions=[*itertools.chain.from_iterable(by_row)])


def _slots(rows: Sequence[Row], tables: list[Sequence[int]], block_size: int) -> list[int]:
    return [
        blocks[position // block_size] * block_size + position % block_size
        for row, blocks in zip(rows, tables, strict=True)
        for position in range(row.start, row.start + len(row.token_ids))
    ]


def _updates(tables: Iterable[tuple[Sequence[int], int]]) -> list[BlockUpdate]:
    """Takes each row's blocks, and how many of them the device knows."""
    return [
        BlockUpdate(index, known, list(blocks[known:]))
        for index, (blocks, known) in enumerate(tables)
        if known < len(blocks)
    ]


class Draft(msgspec.Struct, frozen=True, gc=False):
    """What a drafter's model proposes for a row's next step."""

    accepted: int  # It follows so many of the row's own draft tokens, and the sample after those.
    token_ids: list[int]
    probabilities: list[float]  # The drafter's model gives its tokens these.


class StepResult(msgspec.Struct, frozen=True):
    token_ids: list[int]  # Each row's samples, end to end.
    logprobs: dict[int, Logprob] = {}  # By the index in `token_ids`.
    prompt_logprobs: dict[AttemptId, list[Logprob]] = {}  # One for each of a row's targets.
    grammar_failures: dict[AttemptId, Returned] = {}
    drafts: Sequence[Draft] = ()  # There is one for each row, if the step has made any passes.
    draft_s: float = 0.0  # The drafter's model took this much of the step's time.
    pooled: Sequence[bytes] = ()  # A pooling model has one for each row: see Token.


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
