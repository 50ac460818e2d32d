"""Where an answer's reasoning, content and calls stand in its grammar."""

from router.chat.reasoning import Thinking
from router.chat.splitter import Channels
from router.chat.tools.formats import harmony_calls as harmony
from router.structured.lark import Lark


class Layout:
    """The reasoning comes first, and the rest needs nothing around it.

    Each method returns an expression, and most of them take the one that they put in its place.
    """

    def __init__(self, lark: Lark) -> None:
        self._lark = lark

    def reasoning(self, thinking: Thinking) -> str:
        lark, format = self._lark, thinking.format
        rest = rf"{lark.through(format.closing, thinking.budget_tokens)} /\n\n?/?"
        return rest if thinking.is_open else rf'("\n"? {lark.marker(format.opening)} {rest})?'

    def content(self, expression: str) -> str:
        return expression

    def calls(self, expression: str) -> str:
        return expression

    def text_and_calls(self, expression: str) -> str:
        return expression

    def any_answer(self, thinking: Thinking, may_call: bool) -> str:
        """Matches whatever may follow the reasoning, but not more reasoning."""
        return self._lark.any_answer(thinking.format.opening)


class HarmonyLayout(Layout):
    """Each part is a message with a header, except for the one that the client has begun."""

    def __init__(self, lark: Lark, channels: Channels) -> None:
        super().__init__(lark)
        self._is_begun = channels.is_begun

    def reasoning(self, thinking: Thinking) -> str:
        return f"{harmony.message(self._lark, 'analysis', thinking.budget_tokens)}?"

    def content(self, expression: str) -> str:
        return expression if self._is_begun else harmony.final(self._lark, expression)

    def calls(self, expression: str) -> str:
        if not self._is_begun:
            return expression
        return f"{self._lark.markers(harmony.END, harmony.NEXT_MESSAGE)} {expression}"

    def text_and_calls(self, expression: str) -> str:
        if not self._is_begun:
            return expression
        return f"{harmony.rest_of_message(self._lark)} {expression} | {self._lark.any_text}?"

    def any_answer(self, thinking: Thinking, may_call: bool) -> str:
        lark = self._lark
        if not may_call:
            return harmony.final(lark)
        preamble = harmony.message(lark, "commentary")
        return f"{preamble}? ({harmony.any_call(lark)} | {harmony.final(lark)})"
