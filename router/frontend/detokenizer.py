"""From a choice's tokens to text that is safe to stream: whole characters, and no stop string.

This runs on the router's event loop, so a token's cost must not grow with what came before it.
"""

import bisect
import codecs
import functools
import re
from collections.abc import Sequence

import tokenizers

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 16
_FALLBACK_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokenizers spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (byte for byte in range(0x100) if byte not in printable)
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Vocabulary:
    """A tokenizer's way from ids to text, shared by every stream."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: frozenset[int]) -> None:
        self._backend, self._hidden = backend, hidden
        decoder = backend.decoder
        # Other decoders may add or strip a space, depending on a token's neighbours.
        self.joins_bytes = isinstance(decoder, tokenizers.decoders.ByteLevel)
        self.is_byte_level = bool(decoder and decoder.decode(["a\u0120b"]) == "a b")
        self._has_byte_fallback = bool(decoder and decoder.decode(["<0x61>"]) == "a")
        self._alphabet = _byte_alphabet()
        self._texts: list[str | None] = [None] * backend.get_vocab_size()
        self._added = frozenset(backend.get_added_tokens_decoder())
        self._bytes: dict[int, bytes] = {}

    def decode(self, token_ids: list[int]) -> str:
        shown = [token_id for token_id in token_ids if token_id not in self._hidden]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def name(self, token_id: int) -> str | None:
        """Returns None for a token that decoding passes over, since it is hidden or unknown."""
        name: str | None = self._backend.id_to_token(token_id)
        return None if token_id in self._hidden else name

    def raw_bytes(self, name: str) -> bytes | None:
        """Returns the bytes that a token's name spells, if the decoder reads it as bytes."""
        if self.is_byte_level:
            try:
                return bytes(map(self._alphabet.__getitem__, name))
            except KeyError:
                return name.encode()
        found = _FALLBACK_BYTE.fullmatch(name) if self._has_byte_fallback else None
        return bytes.fromhex(found[1]) if found else None

    def bytes_of(self, token_id: int) -> bytes:
        """Returns a token's bytes in the middle of a text. They need not be whole characters."""
        if (data := self._bytes.get(token_id)) is None:
            name = self._backend.id_to_token(token_id) or ""
            if token_id in self._added:
                data = name.encode()
            else:
                data = self.raw_bytes(name) or name.replace("\u2581", " ").encode()
            self._bytes[token_id] = data
        return data

    def alone(self, token_id: int) -> str:
        if token_id >= len(self._texts):  # A model may have more ids than its tokenizer.
            return self.decode([token_id])
        if (text := self._texts[token_id]) is None:
            text = self._texts[token_id] = self.decode([token_id])
        return text


