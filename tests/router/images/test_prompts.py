"""A chat with images becomes the prompt that transformers' processor makes of it."""

import base64
import functools
import hashlib
import json
import shutil

import pytest
import tokenizers
from msgspec.structs import replace

from engine.models.tokenizer import read_tokenizer
from engine.vision.inspector import Inspector
from router.api.registry import dialects
from router.config import RouterConfig
from router.errors import ApiError
from router.frontend.input_processor import InputProcessor, PoolTokens
from router.images.loader import LoadedImage
from tests.support.models import HERMES_TEMPLATE, TEMPLATE
from tests.support.responses import LocalResponses
from tests.support.vision import VisionOracle, chat_of, data_url, picture

DIALECTS = dialects(LocalResponses(RouterConfig()))
WIDE, TALL = picture(1), picture(2, (24, 70))
PARTS = (
    "{% for part in m.content %}{% if part.type == 'image' %}<|image_pad|>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
)
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"


class Model:
    """A router's work for a request, with the inspector in this process."""

    def __init__(self, served, inspector=None):
        self.served, self._processor = served, InputProcessor(served)
        self._inspector = inspector or Inspector(served.vision)
        self._tokenizer = tokenizers.Tokenizer.from_buffer(served.tokenizer.definition)

    def changed(self, **fields):
        return Model(replace(self.served, **fields), self._inspector)

    def record(self, messages=None, path="/v1/chat/completions", **fields):
        body = json.dumps(fields | ({"messages": messages} if messages else {})).encode()
        request = DIALECTS[path].to_request(DIALECTS[path].parse(body))
        wanted = self._processor.wanted_images(request.prompt)
        urls = [image.source for image in wanted.images] if wanted else []
        images = [
            LoadedImage(data, hashlib.sha256(data).digest(), self._inspector.inspect(data))
            for data in (base64.b64decode(url.partition(",")[2]) for url in urls)
        ]
        pools = PoolTokens(None, None)
        return self._processor.prepare(request, pools, lambda: None, None, images).records[0]

    def text(self, *given, **fields):
        """Shows each span as its image's name."""
        record, texts, at = self.record(*given, **fields), [], 0
        for image in record.images:
            for start, end in image.spans:
                texts += [self._decode(record.prompt_ids[at:start])]
                texts, at = [*texts, {WIDE: "(wide)", TALL: "(tall)"}[image.data]], end
        return "".join(texts) + self._decode(record.prompt_ids[at:])

    def _decode(self, ids):
        return self._tokenizer.decode(ids, skip_special_tokens=False)


@pytest.fixture(scope="module")
def model_of(vision_folder, described):
    return functools.cache(lambda family: Model(described(vision_folder(family))))


@pytest.fixture
def qwen(model_of):
    return model_of("qwen2_vl")


def template(content):
    return "{% for m in messages %}[{{ m.role }}]" + content + "{% endfor %}"


def said(role, *parts, **fields):
    return chat_of(*parts)[0] | {"role": role} | fields


def positions(record):
    return [at for image in record.images for span in image.spans for at in range(*span)]


def features(model, record):
    wanted = model.served.vision.feature_token_id
    return [at for at, token_id in enumerate(record.prompt_ids) if token_id == wanted]


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl", "gemma3", "mistral3"])
def test_the_prompt_is_that_of_transformers(model_of, vision_folder, family):
    model, oracle = model_of(family), VisionOracle(vision_folder(family))
    for parts in ((WIDE, "What?"), ("One", " two\n", TALL, WIDE, "\n", TALL), (TALL,)):
        record, files = model.record(chat_of(*parts)), [p for p in parts if isinstance(p, bytes)]
        assert list(record.prompt_ids) == oracle.prompt_ids(*parts)
        assert positions(record) == features(model, record)
        assert [image.data for image in record.images] == files
        alone = [
            oracle.prompt_ids(each).count(model.served.vision.feature_token_id) for each in files
        ]
        assert [image.tokens for image in record.images] == alone
        for image in record.images:
            assert (
                (image.grid[0] * image.grid[1] == image.tokens)
                if "qwen" in family
                else not image.grid
            )


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_an_images_tokens_in_a_clients_text_stay_text(model_of, family):
    model = model_of(family)
    vision, plain = model.served.vision, model.text(chat_of("A", WIDE, "B"))
    written = f"{vision.placeholder} {vision.feature_token}"
    for parts in ((written, WIDE, written), (written[:3], written[3:], WIDE, written)):
        record = model.record(chat_of(*parts))
        assert positions(record) == features(model, record)
        assert len(record.prompt_ids) == len(model.record(chat_of(WIDE)).prompt_ids) + 2 * len(
            written
        )
        assert model.text(chat_of(*parts)) == plain.replace("A", written).replace("B", written)
    assert not features(model, model.record(chat_of(written)))
    assert written in model.text(chat_of(written))


def test_the_images_of_neighbours_have_spans_of_their_own(qwen):
    model = qwen.changed(chat_template=template(EITHER))
    first, second = model.record(chat_of(WIDE, WIDE)).images
    assert first.spans[0][1] == second.spans[0][0]
    assert first.tokens == second.tokens


def test_a_template_that_shows_only_lists_gets_every_text_as_one(qwen):
    model = qwen.changed(chat_template=template(PARTS))
    chat = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant")]
    assert model.text(chat) == "[system]s[user]u[assistant]a"
    assert model.text([*chat, said("user", WIDE, "?")]).endswith("[assistant]a[user](wide)?")


