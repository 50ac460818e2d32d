"""The body of /v1/responses, and the chat that it comes to."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from router.api.parsing import REFUSED, Refused
from router.api.requests import (
    CalledFunction,
    ChatBody,
    ChatMessage,
    Count,
    Function,
    JsonSchema,
    Name,
    NamedTool,
    ResponseFormat,
    SamplingFields,
    TextPart,
    ToolCall,
    ToolDefinition,
    ToolMode,
    joined,
)
from router.errors import ApiError, unsupported

REFUSED_IN_RESPONSES: Refused = MappingProxyType(
    {
        **REFUSED,
        "store": (False,),
        "previous_response_id": (),
        "conversation": (),
        "background": (False,),
        "prompt": (),
        "truncation": ("disabled",),
        "context_management": ([],),
        "image": (),
    }
)
# A chat's fields, by their names here.
RENAMED = MappingProxyType(
    {"messages": "input", "response_format": "text", "max_tokens": "max_output_tokens"}
)
_TEXT_KINDS = ("input_text", "output_text", "text")
_HARMLESS_INCLUDES = ("reasoning.encrypted_content",)  # Reasoning comes as plain text anyway.


class InputItem(msgspec.Struct, frozen=True):
    """A message, a function_call, a function_call_output or a reasoning item."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[TextPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: str | list[TextPart] | dict[str, Any] | None = None
    summary: list[TextPart] | None = None


class FunctionTool(msgspec.Struct, frozen=True):
    type: str
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def for_chat(self) -> ToolDefinition:
        if self.type != "function":
            raise unsupported(f"A tool of type {self.type[:100]!r}", "tools")
        if self.name is None:
            raise ApiError(400, "A tool of type 'function' needs a `name`.", "tools")
        function = Function(self.name, self.description, self.parameters, self.strict)
        return ToolDefinition(self.type, function)


class FunctionChoice(msgspec.Struct, frozen=True):
    type: str
    name: str = ""


class TextFormat(msgspec.Struct, frozen=True, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(msgspec.Struct, frozen=True):
    format: TextFormat | None = TextFormat("text")


class ReasoningOptions(msgspec.Struct, frozen=True):
    effort: str | None = None


class ResponsesBody(SamplingFields, frozen=True, kw_only=True):
    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Annotated[tuple[FunctionTool, ...], Meta(max_length=512)] = ()
    tool_choice: ToolMode | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions | None = None
    include: tuple[str, ...] = ()
    metadata: dict[str, str] = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    def as_chat(self) -> ChatBody:
        if other := [name for name in self.include if name not in _HARMLESS_INCLUDES]:
            raise unsupported(f"Including {other[0][:100]!r}", "include")
        items = self.input
        messages = [ChatMessage("user", items)] if isinstance(items, str) else _messages(items)
        if self.instructions:
            messages.insert(0, ChatMessage("system", self.instructions))
        choice: ToolMode | NamedTool | FunctionChoice = self.tool_choice
        if isinstance(choice, FunctionChoice):
            choice = NamedTool(choice.type, CalledFunction(choice.name))
        format = self.text.format
        return ChatBody(
            **{name: getattr(self, name) for name in SamplingFields.__struct_fields__},
            messages=messages,
            max_completion_tokens=self.max_output_tokens,
            tools=[tool.for_chat() for tool in self.tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=ResponseFormat(format.type, JsonSchema(format.schema))
            if format
            else None,
            reasoning_effort=(self.reasoning.effort or "") if self.reasoning else "",
            chat_template_kwargs=self.chat_template_kwargs,
        )


def _messages(items: list[InputItem]) -> list[ChatMessage]:
    """One turn's reasoning, text and calls are several items, but one message."""
    messages: list[ChatMessage] = []
    for item in items:
        message, last = _message(item), messages[-1] if messages else None
        if not (last and last.role == message.role == "assistant") or message.reasoning:
            messages.append(message)
        elif message.tool_calls and last.tool_calls:
            last.tool_calls.extend(message.tool_calls)
        elif message.tool_calls:
            messages[-1] = replace(last, tool_calls=message.tool_calls)
        elif not last.content:
            messages[-1] = replace(last, content=message.content)
        else:
            messages.append(message)
    return messages


def _message(item: InputItem) -> ChatMessage:
    kind = "message" if item.type is None else item.type

    def need(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise ApiError(400, f"An item of type {kind!r} needs its `{name}`.", "input")
        return value

    match kind:
        case "message":
            return ChatMessage(need("role"), joined(need("content"), _TEXT_KINDS, "input"))
        case "function_call":
            call = ToolCall(need("call_id"), CalledFunction(need("name"), item.arguments))
            return ChatMessage("assistant", tool_calls=[call])
        case "function_call_output":
            if isinstance(output := need("output"), dict):
                raise ApiError(400, "A function's `output` must be text.", "input")
            text = joined(output, _TEXT_KINDS, "input")
            return ChatMessage("tool", text, tool_call_id=need("call_id"))
        case "reasoning":
            kinds = ("reasoning_text", "summary_text")
            text = joined(item.content or item.summary, kinds, "input")
            return ChatMessage("assistant", reasoning=text)
    raise unsupported(f"An item of type {kind[:100]!r}", "input")
