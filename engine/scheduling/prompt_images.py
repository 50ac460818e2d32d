"""A sequence's images: which of a row's tokens take their features, and at which positions."""

import bisect

from engine.protocol.messages import PromptImage, uncached_images
from engine.scheduling.output import ImageFeatures, ImageRun


class PromptImages:
    def __init__(self, images: tuple[PromptImage, ...], is_bidirectional: bool) -> None:
        self._images, self._is_bidirectional = images, is_bidirectional
        self.features: dict[bytes, ImageFeatures] = {}  # The keys are digests.
        self._spans: list[tuple[bytes, ImageRun]] = []
        # With M-RoPE, an image takes only as many positions as its longer side has tokens. Entry n
        # is what that adds to the positions of all that follows the first n spans.
        self._shifts = [0]
        for image in images:
            first_feature, columns = 0, image.grid[1] if image.grid else 0
            for start, end in image.spans:
                run = ImageRun(start, end, start, first_feature, columns)
                self._spans.append((image.digest, run))
                first_feature += end - start
                saved = end - start - max(image.grid) if image.grid else 0
                self._shifts.append(self._shifts[-1] - saved)
        self._ends = [span.end for _, span in self._spans]

    def missing(self, position: int) -> list[PromptImage]:
        """Returns the images whose features it lacks to compute the prompt from `position` on."""
        ahead = {image.digest: image for image in uncached_images(self._images, position)}
        return [image for digest, image in ahead.items() if digest not in self.features]

    def chunk_end(self, end: int) -> int:
        """Tokens that attend to each other must share a step, so a chunk may have to grow."""
        inside = self._overlapping(end - 1, end) if self._is_bidirectional else ()
        return self._ends[inside[0]] if inside else end

    def runs(self, start: int, end: int) -> list[tuple[ImageRun, ImageFeatures]]:
        """Returns the parts of the spans between two positions, each with its image's features."""
        runs = []
        for digest, span in map(self._spans.__getitem__, self._overlapping(start, end)):
            first = max(span.start, start)
            first_feature = span.first_feature + first - span.start
            run = ImageRun(first, min(span.end, end), span.start, first_feature, span.columns)
            runs.append((run, self.features[digest]))
        return runs

    def rope_positions(self, start: int, end: int) -> list[int]:
        """Without M-RoPE it returns none. All tokens of an image have that of its first."""
        if not self._images[0].grid:
            return []
        positions = []
        for position in range(start, end):
            passed = bisect.bisect_right(self._ends, position)
            corner = self._spans[passed][1].start if passed < len(self._spans) else position
            positions.append(min(position, corner) + self._shifts[passed])
        return positions

    def _overlapping(self, start: int, end: int) -> range:
        first = last = bisect.bisect_right(self._ends, start)
        while last < len(self._spans) and self._spans[last][1].start < end:
            last += 1
        return range(first, last)
