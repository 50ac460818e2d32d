"""From a chat to its prompt, in the way of this model's template."""

from typing import Any

from router.api.bodies import ChatBody
from router.chat import teaching
from router.chat.reasoning import REASONING_FORMATS, ReasoningFormat, Thinking
from router.chat.splitter import Expected, ToolUse
from router.chat.tool_format import ToolFormat
from router.chat.tool_formats import TAUGHT_FORMAT, TOOL_FORMATS
from router.errors import ApiError
from router.tokenizer import Tokenizer

_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Shows that the template lists tools.",
        "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}},
    },
}


class ChatStyle:
    """What a template can do is found by rendering a sample chat, never by a model's name."""

    def __init__(self, tokenizer: Tokenizer, tool_parser: str | None, reasoner: str | None) -> None:
        """The last two name a format. None: the template's own."""
        self._tokenizer = tokenizer
        sample = self._render_calls(1)
        written = (name for name, format in TOOL_FORMATS.items() if _shows(sample, format, 1))
        name = tool_parser or next(written, None)
        self._tool_format = TOOL_FORMATS[name or TAUGHT_FORMAT]
        self._knows_tools = name is not None and "Shows that the template lists" in sample
        self._joins_calls = _shows(self._render_calls(2), self._tool_format, 2)
        template = tokenizer.template_source
        marked = (format for format in REASONING_FORMATS.values() if format.closing in template)
        self._reasoning = REASONING_FORMATS.get(reasoner) if reasoner else next(marked, None)
        self.markers = self._tool_format.markers
        if self._reasoning:
            self.markers += (self._reasoning.opening, self._reasoning.closing)
        how = "by the template" if self._knows_tools else "in the system message"
        self.summary = f"tools are described {how}, and called as {name or TAUGHT_FORMAT}"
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
        if not self._knows_tools:
            messages = teaching.spell_out_calls(messages, self._tool_format)
            if offered:
                messages = teaching.describe_tools(
                    messages, offered, self._tool_format, is_required
                )
        else:
            messages = messages if self._joins_calls else _one_call_each(messages)
            kwargs |= {"tools": offered} if offered else {}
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
        use = ToolUse(self._tool_format, tools, is_required, several)
        return text, Expected(thinking, use if tools else None)

    def _render_calls(self, count: int) -> str:
        calls = [
            {
                "id": f"call_000{n}",
                "type": "function",
                "function": {"name": "probe", "arguments": {"n": n}},
            }
            for n in range(1, count + 1)
        ]
        messages: list[dict[str, Any]] = [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": "", "tool_calls": calls},
            *({"role": "tool", "content": "Done", "tool_call_id": call["id"]} for call in calls),
        ]
        try:
            return self._tokenizer.render_chat(messages, True, False, {"tools": [_PROBE_TOOL]})
        except ApiError:
            return ""


def _shows(text: str, format: ToolFormat, number: int) -> bool:
    return "".join(format.write("probe", f'{{"n": {number}}}').split()) in "".join(text.split())


def _one_call_each(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama 3's template refuses a message with several."""
    single = []
    for message in messages:
        first, *others = message.get("tool_calls") or [None]
        single.append(message | {"tool_calls": [first]} if others else message)
        single += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    return single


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
