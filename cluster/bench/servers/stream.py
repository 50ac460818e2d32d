"""Reads a streamed completion's events into token times and a verdict. It does no I/O."""

from collections.abc import Callable
from typing import Any

import msgspec


class Failure(Exception):
    """A request failed. Errors are counted by `cause`, and `detail` is for a person."""

    def __init__(self, cause: str, detail: str = "") -> None:
        super().__init__(f"{cause}: {detail}" if detail else cause)
        self.cause = cause
        self.detail = detail


class Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    role: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: Delta | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


def error_message(body: bytes) -> str:
    """Returns the message in an error's body, wherever this kind of server puts it."""
    try:
        found = msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        if isinstance(found, dict) and found.get(key):
            found = found[key]
    return str(found)


class Stream:
    def __init__(self, on_delta: Callable[[Delta], None] | None = None) -> None:
        self._on_delta = on_delta
        self.usage = Usage()
        self.done = False
        self.times_s: list[float] = []  # Every chunk that may have carried a token has a time.
        self._blank: set[int] = set()  # These indices of times_s had no text.
        self._finished = False
        self._in_error_event = False
        self._pending = b""

    def feed(self, data: bytes, now_s: float) -> None:
        *lines, self._pending = (self._pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._take(line[5:].strip(), now_s)
            elif line.startswith(b"event:"):
                self._in_error_event = line[6:].strip() == b"error"
            elif line.startswith(b"error:"):  # llama.cpp reports an error so.
                raise Failure("error event", error_message(line[6:]))

    def close(self) -> None:
        """Raises Failure unless the body, which has ended, held a whole answer."""
        if not self._finished and not self.done and self._pending.strip() != b"data: [DONE]":
            raise Failure("cut short", "the stream ended with no finish_reason and no [DONE]")
        if not self.token_times_s():
            raise Failure("no tokens", "the stream ended before its first token")

    def token_times_s(self) -> list[float]:
        """A chunk with no text may be a token that completes no character, or only a signal.

        Usage tells which. Without usage, only text counts.
        """
        times_s, tokens = self.times_s, self.usage.completion_tokens
        if not tokens:
            return self.text_times_s()
        end = len(times_s) - (self._finished and len(times_s) - 1 in self._blank)
        if tokens in (end, len(times_s)):
            return times_s[:tokens]
        start = next((index for index in range(len(times_s)) if index not in self._blank), None)
        if start is None:
            return times_s[-tokens:]
        return times_s[start:end] if end - start <= tokens else self.text_times_s()

    def text_times_s(self) -> list[float]:
        return [at_s for index, at_s in enumerate(self.times_s) if index not in self._blank]

    def _take(self, data: bytes, now_s: float) -> None:
        if self._in_error_event:
            raise Failure("error event", error_message(data))
        if data == b"[DONE]":
            self.done = True
        if self.done or not data:
            return
        try:
            chunk = _decode_chunk(data)
        except UnicodeDecodeError:  # Some servers split a character between chunks.
            return self._take(data.decode(errors="replace").encode(), now_s)
        except msgspec.DecodeError as error:
            raise Failure("bad stream", str(error)) from None
        if chunk.error or chunk.object == "error":
            raise Failure("error event", error_message(data))
        self.usage = chunk.usage or self.usage
        if not chunk.choices:
            return
        choice = chunk.choices[0]
        if choice.finish_reason in ("error", "abort"):
            raise Failure("error event", f"the finish_reason is {choice.finish_reason}")
        if self._on_delta and choice.delta:
            self._on_delta(choice.delta)
        text = choice.text
        if choice.delta and (choice.delta.content or not choice.delta.role):
            text = choice.delta.content
        if text or (text is not None and not self._finished):
            if not text:
                self._blank.add(len(self.times_s))
            self.times_s.append(now_s)
        self._finished = self._finished or bool(choice.finish_reason)
