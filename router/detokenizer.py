"""From a choice's tokens to text that is safe to stream: whole characters, and no stop string."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


class Detokenizer:
    """A token's text depends on its neighbours, so it is decoded behind the piece before it."""

    def __init__(self, decode: Callable[[list[int]], str], context: Sequence[int] = ()) -> None:
        self._decode = decode
        # Whole characters only, or the output would complete, and repeat, the prompt's last bytes.
        tails = (list(context[-size:]) for size in range(_CONTEXT_TOKENS, 0, -1))
        self._window = next((tail for tail in tails if _INCOMPLETE not in decode(tail)), [])
        self._context = len(self._window)
        self._emitted = len(decode(self._window))

    def add(self, token_id: int) -> str:
        self._window.append(token_id)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        piece = whole[self._emitted :]
        self._emitted += len(piece)
        if piece and whole == text:
            self._window = self._window[self._context :]
            self._context = len(self._window)
            self._emitted = len(self._decode(self._window))
        return piece

    def flush(self) -> str:
        """What is left at the end: bytes that never became a character."""
        return self._decode(self._window)[self._emitted :]


class StopMatcher:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched = False

    def add(self, text: str, is_last: bool) -> str:
        text, self._held = self._held + text, ""
        # The match that ends first, so that the result does not depend on how text is cut up.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.matched = True
            end, start = min(found)
            return text[: end if self._include_stop else start]
        if self._stops and not is_last:
            for start in range(len(text)):
                if any(stop.startswith(text[start:]) for stop in self._stops):
                    text, self._held = text[:start], text[start:]
                    break
        return text
