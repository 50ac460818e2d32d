"""A chat as the router holds it, whichever API it came through."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from router.chat.tools.base import Tool
from router.errors import ApiError

ToolMode = Literal["none", "auto", "required"]


class ForcedTool(msgspec.Struct, frozen=True):
    """The answer must be one call of this tool."""

    name: str


class AllowedTools(msgspec.Struct, frozen=True):
    """The model is shown every tool, but may call only these."""

    names: frozenset[str]
    is_required: bool


ToolChoice = ToolMode | ForcedTool | AllowedTools


class EarlierCall(msgspec.Struct, frozen=True):
    id: str | int
    name: str
    arguments: Any  # This is an object, its JSON text, or whatever else the client kept.


class ChatImage(msgspec.Struct, frozen=True, eq=False):
    """An image as the client has named it. Each equals only itself, so it is a cheap key."""

    source: str  # This is a URL, unless `is_base64` says that it is the file itself.
    is_base64: bool = False


MessageContent = str | tuple[str | ChatImage, ...]  # Only content with an image is in parts.


def content_of(parts: Sequence[str | ChatImage]) -> MessageContent:
    """Beside an image, the template gets the parts as they came, as it does in transformers."""
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else tuple(parts)


class ConversationMessage(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: MessageContent = ""
    name: str = ""
    tool_calls: list[EarlierCall] = []
    tool_call_id: str = ""
    reasoning: str = ""


class Conversation(msgspec.Struct, frozen=True):
    messages: Sequence[ConversationMessage]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    may_think: bool | None = None  # Without it, the effort decides, and then the template.
    thinking_budget_tokens: int | None = None
    may_drop_turns: bool = False  # If the chat does not fit, its oldest turns are left out.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = {}

    @property
    def images(self) -> list[ChatImage]:
        contents = (m.content for m in self.messages if not isinstance(m.content, str))
        return [part for parts in contents for part in parts if isinstance(part, ChatImage)]

    @property
    def requires_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.is_required
        return self.tool_choice not in ("none", "auto")

    @property
    def allows_several_calls(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, ForcedTool)

    def callable_tools(self) -> tuple[Tool, ...]:
        tools, choice = self.tools, self.tool_choice
        if len({tool.name for tool in tools}) < len(tools):
            raise ApiError(400, "Two tools have the same name.", "tools")
        if isinstance(choice, ForcedTool):
            tools = tuple(tool for tool in tools if tool.name == choice.name)
        elif isinstance(choice, AllowedTools):
            tools = tuple(tool for tool in tools if tool.name in choice.names)
        if self.requires_call and not tools:
            raise ApiError(400, "`tool_choice` needs a tool that is not in `tools`.", "tool_choice")
        return () if choice == "none" else tools

    def without_oldest_turns(self) -> "Conversation | None":
        """Leaves out about a quarter of the turns, but no instruction. A lone turn gives None."""
        starts = [at for at, message in enumerate(self.messages) if message.role == "user"]
        if len(starts) < 2:
            return None
        cut = starts[max(1, len(starts) // 4)]
        kept = (m for m in self.messages[:cut] if m.role in ("system", "developer"))
        return msgspec.structs.replace(self, messages=[*kept, *self.messages[cut:]])
