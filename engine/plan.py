"""What a scheduler asks the model runner to do in one step."""

import msgspec

from engine.messages import AttemptId, SamplingParams


class Row(msgspec.Struct, frozen=True):
    key: AttemptId
    start: int  # The position of its first token: everything before is in the cache.
    token_ids: list[int]
    blocks: tuple[int, ...]
    is_prefill: bool
    params: SamplingParams
    # The output position that this row samples. None for a chunk that ends inside the prompt.
    samples: int | None
    # If not negative, the row's one token is not known yet: it is this sample of the step before.
    feed_row: int = -1
    # For a row with a penalty: the sequence's tokens before the row's last.
    history: list[int] | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class StepPlan(msgspec.Struct, frozen=True):
    rows: tuple[Row, ...]

    @property
    def decode_only(self) -> bool:
        """By phase, not by shape: a one-token prompt is still prefill."""
        return not any(row.is_prefill for row in self.rows)
