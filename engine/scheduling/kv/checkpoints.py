"""Where a prompt can be taken up from a cache, if some layers keep only a sequence's end.

A windowed layer needs the blocks just before that place, and a recurrent layer its state there.
A place that has all of them is a checkpoint. Places count blocks. Routing shares these rules.
"""

from collections.abc import Callable, Sequence
from types import MappingProxyType

from engine.models.spec.cache import Group, window_start

# The dispatcher knows a group's block by the key of the block of KV at its place, XOR this.
KEY_MASKS = MappingProxyType[Group, int]({"window": 1, "state": 2})

# A chat template may rewrite the last few tokens of a prompt when the answer joins the history.
_UNSTABLE_TOKENS = 8
_LEAST_INTERVAL_TOKENS = 256
_MOST_INTERVALS = 4

# It is how many blocks before a place are needed, and whether the one at an index is cached.
Need = tuple[int, Callable[[int], bool]]


def window_lookback(window: int, block_size: int) -> int:
    """Returns how many blocks before a place the token at that place attends to."""
    return -(-(window - 1) // block_size)


def first_window_block(position: int, window: int, block_size: int) -> int:
    return window_start(position, window) // block_size


def last_checkpoint(blocks: int, needs: Sequence[Need]) -> int:
    """Returns the last place, up to `blocks`, before which every need is met."""
    while True:
        before = blocks
        for lookback, has in needs:
            for index in reversed(range(blocks)):
                if index < blocks - lookback:
                    break
                if not has(index):
                    blocks = index  # Every place between the two needs that block as well.
        if blocks == before:
            return blocks


class WantedCheckpoints:
    """The places in a prompt from which a later one is likely to go on."""

    def __init__(self, prompt_tokens: int, block_size: int) -> None:
        # These serve a request's other choices and a chat's next turn. The scheduler adds the place
        # where this prompt parts from a cached one, since a third is likely to part there too.
        ends = (prompt_tokens - 1, max(0, prompt_tokens - 1 - _UNSTABLE_TOKENS))
        self.likely = {end // block_size for end in ends}
        # A few more are spread over a long prompt, for one that shares an unknown part of it.
        tokens = max(_LEAST_INTERVAL_TOKENS, 1 << (prompt_tokens // _MOST_INTERVALS).bit_length())
        self._interval = -(-tokens // block_size)

    def any_within(self, first: int, last: int) -> bool:
        is_spread = last - last % self._interval >= first
        return is_spread or any(first <= place <= last for place in self.likely)
