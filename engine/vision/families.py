"""The families whose images we serve, by their `model_type`. A new one is one row."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal, NamedTuple


class Mrope(NamedTuple):
    layout: Literal["sections", "interleaved"]
    default_sections: tuple[int, int, int]  # transformers uses these if the config has none.


class Family(NamedTuple):
    """The classes are transformers' own."""

    processor_class: str  # Its folder in `transformers.models` comes before the dot.
    image_processor_class: str
    text_module: str = "language_model"  # The model's other modules make up the vision tower.
    placeholder_key: str = "image_token_id"  # The config has the placeholder's id under this key.
    named_tokens: tuple[str, ...] = ()  # The processor reads these from the tokenizer.
    mrope: Mrope | None = None
    is_bidirectional: bool = False
    tower_type: str | None = None  # It is set for a wrapper that takes other towers too.

    @property
    def needs_torchvision(self) -> bool:
        """Pillow's processor is used wherever there is one, so all hosts get the same pixels."""
        return not self.image_processor_class.endswith("Pil")


_SECTIONS = Mrope("sections", (16, 24, 24))
_QWEN2_VL = Family("qwen2_vl.Qwen2VLProcessor", "Qwen2VLImageProcessorPil", mrope=_SECTIONS)
_QWEN3_VL = Family(
    "qwen3_vl.Qwen3VLProcessor",
    "Qwen2VLImageProcessorPil",
    mrope=Mrope("interleaved", (24, 20, 20)),
)
_QWEN3_5 = _QWEN3_VL._replace(mrope=Mrope("interleaved", (11, 11, 10)))
_PIXTRAL = Family("pixtral.PixtralProcessor", "PixtralImageProcessorPil", tower_type="pixtral")

FAMILIES: Mapping[str, Family] = MappingProxyType(
    {
        "idefics3": Family("idefics3.Idefics3Processor", "Idefics3ImageProcessorPil", "text_model"),
        # Its own processor writes the same tokens for an image, but needs a package for videos.
        "smolvlm": Family("idefics3.Idefics3Processor", "SmolVLMImageProcessorPil", "text_model"),
        "qwen2_vl": _QWEN2_VL,
        "qwen2_5_vl": _QWEN2_VL._replace(processor_class="qwen2_5_vl.Qwen2_5_VLProcessor"),
        "qwen3_vl": _QWEN3_VL,
        "qwen3_vl_moe": _QWEN3_VL,
        "qwen3_5": _QWEN3_5,
        "qwen3_5_moe": _QWEN3_5,
        "gemma3": Family(
            "gemma3.Gemma3Processor",
            "Gemma3ImageProcessorPil",
            placeholder_key="boi_token_index",
            named_tokens=("boi_token", "eoi_token"),
            is_bidirectional=True,
        ),
        "llava": _PIXTRAL,
        "mistral3": _PIXTRAL,
        "lfm2_vl": Family("lfm2_vl.Lfm2VlProcessor", "Lfm2VlImageProcessor"),
        "paddleocr_vl": Family(
            "paddleocr_vl.PaddleOCRVLProcessor", "PaddleOCRVLImageProcessorPil", mrope=_SECTIONS
        ),
    }
)
