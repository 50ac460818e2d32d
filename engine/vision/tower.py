"""A model's vision tower and projector, which are transformers' own modules."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.models.auto import modeling_auto

from engine.backends.base import Backend, BackendOptions
from engine.backends.loader import create_backend
from engine.config import EngineSettings
from engine.errors import ConfigError, ImageError
from engine.models.inventory import is_of_tower
from engine.models.native_config import one_line
from engine.models.spec import ModelSpec
from engine.models.transformers_impl.config import build_config
from engine.models.transformers_impl.loading import load_part
from engine.models.transformers_impl.packing import pack_weights
from engine.protocol.messages import PromptImage
from engine.vision.decoding import decode_image
from engine.vision.families import FAMILIES
from engine.vision.processor import ImageProcessor

_TEXT_ONLY = "To serve only text, write `language_model_only: true`"


class VisionTower:
    """After `start`, one thread uses it, beside the one that runs steps.

    It encodes each image alone, so its features do not depend on what else has arrived.
    """

    def __init__(self, settings: EngineSettings, backend: Backend) -> None:
        spec, self._settings = settings.model, settings
        assert spec.vision
        self._device, self._dtype = backend.device, backend.options.dtype
        self._is_on_host = not backend.runtime.is_async and self._device.type == "cpu"
        try:
            self._processor = ImageProcessor(spec.vision)
            self._processor.process(Image.new("RGB", (64, 64)))
        except Exception as error:  # transformers' validators raise many types.
            raise ConfigError(
                f"model: its image processor fails with its options and any mm_processor_kwargs"
                f" ({one_line(error)}). {_TEXT_ONLY}"
            ) from error
        self._model = _load(spec).eval().requires_grad_(False).to(self._device)
        # On a stream of its own, its kernels run beside those of the steps.
        self._stream = torch.cuda.Stream() if self._device.type == "cuda" else None

    def start(self, between_modules: Callable[[], None]) -> None:
        """Prepares the calling thread. An error from `between_modules` ends an encoding."""
        torch.set_num_threads(threads := self._settings.threads)
        if self._is_on_host:  # The steps' backend can serve only one thread at a time.
            own = create_backend(self._settings.backend, BackendOptions(self._dtype, threads))
            pack_weights(self._model, own)
        for module in self._model.modules():
            module.register_forward_pre_hook(lambda *_: between_modules())

    def encode(self, image: PromptImage) -> Tensor:
        """Returns [1 + deepstack layers, tokens, hidden] on the host, or raises an ImageError."""
        features = self.features(self._processor.process(decode_image(image.data)).inputs)
        if (size := features.shape[2]) != self._settings.model.hidden_size:
            raise ImageError(f"the vision tower's features have {size} values, unlike the model's")
        if features.shape[1] != image.tokens:
            raise ImageError(
                f"the vision tower gives it {features.shape[1]} features for {image.tokens} tokens,"
                " so the processor's options do not fit config.json"
            )
        return features

    def features(self, inputs: dict[str, Tensor]) -> Tensor:
        stream = torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext()
        with torch.inference_mode(), stream:
            output = self._model.get_image_features(
                **{name: self._on_device(value) for name, value in inputs.items()}, return_dict=True
            )
            layers = (output.pooler_output, *(getattr(output, "deepstack_features", None) or ()))
            return torch.stack([torch.cat(list(parts)).flatten(0, -2) for parts in layers]).cpu()

    def _on_device(self, value: Tensor) -> Tensor:
        return value.to(self._device, self._dtype if value.is_floating_point() else None)


def _load(spec: ModelSpec) -> Any:
    """Returns the checkpoint's multimodal model, without its text model and its output head."""
    assert spec.vision
    config = build_config(spec.vision.config)
    family = FAMILIES[config.model_type]
    whole: Any = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]

    def build(self: Any, config: Any) -> None:
        whole.__init__(self, config)
        del self.lm_head
        delattr(self.model, family.text_module)
        self._tied_weights_keys, self.all_tied_weights_keys = {}, {}

    # transformers finds the older names of a class's tensors by the name and module of the class.
    tower = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    try:
        model = load_part(spec, tower, config, is_of_tower).model
    except ConfigError as error:
        raise ConfigError(f"{error}. {_TEXT_ONLY}") from error
    if config.model_type == "mistral3":
        # transformers squeezes the result, which would lose the only token of a small image.
        model.multi_modal_projector.register_forward_hook(
            lambda _, __, rows: rows[None] if rows.shape[:-1] == (1,) else rows
        )
    return model
