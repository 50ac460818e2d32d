"""The table of API dialects. To add one, write a Dialect and give it a row.

All dialects share the check of the API key (middleware.py), and the description of an error in
/openapi.json (openapi.py).
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from router.api.dialect import Dialect
from router.api.openai.chat import CHAT
from router.api.openai.completions import COMPLETIONS
from router.api.openai.responses import RESPONSES

DIALECTS: Mapping[str, Dialect[Any]] = MappingProxyType(
    {
        "/v1/completions": COMPLETIONS,
        "/v1/chat/completions": CHAT,
        "/v1/responses": RESPONSES,
    }
)
