"""The body of /v1/chat/completions, and its conversion to the internal request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.openai.fields import (
    GenerationBody,
    Name,
    TextPart,
    TopLogprobs,
    forced_tool,
    joined,
    require_function,
)
from router.chat.conversation import Conversation, ConversationMessage, EarlierCall, ToolMode
from router.chat.tools.base import Tool
from router.errors import ApiError
from router.frontend.request import GenerateRequest


class CalledFunction(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: Any = None


class ToolCall(msgspec.Struct, frozen=True):
    id: str | int | None = None
    function: CalledFunction | None = None

    def to_call(self) -> EarlierCall:
        called = self.function or CalledFunction()
        return EarlierCall("" if self.id is None else self.id, called.name or "", called.arguments)


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[TextPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    # Servers differ in the name and the type of the reasoning, and clients send back what they got.
    reasoning: Any = None
    reasoning_content: Any = None

    def to_message(self) -> ConversationMessage:
        reasoning = self.reasoning if isinstance(self.reasoning, str) else self.reasoning_content
        return ConversationMessage(
            role=self.role,
            content=joined(self.content, ("text",), "messages"),
            name=self.name or "",
            tool_calls=[call.to_call() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id or "",
            reasoning=reasoning if isinstance(reasoning, str) else "",
        )


class Function(msgspec.Struct, frozen=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ToolDefinition(msgspec.Struct, frozen=True):
    type: str = "function"
    function: Function | None = None

    def to_tool(self) -> Tool:
        require_function(self.type)
        if not (given := self.function):
            raise ApiError(400, "A tool of type 'function' needs a `function`.", "tools")
        return Tool.from_client(given.name, given.description, given.parameters, given.strict)


class NamedTool(msgspec.Struct, frozen=True):
    type: str = "function"
    function: CalledFunction = CalledFunction()


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    add_special_tokens: bool = False  # The template has put them in.
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[list[ToolDefinition], Meta(max_length=512)] = msgspec.field(
        default_factory=list
    )
    tool_choice: ToolMode | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""

    def to_request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        return msgspec.structs.replace(
            self.base_request(self.conversation()),
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
        )

    def conversation(self) -> Conversation:
        choice = self.tool_choice
        return Conversation(
            messages=[message.to_message() for message in self.messages],
            tools=tuple(definition.to_tool() for definition in self.tools),
            tool_choice=(
                forced_tool(choice.type, choice.function.name or "")
                if isinstance(choice, NamedTool)
                else choice
            ),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=self.chat_template_kwargs,
        )
