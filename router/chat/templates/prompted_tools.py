"""Tools for a model whose chat template knows none: they are written into plain messages."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from router.chat.templates.history import with_calls_as_content
from router.chat.templates.template import TemplateMessage
from router.chat.tools.base import ToolFormat


def describe_tools(
    messages: list[TemplateMessage], tools: Sequence[Any], format: ToolFormat, is_required: bool
) -> list[TemplateMessage]:
    example = format.write("function_name", '{"parameter": "value"}')
    text = "\n".join(
        [
            "You can call these functions. Each is given with a JSON schema of its parameters:",
            *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            f"\nTo call a function, write:\n{example}\n",
            "You must call a function now." if is_required else "If none is needed, just answer.",
        ]
    )
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def spell_out_calls(messages: list[TemplateMessage], format: ToolFormat) -> list[TemplateMessage]:
    """Earlier calls become the assistant's text, and their results one turn of the user's."""
    plain: list[TemplateMessage] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role == "tool":
            texts = (f"<tool_response>\n{result['content']}\n</tool_response>" for result in run)
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += run
    return with_calls_as_content(plain, format)
