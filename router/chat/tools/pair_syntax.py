"""The markers of a format that writes each argument as a key and an unquoted value."""

import msgspec


class PairSyntax(msgspec.Struct, frozen=True, kw_only=True):
    """A tuple lists the markers and white space at its place in a call.

    The white space is written, and a grammar demands it, but the parser takes any or none.
    """

    opening: str
    before_name: tuple[str, ...] = ()
    after_name: tuple[str, ...] = ()
    key_opening: str
    key_closing: str
    before_value: tuple[str, ...] = ()
    padding: str = ""  # This stands on both sides of a value, and is no part of it.
    value_closing: str
    closing: tuple[str, ...]
    line_end: str = ""  # This stands after each pair, and between calls.
    is_python: bool = False  # The model writes True, False and None.
