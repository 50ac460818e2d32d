"""Whether fetching blocks beats computing them, by what each has lately taken on this worker."""

from collections import deque

# A worker that has stopped fetching would otherwise never learn that the pool is fast again.
_FETCH_MEMORY_S = 30.0
_LEAST_FETCHES = 3  # The first pays for new connections.


class _Pace:
    """Seconds a unit. A median ignores a hiccup, and weights keep small jobs' overhead out."""

    def __init__(self, memory: int) -> None:
        self.samples: deque[tuple[float, int]] = deque(maxlen=memory)

    def add(self, units: int, elapsed_s: float) -> None:
        self.samples.append((elapsed_s / units, units))

    @property
    def unit_s(self) -> float:
        left = sum(units for _, units in self.samples) / 2
        for unit_s, units in sorted(self.samples):
            if (left := left - units) <= 0:
                return unit_s
        return 0.0


class Speeds:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._token, self._block, self._call = _Pace(64), _Pace(9), _Pace(9)
        self._fetched_at = 0.0

    def computed(self, tokens: int, elapsed_s: float) -> None:
        self._token.add(tokens, elapsed_s)

    def called(self, elapsed_s: float) -> None:
        """A call that moved next to nothing."""
        self._call.add(1, elapsed_s)

    def fetched(self, blocks: int, elapsed_s: float, now: float) -> None:
        self._block.add(blocks, elapsed_s)
        self._fetched_at = now

    def fetching_wins(self, blocks: int, now: float) -> bool:
        """While either speed is unknown, it is worth a try."""
        if now - self._fetched_at > _FETCH_MEMORY_S:
            self._block.samples.clear()
        if not self._token.samples:
            return True
        block_s = self._block.unit_s if len(self._block.samples) >= _LEAST_FETCHES else 0.0
        return self._call.unit_s + blocks * block_s < blocks * self._block_size * self._token.unit_s
