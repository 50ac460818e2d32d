"""Fits a chat's order of roles to what its template takes, found by rendering sample chats.

A message is changed where it stands, and never moved. An agent's next turn then begins with the
same prompt as its last one, and finds that in the prefix cache.
"""

import itertools

from router.chat.template import ChatTemplate, TemplateMessage
from router.errors import ApiError


class TemplateRoles:
    def __init__(self, template: ChatTemplate) -> None:
        def shows(*roles: str) -> bool:
            chat = [{"role": role, "content": f"Text {at}."} for at, role in enumerate(roles)]
            try:
                text = template.render(chat, {})
            except ApiError:
                return False
            return all(message["content"] in text for message in chat)

        # A template that cannot show even this is left to say what it lacks.
        is_probed = shows("user")
        self._has_developer = "developer" in template.source
        self._has_system = not is_probed or shows("system", "user")
        self._has_later_system = not is_probed or (
            shows("system", "system", "user") and shows("user", "assistant", "system", "user")
        )
        self._needs_alternation = is_probed and not shows("user", "user")
        self._needs_user = is_probed and not shows("system", "assistant")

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
        return leading + (_joined(rest) if self._needs_alternation else rest)


def _as(role: str, message: TemplateMessage) -> TemplateMessage:
    return message | {"role": role}


def _joined(messages: list[TemplateMessage]) -> list[TemplateMessage]:
    """Joins each run of one role's plain messages."""

    def kind(numbered: tuple[int, TemplateMessage]) -> object:
        index, message = numbered
        return index if "tool_calls" in message or message["role"] == "tool" else message["role"]

    runs = ([m for _, m in run] for _, run in itertools.groupby(enumerate(messages), kind))
    return [run[-1] | {"content": "\n\n".join(m["content"] for m in run)} for run in runs]
