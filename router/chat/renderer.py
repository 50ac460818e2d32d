"""From a chat to its prompt, in the form that the model's template needs."""

import itertools
from typing import NamedTuple

from msgspec.structs import replace

from router.chat.conversation import ChatImage, Conversation
from router.chat.image_marks import image_numbers
from router.chat.reasoning import HARMONY
from router.chat.splitter import Channels, ExpectedParts, ToolUse
from router.chat.templates.images import require_all_shown
from router.chat.templates.probe import TemplateTools
from router.chat.templates.reasoning import TemplateReasoning, reasoning_format
from router.chat.templates.roles import TemplateRoles
from router.chat.templates.template import ChatTemplate, template_message, template_tool
from router.chat.tools.registry import HARMONY_FORMAT
from router.client_json import Json
from router.executor import Checkpoint

_SWITCHES = ("enable_thinking", "thinking")  # Templates know one name or the other.


class RenderedChat(NamedTuple):
    text: str
    expected: ExpectedParts
    images: list[ChatImage]  # Each has an `image_marks.PLACEHOLDER` in the text, in this order.


class ChatRenderer:
    """What a template can do is found by rendering a sample chat, never by a model's name."""

    def __init__(
        self,
        template: ChatTemplate,
        tool_parser: str | None,
        reasoning_parser: str | None,
        default_kwargs: Json | None = None,
    ) -> None:
        """A parser that is None is found from the template."""
        self._template, self._default_kwargs = template, default_kwargs or {}
        self._roles = TemplateRoles(template)
        marked = reasoning_format(template, reasoning_parser)
        # Harmony is one format for both calls and reasoning, so either name brings the other.
        self._tools = TemplateTools(template, HARMONY_FORMAT if marked is HARMONY else tool_parser)
        if self._tools.is_harmony and reasoning_parser != "none":
            marked = HARMONY
        self._reasoning = TemplateReasoning(template, marked, self._tools.is_harmony)
        self.tool_format = self._tools.format
        self.markers = self.tool_format.markers + (marked.markers if marked else ())
        how = "by the template" if self._tools.lists_tools else "in the system message"
        self.summary = f"tools are described {how}, and called as {self._tools.name}"
        self.summary += "; reasoning is split from content" if marked else ""

    def render(self, chat: Conversation, checkpoint: Checkpoint = lambda: None) -> RenderedChat:
        images, numbers = chat.images, itertools.count()
        messages = [template_message(message, numbers) for message in chat.messages]
        tools = chat.callable_tools()
        # With `tool_choice: none`, a model that saw the tools would still try to call them.
        offered = [template_tool(tool) for tool in chat.tools] if tools else []
        kwargs = self._kwargs(chat)
        messages = self._tools.rewrite(messages)
        messages = self._roles.fit(self._tools.fit_images(messages) if images else messages)
        if offered:
            messages, shown = self._tools.offer(messages, offered, chat.requires_call)
            messages, kwargs = self._roles.fit(messages), kwargs | shown
        continues = chat.continue_final_message
        begun = messages[-1]["content"] if continues else None
        # Tools' results may have changed their order.
        order = [n for m in messages for n in image_numbers(m["content"])] if images else []
        messages = self._reasoning.fit_history(messages)
        text = self._template.render(
            messages, kwargs, chat.add_generation_prompt and not continues, continues, checkpoint
        )
        require_all_shown(text, len(images))
        text, thinking = self._reasoning.settle(text, begun, kwargs)
        thinking = thinking and replace(thinking, budget_tokens=chat.thinking_budget_tokens)
        several, is_restricted = chat.allows_several_calls, len(tools) < len(chat.tools)
        use = ToolUse(self.tool_format, tools, chat.requires_call, several, is_restricted)
        channels = Channels(is_begun=continues, splits_reasoning=bool(self._reasoning.format))
        expected = ExpectedParts(
            thinking, use if tools else None, channels if self._tools.is_harmony else None
        )
        return RenderedChat(text, expected, [images[number] for number in order])

    def _kwargs(self, chat: Conversation) -> Json:
        """The request's own arguments win, then its other fields, and then the server's."""
        asked: Json = {}
        if effort := chat.reasoning_effort:
            asked = {
                "reasoning_effort": self._reasoning.fit_effort(effort),
                "enable_thinking": effort != "none",
            }
        if chat.may_think is not None:
            asked["enable_thinking"] = chat.may_think
        kwargs: Json = {}
        for given in (self._default_kwargs, asked, chat.template_kwargs):
            switches = (given[name] for name in _SWITCHES if isinstance(given.get(name), bool))
            if (is_on := next(switches, None)) is not None:
                kwargs |= dict.fromkeys(_SWITCHES, is_on)
            kwargs |= given
        return kwargs
