"""A model's chat template, and the plain dictionaries that templates take."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from engine.errors import ConfigError
from router.chat.conversation import ConversationMessage, EarlierCall
from router.chat.image_marks import marked_text, template_content
from router.chat.tools.base import Tool
from router.client_json import Json, parse_object
from router.errors import ApiError
from router.executor import Checkpoint

TemplateMessage = dict[str, Any]

_CALLS_PER_CHECKPOINT = 256
_PROBE = "Shows the content."
# These are arguments of transformers' own function, through which a client could run a template.
_RESERVED_KWARGS = frozenset(
    [
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "messages",
        "return_assistant_tokens_mask",
        "tokenize",
    ]
)


@contextlib.contextmanager
def _interruptible(checkpoint: Checkpoint) -> Iterator[None]:
    """Reaches the checkpoint from within a template, since some take quadratic time.

    transformers gives a template only plain data, so this thread's trace hook is the one way in.
    """
    calls = itertools.cycle(range(_CALLS_PER_CHECKPOINT))

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        # Only the template's own calls count, because other code may hold a lock.
        if frame.f_back and frame.f_back.f_code.co_filename == "<template>" and not next(calls):
            checkpoint()

    earlier = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


class ChatTemplate:
    def __init__(self, hf_tokenizer: Any, override: str | None) -> None:
        """`override` is the cluster file's template, which replaces the tokenizer's."""
        self._hf_tokenizer = hf_tokenizer
        if override:
            hf_tokenizer.chat_template = override
        self.source = str(hf_tokenizer.chat_template or "")
        self._list_roles: set[str] = set()  # The template takes their content only as a list.
        self._find_list_roles()
        if override:
            try:
                self.render([{"role": "user", "content": "Hello"}], {})
            except ApiError as error:
                raise ConfigError(f"chat_template: {error.__cause__}") from error

    def sample(self, messages: list[TemplateMessage], kwargs: dict[str, Any] | None = None) -> str:
        """Renders a chat that probes the template. Returns nothing if the template refuses it."""
        try:
            return self.render(messages, kwargs or {})
        except ApiError:
            return ""

    def render(
        self,
        messages: list[TemplateMessage],
        kwargs: dict[str, Any],
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        checkpoint: Checkpoint = lambda: None,
    ) -> str:
        if not self.source:
            raise ApiError(
                400,
                "This model has no chat template. Use /v1/completions, or set `chat_template` in"
                " the cluster file.",
                "messages",
            )
        if reserved := sorted(_RESERVED_KWARGS & kwargs.keys()):
            raise ApiError(400, f"`{reserved[0]}` cannot be set here.", "chat_template_kwargs")
        messages = [
            m | {"content": template_content(m["content"], m["role"] in self._list_roles)}
            for m in messages
        ]
        try:
            with _interruptible(checkpoint):
                text = self._hf_tokenizer.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **kwargs,
                )
        except Exception as error:  # A template is a program, and may raise anything.
            reason = str(error).encode(errors="replace").decode()  # It may quote an image's mark.
            raise ApiError(400, f"The chat template failed: {reason}", "messages") from error
        return str(text)

    def _find_list_roles(self) -> None:
        """Some templates of models that see images silently leave out content that is a string."""
        question, answer = ({"role": role, "content": "Hello"} for role in ("user", "assistant"))
        for role, before, after in (
            ("user", [], []),
            ("assistant", [question], [question]),
            ("system", [], [question]),
            ("tool", [question, answer], []),
        ):
            chat = [*before, {"role": role, "content": _PROBE}, *after]
            if _PROBE not in self.sample(chat):
                self._list_roles.add(role)
                if _PROBE not in self.sample(chat):
                    self._list_roles.remove(role)
        if "system" in self._list_roles:
            self._list_roles.add("developer")


def template_message(message: ConversationMessage, image_numbers: Iterator[int]) -> TemplateMessage:
    optional = {
        "name": message.name,
        "tool_calls": [_template_call(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        # Templates look for the reasoning under any of these names.
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
        "thinking": message.reasoning,
    }
    given = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": marked_text(message.content, image_numbers), **given}


def template_tool(tool: Tool) -> Json:
    described = {"description": tool.description} if tool.description else {}
    function = {"name": tool.name, **described, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _template_call(call: EarlierCall) -> Json:
    """Templates expect an object of arguments. What a model once wrote badly stays text."""
    arguments = call.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ApiError):
            arguments = parse_object(arguments.encode())
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