def test_images_stay_in_place_when_messages_are_joined(qwen):
    alternating = (
        "{% if (m.role == 'user') != loop.index is odd %}{{ raise_exception('') }}{% endif %}"
    )
    model = qwen.changed(chat_template=template(alternating + EITHER))
    chat = [said("system", "Look."), said("user", TALL, "a"), said("user", "b", WIDE)]
    assert model.text(chat) == "[user]Look.\n\n(tall)a\n\nb(wide)"


@pytest.mark.parametrize(
    ("content", "results"),
    [
        (EITHER, "[tool](wide)\n[tool]b(tall)\n"),
        (
            "{% if m.role == 'tool' %}{{ m.content }}{% else %}" + EITHER + "{% endif %}",
            "[tool](The image follows.)\n[tool]b(The image follows.)\n[user](wide)(tall)\n",
        ),
    ],
    ids=["in results", "after results"],
)
def test_the_images_of_tools_results_come_in_the_order_of_the_calls(qwen, content, results):
    calls = [{"id": name, "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    chat = [
        said("user", "Look."),
        {"role": "assistant", "tool_calls": calls},
        said("tool", "b", TALL, tool_call_id="b"),
        said("tool", WIDE, tool_call_id="a"),
    ]
    model = qwen.changed(chat_template=HERMES_TEMPLATE.replace("{{ m.content }}", content))
    assert model.text(chat).endswith(f"</tool_call>\n{results}[assistant]")
    # A template that knows no tools gets the results as the user's text.
    spelt = qwen.text(chat, tools=[{"function": {"name": "f"}}])
    assert spelt.index("<tool_response>") < spelt.index("(wide)") < spelt.index("(tall)")


def test_a_template_that_drops_an_image_or_fails_on_it_is_named(qwen):
    users = "{% if m.role == 'user' %}" + EITHER + "{% else %}{{ m.content }}{% endif %}"
    chat = [said("user", WIDE), said("assistant", TALL), said("user", "<|image_pad|>")]
    with pytest.raises(ApiError, match="has 2 images, but the model's chat template shows 1"):
        qwen.changed(chat_template=template(users)).record(chat)
    failing = EITHER + "{{ raise_exception('No <|image_pad|>') if m.content is not string }}"
    with pytest.raises(ApiError, match="The chat template failed: No") as error:
        qwen.changed(chat_template=template(failing)).record(chat)
    assert str(error.value).isascii()


@pytest.mark.parametrize(
    ("own", "plain"), [(None, "[user]Hi"), (TEMPLATE, "<s>[user]Hi\n[assistant]")]
)
def test_the_processors_template_serves_where_the_tokenizers_cannot(
    qwen, vision_folder, tmp_path, own, plain
):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(vision_folder("qwen2_vl") / name, tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template(EITHER)}))
    if own:
        (tmp_path / "chat_template.jinja").write_text(own)
    model = qwen.changed(tokenizer=read_tokenizer(tmp_path))
    assert model.text(chat_of("Hi")) == plain
    assert model.text(chat_of("Hi", WIDE)) == "[user]Hi(wide)"


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_leaves_it_out(model_of, side):
    model, chat, counts = model_of("smolvlm"), chat_of("a", WIDE, "b", TALL, "c"), set()
    whole = model.record(chat)
    sizes = {image.data: image.tokens for image in whole.images}
    for kept in range(1, len(whole.prompt_ids) + 3, 3):
        record = model.record(chat, truncate_prompt_tokens=kept, truncation_side=side)
        size = len(record.prompt_ids)
        assert size <= kept
        assert record.prompt_ids == (
            whole.prompt_ids[-size:] if side == "left" else whole.prompt_ids[:size]
        )
        assert positions(record) == features(model, record)
        assert all(image.tokens == sizes[image.data] for image in record.images)
        counts.add(len(record.images))
    assert counts == {0, 1, 2}


def test_truncation_that_would_leave_nothing_is_refused(qwen):
    with pytest.raises(ApiError, match="would leave only a part of an image"):
        qwen.changed(chat_template=template(EITHER)).record(chat_of(WIDE), truncate_prompt_tokens=2)


@pytest.mark.parametrize("limit", [{"max_images": 1}, {"max_model_len": 80}])
def test_old_turns_go_with_their_images_if_the_request_allows_it(qwen, limit):
    turns = [
        {"role": "user", "content": [{"type": "input_image", "image_url": data_url(data)}]}
        for data in (WIDE, WIDE, TALL)
    ]
    model, options = qwen.changed(**limit), {"path": "/v1/responses", "input": turns}
    assert (
        model.record(truncation="auto", **options).prompt_ids
        == qwen.record(chat_of(TALL)).prompt_ids
    )
    with pytest.raises(ApiError, match=r"3 images, more than the 1 |maximum context length"):
        model.record(**options)


def test_a_model_without_vision_says_why(qwen):
    model = qwen.changed(vision=None, max_images=0, text_only_reason="it is blind")
    with pytest.raises(ApiError, match="`m` takes no images, because it is blind") as error:
        model.record(chat_of(WIDE))
    assert (error.value.status, error.value.code) == (400, "unsupported_parameter")
    assert (
        model.text(chat_of("a", "b"))
        == qwen.text(chat_of("a", "b"))
        == "<s>[user]a\nb\n[assistant]"
    )
