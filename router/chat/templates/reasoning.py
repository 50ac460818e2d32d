"""What a chat template does with reasoning, and what a prompt's end says of the answer's."""

from router.chat.reasoning import HARMONY, REASONING_FORMATS, ReasoningFormat, Thinking
from router.chat.templates.template import ChatTemplate, TemplateMessage
from router.chat.tools.formats.harmony_calls import NEXT_MESSAGE
from router.client_json import Json

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_HARMONY_EFFORTS = ("low", "medium", "high")
_QUESTION = {"role": "user", "content": "Hello"}
_THOUGHT = "Shows the reasoning."


def reasoning_format(template: ChatTemplate, parser: str | None) -> ReasoningFormat | None:
    """A parser that is None is found from the template."""
    if parser:
        return REASONING_FORMATS.get(parser)
    marked = [f for f in REASONING_FORMATS.values() if (f.sign or f.closing) in template.source]
    # A sign says more than a closing does, which two formats may share.
    return min(marked, key=lambda format: not format.sign, default=None)


class TemplateReasoning:
    def __init__(
        self, template: ChatTemplate, format: ReasoningFormat | None, is_harmony: bool
    ) -> None:
        self._template = template
        self.format = format
        self._efforts = _HARMONY_EFFORTS if is_harmony else self._accepted_efforts()
        self._takes_blocks = self._shows_only_blocks()

    def fit_effort(self, effort: str) -> str:
        """Clients know more levels than a model does, so each stands for the nearest known one."""
        known = [each for each in self._efforts if each != "none"]
        if effort in self._efforts or effort not in _EFFORTS or not known:
            return effort
        rank = _EFFORTS.index
        return min(reversed(known), key=lambda each: abs(rank(each) - rank(effort)))

    def fit_history(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        return [*map(_with_blocks, messages)] if self._takes_blocks else messages

    def settle(self, prompt: str, begun: str | None, kwargs: Json) -> tuple[str, Thinking | None]:
        """Returns the prompt, which may now close the reasoning, and how the answer may begin.

        `begun` is the start of the answer, if the client has written one. Only the prompt's very
        end counts, so that a marker in a user's text means nothing.
        """
        if not (format := self.format):
            return prompt, None
        may_think = kwargs.get("enable_thinking") is not False
        if format is HARMONY:
            # Its closing is also how every prompt ends, and so says nothing.
            if begun is not None:
                return prompt, None
            if may_think or not prompt.endswith(NEXT_MESSAGE):
                return prompt, Thinking(format, is_open=False)
            return prompt + format.opening + format.closing, None
        if begun and begun.strip():
            is_open = begun.rfind(format.opening) > begun.rfind(format.closing)
            return prompt, Thinking(format, is_open=True) if is_open else None
        end = prompt.rstrip()
        if end.endswith(format.closing):
            return prompt, None
        is_open = end.endswith(format.opening)
        if may_think or (not is_open and self._has_switched_off(format, kwargs)):
            return prompt, Thinking(format, is_open)
        # The template knows no `enable_thinking`, so the model is shown its reasoning as over.
        opened = end if is_open else prompt + format.opening
        return f"{opened}{format.gap}{format.closing}{format.gap}", None

    def _has_switched_off(self, format: ReasoningFormat, kwargs: Json) -> bool:
        """Some templates do that in the system message, which leaves no trace at the end."""
        knows_none = self._efforts != _EFFORTS and "none" in self._efforts
        return format.has_switch or (knows_none and kwargs.get("reasoning_effort") == "none")

    def _accepted_efforts(self) -> tuple[str, ...]:
        def accepts(effort: str) -> bool:
            kwargs = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            return bool(self._template.sample([_QUESTION], kwargs))

        is_read = "reasoning_effort" in self._template.source
        return tuple(filter(accepts, _EFFORTS)) if is_read else _EFFORTS

    def _shows_only_blocks(self) -> bool:
        """Ministral's template finds earlier reasoning only among the content's blocks."""
        if not (format := self.format):
            return False
        answer = {"role": "assistant", "content": "Hi", "reasoning": _THOUGHT}
        answer["reasoning_content"] = _THOUGHT
        plain, in_blocks = (
            self._template.sample([_QUESTION, each]) for each in (answer, _with_blocks(answer))
        )
        return _THOUGHT not in plain and format.opening + _THOUGHT + format.closing in in_blocks


def _with_blocks(message: TemplateMessage) -> TemplateMessage:
    if not (reasoning := message.get("reasoning")):
        return message
    blocks = [
        {"type": "thinking", "thinking": reasoning},
        {"type": "text", "text": message["content"]},
    ]
    return message | {"content": blocks}
