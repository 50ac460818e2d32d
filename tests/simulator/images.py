"""The images of a seed's prompts, and the stand-in for a vision tower's features."""

from typing import NamedTuple

from msgspec.structs import replace

from engine.config import IMAGE_CACHE_BYTES
from engine.models.spec.vision import ImageProcessorSpec, VisionSpec
from engine.protocol.messages import PromptImage
from tests.simulator.model import with_feature
from tests.simulator.world import require

POISON = b"9"  # This file kills the worker that encodes it.
_FILES = (b"1", b"1", b"1", b"2", b"2", b"3")


class Features(NamedTuple):
    file: bytes
    nbytes: int = IMAGE_CACHE_BYTES // 2  # A worker cannot keep those of all three files.


class Images:
    """All have the same tokens in the same places, so that only their digests tell them apart."""

    def __init__(self, pick):
        self._pick = pick
        self.encode_s = pick([0.005, 0.05, 0.3])
        size = pick([1, 3, 5])
        self.bidirectional_tokens = pick([0, 0, size])
        processor = ImageProcessorSpec("", "", "{}", "{}", {})
        self.vision = VisionSpec(
            "", processor, "", "", 0, 0, 0, bidirectional_tokens=self.bidirectional_tokens
        )
        first, second = pick([0, 1, 2]), pick([8, 13])
        self._places = (
            ((first, first + size),),
            ((second, second + size), (second + size + 1, second + 2 * size + 1)),
        )

    def __repr__(self):
        return f"Images{self._places, self.encode_s, self.bidirectional_tokens}"

    def draw(self, prompt_tokens):
        """A prompt ends with text, as a chat template's do."""
        places = [spans for spans in self._places if spans[-1][1] < prompt_tokens]
        files = [self._pick(_FILES) for _ in places if self._pick([True, True, True, False])]
        return tuple(PromptImage(f, spans, data=f) for f, spans in zip(files, places, strict=False))


def poisoned(images):
    return *images[:-1], replace(images[-1], digest=POISON, data=POISON)


def with_features(row, token_ids, bidirectional_tokens):
    embedded = list(token_ids)
    for run, features in row.images:
        is_whole = bidirectional_tokens in (0, run.end - run.span_start)
        require(is_whole, f"a step of {row.key} ends inside an image")
        for feature, at in enumerate(range(run.start, run.end), run.first_feature):
            embedded[at - row.start] = with_feature(
                embedded[at - row.start], features.file, feature
            )
    return embedded
