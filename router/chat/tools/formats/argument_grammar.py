"""What the grammars share that follow a schema key by key, since the arguments are no JSON."""

import re
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from router.chat.tools.base import Tool
from router.chat.tools.parameters import UNRESOLVED, Budget, Parameters, Schema, properties
from router.errors import ApiError
from router.structured.lark import Lark

# Only llguidance's own JSON can follow an object that has one of these.
OBJECT_RULES = (
    *UNRESOLVED,
    *("minProperties", "maxProperties", "patternProperties", "propertyNames", "enum", "const"),
    *("dependentRequired", "dependentSchemas", "dependencies", "unevaluatedProperties"),
)
WORDS: dict[str, list[Any]] = {"null": [None], "boolean": [True, False]}
# Each parameter carries its own copy of what it refers to, so a small schema can ask for gigabytes.
_MAX_CHARS = 2 << 20
_LEAST_CHARS_PER_MEMBER = 256
_MAX_LOOKUP_ITEMS = 4_000_000


class Member(NamedTuple):
    key: str
    schema: Any  # It is False if the key is forbidden.
    is_required: bool


class ArgumentGrammar(ABC):
    """An instance serves one request, and limits the size of its grammar."""

    def __init__(self, lark: Lark) -> None:
        self._lark = lark
        self._chars, self._lookups = Budget(_MAX_CHARS), Budget(_MAX_LOOKUP_ITEMS)

    def of(self, tool: Tool) -> str:
        """Returns an expression for the tool's arguments."""
        parameters = Parameters(tool.parameters, self._lookups)
        options = []
        for schema in parameters.objects:
            refuse(tool, schema, OBJECT_RULES)
            others = schema.get("additionalProperties", "properties" not in schema)
            options.append(self._arguments(tool, parameters, self._members(schema, others), others))
        return self._lark.rule(" | ".join(options))

    @abstractmethod
    def _arguments(
        self, tool: Tool, parameters: Parameters, members: list[Member], others: Any
    ) -> str:
        """`others` is the schema of the keys that are no members."""

    def _members(self, schema: Schema, others: Any) -> list[Member]:
        given = schema.get("required")
        given = given if isinstance(given, list) else []
        required = dict.fromkeys(key for key in given if isinstance(key, str))
        listed = properties(schema)
        listed = listed | {key: others or {} for key in required if key not in listed}
        count = len(listed) if others is False else len(listed) + 1
        self._spend(sum(map(len, listed)) + _LEAST_CHARS_PER_MEMBER * count)
        return [Member(key, value, key in required) for key, value in listed.items()]

    def _json(self, tool: Tool, parameters: Parameters, schema: Any) -> str:
        return self._lark.json(parameters.standalone(schema, self._spend), not tool.is_strict)

    def _text_rules(self, branch: Schema) -> list[str]:
        """Returns the regexes that a string's bare text must all match."""
        least, most = count_in(branch, "minLength") or 0, count_in(branch, "maxLength")
        rules = [f"/(?s:.{{{least},{'' if most is None else most}}})/"]
        if isinstance(pattern := branch.get("pattern"), str):
            self._spend(len(pattern))
            if searched := _searched(pattern):
                rules.append(self._lark.regex(searched))
        return rules

    def _spend(self, chars: int) -> None:
        if not self._chars.spend(chars):
            raise ApiError(400, "`tools` is too large to be enforced.", "tools")


def count_in(schema: Schema, keyword: str) -> int | None:
    value = schema.get(keyword)
    return value if type(value) is int and value >= 0 else None


def has_hard_pattern(branch: Schema) -> bool:
    """Says whether the branch has a pattern that cannot bind bare text."""
    return isinstance(pattern := branch.get("pattern"), str) and not _searched(pattern)


def _searched(pattern: str) -> str | None:
    """A schema's pattern may match anywhere in the text. None means no lexeme can match it."""
    if re.search(r"\(\?<?[=!]|\\[1-9bB]", pattern):
        return None
    # The pattern's escapes and classes are blanked, so that only its structure is left.
    skeleton = re.sub(r"\\.|\[(\\.|[^\]\\[])*\]", lambda m: "_" * len(m[0]), pattern, flags=re.S)
    alternatives, depth, start = [], 0, 0
    for at, char in enumerate(skeleton + "|"):
        depth += (char == "(") - (char == ")")
        if depth < 0 or char == "\\":
            return None
        if char == "|" and depth == 0:
            is_first = skeleton[start:at].startswith("^")
            is_last = skeleton[start:at].endswith("$")
            inner = slice(start + 1 if is_first else start, at - 1 if is_last else at)
            if "^" in skeleton[inner] or "$" in skeleton[inner]:
                return None
            before, after = ("" if is_tied else "(?s:.*)" for is_tied in (is_first, is_last))
            alternatives.append(f"{before}(?:{pattern[inner]}){after}")
            start = at + 1
    return None if depth else "|".join(alternatives)


def refuse(tool: Tool, schema: Schema, keywords: tuple[str, ...]) -> None:
    """A tool that is not strict has these keywords passed over."""
    if tool.is_strict and (found := [keyword for keyword in keywords if keyword in schema]):
        message = (
            f"`tools` cannot be enforced: this model writes arguments as bare text, which the"
            f" `{found[0]}` in {tool.name[:100]!r} cannot bind. Leave it out, or `strict`."
        )
        raise ApiError(400, message, "tools", "invalid_grammar")
