"""What a chat template does with tools, found by rendering sample chats."""

import functools
from collections.abc import Callable

from router.chat import history, prompted_tools
from router.chat.template import ChatTemplate, TemplateMessage
from router.chat.tools.registry import PROMPTED_FORMAT, TOOL_FORMATS
from router.errors import ApiError

_Rewrite = Callable[[list[TemplateMessage]], list[TemplateMessage]]

_DESCRIPTION = "Shows that the template lists tools."
_RESULT = "Shows a result."
_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _DESCRIPTION,
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
    },
}


class TemplateTools:
    def __init__(self, template: ChatTemplate, tool_parser: str | None) -> None:
        self._template = template
        name = tool_parser or self._own_format()
        self.name = name or PROMPTED_FORMAT
        self.format = TOOL_FORMATS[self.name]
        samples = (_chat([1]), history.with_text_arguments(_chat([1])))
        self.lists_tools = bool(name) and any(_DESCRIPTION in self._render(s) for s in samples)
        spelt = functools.partial(prompted_tools.spell_out_calls, format=self.format)
        # This puts a chat's earlier calls and results into the form that the template needs.
        self.rewrite: _Rewrite = (self._own_rewrite() if name else None) or spelt

    def _own_format(self) -> str | None:
        """White space counts at first, since two formats may differ in nothing else."""
        for chat in (_chat([1]), history.with_text_arguments(_chat([1]))):
            text = self._render(chat)
            for view in (str, _squeezed):
                for name, format in TOOL_FORMATS.items():
                    if view(history.written(chat[1]["tool_calls"], format)) in view(text):
                        return name
        source = self._template.source
        return next((name for name, f in TOOL_FORMATS.items() if f.is_in_source(source)), None)

    def _own_rewrite(self) -> _Rewrite | None:
        takes_text = bool(self._render(history.with_text_arguments(_chat([1]))))
        as_objects: _Rewrite = list if takes_text else history.with_object_arguments
        for rewrite in (as_objects, history.with_text_arguments):
            # The sample has two rounds, since some templates get only the first one right.
            if self._shows(rewrite, _chat([1], [2])):
                if self._joins_calls(rewrite):
                    return rewrite
                return lambda messages: rewrite(history.one_call_each(messages))
        if self.lists_tools:  # The template writes calls in another format than the named one.
            return lambda messages: as_objects(history.one_call_each(messages))
        as_content = functools.partial(history.with_calls_as_content, format=self.format)
        return as_content if self._own_format() == self.name else None

    def _shows(self, rewrite: _Rewrite, chat: list[TemplateMessage]) -> bool:
        text = _squeezed(self._render(rewrite(chat)))
        calls = (history.written(m["tool_calls"], self.format) for m in chat if "tool_calls" in m)
        return all(_squeezed(each) in text for each in (_RESULT, *calls))

    def _joins_calls(self, rewrite: _Rewrite) -> bool:
        chat = _chat([1, 2])
        text, calls = _squeezed(self._render(rewrite(chat))), chat[1]["tool_calls"]
        # The second call is enough, since a template may put its own words between the calls.
        return any(_squeezed(history.written(c, self.format)) in text for c in (calls, calls[1:]))

    def _render(self, messages: list[TemplateMessage]) -> str:
        try:
            return self._template.render(messages, {"tools": [_TOOL]})
        except ApiError:
            return ""


def _chat(*rounds: list[int]) -> list[TemplateMessage]:
    """Each round has a call for each of its numbers, and their results."""
    messages: list[TemplateMessage] = [{"role": "user", "content": "Hello"}]
    for numbers in rounds:
        calls = [
            {
                "id": f"call_000{n}",
                "type": "function",
                "function": {"name": "probe", "arguments": {"n": n}},
            }
            for n in numbers
        ]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "content": _RESULT, "tool_call_id": c["id"]} for c in calls]
    return messages


def _squeezed(text: str) -> str:
    return "".join(text.split())
