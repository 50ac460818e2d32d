"""The table of tool-call formats. To add one, subclass ToolFormat and give it a row."""

from collections.abc import Mapping
from types import MappingProxyType

from router.chat.json_calls import JsonCalls
from router.chat.tool_format import ToolFormat

# By `tool_call_parser`, with vLLM's names. The first that a chat template writes is its default.
TOOL_FORMATS: Mapping[str, ToolFormat] = MappingProxyType(
    {
        "hermes": JsonCalls("arguments", "\n", "<tool_call>", "</tool_call>"),
        "llama3_json": JsonCalls("parameters", "; ", "<|python_tag|>"),
    }
)
# What a model is taught in its system message, if its template writes none of them.
TAUGHT_FORMAT = "hermes"
