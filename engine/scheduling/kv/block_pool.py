"""Which KV blocks are free, who shares the others, and which prefixes they hold."""

import hashlib
import struct
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from engine.protocol.messages import Adapter, CacheChanges, PromptImage

# Padding rows write here. It is never allocated, and comes on top of a pool's capacity.
SCRATCH_BLOCK = 0


def root_hash(model_identity: str, cache_salt: str, adapter: Adapter | None = None) -> bytes:
    weights = f"{model_identity}+{adapter.digest}" if adapter else model_identity
    return hashlib.sha256(f"{weights}\0{cache_salt}".encode()).digest()


def images_by_block(images: Sequence[PromptImage], block_size: int) -> dict[int, bytes]:
    """Returns what a hash must cover beside its tokens, for each block in which an image begins.

    All images of one size have the same tokens. A hash covers all that comes before its block, so
    the later blocks of an image need nothing.
    """
    extras: dict[int, bytes] = {}
    for image in images:
        block, offset = divmod(image.start, block_size)
        extras[block] = extras.get(block, b"") + struct.pack("<i", offset) + image.digest
    return extras


def chain_hash(parent: bytes, token_ids: Sequence[int], images: bytes = b"") -> bytes:
    """Names a block by its tokens and images, and by everything before them."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes() + images).digest()


def block_key(block_hash: bytes) -> int:
    """Returns a block's name in routing. A collision there only costs time."""
    return int.from_bytes(block_hash[:8])


def block_keys(
    root: bytes, token_ids: Sequence[int], block_size: int, images: Sequence[PromptImage] = ()
) -> list[int]:
    """Returns the keys of the full blocks."""
    keys, parent, extras = [], root, images_by_block(images, block_size)
    for block, end in enumerate(range(block_size, len(token_ids) + 1, block_size)):
        parent = chain_hash(parent, token_ids[end - block_size : end], extras.get(block, b""))
        keys.append(block_key(parent))
    return keys


class BlockPool:
    def __init__(
        self, blocks: int, poison: Callable[[int], None] | None = None, key_mask: int = 0
    ) -> None:
        """`poison` is told of each block whose contents nobody may rely on any longer.

        The dispatcher gets each key XOR `key_mask`, which tells a worker's several pools apart.
        """
        self._key_mask = key_mask
        self.size = blocks
        self._poison = poison
        self._ref_counts: dict[int, int] = {}
        self._empty = list(range(blocks, SCRATCH_BLOCK, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # The stalest comes first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] | None = None  # It says whether each is cached now.

    @property
    def held(self) -> int:
        return len(self._ref_counts)

    def contents(self) -> CacheChanges:
        """Returns all that is cached. From now on, `changes` tells what follows."""
        self._changes = {}
        return CacheChanges(self._packed(self._block_of), is_whole=True)

    def changes(self) -> CacheChanges | None:
        if not (changes := self._changes):
            return None
        self._changes = {}
        stored = self._packed(name for name, is_cached in changes.items() if is_cached)
        evicted = self._packed(name for name, is_cached in changes.items() if not is_cached)
        return CacheChanges(stored, evicted)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._block_of

    def find(self, prefix: Iterable[bytes]) -> list[int]:
        """Returns the cached blocks that `prefix` starts with."""
        blocks = []
        for block_hash in prefix:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, total: int, prefix: Iterable[bytes] = ()) -> tuple[list[int], int] | None:
        """Takes `total` blocks or none. Returns them, and how many of `prefix` were cached."""
        blocks = self.find(prefix)
        hits = len(blocks)
        if total - sum(block in self._ref_counts for block in blocks) > self.size - self.held:
            return None
        for block in blocks:
            self._evictable.pop(block, None)
        blocks += [self._take() for _ in range(total - hits)]
        for block in blocks:
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return blocks, hits

    def cache_block(self, block: int, block_hash: bytes, replaces: bool = False) -> bool:
        """Offers a block for reuse. All of its layers must be written, and stay as they are.

        Returns whether it was taken. Unless it `replaces` one with that hash, that one stays.
        """
        if (older := self._block_of.get(block_hash)) is None:
            self._note(block_hash, True)
        elif replaces:
            del self._hash_of[older]
            if older in self._evictable:
                del self._evictable[older]
                self._discard(older)
        else:
            return False
        self._block_of[block_hash], self._hash_of[block] = block, block_hash
        return True

    def demote(self, block_hash: bytes) -> None:
        """Makes a cached block the next to be evicted, unless somebody holds it."""
        if (block := self._block_of.get(block_hash, SCRATCH_BLOCK)) in self._evictable:
            self._evictable.move_to_end(block, last=False)

    def free(self, blocks: Sequence[int]) -> None:
        # A prefix's tail is useless without its head, so it should be evicted sooner.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                del self._ref_counts[block]
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._discard(block)

    def _take(self) -> int:
        if not self._empty:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[block_hash := self._hash_of.pop(block)]
            self._note(block_hash, False)
            self._discard(block)
        return self._empty.pop()

    def _note(self, block_hash: bytes, is_cached: bool) -> None:
        # Two changes to one block cancel out, so there are never many more than blocks.
        if self._changes is not None and self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = is_cached

    def _discard(self, block: int) -> None:
        if self._poison:
            self._poison(block)
        self._empty.append(block)

    def _packed(self, hashes: Iterable[bytes]) -> bytes:
        return array("Q", [block_key(each) ^ self._key_mask for each in hashes]).tobytes()
