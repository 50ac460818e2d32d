"""The body of /v1/chat/completions, and its conversion to the internal request."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.openai.content import ContentPart, message_content
from router.api.openai.custom_tools import CustomFormat, custom_tool
from router.api.openai.fields import GenerationBody, Name, TopLogprobs
from router.chat.conversation import (
    AllowedTools,
    Conversation,
    ConversationMessage,
    EarlierCall,
    ForcedTool,
    MessageContent,
    ToolChoice,
    ToolMode,
)
from router.chat.tools.base import MAX_TOOLS, Tool
from router.client_json import Json
from router.errors import ApiError, unsupported
from router.frontend.request import GenerateRequest


class CalledFunction(msgspec.Struct, frozen=True):
    name: str | None = None
    arguments: Any = None
    input: str | None = None  # A custom tool has this instead.


class ToolCall(msgspec.Struct, frozen=True):
    """A message's earlier call, or a tool that `tool_choice` names."""

    id: str | int | None = None
    function: CalledFunction | None = None
    custom: CalledFunction | None = None

    @property
    def name(self) -> str:
        return (self.function or self.custom or CalledFunction()).name or ""

    def to_call(self) -> EarlierCall:
        arguments = self.function and self.function.arguments
        if self.custom and not self.function:
            arguments = {"input": self.custom.input or ""}
        return EarlierCall("" if self.id is None else self.id, self.name, arguments)


class ChatMessage(msgspec.Struct, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart | str] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    # Servers differ in the name and the type of the reasoning, and clients send back what they got.
    reasoning: Any = None
    reasoning_content: Any = None

    def to_message(self) -> ConversationMessage:
        sent = self.content or self.refusal or ""
        content: MessageContent
        if isinstance(sent, str):
            content, thoughts = sent, []
        else:
            parts = [ContentPart("text", part) if isinstance(part, str) else part for part in sent]
            thoughts = [part.thinking or "" for part in parts if part.type == "thinking"]
            content = message_content([p for p in parts if p.type != "thinking"], "messages")
        given = (self.reasoning, self.reasoning_content, "\n".join(thoughts))
        calls = self.tool_calls or [ToolCall(function=self.function_call)] * bool(
            self.function_call
        )
        return ConversationMessage(
            role="tool" if self.role == "function" else self.role,
            content=content,
            name=self.name or "",
            tool_calls=[call.to_call() for call in calls],
            tool_call_id=self.tool_call_id or "",
            reasoning=next(text for text in given if isinstance(text, str)),
        )


class Function(msgspec.Struct, frozen=True):
    name: Name
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None


class ToolDefinition(msgspec.Struct, frozen=True):
    type: str = "function"
    function: Function | None = None
    custom: Function | None = None

    def to_tool(self) -> Tool | None:
        """A tool that the provider would host, such as web search, is skipped."""
        if self.type not in ("function", "custom"):
            return None
        if not (given := self.custom if self.type == "custom" else self.function):
            raise ApiError(400, f"A tool of type {self.type!r} needs a `{self.type}`.", "tools")
        if self.type == "custom":
            return custom_tool(given.name, given.description, given.format)
        return Tool.from_client(given.name, given.description, given.parameters, given.strict)


class Allowed(msgspec.Struct, frozen=True):
    mode: Literal["auto", "required"] = "auto"
    tools: tuple[ToolCall, ...] = ()


class NamedTool(ToolCall, frozen=True):
    type: str = "function"
    allowed_tools: Allowed = Allowed()

    def to_choice(self) -> ToolChoice:
        if self.type == "allowed_tools":
            names = frozenset(tool.name for tool in self.allowed_tools.tools)
            return AllowedTools(names, self.allowed_tools.mode == "required")
        if self.type not in ("function", "custom"):
            raise unsupported(f"A `tool_choice` of type {self.type[:100]!r}", "tool_choice")
        return ForcedTool(self.name)


class ChatBody(GenerationBody, frozen=True, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    documents: list[Json] | None = None
    add_special_tokens: bool = False  # The template has put them in.
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: Annotated[tuple[ToolDefinition, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: ToolMode | NamedTool = "auto"
    # These two are the older form of `tools` and `tool_choice`.
    functions: Annotated[tuple[Function, ...], Meta(max_length=MAX_TOOLS)] = ()
    function_call: Literal["none", "auto"] | CalledFunction = "auto"
    reasoning_effort: str = ""
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)
    enable_thinking: bool | None = None
    thinking_token_budget: Annotated[int, Meta(ge=-1, le=2**31)] = -1
    include_reasoning: bool = True

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    def to_request(self) -> GenerateRequest:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        return msgspec.structs.replace(
            self.base_request(self.conversation()),
            logprobs=self.top_logprobs if self.logprobs else None,
            add_special_tokens=self.add_special_tokens,
            include_reasoning=self.include_reasoning,
        )

    def conversation(self) -> Conversation:
        definitions, choice, budget = self.tools, self.tool_choice, self.thinking_token_budget
        if self.uses_functions:
            definitions = tuple(ToolDefinition(function=each) for each in self.functions)
            named = self.function_call
            choice = named if isinstance(named, str) else NamedTool(function=named)
        documents = {"documents": self.documents} if self.documents else {}
        return Conversation(
            messages=[message.to_message() for message in self.messages],
            tools=tuple(filter(None, (definition.to_tool() for definition in definitions))),
            tool_choice=choice.to_choice() if isinstance(choice, NamedTool) else choice,
            parallel_tool_calls=self.parallel_tool_calls and not self.uses_functions,
            reasoning_effort=self.reasoning_effort,
            may_think=self.enable_thinking,
            thinking_budget_tokens=budget if budget >= 0 else None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            template_kwargs=documents | self.chat_template_kwargs,
        )
