"""Has transformers' own processor turn an image into tokens and into the vision tower's inputs.

Importing transformers' processors takes seconds and brings torch, so no router imports this.
"""

import importlib
import json
import sys
from typing import Any, NamedTuple

import tokenizers
import transformers
from PIL import Image
from torch import Tensor

from engine.errors import ImageError
from engine.models.native_config import one_line
from engine.models.spec.vision import VisionSpec
from engine.models.transformers_impl.config import quietly

_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_REPLACEMENTS = "text_replacement_offsets"


class ProcessedImage(NamedTuple):
    text: str  # It takes the placeholder's place in the prompt.
    grid: tuple[int, int] | None  # See PromptImage.
    inputs: dict[str, Tensor]  # These are the arguments of the model's `get_image_features`.


class ImageProcessor:
    """The `text` and the `grid` of an image depend only on its width and height."""

    def __init__(self, vision: VisionSpec) -> None:
        spec, self._mrope = vision.processor, vision.mrope
        image_options = json.loads(spec.image_options)
        # Gemma's processor hides its image processor's values of these, unless a call names them.
        self._call_options = {
            key: value
            for key, value in image_options.items()
            if "pan_and_scan" in key and value is not None
        }
        with quietly():
            images = getattr(transformers, spec.image_processor_class)
            self._processor = _processor_class(spec.processor_class).from_dict(
                json.loads(spec.options),
                image_processor=images.from_dict(image_options),
                tokenizer=_special_tokens_alone(spec.special_tokens),
            )

    def process(self, image: Image.Image) -> ProcessedImage:
        try:
            output = self._processor(
                images=[image],
                text=[self._processor.image_token],
                return_tensors="pt",
                return_text_replacement_offsets=True,
                **self._call_options,
            )
        except (ValueError, RuntimeError, ZeroDivisionError, IndexError) as error:
            size = f"{image.width} by {image.height} pixels"
            raise ImageError(f"the model cannot take its {size} ({one_line(error)})") from error
        ((replaced,),) = output.pop(_REPLACEMENTS)
        inputs = {name: value for name, value in output.items() if name not in _TEXT_INPUTS}
        grid = None
        if self._mrope:
            _, rows, columns = inputs["image_grid_thw"][0].tolist()
            grid = rows // self._mrope.merge_size, columns // self._mrope.merge_size
        return ProcessedImage(replaced["replacement"], grid, inputs)


def import_processor(name: str) -> Any:
    """Takes the `processor_class` of a Family."""
    folder, _, name = name.partition(".")
    package = f"transformers.models.{folder}"
    if folder == "pixtral" and not transformers.is_torchvision_available():
        # It imports one function from its torchvision module, and the Pillow one has that too.
        with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
        sys.modules[f"{package}.image_processing_pixtral"] = with_pillow
    return getattr(importlib.import_module(f"{package}.processing_{folder}"), name)


def _processor_class(name: str) -> Any:
    """Returns a subclass that does without a video processor, which would need torchvision."""
    processor_class = import_processor(name)

    def check(self: Any, name: str, argument: Any) -> Any:
        if name != "video_processor":
            return processor_class.check_argument_for_proper_class(self, name, argument)

    members = {"check_argument_for_proper_class": check}
    return type(processor_class.__name__, (processor_class,), members)


def _special_tokens_alone(named: dict[str, str]) -> Any:
    """The processor reads these tokens' texts from its tokenizer. We never use the ids it gives."""
    unknown = named.get("unk_token", "<unk>")
    empty = tokenizers.Tokenizer(tokenizers.models.WordLevel({unknown: 0}, unknown))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=empty, **named)
