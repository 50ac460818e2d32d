"""What a model needs to read images, as plain values. engine/vision describes and runs it."""

import msgspec


class ImageProcessorSpec(msgspec.Struct, frozen=True):
    """All that it takes to build transformers' processor on a host without the model's files."""

    processor_class: str
    image_processor_class: str
    options: str  # This JSON holds the processor's own arguments.
    image_options: str  # This JSON holds those of its image processor.
    special_tokens: dict[str, str]  # The processor knows them by their keys.


class MropeSpec(msgspec.Struct, frozen=True):
    """With M-RoPE, an image's token has three positions: its frame, its row and its column."""

    axes: tuple[int, ...]  # Each rotary pair turns by one of the three, given by its index.
    merge_size: int  # A token stands for a square of so many patches on each side.


class VisionSpec(msgspec.Struct, frozen=True):
    config: str  # This is config.json, from which transformers builds the vision tower.
    processor: ImageProcessorSpec
    # A chat template writes this token for an image, and the processor replaces it with many.
    placeholder: str
    # Among those, each of these tokens takes one row of the image's features as its embedding.
    feature_token: str
    feature_token_id: int
    # These two are estimates. The second is what the tower needs for each token of one image.
    weight_bytes: int
    activation_token_bytes: int
    mrope: MropeSpec | None = None
    # Further features are added to the outputs of so many first layers.
    deepstack_layers: int = 0
    # If it is not 0, every span has so many tokens, which all attend to each other. No step may
    # then end inside a span.
    bidirectional_tokens: int = 0
