"""What the image inspector says to the router. It imports no torch."""

import msgspec

INSPECTOR_MODULE = "engine.vision.inspector"
MAX_CPU_S = 20  # The inspector is ended by SIGPROF if one image takes longer.


class ImageLayout(msgspec.Struct, frozen=True):
    """How an image stands in a prompt."""

    text: str  # It takes the placeholder's place.
    tokens: int  # So many of that text's tokens take the image's features.
    grid: tuple[int, int] | None  # See PromptImage.


Verdict = ImageLayout | str  # A text says why the image cannot be used.
