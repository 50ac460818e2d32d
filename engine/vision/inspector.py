"""The process in which a router has a client's images decoded and laid out.

A decoder is native code that reads a stranger's file, and transformers' processors bring torch, so
neither may run in the router. The router sends a file's bytes, and reads a `Verdict`.
"""

import contextlib
import functools
import resource
import signal
import warnings
from multiprocessing.connection import Connection

import msgspec
from PIL import AvifImagePlugin, Image

from engine.child_process import join_parent
from engine.errors import ImageError
from engine.models.spec.vision import VisionSpec
from engine.vision.decoding import decode_image
from engine.vision.inspection import MAX_CPU_S, ImageLayout, Verdict
from engine.vision.processor import ImageProcessor

_CACHED_SIZES = 256


class Inspector:
    def __init__(self, vision: VisionSpec) -> None:
        self._feature_token, self._processor = vision.feature_token, ImageProcessor(vision)
        self._layout_of = functools.lru_cache(_CACHED_SIZES)(self._lay_out)

    def inspect(self, data: bytes) -> Verdict:
        """The whole file is decoded, since only that shows whether it is broken."""
        try:
            return self._layout_of(decode_image(data).size)
        except ImageError as error:
            return str(error)

    def _lay_out(self, size: tuple[int, int]) -> ImageLayout:
        text, grid, _ = self._processor.process(Image.new("RGB", size))
        return ImageLayout(text, text.count(self._feature_token), grid)


def _serve(vision: VisionSpec, connection: Connection) -> None:
    inspector = Inspector(vision)
    connection.send_bytes(b"ready")
    with contextlib.suppress(EOFError):  # The router has hung up.
        while True:
            data = connection.recv_bytes()
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
            connection.send_bytes(msgspec.msgpack.encode(inspector.inspect(data)))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")  # A client's odd files must not be able to fill the log.
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    _serve(*join_parent(VisionSpec))
