"""From a chat to its prompt, in the way of this model's template."""

from router.api.requests import ChatBody
from router.chat import prompted_tools
from router.chat.reasoning import REASONING_FORMATS, ReasoningFormat, Thinking
from router.chat.splitter import Expected, ToolUse
from router.chat.template_probe import TemplateTools
from router.frontend.tokenizer import Tokenizer


class ChatRenderer:
    """What a template can do is found by rendering a sample chat, never by a model's name."""

    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoner: str | None) -> None:
        """The last two name a format. None: the template's own."""
        self._tokenizer = tokenizer
        self._tools = TemplateTools(tokenizer, tool_parser)
        template = tokenizer.template_source
        marked = (format for format in REASONING_FORMATS.values() if format.closing in template)
        self._reasoning = REASONING_FORMATS.get(reasoner) if reasoner else next(marked, None)
        self.markers = self._tools.format.markers
        if self._reasoning:
            self.markers += (self._reasoning.opening, self._reasoning.closing)
        how = "by the template" if self._tools.lists_tools else "in the system message"
        self.summary = f"tools are described {how}, and called as {self._tools.name}"
        self.summary += "; reasoning is split from content" if self._reasoning else ""

    def render(self, chat: ChatBody) -> tuple[str, Expected]:
        messages = [message.for_template() for message in chat.messages]
        tools, is_required = chat.callable_tools()
        # With `tool_choice: none`, a model that saw the tools would still try to call them.
        offered = [tool.for_template() for tool in chat.tools] if tools else []
        kwargs = dict(chat.chat_template_kwargs)
        if chat.reasoning_effort:
            kwargs.setdefault("reasoning_effort", chat.reasoning_effort)
        if chat.reasoning_effort == "none":
            kwargs.setdefault("enable_thinking", False)
        messages = self._tools.rewrite(messages)
        if offered and self._tools.lists_tools:
            kwargs["tools"] = offered
        elif offered:
            messages = prompted_tools.describe_tools(
                messages, offered, self._tools.format, is_required
            )
        continues = chat.continue_final_message
        text = self._tokenizer.render_chat(
            messages, chat.add_generation_prompt and not continues, continues, kwargs
        )
        thinking = None
        if self._reasoning:
            begun = messages[-1]["content"] if continues else None
            may_think = kwargs.get("enable_thinking") is not False
            text, thinking = _settle_thinking(text, begun, self._reasoning, may_think)
        several = chat.parallel_tool_calls and isinstance(chat.tool_choice, str)  # Named: one call.
        use = ToolUse(self._tools.format, tools, is_required, several)
        return text, Expected(thinking, use if tools else None)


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
