"""Every family gives transformers' answers for prompts with images, on one worker."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from engine.backends.base import BackendOptions
from engine.errors import ConfigError, ImageError
from engine.models.spec import LoraSpec
from engine.models.tokenizer import read_tokenizer
from engine.protocol.messages import Capacity
from engine.vision.describe import with_vision
from tests.support.adapters import found
from tests.support.drafters import add_mtp, always_draft, with_method
from tests.support.lagging import lagging_backend
from tests.support.models import edit_json
from tests.support.stepping import Stepper
from tests.support.vision import (
    VISION_FAMILIES,
    VisionOracle,
    picture,
    vision_settings,
    write_vision_checkpoint,
)

CAPACITY = Capacity(96, 16, 4)
COUNT = 8
TWO_IMAGES = ("Is ", picture(1), " like this one, which is taller? ", picture(2, (30, 50)), " Why?")
CHATS = (TWO_IMAGES, (picture(3), "What is it?"), ("It has no image.",))


def answers(stepper, oracle, chats, count=COUNT, **options):
    """Returns each chat's tokens, and their log-probabilities."""
    prompts, images = zip(*(oracle.prompt(*chat) for chat in chats), strict=True)
    stepper.generate([(each, count) for each in prompts], images=images, logprobs=0, **options)
    return [
        ([token.token_id for token in tokens], [token.logprob.value for token in tokens])
        for tokens in stepper.tokens
    ]


def assert_answers(stepper, oracle, chats=CHATS, count=COUNT, **options):
    for chat, ours in zip(chats, answers(stepper, oracle, chats, count, **options), strict=True):
        token_ids, logprobs = oracle.answer(*chat, count=count)
        assert ours == (token_ids, pytest.approx(logprobs, abs=1e-4))


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_chunks_that_end_inside_images_and_graphs_give_the_answers_of_transformers(family, name):
    folder, oracle = family(name)
    options = {"max_num_batched_tokens": 13, "capture_sizes": (4,), "async_scheduling": True}
    stepper = Stepper(vision_settings(folder, CAPACITY, **options))
    assert_answers(stepper, oracle)
    assert stepper.counters.graph_steps and not stepper.counters.eager_steps
    # Another picture of the same size has the same tokens, but must find none of their blocks.
    other, hits = (picture(4), "What is it?"), stepper.counters.prefix_hit_tokens
    assert oracle.prompt_ids(*other) == oracle.prompt_ids(*CHATS[1])
    first, second = (oracle.answer(*chat, count=1)[1] for chat in (CHATS[1], other))
    assert first != pytest.approx(second, abs=1e-3)
    assert_answers(stepper, oracle, [other])
    assert stepper.counters.prefix_hit_tokens - hits <= oracle.prompt(*other)[1][0].spans[0][0]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl", "qwen3_5"])
@pytest.mark.parametrize("backend", ["reference", "sdpa", "lagging"])
def test_other_backends_agree(family, name, backend):
    folder, oracle = family(name)
    options = {"attention_backend": backend} if backend == "sdpa" else {"backend": "reference"}
    queued = lagging_backend(BackendOptions(torch.float32)) if backend == "lagging" else None
    settings = vision_settings(folder, CAPACITY, async_scheduling=True, **options)
    assert_answers(Stepper(settings, queued), oracle, CHATS[:2], count=3)


def test_tritons_cache_serves_attention_within_an_image(family):
    """tests/gpu/test_check_tokens.py has M-RoPE on those kernels."""
    folder, oracle = family("gemma3")
    stepper = Stepper(vision_settings(folder, CAPACITY, backend="triton"))
    assert_answers(stepper, oracle, [(picture(3, (24, 16)),)], count=2)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_no_bit_depends_on_chunks_or_on_a_prefix_hit_that_ends_inside_an_image(family, name):
    folder, oracle = family(name)
    chat = ("This text is longer than the window of Gemma's layers. ", picture(5), "?")
    (image,) = oracle.prompt(*chat)[1]
    ((start, end),) = image.spans
    whole = Stepper(vision_settings(folder, CAPACITY, max_num_batched_tokens=256))
    expected = answers(whole, oracle, [chat])
    stepper = Stepper(vision_settings(folder, Capacity(32, 8, 2), max_num_batched_tokens=5))
    assert answers(stepper, oracle, [chat]) == expected
    # Other requests take blocks until the cache has lost the end of the image, but not its start.
    while stepper.pool.size - len(stepper.pool._empty) > (end - 2) // 8:
        taken, _ = stepper.pool.allocate(len(stepper.pool._empty) + 1)
        stepper.pool.free(taken)
    assert answers(stepper, oracle, [chat]) == expected
    assert start < stepper.counters.prefix_hit_tokens < end
    assert (stepper.counters.encoded_images, stepper.counters.image_cache_hits) == (1, 1)


