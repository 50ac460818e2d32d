"""Images through a real router and its inspector, sent with the official clients."""

import base64
import hashlib
import logging
import random
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import psutil
import pytest
from msgspec.structs import replace

from engine.protocol.messages import Adapter
from engine.vision.inspection import INSPECTOR_MODULE
from tests.router.test_body_fuzz import ROUNDS, mutated
from tests.support.clusters import eventually
from tests.support.image_server import image_server
from tests.support.mcp_server import mcp_server
from tests.support.stand_in_router import answered, stand_in_router
from tests.support.vision import chat_of, data_url, picture

pytestmark = pytest.mark.xdist_group("image routes")  # The inspector takes seconds to start.

WIDE, TALL = picture(1), picture(2, (24, 70), "JPEG")
CHAT = {"model": "m", "max_tokens": 2}
RESPONSE = {"model": "m", "max_output_tokens": 2}


class Routes:
    def __init__(self, served, files, mcp_url):
        self.served, self.files, self.mcp_url = served, files, mcp_url
        self.url, options = (
            f"http://{served[0]}",
            {"api_key": "none", "max_retries": 0, "timeout": 120},
        )
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)

    def ask(self, method, **fields):
        """Returns the reply, and the record that the prefill worker got."""
        return answered(self.served, lambda: method(**fields)), self.served[1].prefilled

    def chat(self, *parts, **fields):
        return self.ask(
            self.openai.chat.completions.create, messages=chat_of(*parts), **CHAT | fields
        )

    def post(self, path, **fields):
        return httpx.post(self.url + path, json=fields, timeout=120, trust_env=False)


@pytest.fixture(scope="module")
def routes(vision_folder, described):
    adapters = Adapter("text", "a", 8, "/a"), Adapter("tower", "b", 8, "/b", changes_tower=True)
    model = replace(described(vision_folder("qwen2_vl")), adapters=adapters)
    with image_server() as files, mcp_server() as (mcp_url, _):
        config = {"allowed_media_domains": ("127.0.0.1",), "mcp_servers": (mcp_url,)}
        with stand_in_router(None, model=model, **config) as served:
            routes = Routes(served, files, mcp_url)
            routes.chat("A text starts no inspector.")
            assert not inspectors()
            with routes.openai, routes.anthropic:
                yield routes
    eventually(lambda: not inspectors())


def inspectors():
    return [each for each in psutil.Process().children() if INSPECTOR_MODULE in each.cmdline()]


def is_inspecting():
    """Tells whether some thread is sending a file to the inspector."""
    return any(frame.f_code.co_name == "_send" for frame in sys._current_frames().values())


def files_of(record):
    return [image.data for image in record.images]


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def image_block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def user(*content):
    return [{"role": "user", "content": list(content)}]


def test_every_route_makes_the_same_prompt_and_counts_its_images(routes):
    reply, record = routes.chat(WIDE, "Compare", TALL, n=2)
    assert files_of(record) == [WIDE, TALL]
    assert record.images[0].digest == hashlib.sha256(WIDE).digest()
    size, url = len(record.prompt_ids), routes.files.add("/tall", TALL)
    assert (reply.usage.prompt_tokens, len(reply.choices)) == (size, 2)
    assert size > sum(image.tokens for image in record.images) > 0

    text = {"type": "text", "text": "Compare"}
    detailed = {"type": "image_url", "image_url": {"url": data_url(WIDE), "detail": "high"}}
    chat = user(detailed, text, {"type": "image_url", "image_url": url})
    items = user(
        input_image(WIDE), text | {"type": "input_text"}, input_image(b"") | {"image_url": url}
    )
    blocks = user(image_block(WIDE), text, {"type": "image", "source": {"type": "url", "url": url}})
    for method, fields in (
        (routes.openai.chat.completions.create, CHAT | {"messages": chat}),
        (routes.openai.responses.create, RESPONSE | {"input": items}),
        (routes.anthropic.messages.create, CHAT | {"messages": blocks}),
    ):
        _, other = routes.ask(method, **fields)
        assert (other.prompt_ids, other.images) == (record.prompt_ids, record.images)
    assert routes.anthropic.messages.count_tokens(model="m", messages=blocks).input_tokens == size
    assert routes.post("/tokenize", messages=chat).json()["tokens"] == list(record.prompt_ids)


