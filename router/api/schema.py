"""Request bodies: their fields, their ranges, and the fields that are refused by name."""

import contextlib
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from router.errors import ApiError

_MAX_DEPTH = 64
_Count = Annotated[int, Meta(ge=1, le=2**62)]
_Stop = Annotated[str, Meta(max_length=1024)]

# Ignoring these would give a wrong answer in silence. The values are those that ask for nothing.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = MappingProxyType(
    {
        "n": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": ({},),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "min_p": (0, 0.0),
        "min_tokens": (0,),
        "truncate_prompt_tokens": (),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "chat_template": (),
        "kv_transfer_params": ({},),
    }
)


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True

    def single_prompt(self) -> str | list[int]:
        if isinstance(self.prompt, str):
            return self.prompt
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.prompt, list[int])
        if len(self.prompt) == 1 and not isinstance(self.prompt[0], int):
            return self.prompt[0]
        raise ApiError(400, "Several prompts in one request are not supported.", "prompt")


class _Part(msgspec.Struct, frozen=True):
    type: str
    text: str = ""


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        if not isinstance(content, str):
            if other := next((part.type for part in content if part.type != "text"), None):
                raise ApiError(400, f"Content of type {other!r} is not supported.", "messages")
            content = "\n".join(part.text for part in content)
        given = {key: value for key, value in msgspec.structs.asdict(self).items() if value}
        return given | {"content": content}


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False  # The template has put them in.


BodyT = TypeVar("BodyT", bound=GenerationBody)


def parse_body(data: bytes, kind: type[BodyT]) -> BodyT:
    try:
        fields = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except RecursionError:
        raise _too_deep() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body is not a JSON object: {error}") from error
    if data.count(b"[") + data.count(b"{") > _MAX_DEPTH:
        _require_shallow(fields)
    fields = {name: value for name, value in fields.items() if value is not None}
    for name in fields:
        # By type too: `logprobs: 0` asks for something, and `logprobs: false` does not.
        if name in _UNSUPPORTED and not any(
            type(fields[name]) is type(idle) and fields[name] == idle for idle in _UNSUPPORTED[name]
        ):
            raise ApiError(400, f"`{name}` is not supported.", name, "unsupported_parameter")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        named = re.search(r"at `\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise ApiError(400, str(error).replace("`$.", "`"), named and named[1]) from error


def _require_shallow(fields: dict[str, Any]) -> None:
    """A template could otherwise run out of stack on what the parser had just room for."""
    level: list[Any] = [fields]
    for _ in range(_MAX_DEPTH):
        items = (node.values() if isinstance(node, dict) else node for node in level)
        level = [item for values in items for item in values if type(item) in (dict, list)]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested more than {_MAX_DEPTH} levels deep.")
