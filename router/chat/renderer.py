"""From a chat to its prompt, in the form that the model's template needs."""

from msgspec.structs import replace

from router.chat import prompted_tools
from router.chat.conversation import Conversation
from router.chat.reasoning import REASONING_FORMATS, ReasoningFormat, Thinking
from router.chat.roles import TemplateRoles
from router.chat.splitter import ExpectedParts, ToolUse
from router.chat.template import ChatTemplate, template_message, template_tool
from router.chat.template_probe import TemplateTools
from router.client_json import Json
from router.executor import Checkpoint

_SWITCHES = ("enable_thinking", "thinking")  # Templates know one name or the other.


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
        self._tools = TemplateTools(template, tool_parser)
        if reasoning_parser:
            self._reasoning = REASONING_FORMATS.get(reasoning_parser)
        else:
            marked = (f for f in REASONING_FORMATS.values() if f.closing in template.source)
            self._reasoning = next(marked, None)
        self.markers = self._tools.format.markers
        if self._reasoning:
            self.markers += (self._reasoning.opening, self._reasoning.closing)
        how = "by the template" if self._tools.lists_tools else "in the system message"
        self.summary = f"tools are described {how}, and called as {self._tools.name}"
        self.summary += "; reasoning is split from content" if self._reasoning else ""

    def render(
        self, chat: Conversation, checkpoint: Checkpoint = lambda: None
    ) -> tuple[str, ExpectedParts]:
        messages = [template_message(message) for message in chat.messages]
        tools = chat.callable_tools()
        # With `tool_choice: none`, a model that saw the tools would still try to call them.
        offered = [template_tool(tool) for tool in chat.tools] if tools else []
        kwargs = self._kwargs(chat)
        messages = self._roles.fit(self._tools.rewrite(messages))
        if offered and self._tools.lists_tools:
            kwargs["tools"] = offered
        elif offered:
            format, is_required = self._tools.format, chat.requires_call
            messages = prompted_tools.describe_tools(messages, offered, format, is_required)
            messages = self._roles.fit(messages)
        continues = chat.continue_final_message
        text = self._template.render(
            messages, kwargs, chat.add_generation_prompt and not continues, continues, checkpoint
        )
        thinking = None
        if self._reasoning:
            begun = messages[-1]["content"] if continues else None
            may_think = kwargs.get("enable_thinking") is not False
            text, thinking = _settle_thinking(text, begun, self._reasoning, may_think)
            thinking = thinking and replace(thinking, budget_tokens=chat.thinking_budget_tokens)
        several, is_restricted = chat.allows_several_calls, len(tools) < len(chat.tools)
        use = ToolUse(self._tools.format, tools, chat.requires_call, several, is_restricted)
        return text, ExpectedParts(thinking, use if tools else None)

    def _kwargs(self, chat: Conversation) -> Json:
        """The request's own arguments win, then its other fields, and then the server's."""
        asked: Json = {}
        if effort := chat.reasoning_effort:
            asked = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if chat.may_think is not None:
            asked["enable_thinking"] = chat.may_think
        kwargs: Json = {}
        for given in (self._default_kwargs, asked, chat.template_kwargs):
            switches = (given[name] for name in _SWITCHES if isinstance(given.get(name), bool))
            if (is_on := next(switches, None)) is not None:
                kwargs |= dict.fromkeys(_SWITCHES, is_on)
            kwargs |= given
        return kwargs


def _settle_thinking(
    prompt: str, begun: str | None, format: ReasoningFormat, may_think: bool
) -> tuple[str, Thinking | None]:
    """`begun` is the start of the answer, if the client has written one.

    Only the prompt's very end counts, so that a marker in a user's text means nothing.
    """
    if begun and begun.strip():
        is_open = begun.rfind(format.opening) > begun.rfind(format.closing)
        return prompt, Thinking(format, is_open=True) if is_open else None
    end = prompt.rstrip()
    if end.endswith(format.closing):
        return prompt, None
    is_open = end.endswith(format.opening)
    if may_think:
        return prompt, Thinking(format, is_open)
    # The template knows no `enable_thinking`, so the model is shown its reasoning as over.
    return f"{end if is_open else prompt + format.opening}\n\n{format.closing}\n\n", None
