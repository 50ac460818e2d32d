"""The forms in which templates take a chat's earlier calls. Each function makes one of them."""

import json
from collections.abc import Callable
from typing import Any

from router.chat.template import TemplateMessage
from router.chat.tools.base import ToolFormat


def with_text_arguments(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """DeepSeek's templates join the arguments to a string."""
    return _with_arguments(messages, _text)


def with_object_arguments(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Some templates go through the keys, and so fail on what a model once wrote badly."""
    return _with_arguments(messages, lambda a: {"arguments": a} if isinstance(a, str) else a)


def one_call_each(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Llama 3's template refuses a message with several calls."""
    single = []
    for message in messages:
        first, *others = message.get("tool_calls") or [None]
        single.append(message | {"tool_calls": [first]} if others else message)
        single += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in others]
    return single


def with_calls_as_content(
    messages: list[TemplateMessage], format: ToolFormat
) -> list[TemplateMessage]:
    plain = []
    for message in messages:
        if calls := message.get("tool_calls"):
            texts = [message["content"], written(calls, format)]
            message = {"role": message["role"], "content": "\n".join(filter(None, texts))}
        plain.append(message)
    return plain


def written(calls: list[dict[str, Any]], format: ToolFormat) -> str:
    functions = (call["function"] for call in calls)
    return format.write_all([(each["name"], _text(each["arguments"])) for each in functions])


def _text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def _with_arguments(
    messages: list[TemplateMessage], convert: Callable[[Any], Any]
) -> list[TemplateMessage]:
    def converted(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        return call | {"function": function | {"arguments": convert(function["arguments"])}}

    return [
        m | {"tool_calls": list(map(converted, m["tool_calls"]))} if m.get("tool_calls") else m
        for m in messages
    ]
