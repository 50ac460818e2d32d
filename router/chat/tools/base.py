"""What a tool-call format has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from router.chat.tools.cursor import Cursor, Step
from router.errors import ApiError
from router.structured.lark import Lark


class Tool(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, Any]  # This is the JSON schema of an object.
    is_strict: bool = False
    description: str = ""

    @classmethod
    def from_client(
        cls, name: str, description: str | None, schema: dict[str, Any] | None, strict: bool | None
    ) -> "Tool":
        schema = schema or {"properties": {}}
        if "type" not in schema:  # A schema that has a type keeps its keys in the client's order.
            schema = {"type": "object"} | schema
        if schema["type"] != "object":
            raise ApiError(400, f"The parameters of `{name}` must be an object.", "tools")
        return cls(name, schema, bool(strict), description or "")


class ToolFormat(ABC):
    # Markers that are special tokens are kept in the text, for the parser to find.
    markers: tuple[str, ...]

    @abstractmethod
    def write(self, name: str, arguments: str) -> str:
        """Returns one call as a model writes it. `arguments` is JSON."""

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the calls of one answer. Each is given as a name and its arguments."""
        return "\n".join(self.write(name, arguments) for name, arguments in calls)

    def is_in_source(self, template: str) -> bool:
        """This is asked only of a template that could not be made to write a call."""
        return False

    @abstractmethod
    def parse(self, cursor: Cursor, tools: Sequence[Tool]) -> Step[None]:
        """Reads one whole answer, and adds its parts to the cursor."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        """Returns an expression for one call or several.

        With `after_text`, it matches any answer in which the calls, if there are any, are valid.
        """
