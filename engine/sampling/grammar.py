"""Follows a grammar with llguidance, to say which tokens may come next.

A matcher's state is a function of the grammar and the output ids, so any worker can rebuild it.
"""

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from engine.config import TokenizerSource

if TYPE_CHECKING:  # It is imported on first use, so that `make gpu-check` runs without it.
    import llguidance

_MAX_MASK_S = 0.2
_CACHE_BYTES = 256 << 20
# llguidance does not say what a grammar holds, and that grows as masks are made. So its size is
# estimated from its text and from the CPU time spent on it, at the highest rates that we have seen.
_LEAST_BYTES, _BYTES_PER_CHAR, _BYTES_PER_CPU_S = 1 << 18, 32, 256 << 20


class GrammarError(Exception):
    """The grammar is not valid, or has come to a point where it cannot be followed."""

    def __init__(self, reason: str, is_dead_end: bool = False) -> None:
        super().__init__(reason)
        self.is_dead_end = is_dead_end


def _error_of(matcher: "llguidance.LLMatcher") -> GrammarError:
    text = matcher.get_error()
    if text.startswith("NoExtension"):
        return GrammarError("nothing can match it from here on", is_dead_end=True)
    # What follows these quotes the grammar that the router wrote, which the client never saw.
    for mark in ("\n<backtrace>", "\n<non-verbose/>", "\n<state>"):
        text = text.partition(mark)[0]
    lines = [line for line in text.splitlines() if " | " not in line[:8] and line.strip(" ^")]
    text = " ".join(" ".join(lines).split())
    text = text.partition("): ")[2] if text.startswith("at ") else text
    return GrammarError(text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}")


class _Compiled:
    """A grammar at its start. All of its copies share one lexer, which is built as they use it."""

    def __init__(self, tokenizer: "llguidance.LLTokenizer", text: str) -> None:
        import llguidance

        # A call that found the lexer busy would wait for it with the GIL held. This lock does not.
        self._lock = threading.Lock()
        self.size_bytes: float = _LEAST_BYTES + _BYTES_PER_CHAR * len(text)
        self.has_failed = False  # A lexer that has hit one of its limits stays broken.
        limits = llguidance.LLParserLimits(verbose_errors=False)
        with self.in_use():
            self.start = llguidance.LLMatcher(tokenizer, text, log_level=0, limits=limits)
            self.start.compute_bitmask()  # Some faults show only here, and every copy gains it.
        if self.start.is_error():
            raise _error_of(self.start)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            started_s = time.thread_time()
            yield
            self.size_bytes += _BYTES_PER_CPU_S * (time.thread_time() - started_s)


class GrammarMatcher:
    """One choice's place in its grammar. One thread at a time may use it."""

    def __init__(self, compiled: _Compiled, output_ids: Sequence[int]) -> None:
        """It makes its first mask at once, so that no step has to."""
        self._compiled, self._output_ids = compiled, list(output_ids)
        self._draft: Sequence[int] = ()
        self.can_look_ahead = True
        self.is_abandoned = False  # A step has stopped waiting for it, and it may still be busy.
        self.mask_s = 0.0  # Its latest step's masks took this much CPU time.
        self._matcher = self._replayed()
        self._mask = self._next_mask(())

    @property
    def is_complete(self) -> bool:
        """Says whether only an end-of-sequence token may follow."""
        return self._matcher.is_stopped()

    def mask(self, position: int, previous_id: int) -> bytes:
        """Returns a bit for each token that may stand at this output position, the lowest first.

        The positions that it has skipped since the last call hold the start of the last draft.
        """
        if (new := position - len(self._output_ids)) > 0:
            self._mask = self._next_mask((*self._draft[: new - 1], previous_id))
        return self._mask

    def look_ahead(self, draft: Sequence[int]) -> list[tuple[bytes, bool]]:
        """Returns the mask and `is_complete` after each draft token that the grammar allows."""
        self._draft, matcher = draft, self._matcher
        if not (draft and self.can_look_ahead):
            return []
        states, started_s = [], time.thread_time()
        with self._compiled.in_use():
            for token_id in draft:
                if matcher.is_stopped() or not matcher.try_consume_tokens([token_id]):
                    break
                mask = matcher.compute_bitmask()
                if matcher.is_error():
                    break
                states.append((mask, matcher.is_stopped()))
            is_lost = matcher.is_error() or (states and not matcher.rollback(len(states)))
        if is_lost:
            # A draft led to a dead end, or the grammar has a rule with `stop` or `max_tokens`,
            # which llguidance cannot undo. It never leaves an error, and starting anew is slow.
            self._matcher, self.can_look_ahead = self._replayed(), False
        self.mask_s += time.thread_time() - started_s
        return states

    def _next_mask(self, token_ids: Sequence[int]) -> bytes:
        started_s = time.thread_time()
        with self._compiled.in_use():
            for token_id in token_ids:
                self._matcher.consume_token(token_id)
            mask = self._matcher.compute_bitmask()
        self._output_ids += token_ids
        self.mask_s = time.thread_time() - started_s
        if self._matcher.is_error():
            self._compiled.has_failed = True
            raise _error_of(self._matcher)
        if self.mask_s > _MAX_MASK_S:
            raise GrammarError(f"one token's mask needs more than {_MAX_MASK_S:g} s of CPU time")
        return mask

    def _replayed(self) -> "llguidance.LLMatcher":
        with self._compiled.in_use():
            matcher = self._compiled.start.deep_copy()
        for token_id in self._output_ids:  # One call for all of them would keep the GIL throughout.
            with self._compiled.in_use():
                matcher.consume_token(token_id)
        return matcher


class Grammars:
    """Compiles grammars for one tokenizer, and caches the latest. Threads may share it."""

    def __init__(self, source: TokenizerSource) -> None:
        self._source = source
        self._lock = threading.Lock()
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._cache: OrderedDict[str, _Compiled] = OrderedDict()

    @property
    def tokenizer(self) -> "llguidance.LLTokenizer":
        """Its first use holds the GIL for up to a second."""
        with self._lock:
            self._tokenizer = self._tokenizer or _load_tokenizer(self._source)
            return self._tokenizer

    def matcher(self, grammar: str, output_ids: Sequence[int] = ()) -> GrammarMatcher:
        compiled = self._cache.get(grammar)
        if not compiled or compiled.has_failed or compiled.size_bytes > _CACHE_BYTES:
            compiled = _Compiled(self.tokenizer, grammar)
        with self._lock:
            self._cache[grammar] = compiled
            self._cache.move_to_end(grammar)
            size_bytes = sum(each.size_bytes for each in self._cache.values())
            while size_bytes > _CACHE_BYTES and len(self._cache) > 1:
                size_bytes -= self._cache.popitem(last=False)[1].size_bytes
        return GrammarMatcher(compiled, output_ids)


def _load_tokenizer(source: TokenizerSource) -> "llguidance.LLTokenizer":
    if not source.eos_token_ids:
        raise GrammarError("the model has no end-of-sequence token")
    import llguidance

    try:
        return llguidance.LLTokenizer(
            source.definition.decode(), source.vocab_size, list(source.eos_token_ids)
        )
    except ValueError as error:
        raise GrammarError(f"llguidance cannot use the tokenizer ({error})") from error
