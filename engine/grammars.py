"""Following a grammar with llguidance: which tokens may come next.

A guide's state is a function of the grammar and the output ids, so any worker can rebuild it.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from engine.settings import TokenizerSource

if TYPE_CHECKING:  # Imported on first use, so that `make gpu-check` runs without it.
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


class Guide:
    """One choice's place in its grammar. One thread at a time may use it."""

    def __init__(self, matcher: "llguidance.LLMatcher", output_ids: Sequence[int]) -> None:
        self._matcher = matcher
        self._position = len(output_ids)
        if output_ids:
            matcher.consume_tokens(list(output_ids))

    @property
    def is_complete(self) -> bool:
        """Only an end-of-sequence token may follow."""
        return self._matcher.is_stopped()

    def mask(self, position: int, previous_id: int) -> bytes:
        """A bit for each token that may stand at this output position, the lowest bit first."""
        if position > self._position:
            self._matcher.consume_token(previous_id)
            self._position = position
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise GrammarError(_reason(self._matcher))
        return mask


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

    def guide(self, grammar: str, output_ids: Sequence[int] = ()) -> Guide:
        return Guide(self._compile(grammar).deep_copy(), output_ids)

    def _compile_anew(self, grammar: str) -> "llguidance.LLMatcher":
        import llguidance

        limits = llguidance.LLParserLimits(verbose_errors=False)
        matcher = llguidance.LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # Some faults show only here, and every copy gains its work.
        if matcher.is_error():
            raise GrammarError(_reason(matcher))
        return matcher
