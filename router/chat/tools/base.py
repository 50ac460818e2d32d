"""What a model family's way of calling tools has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import msgspec

from router.chat.parts import Part
from router.structured.lark import Lark


class Tool(msgspec.Struct, frozen=True):
    name: str
    parameters: dict[str, Any]  # A JSON schema of an object.
    is_strict: bool = False


class CallReader(Protocol):
    """Its parts, once joined, must not depend on where the text was cut."""

    def add(self, text: str, is_last: bool) -> list[Part]: ...


class ToolFormat(ABC):
    # Those that are special tokens are kept in the text for the reader.
    markers: tuple[str, ...]

    @abstractmethod
    def write(self, name: str, arguments: str) -> str:
        """One call as a model writes it. `arguments` is JSON."""

    def write_all(self, calls: Sequence[tuple[str, str]]) -> str:
        """The calls of one answer, each a name and its arguments."""
        return "\n".join(self.write(name, arguments) for name, arguments in calls)

    def is_in_source(self, template: str) -> bool:
        """Asked only of a template that could not be made to write a call."""
        return False

    @abstractmethod
    def reader(self, tools: Sequence[Tool]) -> CallReader:
        """For one answer, to a chat that offers these tools."""

    @abstractmethod
    def grammar(self, lark: Lark, tools: Sequence[Tool], several: bool, after_text: bool) -> str:
        """An expression for one call or several. With `after_text`, for any answer at all in which
        the calls, if there are any, are valid.
        """
