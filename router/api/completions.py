"""The reply to /v1/completions."""

from engine.protocol.messages import Logprob
from router.api.replies import ChoicesReply
from router.api.schemas import Completion, CompletionChoice, CompletionLogprobs
from router.frontend.generation import Generation
from router.frontend.output_processor import OutputDelta


class CompletionReply(ChoicesReply):
    def __init__(self, answer: Generation, model: str) -> None:
        super().__init__(answer, model)
        # By prompt. Its first choice brings them, and that one's first token comes first.
        self._prompt_logprobs: dict[int, list[Logprob]] = {}

    def _reply(self, runs: list[list[OutputDelta]], is_chunk: bool) -> Completion:
        name, choices = f"cmpl-{self.answer.request_id}", [self._choice(run) for run in runs]
        return Completion(name, "text_completion", self._created, self._model, choices)

    def _choice(self, run: list[OutputDelta]) -> CompletionChoice:
        body, job, first = self.answer.body, self.answer.job, run[0]
        prompt, is_first = first.index // body.n, first.token.position == 0
        prompt_ids, echo = job.records[prompt].prompt_ids, job.echoes and job.echoes[prompt]
        choice = CompletionChoice(first.index, "", None, run[-1].finish_reason)
        if body.token_limit == 0:
            run, choice.finish_reason = [], "length"
        choice.text = (echo.text if echo and is_first else "") + "".join(p.text for p in run)
        if body.alternatives is not None:
            choice.logprobs = logprobs = CompletionLogprobs()
            if echo and is_first:
                scores = self._prompt_logprobs.setdefault(prompt, first.token.prompt_logprobs or [])
                for entry in zip(prompt_ids, [None, *scores], echo.offsets, strict=True):
                    self._add(logprobs, *entry)
            for piece in run:
                offset = piece.offset + (len(echo.text) if echo else 0)
                self._add(logprobs, piece.token.token_id, piece.token.logprob, offset)
        if body.return_token_ids:
            choice.token_ids = [piece.token.token_id for piece in run]
            if is_first:
                choice.prompt_token_ids = prompt_ids
        return choice

    def _add(
        self, logprobs: CompletionLogprobs, token_id: int, score: Logprob | None, offset: int
    ) -> None:
        logprobs.tokens.append(name := self._name(token_id))
        logprobs.text_offset.append(offset)
        logprobs.token_logprobs.append(score.value if score else None)
        top: dict[str, float] | None = None
        if score:  # The token itself is always among them.
            top = {}
            for other, value in zip(score.top_ids, score.top_values, strict=True):
                top.setdefault(self._name(other), value)
            top.setdefault(name, score.value)
        logprobs.top_logprobs.append(top)

    def _name(self, token_id: int) -> str:
        """They are an object's keys, so tokens that are part of a character must differ too."""
        data = self.answer.job.vocabulary.bytes_of(token_id)
        if self.answer.body.return_tokens_as_token_ids or not data:
            return f"token_id:{token_id}"
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
