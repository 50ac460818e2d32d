"""The HTTP API of a live cluster, through the official client where it can say the thing."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.clusters import eventually
from tests.support.models import BOS, EOS, SECOND_EOS, VOCAB, byte_tokenizer, random_prompt

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "héllo 🦀"}]
GREEDY = {
    "model": "tiny",
    "temperature": 0,
    "extra_body": {"ignore_eos": True, "return_token_ids": True},
}


def text_of(token_ids):
    return TOKENIZER.decode(token_ids, skip_special_tokens=True)


def test_a_chat_streams_the_text_that_it_returns_whole(cluster, oracle):
    prompt = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert prompt.count(BOS) == 1
    expected = oracle.greedy(prompt, 150)
    assert any(ord(c) > 127 and c != "\ufffd" for c in text_of(expected))
    create = cluster.client.chat.completions.create
    whole = create(messages=HELLO, max_completion_tokens=150, max_tokens=3, **GREEDY)
    assert whole.prompt_token_ids == prompt
    assert (whole.choices[0].message.content, whole.choices[0].token_ids) == (
        text_of(expected),
        expected,
    )

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(messages=HELLO, max_tokens=150, **options, **GREEDY)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == text_of(expected)
    assert [token for choice in choices for token in choice.token_ids] == expected
    assert [choice.finish_reason for choice in choices] == [None] * 149 + ["length"]
    assert (choices[0].delta.role, chunks[0].object, last.choices) == (
        "assistant",
        "chat.completion.chunk",
        [],
    )
    for usage in (whole.usage, last.usage):
        counts = (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens)
        assert counts == (len(prompt), 150, len(prompt) + 150)


def test_the_sdks_stream_helper_builds_the_same_message(cluster):
    completions = cluster.client.chat.completions
    with completions.stream(messages=HELLO, max_tokens=20, **GREEDY) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message.content
    assert (
        streamed
        == completions.create(messages=HELLO, max_tokens=20, **GREEDY).choices[0].message.content
    )


def test_a_prompt_may_be_text_or_token_ids_alone_or_in_a_list(cluster, oracle):
    token_ids = TOKENIZER.encode("abc")
    expected = oracle.greedy(token_ids, 16)
    for prompt in ("abc", ["abc"], token_ids, [token_ids]):
        choice = cluster.client.completions.create(prompt=prompt, **GREEDY).choices[0]
        assert (choice.text, choice.token_ids, choice.finish_reason) == (
            text_of(expected),
            expected,
            "length",
        )
    chunks = cluster.client.completions.create(prompt="abc", stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text_of(expected)


def test_messages_are_normalised_before_the_template(cluster):
    def prompt(messages, **fields):
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **fields}
        return text_of(
            cluster.http.post("/v1/chat/completions", json=body).json()["prompt_token_ids"]
        )

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    chat = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None}]
    assert (
        prompt(chat, chat_template_kwargs={"greeting": "!"})
        == "[system]a\nb\n[assistant]\n[assistant]!"
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.runs_on("ipc", "mooncake")
def test_a_stop_string_ends_the_answer_and_is_not_shown(cluster, oracle, stream):
    token_ids = TOKENIZER.encode("stop")
    text = text_of(oracle.greedy(token_ids, 100))
    stop = next(text[i : i + 2] for i in range(10, len(text)) if text[i : i + 2].isascii())
    options = {"prompt": "stop", "max_tokens": 400, "stop": ["never", stop], "stream": stream}
    reply = cluster.client.completions.create(**options, **GREEDY)
    choices = [chunk.choices[0] for chunk in (reply if stream else [reply])]
    assert "".join(choice.text for choice in choices) == text[: text.index(stop)]
    assert choices[-1].finish_reason == "stop"
    cluster.wait_until_clean()


@pytest.mark.parametrize("eos", [EOS, SECOND_EOS])
@pytest.mark.runs_on("ipc", "mooncake")
def test_every_eos_id_ends_an_answer_even_as_its_first_token(cluster, oracle, eos):
    def first_eos(tokens):
        return next((token for token in tokens[1:] if token in (EOS, SECOND_EOS)), None)

    prompts = (random_prompt(5, seed) for seed in range(200))
    prompt = next(p for p in prompts if first_eos([0, *oracle.greedy(p, 30)]) == eos)
    expected = oracle.greedy(prompt, 30)
    expected = expected[: expected.index(eos) + 1]
    for given in (0, len(expected) - 1):
        [choice] = cluster.complete(prompt + expected[:given], 40, ignore_eos=False)["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (expected[given:], "stop")
    cluster.wait_until_clean()


@pytest.mark.runs_on("ipc", "mooncake")
def test_stop_token_ids_and_a_tiny_temperature(cluster, oracle):
    expected = oracle.greedy([9, 9], 10)
    tokens = cluster.tokens([9, 9], 10, stop_token_ids=[expected[5]], temperature=1e-9)
    assert tokens == expected[: expected.index(expected[5]) + 1]
    assert cluster.tokens([9, 9], 10, temperature=2, top_k=1) == expected


def test_fields_that_ask_for_nothing_and_unknown_ones_pass(cluster):
    idle = {"n": 1, "stop": None, "logprobs": None, "presence_penalty": 0, "top_k": -1, "user": "u"}
    assert len(cluster.tokens("a", 3, model="alias", made_up=1, seed=-1, **idle)) == 3


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [VOCAB]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [2**70]}, "prompt"),
        ({"prompt": ["a", [1]]}, "prompt"),
        ({"prompt": [[1], []]}, "prompt"),
        ({"prompt": ["a"] * 9, "n": 128}, "prompt"),
        ({"prompt": [VOCAB], "echo": True}, "prompt"),
        ({"prompt": [1, "b"]}, "prompt"),
        ({"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        ({"seed": 2**70}, "seed"),
        ({"max_tokens": 10**399}, "max_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "five"}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop": [1]}, "stop"),
        ({"n": 0}, "n"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
        ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        ({"logit_bias": {"x": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"min_p": 1.1}, "min_p"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HELLO, "echo": True}, "echo"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tools": [{"type": "custom"}]}, "tools"),
        ({"frequency_penalty": 2.5}, "frequency_penalty"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "pilot", "content": "x"}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages"),
        (
            {"messages": HELLO, "chat_template_kwargs": {"chat_template": "x"}},
            "chat_template_kwargs",
        ),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools"),
    ],
)
def test_a_bad_field_is_named_before_any_header_of_a_stream(cluster, fields, param):
    route = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
    response = cluster.http.post(route, json={"prompt": "a", "stream": True} | fields)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (
        400,
        "invalid_request_error",
        param,
    )


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"a":' + b"[" * 99999],
    ids=range(5),
)
def test_a_body_that_is_not_a_json_object_gets_400(cluster, body):
    assert cluster.http.post("/v1/completions", content=body).status_code == 400


def test_a_huge_body_gets_413(cluster):
    assert cluster.http.post("/v1/completions", content=b" " * (17 << 20)).status_code == 413


@pytest.mark.parametrize(
    ("prompt", "max_tokens"), [([1] * 512, 1), ([1] * 500, 13), ("a" * 10**6, 1)], ids=range(3)
)
def test_too_long_a_request_gets_the_customary_error(cluster, prompt, max_tokens):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 512") as refusal:
        cluster.client.completions.create(model="tiny", prompt=prompt, max_tokens=max_tokens)
    assert refusal.value.code == "context_length_exceeded"


def test_an_endless_chat_is_refused_without_being_rendered(cluster):
    response = cluster.http.post("/v1/chat/completions", json={"messages": HELLO * 513})
    assert "your chat has 513 messages" in response.json()["error"]["message"]


def test_models_health_and_unknown_routes(cluster):
    assert [model.id for model in cluster.client.models.list()] == ["tiny", "alias"]
    assert cluster.client.models.retrieve("alias").max_model_len == 512
    with pytest.raises(openai.NotFoundError, match="tiny, alias"):
        cluster.client.completions.create(model="gpt", prompt="a")
    replies = [cluster.http.get(path) for path in ("/health", "/ready", "/nope", "/v1/completions")]
    assert [reply.status_code for reply in replies] == [200, 200, 404, 405]
    assert "/nope" in replies[2].json()["error"]["message"]
    assert len({reply.headers["x-request-id"] for reply in replies}) == 4


@pytest.mark.runs_on("ipc", "mooncake")
def test_tokenize_and_detokenize(cluster):
    def post(route, **body):
        return cluster.http.post(route, json=body).json()

    text = "héllo 🦀" * 100  # This is longer than the context.
    counted = post("/tokenize", prompt=text, return_token_strs=True)
    assert counted["tokens"] == TOKENIZER.encode(text)
    assert (counted["count"], counted["max_model_len"]) == (1101, 512)
    assert counted["token_strs"][:2] == ["<s>", "h"]
    assert post("/detokenize", tokens=counted["tokens"]) == {"prompt": f"<s>{text}"}
    chat = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}]}
    answer = post("/v1/chat/completions", **chat, max_tokens=1, return_token_ids=True)
    assert post("/tokenize", **chat)["tokens"] == answer["prompt_token_ids"]
    assert post("/tokenize")["error"]["param"] == "prompt"
    assert post("/detokenize", tokens=[VOCAB])["error"]["param"] == "tokens"


def test_cors_lets_in_the_listed_origins_alone(cluster):
    def allowed(method, origin, **headers):
        reply = cluster.http.request(
            method, "/v1/completions", headers={"Origin": origin, **headers}
        )
        assert reply.headers["x-request-id"]
        return reply.headers.get("access-control-allow-origin")

    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    assert allowed("OPTIONS", "https://app.example", **asks) == "https://app.example"
    assert allowed("POST", "https://app.example") == "https://app.example"
    assert allowed("OPTIONS", "https://other.example", **asks) is None
    assert allowed("POST", "https://other.example") is None


def test_metrics_agree_with_usage(cluster):
    names = ["prompt_tokens_total", "generation_tokens_total", "request_success_total"]
    names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
    names += ["e2e_request_latency_seconds_count", "request_queue_time_seconds_count"]

    def read():
        return [cluster.metric(f"vllm:{name}", model_name="tiny") for name in names]

    before = read()
    cluster.tokens_at_once([(random_prompt(10, i), 5) for i in range(10)])
    assert [new - old for new, old in zip(read(), before, strict=True)] == [
        100,
        50,
        10,
        10,
        40,
        10,
        10,
    ]


def hang_up(cluster, delay_s, stream, seed):
    fields = {"prompt": random_prompt(200, seed), "max_tokens": 300, "ignore_eos": True}
    body = json.dumps(fields | {"stream": stream}).encode()
    with socket.create_connection(("127.0.0.1", cluster.base)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        connection.recv(1) if delay_s is None else time.sleep(delay_s)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.runs_on("ipc", "mooncake")
def test_hang_ups_at_any_moment_end_the_work_and_free_both_workers(cluster, oracle, stream):
    started = time.monotonic()
    cluster.tokens(random_prompt(200, f"whole {stream}"), 300)
    latest_s = (time.monotonic() - started) / 3
    chance, finished = random.Random(0), cluster.metric("vllm:request_success_total")
    aborted = cluster.metric("kvbaton_requests_aborted_total")
    delays = [None if stream and i % 4 == 0 else chance.uniform(0, latest_s) for i in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: hang_up(cluster, delays[i], stream, i), range(100)))
    cluster.wait_until_clean()
    eventually(lambda: cluster.metric("kvbaton_requests_aborted_total") > aborted + 50)
    assert cluster.metric("vllm:request_success_total") < finished + 10
    prompt = random_prompt(200, 0)
    assert cluster.tokens(prompt, 8) == oracle.greedy(prompt, 8)


def test_the_pooling_routes_say_that_this_model_does_not_pool(cluster):
    body = {"input": "Hi", "query": "Hi", "queries": "Hi", "documents": ["Ho"]}
    for path in ("/v1/embeddings", "/v1/rerank", "/v2/rerank", "/v1/score"):
        response = cluster.http.post(path, json=body)
        assert response.status_code == 400
        assert "`runner: pooling`" in response.json()["error"]["message"]
