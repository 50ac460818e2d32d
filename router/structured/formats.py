"""The formats that a client may demand of an answer."""

import msgspec

from router.client_json import Json, parse_object
from router.errors import ApiError
from router.structured.lark import Lark


class JsonFormat(msgspec.Struct, frozen=True):
    field: str  # An error names this field of the client's.
    schema: Json | str

    def expression(self, lark: Lark) -> str:
        if isinstance(self.schema, str):
            return lark.json(parse_object(self.schema.encode(), self.field))
        return lark.json(self.schema)


class RegexFormat(msgspec.Struct, frozen=True):
    field: str
    pattern: str

    def expression(self, lark: Lark) -> str:
        backslashes = len(self.pattern) - len(self.pattern.rstrip("\\"))
        if backslashes % 2:  # llguidance would drop the last.
            message = f"The pattern in `{self.field}` ends in a lone backslash."
            raise ApiError(400, message, self.field)
        return lark.regex(self.pattern)


class OneOfFormat(msgspec.Struct, frozen=True):
    field: str
    texts: list[str]

    def expression(self, lark: Lark) -> str:
        return lark.one_of(self.texts)


OutputFormat = JsonFormat | RegexFormat | OneOfFormat
