"""From a choice's tokens to text that is safe to stream: whole characters, and no stop string."""

import re
from collections.abc import Sequence

import tokenizers

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


def _byte_alphabet() -> dict[str, int]:
    """Byte-level tokenizers spell a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = (byte for byte in range(0x100) if byte not in printable)
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Vocabulary:
    """A tokenizer's way from ids to text, shared by every stream."""

    def __init__(self, backend: tokenizers.Tokenizer, hidden: frozenset[int]) -> None:
        self._backend, self._hidden = backend, hidden
        # Other decoders may add or strip a space, depending on a token's neighbours.
        self.joins_bytes = isinstance(backend.decoder, tokenizers.decoders.ByteLevel)
        self._texts: list[str | None] = [None] * backend.get_vocab_size()
        self._added = frozenset(backend.get_added_tokens_decoder())
        spells_bytes = backend.decoder and backend.decoder.decode(["a\u0120b"]) == "a b"
        self._alphabet = _byte_alphabet() if spells_bytes else None
        self._bytes: dict[int, bytes] = {}

    def decode(self, token_ids: list[int]) -> str:
        shown = [token_id for token_id in token_ids if token_id not in self._hidden]
        return str(self._backend.decode(shown, skip_special_tokens=False))

    def bytes_of(self, token_id: int) -> bytes:
        """Returns a token's bytes in the middle of a text. They need not be whole characters."""
        if (data := self._bytes.get(token_id)) is None:
            name = self._backend.id_to_token(token_id) or ""
            if token_id in self._added:
                data = name.encode()
            elif self._alphabet:
                data = bytes(self._alphabet.get(char, ord("?")) for char in name)
            elif re.fullmatch("<0x[0-9A-F]{2}>", name):
                data = bytes.fromhex(name[3:5])
            else:
                data = name.replace("\u2581", " ").encode()
            self._bytes[token_id] = data
        return data

    def alone(self, token_id: int) -> str:
        if token_id >= len(self._texts):  # A model may have more ids than its tokenizer.
            return self.decode([token_id])
        if (text := self._texts[token_id]) is None:
            text = self._texts[token_id] = self.decode([token_id])
        return text


class Detokenizer:
    """A token's text depends on its neighbours, so it is decoded behind the piece before it.

    Where tokens are only bytes to be joined, no more than an unfinished character is kept, and a
    token's text is looked up. That takes a quarter of the CPU time of tokenizers' DecodeStream,
    which also cannot give up an unfinished character at the end.
    """

    __slots__ = ("_context", "_emitted", "_vocabulary", "_window")

    def __init__(self, vocabulary: Vocabulary, context: Sequence[int] = ()) -> None:
        self._vocabulary = vocabulary
        # The context must be whole characters, or the output would repeat the prompt's last bytes.
        tails = (list(context[-size:]) for size in range(_CONTEXT_TOKENS, 0, -1))
        whole = (tail for tail in tails if _INCOMPLETE not in vocabulary.decode(tail))
        self._start_behind([] if vocabulary.joins_bytes else next(whole, []))

    def add(self, token_id: int) -> str:
        vocabulary = self._vocabulary
        if vocabulary.joins_bytes and not self._window:
            text = vocabulary.alone(token_id)
            if _INCOMPLETE not in text:
                return text
        self._window.append(token_id)
        text = vocabulary.decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        piece = whole[self._emitted :]
        self._emitted += len(piece)
        if piece and whole == text:
            self._start_behind([] if vocabulary.joins_bytes else self._window[self._context :])
        return piece

    def flush(self) -> str:
        """Returns the text of the last bytes, which never became a character."""
        return self._vocabulary.decode(self._window)[self._emitted :] if self._window else ""

    def _start_behind(self, context: list[int]) -> None:
        self._window, self._context = context, len(context)
        if len(context) == 1:
            self._emitted = len(self._vocabulary.alone(context[0]))
        else:
            self._emitted = len(self._vocabulary.decode(context)) if context else 0


class StopMatcher:
    """Holds back text for as long as it could be the start of a stop string."""

    __slots__ = ("_held", "_include_stop", "_initials", "_stops", "_tokens_left", "matched")

    def __init__(self, stops: Sequence[str], include_stop: bool, min_tokens: int = 0) -> None:
        """`add` gets one token's text at a time. No stop string counts before `min_tokens`."""
        self._tokens_left = min_tokens
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._include_stop = include_stop
        self._held = ""
        self.matched = False

    def add(self, text: str, is_last: bool) -> str:
        self._tokens_left -= 1
        if not self._held and (not self._stops or self._initials.isdisjoint(text)):
            return text
        old, text, self._held = len(self._held), self._held + text, ""
        # The match that ends first, so that the result does not depend on how text is cut up.
        found = [
            (at + len(stop), at)
            for stop in (self._stops if self._tokens_left < 0 else ())
            if (at := text.find(stop, max(old - len(stop) + 1, 0))) >= 0
        ]
        if found:
            self.matched = True
            end, start = min(found)
            return text[: end if self._include_stop else start]
        if not is_last:
            for start, initial in enumerate(text):
                if initial in self._initials and any(
                    stop.startswith(text[start:]) for stop in self._stops
                ):
                    text, self._held = text[:start], text[start:]
                    break
        return text
