"""The markers of a format that writes each argument as a key and an unquoted value."""

import msgspec

from router.chat.tools.formats.framed_calls import Frame


class PairSyntax(msgspec.Struct, frozen=True, kw_only=True):
    """A tuple lists the markers and white space at its place in a call.

    The white space is written, and a grammar demands it, but the parser takes any or none.
    """

    frame: Frame
    before_name: tuple[str, ...] = ()
    after_name: tuple[str, ...] = ()
    quote: str = ""  # This stands on both sides of the name, and of each key.
    key_opening: str
    # After the key, this attribute says whether the value is a string, with `true` or `false`.
    string_attribute: str = ""
    key_closing: str
    before_value: tuple[str, ...] = ()
    padding: str = ""  # This stands on both sides of a value, and is no part of it.
    value_closing: str
    line_end: str = ""  # This stands after each pair.
    closing: tuple[str, ...]
    is_python: bool = False  # The model writes True, False and None.
    tokens: tuple[str, ...] = ()  # These parts of the markers are tokens of their own.

    def quoted(self, text: str) -> str:
        return f"{self.quote}{text}{self.quote}"

    def unquoted(self, text: str) -> str:
        """Models also use the other quotes, or none."""
        return text.strip().strip("\"'") if self.quote else text.strip()

    def after_key(self, is_string: bool) -> tuple[str, ...]:
        """Returns all that stands between a key and its value."""
        flag = self.quoted("true" if is_string else "false")
        attribute = self.string_attribute + flag if self.string_attribute else ""
        return attribute, self.key_closing, *self.before_value, self.padding
