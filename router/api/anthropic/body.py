"""The body of /v1/messages, and its conversion to the internal request."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.openai.fields import Count, Name, Stops
from router.api.parsing import Refused
from router.chat.conversation import (
    ChatImage,
    Conversation,
    ConversationMessage,
    EarlierCall,
    ForcedTool,
    MessageContent,
    ToolChoice,
    content_of,
)
from router.chat.tools.base import MAX_TOOLS, Tool
from router.client_json import Json
from router.errors import ApiError, unsupported
from router.frontend.request import GenerateRequest, Priority, SamplingOptions
from router.structured.formats import JsonFormat

REFUSED_IN_MESSAGES: Refused = MappingProxyType(
    {"mcp_servers": ([],), "container": (), "thread": (), "kv_transfer_params": ({},)}
)
# Claude Code begins its system prompt with this line, which has a new value in every request. It
# is meant for Anthropic's billing, and would keep every prompt from the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
# These blocks come from a history that began on Anthropic's own servers.
_SKIPPED = ("redacted_thinking", "server_tool_use", "web_search_tool_result")


class Source(msgspec.Struct, frozen=True):
    """It says where an image or a document is. The format of an image is read from its file."""

    type: str = ""
    data: str | None = None
    media_type: str | None = None
    url: str | None = None
    content: Any = None


class Block(msgspec.Struct, frozen=True):
    """It has the fields of every type of content block that we read."""

    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None
    is_error: bool | None = None
    title: str | None = None
    context: str | None = None
    source: Source | str | None = None


class InputMessage(msgspec.Struct, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]

    def to_messages(self) -> Iterator[ConversationMessage]:
        """A user's tool results become messages of their own, ahead of the user's text."""
        message, has_results = ConversationMessage(self.role), False
        parts: list[str | ChatImage] = []
        for block in _blocks(self.content):
            if block.type == "tool_result":
                result = _content(block.content, "Error: " if block.is_error else "")
                yield ConversationMessage("tool", result, tool_call_id=block.tool_use_id)
                has_results = True
            elif block.type == "tool_use":
                message.tool_calls.append(EarlierCall(block.id, block.name, block.input))
            elif block.type == "thinking":
                message.reasoning += block.thinking
            elif block.type not in _SKIPPED:
                parts += _parts(block)
        message.content = content_of(parts)
        if parts or not has_results:
            yield message


class ToolDefinition(msgspec.Struct, frozen=True):
    name: Name | None = None
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None


class NamedTool(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def to_choice(self) -> ToolChoice:
        if self.type == "tool":
            return ForcedTool(self.name)
        return "required" if self.type == "any" else self.type


class ThinkingOptions(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0, le=2**31)] | None = None
    display: str | None = None


class SchemaFormat(msgspec.Struct, frozen=True):
    schema: Json
    type: Literal["json_schema"] = "json_schema"


class OutputOptions(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: SchemaFormat | None = None


class CountTokensBody(msgspec.Struct, frozen=True, kw_only=True):
    model: str = ""
    messages: Annotated[list[InputMessage], Meta(min_length=1)]
    system: str | list[Block] = ""
    tools: Annotated[tuple[ToolDefinition, ...], Meta(max_length=MAX_TOOLS)] = ()
    tool_choice: NamedTool = NamedTool()
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    chat_template_kwargs: Json = msgspec.field(default_factory=dict)

    @property
    def served_model(self) -> str:
        """Claude Code asks for Anthropic's models by default, and for a small one in any case."""
        return "" if self.model.startswith("claude-") else self.model

    def conversation(self) -> Conversation:
        messages = [each for message in self.messages for each in message.to_messages()]
        texts = (_text(block) for block in _blocks(self.system))
        texts = (t.partition("\n")[2] if t.startswith(_BILLING_LINE) else t for t in texts)
        if system := "\n\n".join(filter(None, texts)):
            messages.insert(0, ConversationMessage("system", system))
        last, thinking = messages[-1], self.thinking
        may_think = thinking.type != "disabled" if thinking else None
        return Conversation(
            messages=messages,
            # A tool that Anthropic defines, such as web search, has no schema and is skipped.
            tools=tuple(
                Tool.from_client(tool.name, tool.description, tool.input_schema, tool.strict)
                for tool in self.tools
                if tool.name and tool.type in (None, "custom")
            ),
            tool_choice=self.tool_choice.to_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=(self.output_config.effort or "") if may_think else "",
            may_think=may_think,
            thinking_budget_tokens=thinking.budget_tokens if thinking else None,
            continue_final_message=last.role == "assistant" and bool(last.content),
            template_kwargs=self.chat_template_kwargs,
        )


class MessagesBody(CountTokensBody, frozen=True, kw_only=True):
    max_tokens: Count
    stop_sequences: Stops = ()
    stream: bool = False
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    output_format: SchemaFormat | None = None  # This is the older place of the format.
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    priority: Priority = 0

    def to_request(self) -> GenerateRequest:
        chat, wanted = self.conversation(), self.output_config.format or self.output_format
        return GenerateRequest(
            prompt=chat,
            model=self.served_model,
            sampling=SamplingOptions(
                temperature=self.temperature, top_k=self.top_k, top_p=self.top_p
            ),
            max_tokens=self.max_tokens,
            stop=tuple(filter(None, self.stop_sequences)),
            output_format=JsonFormat("output_config", wanted.schema) if wanted else None,
            include_reasoning=not (self.thinking and self.thinking.display == "omitted"),
            cache_salt=self.cache_salt,
            priority=self.priority,
            stream=self.stream,
        )


def _blocks(content: Any) -> list[Block]:
    if isinstance(content, str):
        return [Block("text", content)]
    try:
        return msgspec.convert(content or [], list[Block])
    except msgspec.ValidationError as error:
        raise ApiError(
            400, f"A block's `content` is wrong: {str(error)[:200]}", "messages"
        ) from None


def _content(content: Any, prefix: str = "") -> MessageContent:
    whole = content_of([part for block in _blocks(content) for part in _parts(block)])
    return prefix + whole if isinstance(whole, str) else (prefix, *whole)


def _parts(block: Block) -> Sequence[str | ChatImage]:
    match block.type, block.source:
        case "image", Source(type="base64", data=str(data)):
            return [ChatImage(data, is_base64=True)]
        case "image", Source(type="url", url=str(url)):
            return [ChatImage(url)]
        case "image", Source(type="file"):
            raise unsupported("An image's `file_id`", "messages")
        case "image", _:
            message = "An image needs a `source` of type 'base64' with `data`, or 'url' with `url`."
            raise ApiError(400, message, "messages")
        case "document", Source(type="content", content=content):
            heading = _lines(block.title, block.context)
            if isinstance(inner := _content(content), str):
                return [_lines(heading, inner)]
            return [heading and f"{heading}\n", *inner]
    return [_text(block)]


def _joined(content: Any) -> str:
    return "\n".join(map(_text, _blocks(content)))


def _text(block: Block) -> str:
    match block.type, block.source:
        case "text", _:
            return block.text
        case "tool_reference", _:
            return f"The tool {block.tool_name} is available."
        case "search_result", str(source):
            return _lines(block.title, source, _joined(block.content))
        case "document", Source(type="text", data=str(data)):
            return _lines(block.title, block.context, data)
        case "document", Source(type="content", content=content):
            return _lines(block.title, block.context, _joined(content))
    raise unsupported(f"Content of type {block.type[:100]!r}", "messages")


def _lines(*texts: str | None) -> str:
    return "\n".join(filter(None, texts))