def test_tools_results_and_documents_may_hold_images(routes):
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [input_image(TALL)]}
    items = [*user(input_image(WIDE)), call, output]
    _, record = routes.ask(routes.openai.responses.create, input=items, **RESPONSE)
    assert files_of(record) == [WIDE, TALL]
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [image_block(TALL)]}
    document = {"type": "document", "source": {"type": "content", "content": [image_block(WIDE)]}}
    messages = [*user(document), {"role": "assistant", "content": [use]}, *user(result)]
    _, other = routes.ask(routes.anthropic.messages.create, messages=messages, **CHAT)
    assert (other.prompt_ids, other.images) == (record.prompt_ids, record.images)


def test_a_stored_response_keeps_images_beyond_the_limit_for_text(routes):
    photo = WIDE + random.Random(0).randbytes(13 << 20)  # Its base64 has more than 16 MiB.
    create = routes.openai.responses.create
    first, _ = routes.ask(create, input=user(input_image(photo)), **RESPONSE)
    later = RESPONSE | {"previous_response_id": first.id}
    _, record = routes.ask(create, input=user(input_image(TALL)), **later)
    assert files_of(record) == [photo, TALL]
    memory = routes.served[1].routers[0]._memory
    eventually(lambda: memory.free_bytes == memory.total_bytes)


