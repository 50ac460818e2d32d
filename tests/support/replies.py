"""Steering the tiny model, and reading a response through the OpenAI client's own types."""

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from tests.support.models import byte_tokenizer

ID = byte_tokenizer().convert_tokens_to_ids


def scripted(*tokens):
    """Returns fields that make the model write these tokens, none of which may be in its prompt."""
    biases = {ID(token): 100 - 12 * index for index, token in enumerate(tokens)}
    return {"logit_bias": biases, "repetition_penalty": 100, "temperature": 0}


def stream_response(cluster, **options):
    """Returns the events' types and the final response. The client's own types check both."""
    with cluster.client.responses.stream(model="tiny", **options) as stream:
        events = list(stream)
    raw = cluster.client.responses.with_streaming_response.create(
        model="tiny", stream=True, **options
    )
    with raw as response:
        lines = [line.split(": ", 1)[1] for line in response.iter_lines() if line]
    checked = list(map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines[1::2]))
    assert [event.type for event in checked] == lines[::2] == [event.type for event in events]
    assert [event.sequence_number for event in checked] == list(range(len(checked)))
    final = events[-1].response
    for event in events:
        assert getattr(event, "item_id", None) in (None, *(item.id for item in final.output))
    whole = cluster.client.responses.with_raw_response.create(model="tiny", **options)
    whole = Response.model_validate_json(whole.text)

    def items(response):
        return [item.model_dump(exclude={"id", "call_id"}) for item in response.output]

    assert items(whole) == items(checked[-1].response)
    return [event.type.removeprefix("response.") for event in events], final
