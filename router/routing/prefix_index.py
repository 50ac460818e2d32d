"""How much of a prompt each worker holds."""

import bisect
import functools
import itertools
from collections.abc import Callable

from engine.scheduling.block_pool import block_keys, root_hash
from router.dispatch.request import Request
from router.routing.worker_state import WorkerState

# The keys of a request's full blocks of a given size, short of its last token.
Naming = Callable[[Request, int], list[int]]


def hashing(model_identity: str) -> Naming:
    """As the workers name blocks."""
    keys = functools.lru_cache(maxsize=2)(block_keys)  # A prompt's choices come in a row.

    def name(request: Request, block_size: int) -> list[int]:
        record = request.record
        root = root_hash(model_identity, record.cache_salt)
        return keys(root, (*record.prompt_ids, *request.output)[:-1], block_size)

    return name


class Prefix:
    """One request's blocks, for the time of one decision."""

    def __init__(self, request: Request, naming: Naming) -> None:
        self._request, self._naming = request, naming
        self._keys: dict[int, tuple[list[int], list[int]]] = {}  # Forwards and backwards.
        self._longest = 0  # In blocks, of those that workers were found to hold.

    def keys(self, load: WorkerState) -> list[int]:
        return [] if load.cached is None else self._both_ways(load)[0]

    def may_hold(self, load: WorkerState, tokens: float) -> bool:
        """One look that spares most workers a search. False if `expected_tokens` is less."""
        if tokens <= 0:
            return True
        keys, index = self.keys(load), int(tokens - 1) // load.capacity.block_size
        if index >= len(keys):
            return False
        key = keys[index]
        if load.cached and key in load.cached:
            return True
        for _, _, ahead in load.backlog.prompts.values():
            if index < len(ahead) and ahead[index] == key:
                return True
        return False

    def expected_tokens(self, load: WorkerState) -> int:
        """Those that it holds, or will by the time that it reaches this prompt.

        It bisects, and so assumes that a worker has the blocks before any that it has. Eviction
        keeps to that unless two requests have computed the same blocks at once.
        """
        if load.cached is None:
            return 0
        keys, backwards = self._both_ways(load)
        held, has = self._longest, load.cached.__contains__
        # Many workers hold just the part that prompts share, so that length is tried first.
        if not (0 < held < len(keys) and has(keys[held - 1]) and not has(keys[held])):
            held = len(keys) - bisect.bisect_left(backwards, True, key=has)
            self._longest = max(self._longest, held)
        if not load.decodes:  # A decode worker looks into its cache as soon as a request comes.
            for _, _, ahead in load.backlog.prompts.values():
                if held < len(keys) and held < len(ahead) and ahead[held] == keys[held]:
                    held = _common_length(keys, ahead)
        return held * load.capacity.block_size

    def certain_tokens(self, load: WorkerState) -> int:
        """Those that it held when it last spoke."""
        held = itertools.takewhile((load.cached or {}).__contains__, self.keys(load))
        return len(list(held)) * load.capacity.block_size

    def _both_ways(self, load: WorkerState) -> tuple[list[int], list[int]]:
        if (size := load.capacity.block_size) not in self._keys:
            request = self._request
            is_scored = request.record.scores_prompt and not request.output  # All is computed.
            keys = [] if is_scored else self._naming(request, size)
            self._keys[size] = keys, keys[::-1]
        return self._keys[size]


def _common_length(one: list[int], other: list[int]) -> int:
    """A key stands for all before it, so two lists never agree again once they differ."""
    places = range(min(len(one), len(other)))
    return bisect.bisect_left(places, True, key=lambda at: one[at] != other[at])