def test_a_preempted_answer_goes_on_at_its_shifted_positions(family):
    folder, oracle = family("qwen2_5_vl")
    stepper = Stepper(vision_settings(folder, Capacity(10, 16, 4), capture_sizes=(2,)))
    assert_answers(stepper, oracle, [(picture(1), "One"), (picture(2), "Two")], count=30)
    assert stepper.counters.preemptions and stepper.counters.encoded_images == 2


@pytest.mark.parametrize("method", ["mtp", "draft_model"])
def test_drafts_change_no_token(family, tiny, tmp_path, monkeypatch, method):
    folder, oracle = family("qwen3_5")
    if method == "mtp":
        add_mtp(folder := shutil.copytree(folder, tmp_path / "with"), tmp_path / "mtp", "qwen3_5")
    else:
        tiny = shutil.copytree(tiny, tmp_path / "draft")
        shutil.copy(folder / "tokenizer.json", tiny)
    always_draft(monkeypatch)
    settings = vision_settings(folder, CAPACITY, capture_sizes=(1, 4))
    stepper = Stepper(with_method(settings, method, tiny if method == "draft_model" else None))
    assert_answers(stepper, oracle, CHATS[:2], count=16)
    assert stepper.counters.spec_draft_tokens


@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl"])
def test_an_adapter_of_the_text_model_gives_pefts_answers(family, tmp_path, name):
    folder, _ = family(name)
    targets = r".*(language|text)_model.*\.(q|v|down)_proj"
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    peft.get_peft_model(base, config).save_pretrained(tmp_path, save_embedding_layers=False)
    oracle = VisionOracle(
        folder, lambda model: peft.PeftModel.from_pretrained(model, tmp_path).get_base_model()
    )
    settings = vision_settings(folder, CAPACITY, lora=LoraSpec(1, 16))
    adapters = [found(tmp_path, settings.model)]
    assert_answers(Stepper(settings), oracle, [TWO_IMAGES], adapters=adapters)
    assert not adapters[0].changes_tower
    config = peft.LoraConfig(r=4, target_modules="all-linear")
    base = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    peft.get_peft_model(base, config).save_pretrained(tmp_path, save_embedding_layers=False)
    assert found(tmp_path, settings.model).changes_tower


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
@pytest.mark.parametrize(
    "options", [{"dtype": "bfloat16"}, {"quantization": "int8"}, {"has_fp8_cache": True}], ids=str
)
def test_narrower_numbers_stay_close(family, name, options):
    folder, oracle = family(name)
    stepper = Stepper(vision_settings(folder, CAPACITY, **options))
    ((_, logprobs),) = answers(stepper, oracle, [TWO_IMAGES], count=1)
    assert logprobs == pytest.approx(oracle.answer(*TWO_IMAGES, count=1)[1], abs=0.25)


@pytest.mark.parametrize("is_tied", [False, True])
def test_dummy_towers_are_alike_in_every_worker(family, tmp_path, is_tied):
    folder, oracle = family("qwen3_vl")
    folder = shutil.copytree(folder, tmp_path / "dummy")
    edit_json(folder / "config.json", tie_word_embeddings=is_tied)
    settings = vision_settings(folder, CAPACITY, dummy_weights=True)
    first, second = Stepper(settings), Stepper(settings)
    assert answers(first, oracle, CHATS[:2]) == answers(second, oracle, CHATS[:2])
    # Eager attention would need many times the memory that the plan allows for a large image.
    assert first.runner.tower._model.visual.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("name", ["qwen2_5_vl", "paddleocr_vl"])
