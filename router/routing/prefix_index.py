"""Finds how much of a prompt each worker has in its prefix cache."""

import bisect
import functools
import itertools
from collections.abc import Callable

from engine.scheduling.kv.block_pool import block_keys, root_hash
from engine.scheduling.kv.checkpoints import KEY_MASKS, last_checkpoint
from router.routing.request import RoutingRequest
from router.routing.worker_state import WorkerState

# A hasher returns the keys of a request's full blocks of a given size, without its last token.
BlockHasher = Callable[[RoutingRequest, int], list[int]]


def block_hasher(model_identity: str) -> BlockHasher:
    """Returns a hasher that gives each block the key that a worker would give it."""

    def hash_blocks(request: RoutingRequest, block_size: int) -> list[int]:
        if block_size not in request.block_keys:
            record = request.record
            root = root_hash(model_identity, record.cache_salt, record.adapter)
            token_ids = (*record.prompt_ids, *request.output)[:-1]
            request.block_keys[block_size] = block_keys(root, token_ids, block_size, record.images)
        return request.block_keys[block_size]

    return hash_blocks


def no_block_keys(request: RoutingRequest, block_size: int) -> list[int]:
    """This hasher is for a model whose identity is not known, so no cache hit is foreseen."""
    return []


class PrefixLookup:
    """Looks one request up in many caches. It lasts for one routing decision."""

    def __init__(self, request: RoutingRequest, hasher: BlockHasher) -> None:
        self._request, self._hasher = request, hasher
        self._keys_by_block_size: dict[int, tuple[list[int], list[int]]] = {}
        self._longest_hit_blocks = 0

    def keys(self, worker: WorkerState) -> list[int]:
        return [] if worker.cached is None else self._keys_both_ways(worker)[0]

    def may_hold(self, worker: WorkerState, tokens: float) -> bool:
        """Returns False if `expected_tokens` is below `tokens`, with one look-up and no search."""
        if tokens <= 0:
            return True
        keys, index = self.keys(worker), int(tokens - 1) // worker.capacity.block_size
        if index >= len(keys):
            return False
        key = keys[index]
        if worker.cached and key in worker.cached:
            return True
        for _, _, ahead, _ in worker.backlog.prompts.values():
            if index < len(ahead) and ahead[index] == key:
                return True
        return False

    def holds_all(self, worker: WorkerState) -> bool:
        """Returns whether the request has whole blocks, and a worker caches the last of them."""
        return any(key in (worker.cached or ()) for key in self.keys(worker)[-1:])

    def expected_tokens(self, worker: WorkerState) -> int:
        """Returns the tokens that a worker will have cached by the time it reaches this prompt.

        The search bisects, so it assumes that a worker has all blocks before any block that it has.
        Eviction keeps that true, unless two requests have computed the same blocks at once.
        """
        if worker.cached is None:
            return 0
        keys, backwards = self._keys_both_ways(worker)
        held, has = self._longest_hit_blocks, worker.cached.__contains__
        # Many workers hold just the part that prompts share, so that length is tried first.
        if not (0 < held < len(keys) and has(keys[held - 1]) and not has(keys[held])):
            held = len(keys) - bisect.bisect_left(backwards, True, key=has)
            self._longest_hit_blocks = max(self._longest_hit_blocks, held)
        if worker.lookbacks:
            held = _resumable(worker, keys, held)
        if not worker.decodes:  # A decode worker looks into its cache as soon as a request comes.
            for _, _, ahead, _ in worker.backlog.prompts.values():
                if held < len(keys) and held < len(ahead) and ahead[held] == keys[held]:
                    held = _common_length(keys, ahead)
        return held * worker.capacity.block_size

    def certain_tokens(self, worker: WorkerState) -> int:
        """Returns the tokens that a worker had cached, without a gap, at its last message."""
        keys = self.keys(worker)
        held = len(list(itertools.takewhile((worker.cached or {}).__contains__, keys)))
        return _resumable(worker, keys, held) * worker.capacity.block_size

    def _keys_both_ways(self, worker: WorkerState) -> tuple[list[int], list[int]]:
        if (size := worker.capacity.block_size) not in self._keys_by_block_size:
            request = self._request
            # Prompt logprobs need every token computed, so no cache helps.
            skips_cache = request.record.scores_prompt and not request.output
            keys = [] if skips_cache else self._hasher(request, size)
            self._keys_by_block_size[size] = keys, keys[::-1]
        return self._keys_by_block_size[size]


def _resumable(worker: WorkerState, keys: list[int], blocks: int) -> int:
    """Of so many cached blocks, returns how many a model with windows or states can skip."""

    def has(mask: int, index: int) -> bool:
        return keys[index] ^ mask in (worker.cached or ())

    groups = worker.lookbacks.items()
    return last_checkpoint(blocks, [(n, functools.partial(has, KEY_MASKS[g])) for g, n in groups])


def _common_length(one: list[int], other: list[int]) -> int:
    """A key covers every earlier block too, so two lists never agree again once they differ."""
    places = range(min(len(one), len(other)))
    return bisect.bisect_left(places, True, key=lambda at: one[at] != other[at])
