"""The body of /v1/responses, and its conversion to the internal request."""

from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.openai.fields import (
    REFUSED,
    Count,
    JsonSchema,
    Name,
    ResponseFormat,
    SamplingFields,
    StructuredOutputs,
    TextPart,
    forced_tool,
    joined,
    require_function,
)
from router.api.parsing import Refused
from router.chat.conversation import Conversation, ConversationMessage, EarlierCall, ToolMode
from router.chat.tools.base import Tool
from router.errors import ApiError, unsupported
from router.frontend.request import GenerateRequest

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

    def to_tool(self) -> Tool:
        require_function(self.type)
        if self.name is None:
            raise ApiError(400, "A tool of type 'function' needs a `name`.", "tools")
        return Tool.from_client(self.name, self.description, self.parameters, self.strict)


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

    def to_request(self) -> GenerateRequest:
        if other := [name for name in self.include if name not in _HARMLESS_INCLUDES]:
            raise unsupported(f"Including {other[0][:100]!r}", "include")
        request = self.base_request(self._conversation())
        return msgspec.structs.replace(request, max_tokens=self.max_output_tokens)

    def format_fields(self) -> dict[str, StructuredOutputs | None]:
        fields = super().format_fields()
        if given := self.text.format:
            fields["text"] = ResponseFormat(given.type, JsonSchema(given.schema)).as_structured(
                "text"
            )
        return fields

    def _conversation(self) -> Conversation:
        items, choice = self.input, self.tool_choice
        messages = (
            [ConversationMessage("user", items)] if isinstance(items, str) else _messages(items)
        )
        if self.instructions:
            messages.insert(0, ConversationMessage("system", self.instructions))
        return Conversation(
            messages=messages,
            tools=tuple(tool.to_tool() for tool in self.tools),
            tool_choice=(
                forced_tool(choice.type, choice.name)
                if isinstance(choice, FunctionChoice)
                else choice
            ),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=(self.reasoning.effort or "") if self.reasoning else "",
            template_kwargs=self.chat_template_kwargs,
        )


def _messages(items: list[InputItem]) -> list[ConversationMessage]:
    """One turn's reasoning, text and calls are several items, but one message."""
    messages: list[ConversationMessage] = []
    for item in items:
        message, last = _message(item), messages[-1] if messages else None
        if not (last and last.role == message.role == "assistant") or message.reasoning:
            messages.append(message)
        elif message.tool_calls:
            last.tool_calls += message.tool_calls
        elif not last.content:
            last.content = message.content
        else:
            messages.append(message)
    return messages


def _message(item: InputItem) -> ConversationMessage:
    kind = "message" if item.type is None else item.type

    def need(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise ApiError(400, f"An item of type {kind!r} needs its `{name}`.", "input")
        return value

    match kind:
        case "message":
            return ConversationMessage(need("role"), joined(need("content"), _TEXT_KINDS, "input"))
        case "function_call":
            call = EarlierCall(need("call_id"), need("name"), item.arguments)
            return ConversationMessage("assistant", tool_calls=[call])
        case "function_call_output":
            if isinstance(output := need("output"), dict):
                raise ApiError(400, "A function's `output` must be text.", "input")
            text = joined(output, _TEXT_KINDS, "input")
            return ConversationMessage("tool", text, tool_call_id=need("call_id"))
        case "reasoning":
            kinds = ("reasoning_text", "summary_text")
            text = joined(item.content or item.summary, kinds, "input")
            return ConversationMessage("assistant", reasoning=text)
    raise unsupported(f"An item of type {kind[:100]!r}", "input")
