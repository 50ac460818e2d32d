"""Decides whether fetching blocks from the KV store beats computing them on this worker."""

from engine.scheduling.step_time import LinearTime, MedianFit

# A worker that has stopped fetching would otherwise never learn that the store is fast again.
_FETCH_MEMORY_S = 30.0
_LEAST_FETCHES = 3  # The first fetch pays for new connections.


class FetchCostModel:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._prefills = MedianFit(memory_steps=64)
        self._fetches = MedianFit(memory_steps=9)
        self._calls = MedianFit(memory_steps=9)
        self._fetched_at = 0.0

    def computed(self, tokens: int, elapsed_s: float) -> None:
        self._prefills.add(tokens, elapsed_s)

    def called(self, elapsed_s: float) -> None:
        """Records a call that moved almost nothing, which shows the fixed time of a fetch."""
        self._calls.add(1, elapsed_s)

    def fetched(self, blocks: int, elapsed_s: float, now: float) -> None:
        self._fetches.add(blocks * self._block_size, elapsed_s)
        self._fetched_at = now

    def fetching_wins(self, blocks: int, values: int, now: float) -> bool:
        """Compares fetching so many values with computing so many blocks.

        While either speed is unknown, a fetch is worth a try.
        """
        if now - self._fetched_at > _FETCH_MEMORY_S:
            self._fetches.clear()
        if not self._prefills.steps:
            return True
        token_s = self._fetches.model.token_s if self._fetches.steps >= _LEAST_FETCHES else 0.0
        fetch_time = LinearTime(self._calls.model.at(1), token_s)
        size = self._block_size
        return fetch_time.at(values * size) < self._prefills.model.at(blocks * size)
