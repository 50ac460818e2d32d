"""The bodies of completion, chat and tokenizer requests: their fields and their ranges."""

import contextlib
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.parsing import parse_object
from router.chat.tools.base import Tool
from router.errors import ApiError, unsupported

MAX_CHOICES = 1024  # Of one request: its prompts times `n`.

Count = Annotated[int, Meta(ge=1, le=2**62)]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
_Stop = Annotated[str, Meta(max_length=1024)]
_Alternatives = Annotated[int, Meta(ge=0, le=20)]
_Choices = Annotated[list[str], Meta(min_length=1)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class StructuredOutputs(msgspec.Struct, frozen=True):
    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: _Choices | None = None
    json_object: bool | None = None
    # These are refused.
    grammar: str | None = None
    structural_tag: str | None = None
    whitespace_pattern: str | None = None

    def kinds(self) -> list[str]:
        given = msgspec.structs.asdict(self).items()
        return [name for name, value in given if value is not None and value is not False]


class JsonSchema(msgspec.Struct, frozen=True):
    schema: dict[str, Any] | None = None


class ResponseFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_structured(self) -> StructuredOutputs:
        if self.type != "json_schema":
            return StructuredOutputs(json_object=self.type == "json_object")
        if not self.json_schema or self.json_schema.schema is None:
            raise ApiError(400, "The format `json_schema` needs a `schema`.", "response_format")
        return StructuredOutputs(json=self.json_schema.schema)


class SamplingFields(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[str, _Bias], Meta(max_length=4096)] = {}
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**62)] = 0
    stop: _Stop | Annotated[tuple[_Stop, ...], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=256)] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    stream: bool = False

    @property
    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]


class GenerationBody(SamplingFields, frozen=True, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0, le=2**62)] | None = None
    max_completion_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=128)] = 1
    response_format: ResponseFormat | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def sets_format(self) -> bool:
        guided = (self.guided_json, self.guided_regex, self.guided_choice)
        return any(x is not None for x in (self.structured_outputs, self.response_format, *guided))


class CompletionBody(GenerationBody, frozen=True, kw_only=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: _Alternatives | bool = False

    @property
    def alternatives(self) -> int | None:
        """How many to give with each token's log-probability. None: no log-probabilities."""
        return None if self.logprobs is False else int(self.logprobs)

    def prompts(self) -> list[str] | list[list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        with contextlib.suppress(msgspec.ValidationError):
            return [msgspec.convert(self.prompt, list[int])]
        if len(self.prompt) * self.n > MAX_CHOICES:
            message = f"The prompts times `n` come to more than {MAX_CHOICES} choices."
            raise ApiError(400, message, "prompt")
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.prompt, list[str])
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.prompt, list[list[int]])
        message = "A list of prompts must hold only texts, or only lists of token ids."
        raise ApiError(400, message, "prompt")


class TextPart(msgspec.Struct, frozen=True):
    type: str
    text: str = ""


def joined(content: str | list[TextPart] | None, kinds: tuple[str, ...], field: str) -> str:
    if not isinstance(content, list):
        return content or ""
    if other := [part.type for part in content if part.type not in kinds]:
        raise unsupported(f"Content of type {other[0][:100]!r}", field)
    return "\n".join(part.text for part in content)


class CalledFunction(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: Any = None


class ToolCall(msgspec.Struct, frozen=True):
    id: str | int | None = None
    function: CalledFunction | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates expect an object. What a model once wrote badly is passed on as text."""
        called = self.function or CalledFunction()
        arguments = called.arguments or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ApiError):
                arguments = parse_object(arguments.encode())
        function = {"name": called.name or "", "arguments": arguments}
        return {"id": "" if self.id is None else self.id, "type": "function", "function": function}


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: Any = None  # Servers differ in this one's name, and in its type.
    reasoning_content: Any = None

    def for_template(self) -> dict[str, Any]:
        texts = (text for text in (self.reasoning, self.reasoning_content) if isinstance(text, str))
        given = {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
            **dict.fromkeys(("reasoning", "reasoning_content"), next(texts, None)),
        }
        content = joined(self.content, ("text",), "messages")
        return {"role": self.role, "content": content} | {k: v for k, v in given.items() if v}


class Function(msgspec.Struct, frozen=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolDefinition(msgspec.Struct, frozen=True):
    type: str = "function"
    function: Function | None = None

    def tool(self) -> Tool:
        if self.type != "function":
            raise unsupported(f"A tool of type {self.type[:100]!r}", "tools")
        if not (function := self.function):
            raise ApiError(400, "A tool of type 'function' needs a `function`.", "tools")
        schema = function.parameters or {"properties": {}}
        if "type" not in schema:  # Otherwise the prompt has its keys in the client's order.
            schema = {"type": "object"} | schema
        if schema["type"] != "object":
            raise ApiError(400, f"The parameters of `{function.name}` must be an object.", "tools")
        return Tool(function.name, schema, bool(function.strict))

    def for_template(self) -> dict[str, Any]:
        tool, description = self.tool(), self.function and self.function.description
        described = {"description": description} if description else {}
        function = {"name": tool.name, **described, "parameters": tool.parameters}
        return {"type": "function", "function": function}


class NamedTool(msgspec.Struct, frozen=True):
    type: str = "function"
    function: CalledFunction = CalledFunction()


ToolMode = Literal["none", "auto", "required"]


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool = False  # The template has put them in.
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[ToolDefinition], Meta(max_length=512)] = []
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""

    @property
    def alternatives(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def callable_tools(self) -> tuple[tuple[Tool, ...], bool]:
        """With whether one of them has to be called."""
        tools, choice = tuple(definition.tool() for definition in self.tools), self.tool_choice
        if len({tool.name for tool in tools}) < len(tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if choice in ("none", "auto"):
            return tools if choice == "auto" else (), False
        if isinstance(choice, NamedTool):
            if choice.type != "function":
                raise unsupported(f"A `tool_choice` of type {choice.type[:100]!r}", "tool_choice")
            tools = tuple(tool for tool in tools if tool.name == choice.function.name)
        if not tools:
            raise ApiError(400, "`tool_choice` needs a tool that is not in `tools`.", "tool_choice")
        return tools, True


class TokenizeBody(msgspec.Struct, frozen=True):
    """With a `prompt`, or else with `messages` and any other fields of a chat."""

    model: str = ""
    prompt: str | None = None
    messages: list[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    tokens: Annotated[list[int], Meta(max_length=1 << 20)]