class Detokenizer:
    """Gives the text that the tokenizer would decode from all of the tokens, piece by piece.

    A token's spaces depend on the token before it, so it is decoded behind that one. Bytes that
    are not whole characters are joined here, and at most three of them wait. tokenizers' own
    DecodeStream decodes a run of broken characters again for every token.

    With byte fallback, one broken character makes the tokenizer turn each byte of its run into
    U+FFFD. The characters before the broken one have been sent by then, so here they stay.
    """

    __slots__ = ("_context", "_is_broken", "_is_in_bytes", "_unfinished", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = ()) -> None:
        """The text continues that of `context`, but never finishes a character that began there."""
        self._vocabulary = vocabulary
        self._context: list[int] = []
        self._unfinished = b""
        self._is_in_bytes = False  # The previous token is a fallback byte.
        self._is_broken = False  # The present run of fallback bytes has a broken character.
        if not vocabulary.joins_bytes:
            for token_id in context[-_CONTEXT_TOKENS:]:
                self.add(token_id)
            self.flush()

    def add(self, token_id: int) -> str:
        vocabulary = self._vocabulary
        if vocabulary.joins_bytes and not self._unfinished:
            text = vocabulary.alone(token_id)
            if _INCOMPLETE not in text:
                return text
        if (name := vocabulary.name(token_id)) is None:
            return ""
        context, was_in_bytes, data = self._context, self._is_in_bytes, vocabulary.raw_bytes(name)
        # Behind an empty token alone, the text would seem to begin anew.
        self._context = [token_id] if name else [*context[:1], token_id]
        self._is_in_bytes = data is not None
        if data is not None:
            if vocabulary.is_byte_level:
                if self._unfinished or _INCOMPLETE in vocabulary.alone(token_id):
                    return self._join(data, "replace")
            elif was_in_bytes or not data.isascii():
                return self._add_fallback_byte(data)
        if not context:
            return vocabulary.alone(token_id)
        before = vocabulary.alone(context[0]) if len(context) == 1 else vocabulary.decode(context)
        return self.flush() + vocabulary.decode([*context, token_id])[len(before) :]

    def flush(self) -> str:
        """Returns the text of the last bytes, which never became a character."""
        data, self._unfinished, self._is_broken = self._unfinished, b"", False
        if self._vocabulary.is_byte_level:
            return data.decode(errors="replace")
        return _INCOMPLETE * len(data)

    def _join(self, data: bytes, errors: str) -> str:
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, errors, False)
        self._unfinished = data[used:]
        return text

    def _add_fallback_byte(self, byte: bytes) -> str:
        if self._is_broken:
            return _INCOMPLETE
        try:
            return self._join(byte, "strict")
        except UnicodeDecodeError:
            text = self.flush() + _INCOMPLETE
            self._is_broken = True
            return text


class _StopStrings:
    """A request's stop strings in UTF-8, since Python compares bytes far faster than wide text."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.initials = frozenset(stop[0] for stop in stops)
        self._sorted = tuple(sorted(stop.encode(errors="surrogatepass") for stop in stops))
        self._first_bytes = frozenset(stop[0] for stop in self._sorted)
        self._last_bytes = frozenset(stop[-1] for stop in self._sorted)

    def first_match(self, data: bytes, searched: int) -> tuple[int, int] | None:
        """Returns the span of the match that ends first, which does not depend on how text is cut.

        No match ends within the first `searched` bytes.
        """
        for end in range(searched + 1, len(data) + 1):
            if data[end - 1] in self._last_bytes and data.endswith(self._sorted, 0, end):
                longest = max(len(stop) for stop in self._sorted if data.endswith(stop, 0, end))
                return end - longest, end
        return None

    def first_doubt(self, data: bytes) -> int:
        """Returns the place from which the data's end may be the beginning of a stop string."""
        stops, last = self._sorted, len(self._sorted) - 1
        for start, byte in enumerate(data):
            if byte in self._first_bytes:
                # If any string begins with the rest, then the next one in order does.
                rest = data[start:]
                if stops[bisect.bisect_left(stops, rest, hi=last)].startswith(rest):
                    return start
        return len(data)


# A request's choices are made one after another, so they share one instance.
_stop_strings = functools.lru_cache(maxsize=8)(_StopStrings)


class StopMatcher:
    """Holds back text for as long as it could be the start of a stop string."""

    __slots__ = ("_held", "_include_stop", "_stops", "_tokens_left", "matched")

    def __init__(self, stops: Sequence[str], include_stop: bool, min_tokens: int = 0) -> None:
        """`add` gets one token's text at a time. No stop string counts before `min_tokens`."""
        self._tokens_left = min_tokens
        self._stops = _stop_strings(tuple(stops)) if stops else None
        self._include_stop = include_stop
        self._held = b""
        self.matched = ""  # This is the stop string, once there has been one.

    def add(self, text: str, is_last: bool) -> str:
        self._tokens_left -= 1
        stops, held = self._stops, self._held
        if not stops or (not held and stops.initials.isdisjoint(text)):
            return text
        data, self._held = held + text.encode(), b""
        if self._tokens_left < 0 and (span := stops.first_match(data, len(held))):
            start, end = span
            self.matched = data[start:end].decode()
            return data[: end if self._include_stop else start].decode()
        start = len(data) if is_last else stops.first_doubt(data)
        self._held = data[start:]
        return data[:start].decode()