def test_a_config_with_the_text_models_keys_at_the_top_is_read(family, tmp_path, name):
    folder = shutil.copytree(family(name)[0], tmp_path / "flat")
    keys = json.loads((folder / "config.json").read_text())
    text = keys.pop("text_config")
    rope = text.pop("rope_parameters")
    kind = "mrope" if name == "qwen2_5_vl" else "default"
    text["rope_scaling"] = {"type": kind, "mrope_section": rope["mrope_section"]}
    flat = text | keys | {"rope_theta": rope["rope_theta"]}
    (folder / "config.json").write_text(json.dumps(flat))
    assert_answers(Stepper(vision_settings(folder, CAPACITY)), family(name)[1], CHATS[:1])


def test_qwen3_vls_experts_are_read_as_they_are_published(family, tmp_path):
    folder = shutil.copytree(family("qwen3_vl_moe")[0], tmp_path / "transposed")
    tensors = load_file(folder / "model.safetensors")
    stacks = {name: each.mT.contiguous() for name, each in tensors.items() if ".experts." in name}
    assert stacks
    save_file(tensors | stacks, folder / "model.safetensors")
    assert_answers(Stepper(vision_settings(folder, CAPACITY)), family("qwen3_vl_moe")[1], CHATS[:1])


def test_gemmas_tower_is_read_under_its_published_names(family, tmp_path):
    folder = shutil.copytree(family("gemma3")[0], tmp_path / "older")
    tensors = load_file(folder / "model.safetensors")
    older = {
        n.replace("vision_tower.", "vision_tower.vision_model."): t for n, t in tensors.items()
    }
    assert older.keys() != tensors.keys()
    save_file(older, folder / "model.safetensors")
    assert_answers(Stepper(vision_settings(folder, CAPACITY)), family("gemma3")[1], CHATS[:1])


def test_embeddings_that_only_the_text_config_ties_are_tied(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "qwen2_5_vl", tie_word_embeddings=True)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_json(folder / "config.json", text_config=text | {"tie_word_embeddings": True})
    assert_answers(Stepper(vision_settings(folder, CAPACITY)), VisionOracle(folder), CHATS[:1])


def test_mistrals_tower_takes_an_image_of_one_token(family):
    folder, oracle = family("mistral3")
    (image,) = oracle.prompt(picture(1, (5, 5)))[1]
    features = Stepper(vision_settings(folder, CAPACITY)).runner.tower.encode(image)
    assert (image.tokens, features.shape[:2]) == (1, (1, 1))


def test_gemmas_crops_can_be_switched_on(family):
    folder, _ = family("gemma3")
    options, chat = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}, (picture(1), "?")
    oracle = VisionOracle(folder)
    oracle.processor.images_kwargs = oracle.processor.images_kwargs | options
    assert len(oracle.prompt(*chat)[1][0].spans) == 3
    settings = vision_settings(folder, CAPACITY)
    model = with_vision(settings.model, folder, read_tokenizer(folder), options)
    assert_answers(Stepper(replace(settings, model=model)), oracle, [chat], count=2)


def test_a_tower_that_lacks_a_tensor_is_refused_by_name(family, tmp_path):
    folder = shutil.copytree(family("idefics3")[0], tmp_path / "partial")
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.connector.modality_projection.proj.weight"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ConfigError, match=r"lack model\.connector.*language_model_only"):
        Stepper(vision_settings(folder, CAPACITY))
    settings = vision_settings(folder, CAPACITY)
    assert Stepper(replace(settings, encodes_images=False)).runner.tower is None


def test_a_processor_that_does_not_fit_the_tower_fails_the_image(family, tmp_path):
    folder = shutil.copytree(family("idefics3")[0], tmp_path / "other")
    edit_json(folder / "processor_config.json", image_seq_len=5)
    (image,) = VisionOracle(folder).prompt(picture(1))[1]
    with pytest.raises(ImageError, match="20 features for 25 tokens"):
        Stepper(vision_settings(folder, CAPACITY)).runner.tower.encode(image)