def test_the_mcp_loop_shows_the_model_its_images(routes):
    tool = {"type": "mcp", "server_label": "w", "server_url": routes.mcp_url}
    request = {"type": "mcp_approval_request", "id": "1", "server_label": "w", "name": "sky"}
    approval = {"type": "mcp_approval_response", "approval_request_id": "1", "approve": True}
    items = [*user(input_image(WIDE)), request | {"arguments": '{"city": "Oslo"}'}, approval]
    reply, record = routes.ask(
        routes.openai.responses.create, input=items, tools=[tool], **RESPONSE
    )
    assert (reply.output[1].output, files_of(record)) == ("It rains in Oslo.", [WIDE])
    with pytest.raises(openai.BadRequestError, match="Image 1 of 1"):
        routes.openai.responses.create(
            input=user(input_image(b"a")), tools=[tool], stream=True, **RESPONSE
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_broken_image_gets_400_and_stays_out_of_the_log(routes, caplog, stream):
    caplog.set_level(logging.DEBUG, "router")
    broken, reason = TALL[:-99], "Image 2 of 2 cannot be used: its file is broken or cut short"
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        routes.chat(WIDE, broken, stream=stream)
    assert (refusal.value.param, refusal.value.code) == ("messages", "invalid_image")
    items = user(input_image(WIDE), input_image(broken))
    with pytest.raises(openai.BadRequestError, match=reason) as refusal:
        routes.openai.responses.create(input=items, stream=stream, **RESPONSE)
    assert refusal.value.param == "input"
    with pytest.raises(anthropic.BadRequestError, match=reason):
        blocks = user(image_block(WIDE), image_block(broken))
        routes.anthropic.messages.create(messages=blocks, stream=stream, **CHAT)
    eventually(lambda: "invalid_image" in caplog.text)
    assert base64.b64encode(broken[:12]).decode() not in caplog.text


@pytest.mark.parametrize(
    ("path", "parts", "reason"),
    [
        ("chat/completions", [{"type": "input_audio"}], "'input_audio' is not supported"),
        ("chat/completions", [{"type": "video_url"}], "'video_url' is not supported"),
        ("chat/completions", [{"type": "file"}], "'file' is not supported"),
        ("chat/completions", [{"type": "image_url"}], "needs a URL"),
        ("responses", [{"type": "input_file"}], "'input_file' is not supported"),
        ("responses", [{"type": "input_image", "file_id": "a"}], "`file_id` is not supported"),
        ("responses", [input_image(b"")] * 41, "41 images, more than the 40"),
        ("responses", [input_image(picture(0, (64, 64)))] * 40, "32 of your 40 images alone"),
        ("responses", [input_image(picture(0, (900, 2)))], "cannot take its 900 by 2 pixels"),
        ("messages", [{"type": "image", "source": {"type": "file"}}], "`file_id` is not"),
        ("messages", [{"type": "image"}], "needs a `source`"),
        ("messages", [image_block(b"%PDF") | {"type": "document"}], "'document' is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_taken_is_refused_by_name(routes, path, parts, reason):
    fields = {"input": user(*parts)} if path == "responses" else CHAT | {"messages": user(*parts)}
    reply = routes.post(f"/v1/{path}", **fields)
    assert reply.status_code == 400
    assert reason in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_any_parts_are_answered_or_refused(routes, path):
    small, rng = picture(5, (8, 8)), random.Random(path)
    parts = [input_image(small), *chat_of("a", small)[0]["content"]]
    if path == "messages":
        parts = [image_block(small), {"type": "tool_result", "content": [image_block(small)]}]
    names = ["type", "text", "image_url", "url", "detail", "file_id", "source", "data", "content"]

    def statuses():
        with httpx.Client(base_url=routes.url, timeout=120, trust_env=False) as client:
            for _ in range(ROUNDS // 20):
                chat = user(*(mutated(rng, p, names) if rng.random() < 0.5 else p for p in parts))
                body = (
                    RESPONSE | {"input": chat} if path == "responses" else CHAT | {"messages": chat}
                )
                yield client.post(f"/v1/{path}", json=body).status_code

    assert answered(routes.served, lambda: set(statuses())) == {200, 400}


def test_an_adapter_takes_images_unless_it_changes_the_tower(routes):
    _, record = routes.chat(WIDE, model="text")
    assert (record.adapter.name, files_of(record)) == ("text", [WIDE])
    assert routes.chat("Hi", model="tower")[1].adapter.name == "tower"
    with pytest.raises(openai.BadRequestError, match=r"`tower` takes no images.*Merge the adapter"):
        routes.chat(WIDE, model="tower")
    tool = {"type": "mcp", "server_label": "w", "server_url": routes.mcp_url}
    with pytest.raises(openai.BadRequestError, match="`tower` takes no images"):
        routes.openai.responses.create(model="tower", input=user(input_image(WIDE)), tools=[tool])


def test_files_count_in_the_routers_memory(routes):
    workers, settings = routes.served[1], routes.served[1].settings
    large = {"type": "image_url", "image_url": routes.files.add("/large", WIDE + bytes(1 << 20))}
    workers.reconfigure(replace(settings, config=replace(settings.config, request_memory=1 << 20)))
    try:
        reply = routes.post("/v1/chat/completions", messages=user(large), **CHAT)
    finally:
        workers.reconfigure(settings)
    assert reply.json()["error"]["code"] == "request_size_limit"


def test_the_schema_describes_the_parts_of_an_image(routes):
    schemas = httpx.get(f"{routes.url}/openapi.json", trust_env=False).json()["components"][
        "schemas"
    ]
    assert {"image_url", "detail"} <= schemas["ContentPart"]["properties"].keys()
    assert {"data", "media_type", "url"} <= schemas["Source"]["properties"].keys()


def test_an_image_that_ends_the_inspector_is_refused_and_the_next_is_served(routes):
    routes.chat(WIDE)
    [inspector] = inspectors()
    inspector.suspend()
    assert files_of(routes.chat(WIDE)[1]) == [WIDE]  # A known image needs no inspector.
    assert files_of(routes.chat("Nor does a text.")[1]) == []
    stalling = routes.files.add("/stalling", picture(3) + bytes(1 << 20))
    # The signal of the time limit takes effect once the process runs again.
    inspector.send_signal(signal.SIGPROF)
    with ThreadPoolExecutor() as pool:
        part = {"type": "image_url", "image_url": stalling}
        reply = pool.submit(routes.post, "/tokenize", messages=user(part))
        eventually(is_inspecting)
        inspector.resume()
    assert "needs more than 20 s of CPU time" in reply.result().json()["error"]["message"]
    assert files_of(routes.chat(fresh := picture(4))[1]) == [fresh]
    assert inspectors() != [inspector]
