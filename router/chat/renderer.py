"""From a chat to its prompt, in the form that the model's template needs."""

from router.chat import prompted_tools
from router.chat.conversation import Conversation
from router.chat.reasoning import REASONING_FORMATS, ReasoningFormat, Thinking
from router.chat.splitter import ExpectedParts, ToolUse
from router.chat.template import ChatTemplate, template_message, template_tool
from router.chat.template_probe import TemplateTools
from router.executor import Checkpoint


class ChatRenderer:
    """What a template can do is found by rendering a sample chat, never by a model's name."""

    def __init__(
        self, template: ChatTemplate, tool_parser: str | None, reasoning_parser: str | None
    ) -> None:
        """A parser that is None is found from the template."""
        self._template = template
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
        kwargs = dict(chat.template_kwargs)
        if chat.reasoning_effort:
            kwargs.setdefault("reasoning_effort", chat.reasoning_effort)
        if chat.reasoning_effort == "none":
            kwargs.setdefault("enable_thinking", False)
        messages = self._tools.rewrite(messages)
        if offered and self._tools.lists_tools:
            kwargs["tools"] = offered
        elif offered:
            messages = prompted_tools.describe_tools(
                messages, offered, self._tools.format, chat.requires_call
            )
        continues = chat.continue_final_message
        text = self._template.render(
            messages, kwargs, chat.add_generation_prompt and not continues, continues, checkpoint
        )
        thinking = None
        if self._reasoning:
            begun = messages[-1]["content"] if continues else None
            may_think = kwargs.get("enable_thinking") is not False
            text, thinking = _settle_thinking(text, begun, self._reasoning, may_think)
        use = ToolUse(self._tools.format, tools, chat.requires_call, chat.allows_several_calls)
        return text, ExpectedParts(thinking, use if tools else None)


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
