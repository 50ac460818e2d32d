"""Seeded fuzzing of all that a body passes before a worker sees it. Set FUZZ_ROUNDS for more."""

import json
import os
import random

import pytest

from benchmarks.heavy_requests import agents_chat
from engine.models.hf_config import GenerationDefaults
from engine.models.tokenizer import read_tokenizer
from router import client_json
from router.adapter_table import AdapterTable
from router.api.json_pieces import JsonArray, JsonString, encode_pieces
from router.api.registry import dialects
from router.api.tokenize import detokenize, tokenize
from router.config import RouterConfig, RouterSettings, ServedModel
from router.errors import ApiError
from router.frontend.generation import Generation
from router.frontend.input_processor import InputProcessor, PoolTokens
from router.frontend.models import Models
from tests.support.models import HERMES_TEMPLATE, VOCAB, byte_tokenizer
from tests.support.responses import LocalResponses

DIALECTS = dialects(LocalResponses(RouterConfig()))
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500))
SCALARS = [None, True, False, 0, -1, 1, 3, 299, 300, 2**63, 10**30, 0.5, 1e308, "", "a", "🦀"]
SCALARS += ['"', "\\", '\\"', "[{,:", "\0", "object", "user", "function", "required", "{}", "#"]
SCHEMA = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
CALL = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]}
DOCUMENT = {"type": "document", "source": {"type": "content", "content": "a"}}
BODIES = {
    "/v1/completions": {"prompt": ["a", "b"], "echo": True, "logprobs": 1, "guided_json": SCHEMA},
    "/v1/chat/completions": agents_chat(400, 2) | {"tool_choice": "required", "stop": ["a"]},
    "/v1/responses": {
        "input": [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}, CALL],
        "tools": [
            {"type": "function", "name": "f", "parameters": SCHEMA, "strict": True},
            NAMESPACE,
        ],
        "tool_choice": {"type": "allowed_tools", "tools": [{"type": "custom", "name": "g"}]},
    },
    "/v1/messages": {
        "max_tokens": 5,
        "system": [{"type": "text", "text": "a"}],
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [DOCUMENT]}]},
        ],
        "tools": [{"name": "f", "input_schema": SCHEMA, "strict": True}],
    },
    "/tokenize": agents_chat(400, 1) | {"return_token_strs": True},
    "/detokenize": {"tokens": [1, 200, 256]},
}


def random_value(rng, depth=3):
    kind = rng.randrange(4) if depth else 0
    if kind < 2:
        return rng.choice(SCALARS)
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if kind == 2 else {str(rng.choice(SCALARS)): item for item in items}


def mutated(rng, value, names):
    if not (value and isinstance(value, dict | list)) or rng.random() < 0.1:
        return random_value(rng)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and rng.random() < 0.3:
        key = rng.choice(names)
    value[key] = mutated(rng, value.get(key) if isinstance(value, dict) else value[key], names)
    return value


def counts(value):
    """Returns the values, the nodes and the depth that `measure` should find."""
    if not isinstance(value, dict | list):
        return 1, 0, 0
    inner = [*map(counts, value.values() if isinstance(value, dict) else value)] or [(1, 0, 0)]
    values, nodes, depths = zip(*inner, strict=True)
    keys = len(value) if isinstance(value, dict) else 0
    return 1 + sum(values), 1 + keys + sum(nodes), 1 + max(depths)


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    byte_tokenizer().save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    model = ("m",), VOCAB, 1 << 14, GenerationDefaults(), read_tokenizer(folder), HERMES_TEMPLATE
    return InputProcessor(ServedModel(*model))


@pytest.mark.parametrize("path", BODIES)
def test_any_body_is_prepared_or_refused(processor, path):
    models = Models([processor], dict, AdapterTable(RouterSettings(RouterConfig(), ())))

    def prepare(data):
        if route := {"/tokenize": tokenize, "/detokenize": detokenize}.get(path):
            return json.loads(b"".join(encode_pieces(route(models, data, lambda: None))))
        request = DIALECTS[path].to_request(body := DIALECTS[path].parse(data))
        prepared = processor.prepare(request, PoolTokens(None, None), lambda: None)
        return DIALECTS[path].encoder(body, Generation("id", request, prepared))

    names = [name for each in DIALECTS.values() for name in each.body_type.__struct_fields__]
    names += ["type", "properties", "items", "enum", "anyOf", "$ref", "$defs", "required"]
    names += ["propertyNames", "patternProperties", "oneOf", "discriminator", "pattern", "format"]
    rng, statuses = random.Random(path), set()
    for _ in range(ROUNDS):
        body = BODIES[path]
        for _ in range(rng.randint(1, 3)):
            body = mutated(rng, body, names)
        data = bytearray(json.dumps(body, ensure_ascii=rng.random() < 0.5).encode())
        if rng.random() < 0.1:
            data[rng.randrange(len(data))] = rng.randrange(256)
        try:
            prepare(bytes(data))
            statuses.add(200)
        except ApiError as error:
            statuses.add(error.status)
    assert {200, 400} <= statuses <= {200, 400, 404}


def test_values_are_counted_rightly_wherever_the_pieces_are_cut(monkeypatch):
    rng = random.Random(0)
    for _ in range(ROUNDS):
        monkeypatch.setattr(client_json, "_PIECE_BYTES", rng.randint(1, 9))
        value = random_value(rng, 4)
        assert client_json.measure(json.dumps(value).encode()) == (*counts(value), False)


def test_growing_json_is_the_json_of_its_parts(monkeypatch):
    monkeypatch.setattr("router.api.json_pieces.PIECE_BYTES", 7)
    rng, array, string, items, text = random.Random(0), JsonArray(), JsonString(), [], ""
    for _ in range(100):
        earlier = {"a": array.copy(), "\0": [string.copy()]}, {"a": items, "\0": [text]}
        more, suffix = [random_value(rng) for _ in range(rng.randrange(3))], str(random_value(rng))
        array.extend(more)
        string.extend(suffix)
        items, text = items + more, text + suffix
        assert json.loads(b"".join(encode_pieces([array, string]))) == [items, text]
        assert json.loads(b"".join(encode_pieces(earlier[0]))) == earlier[1]
