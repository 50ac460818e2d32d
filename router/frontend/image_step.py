"""How a job off the event loop pauses until its request's images are loaded.

Fetching and decoding wait for others, which must not keep one of the executor's few threads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from router.executor import Checkpoint
from router.images.loader import LoadedImage, WantedImages

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Finish = Callable[[Sequence[LoadedImage], Checkpoint], T]


@dataclass(frozen=True)
class AfterImages(Generic[T_co]):
    """A job returns this in place of its result. `finish` is the rest of the job."""

    wanted: WantedImages
    finish: Finish[T_co]


def after_images(
    wanted: WantedImages | None, finish: Finish[T], checkpoint: Checkpoint
) -> T | AfterImages[T]:
    """A request without images is finished at once."""
    return AfterImages(wanted, finish) if wanted else finish((), checkpoint)
