"""Puts each image's tokens into a rendered chat, and finds where they stand among its ids."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from engine.models.spec.vision import VisionSpec
from engine.protocol.messages import PromptImage
from router.chat.image_marks import PLACEHOLDER
from router.errors import ApiError
from router.frontend.tokenizer import Tokenizer
from router.images.loader import LoadedImage


class Prompt(NamedTuple):
    ids: list[int]
    images: tuple[PromptImage, ...] = ()

    def cut(self, start: int, end: int) -> "Prompt":
        """Keeps the tokens between two positions. An image that would be cut is left out whole."""
        for image in self.images:
            start = image.end if image.start < start < image.end else start
            end = image.start if image.start < end < image.end else end
        if self.images and start >= end:
            message = "`truncate_prompt_tokens` would leave only a part of an image."
            raise ApiError(400, message, "truncate_prompt_tokens")
        images = (
            replace(image, spans=tuple((a - start, b - start) for a, b in image.spans))
            for image in self.images
            if start <= image.start < end
        )
        return Prompt(self.ids[start:end], tuple(images))


class ImageTokens:
    def __init__(self, vision: VisionSpec, tokenizer: Tokenizer) -> None:
        self._feature_id = vision.feature_token_id
        self._ids = tokenizer.added_ids([vision.placeholder, vision.feature_token])
        # A model has seen these tokens only in images, so in a client's text they are spelt out.
        self._spellings = {
            token_id: tokenizer.encode(text[:1], False) + tokenizer.encode(text[1:], False)
            for text, token_id in self._ids.items()
        }

    def encode(
        self, rendered: str, images: Sequence[LoadedImage], encode: Callable[[str], list[int]]
    ) -> Prompt:
        """The whole text is tokenized at once, since a token may join an image's text with more."""
        first, *others = rendered.split(PLACEHOLDER)
        pieces = [(first, False)]
        for image, after in zip(images, others, strict=True):
            pieces += [(image.layout.text, True), (after, False)]
        ids = encode("".join(text for text, _ in pieces))
        for token, token_id in self._ids.items():
            if token in rendered:
                runs = (itertools.repeat(is_own, text.count(token)) for text, is_own in pieces)
                ids = self._spelt(ids, token_id, itertools.chain.from_iterable(runs))
        return Prompt(ids, self._placed(ids, images) if images else ())

    def _spelt(self, ids: list[int], token_id: int, are_own: Iterator[bool]) -> list[int]:
        """`are_own` says of each of the token's occurrences whether it belongs to an image."""
        spelt: list[int] = []
        for each in ids:
            if each == token_id and not next(are_own, False):
                spelt += self._spellings[token_id]
            else:
                spelt.append(each)
        return spelt

    def _placed(self, ids: list[int], images: Sequence[LoadedImage]) -> tuple[PromptImage, ...]:
        positions = [at for at, token_id in enumerate(ids) if token_id == self._feature_id]
        if len(positions) != sum(image.layout.tokens for image in images):
            message = "The model's tokenizer does not keep the tokens of its images whole."
            raise ApiError(400, message, "messages", "image_not_rendered")
        left = iter(positions)
        return tuple(
            PromptImage(digest, _runs(itertools.islice(left, layout.tokens)), layout.grid, data)
            for data, digest, layout in images
        )


def _runs(positions: Iterable[int]) -> tuple[tuple[int, int], ...]:
    runs: list[tuple[int, int]] = []
    for at in positions:
        start = runs.pop()[0] if runs and runs[-1][1] == at else at
        runs.append((start, at + 1))
    return tuple(runs)
