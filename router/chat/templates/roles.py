"""Fits a chat's order of roles to what its template takes, found by rendering sample chats.

A message is changed where it stands, and never moved. An agent's next turn then begins with the
same prompt as its last one, and finds that in the prefix cache.
"""

import itertools

from router.chat.templates.template import ChatTemplate, TemplateMessage

_QUESTION = {"role": "user", "content": "Hello"}
_CALL = {"id": "call00000", "type": "function", "function": {"name": "f", "arguments": {}}}
_ROUND: list[TemplateMessage] = [
    _QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "Done", "tool_call_id": _CALL["id"]},
]
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}  # An empty one would be refused too.


class TemplateRoles:
    def __init__(self, template: ChatTemplate) -> None:
        def shows(*roles: str) -> bool:
            chat = [{"role": role, "content": f"Text {at}."} for at, role in enumerate(roles)]
            text = template.sample(chat)
            return all(message["content"] in text for message in chat)

        # A template that cannot show even this is left to say what it lacks.
        is_probed = shows("user")
        self._has_developer = "developer" in template.source
        self._has_system = not is_probed or shows("system", "user")
        self._has_later_system = not is_probed or (
            shows("system", "system", "user") and shows("user", "assistant", "system", "user")
        )
        # Older Mistrals put the system's text into the last message, but only if it is the user's.
        self._loses_system = shows("user", "assistant") and not shows("system", "user", "assistant")
        self._needs_alternation = is_probed and not shows("user", "user")
        self._needs_user = is_probed and not shows("system", "assistant")
        # Mistral's templates want the user and the assistant to alternate, with calls not counted.
        self._skips_calls = bool(template.sample(_ROUND)) and not template.sample(
            [*_ROUND, _QUESTION]
        )

    def fit(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        if not (self._has_developer and self._has_later_system):
            messages = [_as("system", m) if m["role"] == "developer" else m for m in messages]
        leading = [*itertools.takewhile(lambda m: m["role"] == "system", messages)]
        rest = messages[len(leading) :]
        if not self._has_later_system:
            leading = _joined(leading)
            rest = [_as("user", m) if m["role"] == "system" else m for m in rest]
        if not self._has_system:
            leading, rest = [], [*(_as("user", m) for m in leading), *rest]
        considered = rest[:1] if self._needs_alternation else rest
        if self._needs_user and not any(m["role"] == "user" for m in considered):
            rest = [{"role": "user", "content": ""}, *rest]
        rest = _joined(rest) if self._needs_alternation else rest
        users = [at for at, message in enumerate(rest) if message["role"] == "user"]
        if self._loses_system and leading and users and rest[-1]["role"] != "user":
            asked = [*(_as("user", m) for m in leading), rest[users[-1]]]
            leading, rest[users[-1]] = [], _joined(asked)[0]
        return leading + (_alternating_around_calls(rest) if self._skips_calls else rest)


def _as(role: str, message: TemplateMessage) -> TemplateMessage:
    return message | {"role": role}


def _alternating_around_calls(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Ends each of the assistant's turns with one plain message, and with no more than one."""
    fitted: list[TemplateMessage] = []
    for message in messages:
        last = fitted[-1] if fitted else _QUESTION
        is_plain_answer = last["role"] == "assistant" and "tool_calls" not in last
        if "tool_calls" in message and is_plain_answer:
            texts = (fitted.pop()["content"], message["content"])
            message = message | {"content": "\n\n".join(filter(None, texts))}
        elif message["role"] == "user" and (last["role"] == "tool" or "tool_calls" in last):
            fitted.append(_ACKNOWLEDGEMENT)
        fitted.append(message)
    return fitted


def _joined(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Joins each run of one role's plain messages."""

    def kind(numbered: tuple[int, TemplateMessage]) -> object:
        index, message = numbered
        return index if "tool_calls" in message or message["role"] == "tool" else message["role"]

    runs = ([m for _, m in run] for _, run in itertools.groupby(enumerate(messages), kind))
    return [run[-1] | {"content": "\n\n".join(m["content"] for m in run)} for run in runs]
