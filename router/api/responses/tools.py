"""A response's tools. A model knows each by one flat name, which leads back to the client's."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from router.api.openai.custom_tools import CustomFormat, custom_tool
from router.api.openai.fields import Name
from router.chat.conversation import AllowedTools, ForcedTool, ToolChoice, ToolMode
from router.chat.tools.base import MAX_TOOLS, Tool
from router.client_json import Json
from router.errors import ApiError, over_limit, unsupported


class McpFilter(msgspec.Struct, frozen=True, omit_defaults=True):
    tool_names: tuple[str, ...] | None = None
    read_only: bool | None = None

    def matches(self, listed: Json) -> bool:
        is_read_only = bool((listed.get("annotations") or {}).get("readOnlyHint"))
        is_named = self.tool_names is None or listed["name"] in self.tool_names
        return is_named and self.read_only in (None, is_read_only)


class McpApprovals(msgspec.Struct, frozen=True, omit_defaults=True):
    always: McpFilter | None = None
    never: McpFilter | None = None


class ToolDefinition(msgspec.Struct, frozen=True, omit_defaults=True):
    """It has the fields of every type of tool that we serve."""

    type: str
    name: Name | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: Annotated[tuple["ToolDefinition", ...], Meta(max_length=MAX_TOOLS)] = ()
    server_label: Name | None = None
    server_url: str | None = None
    allowed_tools: tuple[str, ...] | McpFilter | None = None
    require_approval: Literal["always", "never"] | McpApprovals | None = None
    authorization: str | None = None
    headers: dict[str, str] | None = None


class NamedTool(msgspec.Struct, frozen=True, omit_defaults=True):
    """A `tool_choice` that names one tool, or several."""

    type: str
    name: str | None = None
    namespace: str | None = None
    server_label: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: tuple["NamedTool", ...] = ()


class ToolOrigin(msgspec.Struct, frozen=True):
    item_type: Literal["function_call", "custom_tool_call", "mcp_call", "mcp_approval_request"]
    name: str
    group: str | None = None  # This is a namespace, or the label of an MCP server.


def flat_name(group: str | None, name: str) -> str:
    return f"{group.rstrip('_')}__{name}" if group else name


class Toolbox:
    def __init__(self, definitions: Iterable[ToolDefinition]) -> None:
        """A tool that the provider would host, such as web search, is skipped."""
        self.tools: list[Tool] = []
        self.origins: dict[str, ToolOrigin] = {}
        for group, given in _flattened(definitions):
            if given.type not in ("function", "custom"):
                continue
            if given.name is None:
                raise ApiError(400, f"A tool of type {given.type!r} needs a `name`.", "tools")
            name = flat_name(group, given.name)
            if given.type == "custom":
                tool = custom_tool(name, given.description, given.format)
                self.add(tool, ToolOrigin("custom_tool_call", given.name, group))
            else:
                tool = Tool.from_client(name, given.description, given.parameters, given.strict)
                self.add(tool, ToolOrigin("function_call", given.name, group))

    def add(self, tool: Tool, origin: ToolOrigin) -> None:
        if len(self.tools) >= MAX_TOOLS:
            raise over_limit(400, f"There are more than {MAX_TOOLS} tools.", "tools", "tools")
        self.tools.append(tool)
        self.origins[tool.name] = origin

    def choice(self, given: ToolMode | NamedTool) -> ToolChoice:
        if not isinstance(given, NamedTool):
            return given
        if given.type == "allowed_tools":
            names = frozenset(name for named in given.tools for name in self._names(named))
            return AllowedTools(names, given.mode == "required")
        if given.type not in ("function", "custom", "namespace", "mcp"):
            raise unsupported(f"A `tool_choice` of type {given.type[:100]!r}", "tool_choice")
        found = self._names(given)
        return ForcedTool(found[0]) if len(found) == 1 else AllowedTools(frozenset(found), True)

    def _names(self, named: NamedTool) -> list[str]:
        group: Any = named.namespace or named.server_label
        if named.type == "namespace" or (named.type == "mcp" and not named.name):
            group = group or named.name
            return [name for name, origin in self.origins.items() if origin.group == group]
        if (name := flat_name(group, named.name or "")) in self.origins:
            return [name]
        return [name for name, origin in self.origins.items() if origin.name == named.name]


def _flattened(
    definitions: Iterable[ToolDefinition],
) -> Iterator[tuple[str | None, ToolDefinition]]:
    for given in definitions:
        if given.type != "namespace":
            yield None, given
        for inner in given.tools:
            if inner.type in ("mcp", "namespace"):
                raise unsupported(f"A tool of type {inner.type!r} inside a namespace", "tools")
            yield given.name, inner
