"""What a tool-call format has to provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from router.chat.tools.cursor import Cursor, Step
from router.chat.tools.parameters import Budget, Parameters
from router.chat.tools.unquoted import ValueType
from router.errors import ApiError
from router.structured.lark import Lark

MAX_TOOLS = 512
_MAX_LOOKUP_ITEMS = 1_000_000  # This is thousands of parameters, and some tens of milliseconds.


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


class OfferedTools:
    """What parsers look up in a request's tools. All of its choices share one instance.

    The lookups run on the event loop. So a schema is read only when a call needs it, and once.
    """

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._schemas = {tool.name: tool.parameters for tool in tools}
        self.names = self._schemas.keys()
        self._budget = Budget(_MAX_LOOKUP_ITEMS)
        self._parameters: dict[str | None, Parameters] = {}
        self._types: dict[tuple[Parameters, str | None], ValueType] = {}

    def type_of(self, name: str, key: str) -> ValueType:
        """A model may invent names and keys without end, so the unknown ones share an entry."""
        known = name if name in self._schemas else None
        if not (parameters := self._parameters.get(known)):
            parameters = Parameters(self._schemas.get(name, {}), self._budget)
            self._parameters[known] = parameters
        entry = parameters, key if parameters.lists(key) else None
        if entry not in self._types:
            self._types[entry] = ValueType(parameters.branches(parameters.schema_of(key)))
        return self._types[entry]


class ToolFormat(ABC):
    # Markers that are special tokens are kept in the text, for the parser to find.
    # The first one begins the calls.
    markers: tuple[str, ...]
    # Whatever the checkpoint names as its end of sequence, these tokens end an answer, and those
    # do not.
    stop_markers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    # The model expects its earlier calls to have ids of this form, with `name` and `number` in it.
    call_ids = ""
    # A template in whose source this is found belongs to the format, even if it writes no calls.
    sign: re.Pattern[str] | None = None

    @abstractmethod
    def write(self, name: str, arguments: str) -> str:
        """Returns one call as a model writes it. `arguments` is JSON."""

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the calls of one answer. Each is given as a name and its arguments."""
        return "\n".join(self.write(name, arguments) for name, arguments in calls)

    def call_id(self, name: str, number: int) -> str:
        """Returns nothing if the model takes any id. `number` counts a chat's calls from 0."""
        return self.call_ids.format(name=name, number=number)

    def is_in_source(self, template: str) -> bool:
        """This is asked only of a template that could not be made to write a call."""
        return bool(self.sign and self.sign.search(template))

    @abstractmethod
    def parse(self, cursor: Cursor, offered: OfferedTools) -> Step[None]:
        """Reads one whole answer, and adds its parts to the cursor."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        """Returns an expression for one call or several.

        With `after_text`, it matches any answer in which the calls, if there are any, are valid.
        """
