"""The request fields that OpenAI's dialects share, with vLLM's additions."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.parsing import Refused
from router.chat.conversation import Conversation
from router.errors import ApiError, unsupported
from router.frontend.request import GenerateRequest, Priority, RawPrompts, SamplingOptions
from router.structured.formats import JsonFormat, OneOfFormat, OutputFormat, RegexFormat

Count = Annotated[int, Meta(ge=1, le=2**62)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
TopLogprobs = Annotated[int, Meta(ge=0, le=20)]
_Stop = Annotated[str, Meta(max_length=1024)]
Stops = Annotated[tuple[_Stop, ...], Meta(max_length=64)]
_Texts = Annotated[list[str], Meta(min_length=1)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]

REFUSED: Refused = MappingProxyType(
    {
        "n": (1,),
        "best_of": (1,),
        "use_beam_search": (False,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "allowed_token_ids": (),
        "bad_words": ([],),
        "logprob_token_ids": ([],),
        "prompt_embeds": (),
        "repetition_detection": (),
        "watermarking": (False,),
        "truncate_prompt_tokens": (),
        "response_format": ({"type": "text"},),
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


class StructuredOutputs(msgspec.Struct, frozen=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: _Texts | None = None
    json_object: bool | None = None
    # The remaining kinds are refused.
    grammar: str | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None

    def kinds(self) -> list[str]:
        given = msgspec.structs.asdict(self).items()
        return [name for name, value in given if value is not None and value is not False]

    def to_format(self, field: str) -> OutputFormat:
        kinds = self.kinds()
        for kind in kinds:
            if kind not in ("json", "regex", "choice", "json_object"):
                raise unsupported(f"`{field}.{kind}`", field)
        if len(kinds) > 1:
            message = f"`{field}` has both `{kinds[0]}` and `{kinds[1]}`. Give one."
            raise ApiError(400, message, field)
        if self.choice is not None:
            return OneOfFormat(field, self.choice)
        if self.regex is not None:
            return RegexFormat(field, self.regex)
        return JsonFormat(field, {"type": "object"} if self.json is None else self.json)


class JsonSchema(msgspec.Struct, frozen=True):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_structured(self, field: str) -> StructuredOutputs:
        if self.type != "json_schema":
            return StructuredOutputs(json_object=self.type == "json_object")
        if not self.json_schema or self.json_schema.schema is None:
            raise ApiError(400, "The format `json_schema` needs a `schema`.", field)
        return StructuredOutputs(json=self.json_schema.schema)


class SamplingFields(SamplingOptions, frozen=True, kw_only=True):
    """All three bodies have these fields."""

    model: str = ""
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=4096)] = msgspec.field(
        default_factory=dict
    )
    stop: _Stop | Stops = ()
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    priority: Priority = 0
    stream: bool = False

    def base_request(self, prompt: Conversation | RawPrompts) -> GenerateRequest:
        """Returns the internal request, as far as the shared fields determine it."""
        try:
            logit_bias = {int(token_id): bias for token_id, bias in self.logit_bias.items()}
        except ValueError:
            message = "The keys of `logit_bias` must be token ids."
            raise ApiError(400, message, "logit_bias") from None
        options = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        stops = (self.stop,) if isinstance(self.stop, str) else self.stop
        return GenerateRequest(
            prompt=prompt,
            model=self.model,
            sampling=SamplingOptions(**options),
            stop=tuple(filter(None, stops)),
            logit_bias=logit_bias,
            output_format=self._output_format(prompt),
            cache_salt=self.cache_salt,
            priority=self.priority,
            stream=self.stream,
        )

    def format_fields(self) -> dict[str, StructuredOutputs | None]:
        """Returns what each field that can set the answer's format asks for."""
        return {"structured_outputs": self.structured_outputs}

    def _output_format(self, prompt: Conversation | RawPrompts) -> OutputFormat | None:
        asked = [
            (name, value) for name, value in self.format_fields().items() if value and value.kinds()
        ]
        if len(asked) > 1:
            message = f"`{asked[0][0]}` and `{asked[1][0]}` both set the format. Give one."
            raise ApiError(400, message, asked[1][0])
        if not asked or (isinstance(prompt, Conversation) and prompt.requires_call):
            return None
        [(field, wanted)] = asked
        return wanted.to_format(field)


class GenerationBody(SamplingFields, frozen=True, kw_only=True):
    """Completions and chats have these fields."""

    max_tokens: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: _Texts | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, le=2**62)] | None = None
    truncation_side: Literal["left", "right"] = "left"

    def base_request(self, prompt: Conversation | RawPrompts) -> GenerateRequest:
        return msgspec.structs.replace(
            super().base_request(prompt),
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
        )

    def format_fields(self) -> dict[str, StructuredOutputs | None]:
        given = self.response_format
        return super().format_fields() | {
            "guided_json": StructuredOutputs(json=self.guided_json),
            "guided_regex": StructuredOutputs(regex=self.guided_regex),
            "guided_choice": StructuredOutputs(choice=self.guided_choice),
            "response_format": given.as_structured("response_format") if given else None,
        }
