"""Tries `mm_processor_kwargs` on a blank image, since transformers checks them only in use.

The command line hides torch from transformers, so it runs this module as a child process.
"""

import importlib
import subprocess
import sys

import msgspec

from engine.errors import ConfigError
from engine.models.native_config import one_line
from engine.models.spec.vision import VisionSpec

_IMAGE_SIZE = 320, 240
_TIMEOUT_S = 300


def require_usable_options(vision: VisionSpec) -> None:
    if failure := _failure(vision) if sys.modules.get("torch") else _failure_in_child(vision):
        raise ConfigError(
            f"mm_processor_kwargs: the model's image processor fails with them ({failure})."
            " Check their values"
        )


def _failure(vision: VisionSpec) -> str:
    from PIL import Image

    processor_class = importlib.import_module("engine.vision.processor").ImageProcessor
    try:
        processor_class(vision).process(Image.new("RGB", _IMAGE_SIZE))
    except Exception as error:  # A bad value may fail anywhere in transformers.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        return one_line(cause) or type(cause).__name__
    return ""


def _failure_in_child(vision: VisionSpec) -> str:
    command, spec = [sys.executable, "-P", "-m", __name__], msgspec.json.encode(vision)
    try:
        child = subprocess.run(command, input=spec, capture_output=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return f"one image took over {_TIMEOUT_S} s"
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else f"its process ended with status {child.returncode}"
    return ""


if __name__ == "__main__":
    sys.exit(_failure(msgspec.json.decode(sys.stdin.buffer.read(), type=VisionSpec)) or 0)
