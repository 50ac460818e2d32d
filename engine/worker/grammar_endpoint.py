"""Compiles requests' grammars beside the steps.

Slow grammars have a thread of their own. So do those of resumed requests, which have to be led
through the output so far. A new request with a small grammar waits for neither.
"""

import contextlib

from engine.sampling.grammar import GrammarError, GrammarMatcher, Grammars
from engine.scheduling.events import CompileGrammar
from engine.worker.rank import Endpoint, Operations, Rank, Reply
from engine.worker.serial_executor import SerialExecutor


class GrammarEndpoint(Endpoint):
    def __init__(self, rank: Rank) -> None:
        """It loads the tokenizer now, since a later load would stall other requests."""
        self._grammars = Grammars(rank.settings.tokenizer)
        with contextlib.suppress(GrammarError):  # The router refuses grammars then.
            _ = self._grammars.tokenizer
        self._compilers = {
            kind: SerialExecutor(f"{kind} grammars", rank.loop_queue, may_wait=True)
            for kind in ("quick", "slow", "resumed")
        }

    @property
    def operations(self) -> Operations:
        return {CompileGrammar: self._compile}

    def close(self) -> None:
        for compiler in self._compilers.values():
            compiler.close()

    def _compile(self, op: CompileGrammar, reply: Reply) -> None:
        def make() -> GrammarMatcher | str:
            try:
                return self._grammars.matcher(op.grammar, op.output_ids)
            except GrammarError as error:
                return str(error)

        kind = "slow" if op.is_slow else "resumed" if op.output_ids else "quick"
        self._compilers[kind].submit(make, reply)
