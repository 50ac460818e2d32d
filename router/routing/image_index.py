"""Remembers which images a worker was sent last, since it keeps those images' features."""

from collections import OrderedDict

from engine.protocol.messages import ResumeRecord, uncached_images

# A worker's cache is bounded in bytes, and holds about this many tokens' features of a large model.
# A wrong guess costs only a worse prediction.
_REMEMBERED_TOKENS = 1 << 15


class ImageIndex:
    def __init__(self) -> None:
        # A key is a digest and a cache salt, and a value counts tokens. The stalest comes first.
        self._images: OrderedDict[tuple[bytes, str], int] = OrderedDict()
        self._tokens = 0

    def tokens_to_encode(self, record: ResumeRecord, cached_tokens: int) -> int:
        images = uncached_images(record.images, cached_tokens)
        needed = {image.digest: image.tokens for image in images}
        salt = record.cache_salt
        return sum(n for digest, n in needed.items() if (digest, salt) not in self._images)

    def add(self, record: ResumeRecord, cached_tokens: int) -> None:
        for image in uncached_images(record.images, cached_tokens):
            key = image.digest, record.cache_salt
            self._tokens += image.tokens - self._images.pop(key, 0)
            self._images[key] = image.tokens
        while self._tokens > _REMEMBERED_TOKENS:
            self._tokens -= self._images.popitem(last=False)[1]
