"""Tiny checkpoints that see images, pictures for them, and transformers' answers as the oracle."""

import base64
import hashlib
import io
import itertools
import json
from unittest import mock

import numpy as np
import torch
import transformers
from msgspec.structs import replace
from PIL import Image

from engine.models.tokenizer import read_tokenizer
from engine.protocol.messages import PromptImage
from engine.vision.describe import with_vision
from engine.vision.processor import import_processor
from gpucheck.tiny_vision import VISION_FAMILIES as VISION_FAMILIES
from gpucheck.tiny_vision import random_vision_model, write_processor_configs
from tests.support.models import EOS, SECOND_EOS, byte_tokenizer, engine_settings

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}WRITTEN{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def write_vision_checkpoint(folder, family, dtype=torch.float32, **text_overrides):
    own, tokenizer = VISION_FAMILIES[family], byte_tokenizer()
    tokenizer.add_tokens([*own["tokens"].values()], special_tokens=True)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=_TEMPLATE.replace("WRITTEN", own["written"]),
        **tokenizer.special_tokens_map | own["tokens"],
    )
    model = random_vision_model(family, **text_overrides)
    model.generation_config.eos_token_id = [EOS, SECOND_EOS]
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_processor_configs(folder, family)
    return folder


def vision_settings(folder, capacity, **overrides):
    """Returns the settings of a worker that holds the tower."""
    settings = engine_settings(folder, capacity, **{"encodes_images": True} | overrides)
    return replace(settings, model=with_vision(settings.model, folder, read_tokenizer(folder)))


def picture(seed, size=(56, 40), format="PNG"):
    """Returns a file's bytes. Every seed gives other pixels."""
    pixels = np.random.default_rng(seed).integers(256, size=(5, 7, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR).save(
        file := io.BytesIO(), format
    )
    return file.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def chat_of(*parts):
    """Returns OpenAI's messages for one turn. A part is a text, or the bytes of an image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": data_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def _own_processor(folder):
    """It is AutoProcessor's, but without the parts for videos, which need further packages."""
    kind = json.loads((folder / "processor_config.json").read_text())["processor_class"]
    is_hidden = kind == "PixtralProcessor"  # transformers offers it only beside torchvision.
    kind = import_processor(f"pixtral.{kind}") if is_hidden else getattr(transformers, kind)
    parts = {"video_processor": object()} if "video_processor" in kind.get_attributes() else {}
    options = json.loads((folder / "preprocessor_config.json").read_text())
    name = options["image_processor_type"]
    images = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    with (
        mock.patch.object(kind, "check_argument_for_proper_class"),
        mock.patch.object(kind, "__repr__", lambda self: ""),
        mock.patch.dict(kind.__init__.__globals__, num2words=str),
    ):
        return kind.from_pretrained(folder, image_processor=images.from_dict(options), **parts)


class VisionOracle:
    """Its methods take the parts of one turn, as `chat_of` does."""

    def __init__(self, folder, wrap=lambda model: model):
        kind = transformers.AutoModelForImageTextToText
        self._model = wrap(kind.from_pretrained(folder, dtype=torch.float32))
        self.processor = _own_processor(folder)

    def inputs(self, *parts):
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        text = self.processor.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}],
            chat_template=self.processor.chat_template,
            add_generation_prompt=True,
            tokenize=False,
        )
        files = [part for part in parts if not isinstance(part, str)]
        images = [Image.open(io.BytesIO(each)).convert("RGB") for each in files]
        options = {"add_special_tokens": False, "return_tensors": "pt"}
        return self.processor(images=images or None, text=[text], **options)

    def prompt_ids(self, *parts):
        return self.inputs(*parts)["input_ids"][0].tolist()

    def prompt(self, *parts):
        """Returns the ids and the images of a resume record, worked out without the router."""
        ids, wanted = self.prompt_ids(*parts), self._model.config.image_token_id
        places, images = (at for at, each in enumerate(ids) if each == wanted), []
        for data in (part for part in parts if not isinstance(part, str)):
            alone = self.inputs(data)
            own = [*itertools.islice(places, int((alone["input_ids"] == wanted).sum()))]
            starts = [at for at in own if at - 1 not in own]
            ends = [at + 1 for at in own if at + 1 not in own]
            grid = alone.get("image_grid_thw")
            grid = None if grid is None else tuple((grid[0, 1:] // 2).tolist())
            spans = tuple(zip(starts, ends, strict=True))
            images.append(PromptImage(hashlib.sha256(data).digest(), spans, grid, data))
        return ids, tuple(images)

    def answer(self, *parts, count):
        """Returns so many greedy tokens, past any EOS, and the log-probability of each."""
        inputs = self.inputs(*parts)
        output = self._model.generate(
            **inputs,
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            pad_token_id=EOS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :].tolist()
        return tokens, [float(logits.log_softmax(1).max()) for logits in output.logits]
