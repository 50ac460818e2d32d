"""Which image a worker encodes next, and the features that it keeps for later prompts.

A prompt asks for features once it is admitted, since only then is it known which of its images the
prefix cache covers. It sits steps out until it has them all, and holds them until it is computed.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from engine.protocol.messages import AttemptId, Counters, PromptImage
from engine.scheduling.events import EncodeImage, ImageEncoded
from engine.scheduling.output import ImageFeatures
from engine.scheduling.sequence import Sequence


class _Key(NamedTuple):
    digest: bytes
    cache_salt: str  # A quick answer would otherwise show that somebody else has sent the image.


class ImageFeatureCache:
    def __init__(self, size_bytes: int, counters: Counters) -> None:
        self._free_bytes, self._counters = size_bytes, counters
        self._cached: OrderedDict[_Key, ImageFeatures] = OrderedDict()  # The stalest comes first.
        self._waiting: dict[AttemptId, Sequence] = {}
        self._encoding: tuple[_Key, PromptImage, AttemptId] | None = None
        self._served_tenants: list[str] = []  # The one that was served last comes last.

    def admit(self, sequence: Sequence) -> None:
        """Gives a sequence the features that are cached, and queues it for the others."""
        for image in sequence.missing_images():
            if (key := _key(sequence, image)) in self._cached:
                self._cached.move_to_end(key)
                self._give(sequence, key, self._cached[key])
        if sequence.missing_images():
            self._waiting[sequence.key] = sequence

    def forget(self, key: AttemptId) -> None:
        """An encoding that is under way goes on, because the request may be about to come back."""
        self._waiting.pop(key, None)

    def is_awaited_by(self, sequence: Sequence) -> bool:
        return sequence.key in self._waiting and bool(sequence.missing_images())

    def take_encode(self, may_skip_more: Callable[[Sequence], bool]) -> EncodeImage | None:
        """Returns the next image, unless one is under way. A connector may yet bring a prefix."""
        if self._encoding or not self._waiting:
            return None
        self._waiting = {key: each for key, each in self._waiting.items() if each.missing_images()}
        ready = [each for each in self._waiting.values() if not may_skip_more(each)]
        if not ready:
            return None
        sequence = min(ready, key=self._turn)
        tenant, image = sequence.record.tenant, sequence.missing_images()[0]
        others = {each.record.tenant for each in ready} - {tenant}
        self._served_tenants = [*filter(others.__contains__, self._served_tenants), tenant]
        self._encoding = _key(sequence, image), image, sequence.key
        return EncodeImage(image)

    def end_encode(self, result: ImageEncoded | str) -> list[Sequence]:
        """Takes the features, or why there are none. Then it returns the sequences to end."""
        assert self._encoding
        (key, image, asker), self._encoding = self._encoding, None
        wanting = [
            sequence
            for sequence in self._waiting.values()
            if any(_key(sequence, each) == key for each in sequence.missing_images())
        ]
        if isinstance(result, str):
            return wanting
        self._counters.encoded_images += 1
        self._counters.encoded_image_tokens += image.tokens
        self._counters.image_encode_s += result.elapsed_s
        for sequence in wanting:
            self._give(sequence, key, result.features, is_hit=sequence.key != asker)
        self._keep(key, result.features)
        return []

    def _turn(self, sequence: Sequence) -> tuple[int, int, int]:
        """Tenants take turns. So do a tenant's prompts, or one with many would hold up all."""
        assert sequence.images
        record, served = sequence.record, self._served_tenants
        place = served.index(record.tenant) if record.tenant in served else -1
        return place, record.priority, len(sequence.images.features)

    def _give(
        self, sequence: Sequence, key: _Key, features: ImageFeatures, is_hit: bool = True
    ) -> None:
        assert sequence.images
        sequence.images.features[key.digest] = features
        if is_hit:
            self._counters.image_cache_hits += 1

    def _keep(self, key: _Key, features: ImageFeatures) -> None:
        self._cached[key] = features
        self._free_bytes -= features.nbytes
        while self._free_bytes < 0:
            self._free_bytes += self._cached.popitem(last=False)[1].nbytes


def _key(sequence: Sequence, image: PromptImage) -> _Key:
    return _Key(image.digest, sequence.record.cache_salt)
