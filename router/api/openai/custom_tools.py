"""OpenAI's custom tools take free text. A model sees one as a function of one string, `input`."""

import contextlib
from typing import Literal

import msgspec

from router.chat.tools.base import Tool
from router.client_json import Json, parse_object
from router.errors import ApiError


class CustomFormat(msgspec.Struct, frozen=True):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""
    grammar: "CustomFormat | None" = None  # A chat has the two fields above in here.


def custom_tool(name: str, description: str | None, format: CustomFormat | None) -> Tool:
    """A regex is enforced. A Lark grammar is only shown to the model."""
    text: Json = {"type": "string"}
    if format and format.type == "grammar":
        grammar = format.grammar or format
        if grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        else:
            text["description"] = f"It must match this Lark grammar:\n{grammar.definition}"
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return Tool(name, schema, "pattern" in text, description or "")


def custom_input(arguments: str) -> str:
    """If the model has not written one string, the tool gets all that it wrote."""
    with contextlib.suppress(ApiError):
        match [*parse_object(arguments.encode()).values()]:
            case [str(text)]:
                return text
    return arguments
