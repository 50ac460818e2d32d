"""A response's input items, and the chat messages that they stand for."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec

from router.api.openai.content import ContentPart, message_content, part_text
from router.api.responses.tools import ToolDefinition, flat_name
from router.chat.conversation import ConversationMessage, EarlierCall
from router.client_json import Json
from router.errors import ApiError, unsupported

_REASONING_KINDS = ("reasoning_text", "summary_text", "text")
# These say nothing that a model could use, or are read elsewhere.
_SKIPPED = (
    *("web_search_call", "file_search_call", "additional_tools"),
    *("mcp_list_tools", "mcp_approval_request"),
)


class InputItem(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has the fields of every type of item that we read."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[ContentPart] | Json | None = None
    tools: list[Json] | None = None
    server_label: str | None = None
    error: Any = None
    approval_request_id: str | None = None
    approve: bool | None = None
    reason: str | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or bool(self.id and not (self.type or self.role))

    @property
    def image_bytes(self) -> int:
        """The URLs of its images have this size together."""
        lists = (each for each in (self.content, self.output) if isinstance(each, list))
        return sum(len(part.url) for parts in lists for part in parts)

    def need(self, name: str) -> Any:
        if (value := getattr(self, name)) is None:
            kind = (self.type or "message")[:100]
            raise ApiError(400, f"An item of type {kind!r} needs its `{name}`.", "input")
        return value


def added_tools(items: Iterable[InputItem]) -> Iterator[ToolDefinition]:
    for item in items:
        if item.type == "additional_tools":
            try:
                tools = msgspec.convert(item.need("tools"), list[ToolDefinition])
            except msgspec.ValidationError as error:
                raise ApiError(400, f"`additional_tools`: {str(error)[:200]}", "input") from None
            if any(tool.type == "mcp" for tool in tools):  # Its credentials would be stored.
                raise unsupported("A tool of type 'mcp' in `additional_tools`", "input")
            yield from tools


def approval_requests(items: Iterable[InputItem]) -> dict[str | None, InputItem]:
    return {item.id: item for item in items if item.type == "mcp_approval_request"}


def to_messages(items: list[InputItem]) -> list[ConversationMessage]:
    """One turn's reasoning, text and calls are several items, but one message."""
    messages: list[ConversationMessage] = []
    requests = approval_requests(items)
    for message in (each for item in items for each in _messages(item, requests)):
        last = messages[-1] if messages else None
        if not (last and last.role == message.role == "assistant") or message.reasoning:
            messages.append(message)
        elif message.tool_calls:
            last.tool_calls += message.tool_calls
        elif not last.content:
            last.content = message.content
        else:
            messages.append(message)
    return messages


def _messages(item: InputItem, requests: dict[str | None, InputItem]) -> list[ConversationMessage]:
    match kind := "message" if item.type is None else item.type:
        case "message":
            content = message_content(item.need("content"), "input")
            return [ConversationMessage(item.need("role"), content)]
        case "reasoning":
            if not isinstance(given := item.content or item.summary or "", str):
                given = "\n".join(part_text(part, "input", _REASONING_KINDS) for part in given)
            return [ConversationMessage("assistant", reasoning=given)]
        case "function_call":
            return [_call(item.need("call_id"), item.namespace, item, item.arguments)]
        case "custom_tool_call":
            arguments = {"input": item.need("input")}
            return [_call(item.need("call_id"), item.namespace, item, arguments)]
        case "function_call_output" | "custom_tool_call_output":
            if isinstance(output := item.need("output"), dict):
                raise ApiError(
                    400, "A function's `output` must be text or a list of parts.", "input"
                )
            content = message_content(output, "input")
            return [ConversationMessage("tool", content, tool_call_id=item.call_id or "")]
        case "mcp_call":
            error = (
                item.error
                if isinstance(item.error, str)
                else msgspec.json.encode(item.error).decode()
            )
            text = item.output if isinstance(item.output, str) else ""
            return _mcp_exchange(item, f"Error: {error}" if item.error else text)
        case "mcp_approval_response":
            if not (request := requests.get(item.need("approval_request_id"))):
                raise ApiError(400, "An `approval_request_id` names no earlier request.", "input")
            refusal = f"The user has refused this call. {item.reason or ''}".strip()
            return [] if item.need("approve") else _mcp_exchange(request, refusal)
    if kind in _SKIPPED:
        return []
    raise unsupported(f"An item of type {kind[:100]!r}", "input")


def _call(call_id: str, group: str | None, item: InputItem, arguments: Any) -> ConversationMessage:
    call = EarlierCall(call_id, flat_name(group, item.need("name")), arguments)
    return ConversationMessage("assistant", tool_calls=[call])


def _mcp_exchange(item: InputItem, result: str) -> list[ConversationMessage]:
    call = _call(item.id or "", item.need("server_label"), item, item.arguments)
    return [call, ConversationMessage("tool", result, tool_call_id=item.id or "")]
