"""How far a draft model's KV reaches in each sequence, and the rows that bring it up to date.

A draft model needs only tokens, so it sits out the steps in which drafting does not pay. The blocks
of such steps lack its KV, and may reach other sequences through the prefix cache.
"""

from msgspec.structs import replace

from engine.protocol.messages import AttemptId
from engine.scheduling.output import Row, scratch_row
from engine.scheduling.sequence import Sequence


class CatchUp:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._computed: dict[AttemptId, int] = {}  # The draft model has the KV of so many tokens.
        self._lacking: set[int] = set()  # These blocks lack some of its KV.

    def forget(self, key: AttemptId) -> None:
        self._computed.pop(key, None)

    def lag(self, sequence: Sequence, start: int) -> int:
        """Returns how many of the tokens before a sequence's next row the draft model lacks."""
        if sequence.key not in self._computed:
            size, blocks = self._block_size, sequence.blocks
            shared = sequence.cached_tokens // size
            self._lacking.difference_update(blocks[shared:])  # A handoff has filled any in use.
            gaps = (index * size for index in range(shared) if blocks[index] in self._lacking)
            self._computed[sequence.key] = next(gaps, start)
        return max(start - self._computed[sequence.key], 0)

    def row(self, sequence: Sequence, count: int) -> Row:
        """Plans the next so many tokens that the draft model lacks."""
        start = self._computed[sequence.key]
        self.advance(sequence, start + count)
        return replace(
            scratch_row(),
            start=start,
            token_ids=sequence.tokens[start : start + count],
            blocks=sequence.blocks,
            known_blocks=0,
            is_prefill=True,
            samples=None,
            request_row=sequence.request_row,
        )

    def advance(self, sequence: Sequence, end: int) -> None:
        size, start = self._block_size, self._computed[sequence.key]
        self._lacking.difference_update(sequence.blocks[start // size : end // size])
        self._computed[sequence.key] = max(start, end)

    def skip(self, sequence: Sequence, row: Row) -> None:
        """Notes that a row runs without the draft model."""
        self.lag(sequence, row.start)
        size, start = self._block_size, max(row.start, self._computed[sequence.key])
        self._lacking.update(row.blocks[start // size : -(-row.end // size)])
