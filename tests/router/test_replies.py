import json

import msgspec
import pytest

from router.answer import Piece
from router.api.replies import ReplyFormat
from router.api.schema import ChatBody, CompletionBody, StreamOptions

BODIES = [ChatBody(messages=[], stream=True), CompletionBody(prompt="", stream=True)]


def chunk(body, piece, **fields):
    events = ReplyFormat("id", "<text>", msgspec.structs.replace(body, **fields)).events(piece)
    assert events.startswith(b"data: ") and events.endswith(b"\n\n") and events.count(b"\n") == 2
    return json.loads(events.removeprefix(b"data: ")) | {"created": 0}


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("text", ["", "<text>", '"\\\n\n🦀\x00'])
def test_a_middle_chunk_is_the_same_with_or_without_token_ids(body, include_usage, text):
    piece, options = Piece(7, text, None, (1, 2), 3, 0), StreamOptions(include_usage)
    full = chunk(body, piece, stream_options=options, return_token_ids=True)
    assert full["choices"][0].pop("token_ids") == [7]
    assert chunk(body, piece, stream_options=options) == full


@pytest.mark.parametrize("body", BODIES)
def test_continuous_usage_counts_in_every_chunk(body):
    pieces = [Piece(7, "a", None, (1, 2), count, 0) for count in (1, 2, 3)]
    chunks = [chunk(body, piece, stream_options=StreamOptions(True, True)) for piece in pieces]
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == [3, 4, 5]
