"""Follows a grammar with llguidance, to say which tokens may come next.

A matcher's state is a function of the grammar and the output ids, so any worker can rebuild it.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.config import TokenizerSource

if TYPE_CHECKING:  # It is imported on first use, so that `make gpu-check` runs without it.
    import llguidance

_CACHED_GRAMMARS = 32


class GrammarError(Exception):
    """The grammar is not valid, or has come to a point where it cannot be followed."""


def _reason(matcher: "llguidance.LLMatcher") -> str:
    text = matcher.get_error()
    if text.startswith("NoExtension"):
        return "nothing can match it from here on"
    # What follows these quotes the grammar that the router wrote, which the client never saw.
    for mark in ("\n<backtrace>", "\n<non-verbose/>", "\n<state>"):
        text = text.partition(mark)[0]
    lines = [line for line in text.splitlines() if " | " not in line[:8] and line.strip(" ^")]
    text = " ".join(" ".join(lines).split())
    text = text.partition("): ")[2] if text.startswith("at ") else text
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


class GrammarMatcher:
    """One choice's place in its grammar. One thread at a time may use it."""

    def __init__(self, compiled: "llguidance.LLMatcher", output_ids: Sequence[int]) -> None:
        """`compiled` is shared, and is only ever copied."""
        self._compiled, self._output_ids = compiled, list(output_ids)
        self._draft: Sequence[int] = ()
        self.can_look_ahead = True
        self._matcher = self._replayed()

    @property
    def is_complete(self) -> bool:
        """Says whether only an end-of-sequence token may follow."""
        return self._matcher.is_stopped()

    def mask(self, position: int, previous_id: int) -> bytes:
        """Returns a bit for each token that may stand at this output position, the lowest first.

        The positions that it has skipped since the last call hold the start of the last draft.
        """
        if (new := position - len(self._output_ids)) > 0:
            for token_id in (*self._draft[: new - 1], previous_id):
                self._matcher.consume_token(token_id)
                self._output_ids.append(token_id)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(_reason(self._matcher))
        return mask

    def look_ahead(self, draft: Sequence[int]) -> list[tuple[bytes, bool]]:
        """Returns the mask and `is_complete` after each draft token that the grammar allows."""
        self._draft, matcher = draft, self._matcher
        states = []
        for token_id in draft if self.can_look_ahead else ():
            if matcher.is_stopped() or not matcher.try_consume_tokens([token_id]):
                break
            mask = matcher.compute_bitmask()
            if matcher.is_error():
                break
            states.append((mask, matcher.is_stopped()))
        if matcher.is_error() or (states and not matcher.rollback(len(states))):
            # A draft led to a dead end, or the grammar has a rule with `stop` or `max_tokens`,
            # which llguidance cannot undo. It never leaves an error, and starting anew is slow.
            self._matcher, self.can_look_ahead = self._replayed(), False
        return states

    def _replayed(self) -> "llguidance.LLMatcher":
        matcher = self._compiled.deep_copy()
        if self._output_ids:
            matcher.consume_tokens(self._output_ids)
        return matcher


class Grammars:
    """Compiles grammars for one tokenizer. One thread at a time may use it."""

    def __init__(self, source: TokenizerSource) -> None:
        self._source = source
        self._compile = functools.lru_cache(_CACHED_GRAMMARS)(self._compile_anew)

    @functools.cached_property
    def tokenizer(self) -> "llguidance.LLTokenizer":
        """Its first use holds the GIL for up to a second."""
        source = self._source
        if not source.eos_token_ids:
            raise GrammarError("the model has no end-of-sequence token")
        import llguidance

        try:
            return llguidance.LLTokenizer(
                source.definition.decode(), source.vocab_size, list(source.eos_token_ids)
            )
        except ValueError as error:
            raise GrammarError(f"llguidance cannot use the tokenizer ({error})") from error

    def matcher(self, grammar: str, output_ids: Sequence[int] = ()) -> GrammarMatcher:
        return GrammarMatcher(self._compile(grammar), output_ids)

    def _compile_anew(self, grammar: str) -> "llguidance.LLMatcher":
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only here, and every copy gains its work.
        if matcher.is_error():
            raise GrammarError(_reason(matcher))
        return matcher
