"""The forms in which templates take a chat's earlier calls. Each function makes one of them."""

import itertools
import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from router.chat.templates.template import TemplateMessage
from router.chat.tools.base import ToolFormat


def with_linked_results(
    messages: list[TemplateMessage], format: ToolFormat
) -> list[TemplateMessage]:
    """Gives calls the ids that the model expects, and puts their results in the calls' order.

    So a client may keep any ids, such as those of another provider. Many templates show no ids, and
    then only the order tells the model which result belongs to which call.
    """
    linked: list[TemplateMessage] = []
    calls = _OpenCalls(format)
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            linked += calls.answered_by(run)
        else:
            linked += calls.made_in([*run])
    return linked


class _OpenCalls:
    """The assistant's latest calls, as far as they have no result yet."""

    def __init__(self, format: ToolFormat) -> None:
        self._format, self._count = format, 0
        self._ids: OrderedDict[int, Any] = OrderedDict()  # Each call's number leads to its new id.
        self._numbers: dict[str, deque[int]] = defaultdict(deque)  # Clients may repeat an id.

    def made_in(self, run: list[TemplateMessage]) -> list[TemplateMessage]:
        if any("tool_calls" in message for message in run):
            self._ids.clear()
            self._numbers.clear()
        return [
            m | {"tool_calls": [*map(self._open, m["tool_calls"])]} if "tool_calls" in m else m
            for m in run
        ]

    def answered_by(self, results: Iterable[TemplateMessage]) -> list[TemplateMessage]:
        """A result whose id names no open call answers the first that is left."""
        answers, strays = {}, []
        for result in results:
            numbers = self._numbers.get(result.get("tool_call_id", ""))
            if numbers and (number := numbers.popleft()) in self._ids:
                answers[number] = result | {"tool_call_id": self._ids.pop(number)}
            else:
                strays.append(result)
        matched = min(len(strays), len(self._ids))
        for result in strays[:matched]:
            number, call_id = self._ids.popitem(last=False)
            answers[number] = result | {"tool_call_id": call_id}
        return [*(answers[number] for number in sorted(answers)), *strays[matched:]]

    def _open(self, call: dict[str, Any]) -> dict[str, Any]:
        number, given = self._count, call["id"]
        self._count += 1
        own = self._format.call_id(call["function"]["name"], number)
        self._ids[number] = own or (given if given != "" else f"call_{number}")
        self._numbers[str(given)].append(number)
        return call | {"id": self._ids[number]}


def in_harmony(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """gpt-oss's template shows one call of a message, and names a result after the latest call.

    It shows the text before a call as reasoning, and refuses a message that has both.
    """
    called = {call["id"] for message in messages for call in message.get("tool_calls", ())}
    results = {m["tool_call_id"]: m for m in messages if m.get("tool_call_id") in called}
    fitted: list[TemplateMessage] = []
    for message in one_call_each(messages):
        if calls := message.get("tool_calls"):
            if message["content"] and (reasoning := message.get("thinking")):
                both = f"{reasoning}\n\n{message['content']}"
                message = message | {"content": "", "thinking": both}
            fitted += filter(None, [message, results.get(calls[0]["id"])])
        elif results.get(message.get("tool_call_id")) is not message:
            fitted.append(message)
    return fitted


def with_text_before_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Gemma 4's template would put a message's text after its results, and end the turn there."""
    apart = []
    for message in messages:
        if message["content"] and (calls := message.get("tool_calls")):
            apart.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {"role": "assistant", "content": "", "tool_calls": calls}
        apart.append(message)
    return apart


def without_text_beside_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    return [m | {"content": ""} if "tool_calls" in m else m for m in messages]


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
