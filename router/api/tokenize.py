"""vLLM's routes /tokenize and /detokenize."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from router.api.exchange import Exchange
from router.api.json_pieces import JsonString, encode_pieces
from router.api.openai.chat_body import ChatBody, ChatMessage
from router.api.openai.fields import REFUSED
from router.api.parsing import convert, parse_body
from router.client_json import parse_object
from router.errors import ApiError
from router.executor import Checkpoint
from router.frontend.generation import Services
from router.frontend.image_step import AfterImages, after_images
from router.frontend.models import Models
from router.images.loader import LoadedImage

# The context does not limit these routes' tokens, so they cost more than a prompt of their size.
_WEIGHT = 4


class TokenizeBody(Struct, frozen=True):
    """With a `prompt`, or else with `messages` and any other fields of a chat."""

    model: str = ""
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Tokenized(Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeBody(Struct, frozen=True, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=1 << 20)]


class Detokenized(Struct):
    prompt: str


class TokenizerRoute:
    """The ASGI application of a route whose whole work is a job off the event loop."""

    def __init__(self, job: Callable[[Models, bytes, Checkpoint], Any], services: Services) -> None:
        self._job, self._services = job, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        services = self._services
        exchange = Exchange(Request(scope, receive), send, services)

        def job(data: bytes, checkpoint: Checkpoint) -> list[bytes] | AfterImages[list[bytes]]:
            if not isinstance(result := self._job(services.models, data, checkpoint), AfterImages):
                return encode_pieces(result)
            return AfterImages(result.wanted, lambda *given: encode_pieces(result.finish(*given)))

        async with exchange.open():
            await exchange.read_body()
            pieces = await exchange.work_on_body(job, _WEIGHT)
            exchange.hold(sum(map(len, pieces)))
            await exchange.write_json(pieces)


def tokenize(
    models: Models, data: bytes, checkpoint: Checkpoint
) -> Tokenized | AfterImages[Tokenized]:
    fields = parse_object(data)
    body = convert(fields, TokenizeBody, {})
    if (body.prompt is None) == (body.messages is None):
        raise ApiError(400, "Give either `prompt` or `messages`.", "prompt")
    prompt = (
        convert(fields, ChatBody, REFUSED).conversation() if body.prompt is None else body.prompt
    )
    processor = models.choose(body.model)

    def finish(images: Sequence[LoadedImage], checkpoint: Checkpoint) -> Tokenized:
        ids = processor.tokenize(prompt, body.add_special_tokens, checkpoint, images)
        names = processor.token_names(ids) if body.return_token_strs else None
        return Tokenized(len(ids), processor.max_model_len, ids, names)

    return after_images(processor.wanted_images(prompt), finish, checkpoint)


def detokenize(models: Models, data: bytes, checkpoint: Checkpoint) -> Detokenized:
    body = parse_body(data, DetokenizeBody, {})
    processor = models.choose(body.model)
    text: Any = JsonString()
    for piece in processor.detokenize(body.tokens, checkpoint):
        text.extend(piece)
    return Detokenized(text)
