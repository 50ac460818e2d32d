"""What a chat template does with tools, found by rendering sample chats."""

import functools
import json
import re
from collections.abc import Callable

from router.chat.image_marks import PLACEHOLDER, image_mark
from router.chat.templates import history, prompted_tools
from router.chat.templates.images import with_results_images_after
from router.chat.templates.plain_schemas import with_plain_schemas
from router.chat.templates.template import ChatTemplate, TemplateMessage
from router.chat.tools.base import ToolFormat
from router.chat.tools.registry import HARMONY_FORMAT, LATER_VERSIONS, PROMPTED_FORMAT, TOOL_FORMATS
from router.client_json import Json

_Rewrite = Callable[[list[TemplateMessage]], list[TemplateMessage]]

_REMARK = "Shows a remark."
_DESCRIPTION = "Shows that the template lists tools."
_RESULT = "Shows a result."
_TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": _DESCRIPTION,
        "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
    },
}


class TemplateTools:
    def __init__(self, template: ChatTemplate, tool_parser: str | None) -> None:
        self._template = template
        self._own_name = self._own_format()
        is_version = self._own_name in LATER_VERSIONS.get(tool_parser or "", ())
        name = self._own_name if is_version or not tool_parser else tool_parser
        self.name = name or PROMPTED_FORMAT
        self.format = TOOL_FORMATS[self.name]
        self.is_harmony = name == HARMONY_FORMAT
        sample = self._chat("a")
        samples = (sample, history.with_text_arguments(sample))
        self._takes_tools = bool(name) and any(_DESCRIPTION in self._render(s) for s in samples)
        in_message = template.sample(_with_tools_in_message(sample[:1], [_TOOL]))
        self._takes_tools_in_message = bool(name) and _DESCRIPTION in in_message
        self._needs_plain_schemas = self.is_harmony or self._shows_only_plain_schemas()
        self.lists_tools = self._takes_tools or self._takes_tools_in_message
        self._rewrites = [*self._rewrites_before(), self._calls_rewrite() if name else self._spelt]

    @functools.cached_property
    def _shows_images_in_results(self) -> bool:
        *call, result = self._chat("a")
        return PLACEHOLDER in self._render(
            self.rewrite([*call, result | {"content": image_mark(0)}])
        )

    def fit_images(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Takes messages that `rewrite` has returned."""
        return messages if self._shows_images_in_results else with_results_images_after(messages)

    def rewrite(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Puts a chat's earlier calls and results into the form that the template needs."""
        messages = history.with_linked_results(messages, self.format)
        for rewrite in self._rewrites:
            messages = rewrite(messages)
        return messages

    def offer(
        self, messages: list[TemplateMessage], tools: list[Json], is_required: bool
    ) -> tuple[list[TemplateMessage], Json]:
        """Returns the messages and the template's arguments that show the model these tools."""
        if self._takes_tools:
            shown = with_plain_schemas(tools) if self._needs_plain_schemas else tools
            return messages, {"tools": shown}
        if self._takes_tools_in_message:
            return _with_tools_in_message(messages, tools), {}
        return prompted_tools.describe_tools(messages, tools, self.format, is_required), {}

    def _own_format(self) -> str | None:
        """White space counts at first, since two formats may differ in nothing else."""
        for form in (list, history.with_text_arguments):
            chats = {name: form(_chat(format, "a")) for name, format in TOOL_FORMATS.items()}
            texts = {name: self._render(chat) for name, chat in chats.items()}
            for view in (str, _squeezed):
                for name, format in TOOL_FORMATS.items():
                    written = history.written(chats[name][1]["tool_calls"], format)
                    if view(written) in view(texts[name]):
                        return name
        source = self._template.source
        return next((name for name, f in TOOL_FORMATS.items() if f.is_in_source(source)), None)

    def _rewrites_before(self) -> list[_Rewrite]:
        if self.is_harmony:
            return [history.in_harmony]
        chat = self._chat("a")
        chat[1]["content"] = _REMARK
        if _REMARK not in self._render(chat).partition(_RESULT)[2]:
            return []
        # Some revisions also end the turn between two of the assistant's messages.
        apart = self._render(history.with_text_before_calls(chat))
        is_joined = _REMARK + self.format.markers[0] in apart
        return [history.with_text_before_calls if is_joined else history.without_text_beside_calls]

    def _shows_only_plain_schemas(self) -> bool:
        target = {"type": "string", "description": _REMARK}
        schema = {"properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": target}}
        function = {"name": "probe", "description": _DESCRIPTION}
        tools = [_TOOL | {"function": function | {"parameters": {"type": "object"} | schema}}]
        given, plain = (
            self._template.sample(self._chat(), {"tools": each})
            for each in (tools, with_plain_schemas(tools))
        )
        return _REMARK in plain and _REMARK not in given

    def _calls_rewrite(self) -> _Rewrite:
        takes_text = bool(self._render(history.with_text_arguments(self._chat("a"))))
        as_objects: _Rewrite = list if takes_text else history.with_object_arguments
        for rewrite in (as_objects, history.with_text_arguments):
            # The sample has two rounds, since some templates get only the first one right.
            if self._shows(rewrite, self._chat("a", "b")):
                if self._joins_calls(rewrite):
                    return rewrite
                return lambda messages: rewrite(history.one_call_each(messages))
        as_content = functools.partial(history.with_calls_as_content, format=self.format)
        if self.lists_tools:
            with_a, with_b = (self._render(self._chat(key)) for key in "ab")
            if with_a == with_b and _RESULT in with_a:  # The template passes over a chat's calls.
                return as_content
            # The template writes calls in another format than the named one.
            return lambda messages: as_objects(history.one_call_each(messages))
        return as_content if self._own_name == self.name else self._spelt

    def _spelt(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        return prompted_tools.spell_out_calls(messages, self.format)

    def _shows(self, rewrite: _Rewrite, chat: list[TemplateMessage]) -> bool:
        text = _squeezed(self._render(rewrite(chat)))
        calls = (history.written(m["tool_calls"], self.format) for m in chat if "tool_calls" in m)
        return all(_squeezed(each) in text for each in (_RESULT, *calls))

    def _joins_calls(self, rewrite: _Rewrite) -> bool:
        chat = self._chat("ab")
        text, calls = _squeezed(self._render(rewrite(chat))), chat[1]["tool_calls"]
        # The second call is enough, since a template may put its own words between the calls.
        return any(_squeezed(history.written(c, self.format)) in text for c in (calls, calls[1:]))

    def _chat(self, *rounds: str) -> list[TemplateMessage]:
        return _chat(self.format, *rounds)

    def _render(self, messages: list[TemplateMessage]) -> str:
        return self._template.sample(messages, {"tools": [_TOOL]})


def _with_tools_in_message(
    messages: list[TemplateMessage], tools: list[Json]
) -> list[TemplateMessage]:
    """Phi-4-mini's template looks for the tools in the system message, as JSON text."""
    if messages[0]["role"] != "system":
        messages = [{"role": "system", "content": "You can call these tools."}, *messages]
    listed = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
    return [messages[0] | {"tools": listed}, *messages[1:]]


def _chat(format: ToolFormat, *rounds: str) -> list[TemplateMessage]:
    """Each of a round's letters gives a call with that key, and its result."""
    messages: list[TemplateMessage] = [{"role": "user", "content": "Hello"}]
    for keys in rounds:
        calls = [
            {
                "id": f"call_000{key}",
                "type": "function",
                "function": {"name": "probe", "arguments": {key: 1}},
            }
            for key in keys
        ]
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "content": _RESULT, "tool_call_id": c["id"]} for c in calls]
    return history.with_linked_results(messages, format)


def _squeezed(text: str) -> str:
    """Digits go too, since a template may number the calls in a way of its own."""
    return re.sub(r"[\s0-9]+", "", text)
