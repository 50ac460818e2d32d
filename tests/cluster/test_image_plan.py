"""The plan of a model with a vision tower: its keys, its roles, its memory and its changes."""

import dataclasses
import json
import shutil

import pytest
from PIL import Image

from cluster.config.loader import load_config, read_config
from cluster.config.vllm_import import import_cluster_file
from cluster.host.machine import Machine
from cluster.planning.changes import Kind
from cluster.planning.model import vision
from cluster.planning.node.gpu_memory import GpuMemory
from cluster.planning.node.tower_memory import most_image_tokens, tower_memory
from cluster.planning.settings import served_model
from engine.backends.registry import backend_info
from engine.errors import ConfigError, ConfigErrors
from engine.models.hf_config import describe_model
from engine.models.tokenizer import read_tokenizer
from engine.vision import describe
from engine.vision.processor import ImageProcessor
from tests.cluster.test_changes import MACHINE, found, plan
from tests.support.vision import write_vision_checkpoint

TEXT_ONLY = "language_model_only=true"


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_vl")


def towers(planned):
    return {each.engine_id: each.engine_settings().encodes_images for each in planned.workers}


def test_prefill_holds_the_tower_and_decode_only_if_it_is_alone(qwen):
    split, colocated = plan(qwen), plan(qwen, "prefill.replicas=0")
    assert towers(split) == {"prefill-0": True, "decode-0": False}
    assert towers(colocated) == {"decode-0": True}
    assert [bool(each.spec.late_imports) for each in split.workers] == [True, False]
    served = served_model(split)
    assert (served.vision.placeholder, served.max_images) == ("<|image_pad|>", 999)
    assert split.warnings == []

    def warnings(planned, prefill):
        replicas = {"prefill": prefill, "decode": 1}
        return vision.scaling_warnings(planned.resources.config, planned.checkpoint.model, replicas)

    assert warnings(split, 1) == warnings(colocated, 0) == warnings(plan(qwen, TEXT_ONLY), 0) == []
    assert "requests with images now get 503" in warnings(split, 0)[0]


def test_a_hybrid_that_is_cut_to_its_recurrent_layers_needs_no_mrope(tmp_path):
    folder = write_vision_checkpoint(tmp_path, "qwen3_5")
    model = plan(folder, "load_format=dummy", "hf_overrides.num_hidden_layers=1").checkpoint.model
    assert model.vision and not (model.ropes or model.vision.mrope)


@pytest.mark.parametrize("override", [TEXT_ONLY, "limit_mm_per_prompt.image=0"])
def test_the_file_can_turn_images_off(qwen, override):
    served = served_model(planned := plan(qwen, override))
    assert (served.vision, served.max_images, planned.warnings) == (None, 0, [])
    assert override.partition("=")[0].partition(".")[0] in served.text_only_reason
    assert not any(towers(planned).values())


def test_images_that_cannot_be_served_are_a_warning_unless_the_file_asks_for_them(
    qwen, tiny, tmp_path, monkeypatch
):
    (broken := shutil.copytree(qwen, tmp_path / "broken")).joinpath(
        "preprocessor_config.json"
    ).unlink()
    info = dataclasses.replace(backend_info("cpu"), features=frozenset())
    monkeypatch.setattr(vision, "backend_info", lambda name: info)
    for folder, overrides, reason in [
        (tiny, [], "it has no vision tower"),
        (broken, [], "its checkpoint lacks a preprocessor_config.json"),
        (qwen, ["backend=reference"], "the backend reference lacks multimodal_rope"),
    ]:
        served = served_model(planned := plan(folder, *overrides))
        assert (served.vision, served.text_only_reason) == (None, reason)
        warned = [] if folder == tiny else [f"model: it takes no images, because {reason}"]
        assert planned.warnings == warned
        (warning,) = plan(folder, *overrides, "limit_mm_per_prompt.image=2").warnings
        assert warning.endswith(reason)
        with pytest.raises(ConfigError, match=f"^mm_processor_kwargs: .*{reason}"):
            plan(folder, *overrides, "mm_processor_kwargs.max_pixels=1024")


def test_an_override_of_the_wrappers_own_key_reaches_the_tower(qwen):
    tower = json.loads((qwen / "config.json").read_text())["vision_config"]
    shallow = json.dumps(tower | {"deepstack_visual_indexes": [0]})
    overrides = f"hf_overrides.vision_config={shallow}", "hf_overrides.num_hidden_layers=2"
    model = plan(qwen, *overrides).checkpoint.model
    assert (model.num_layers, model.vision.deepstack_layers) == (2, 1)


def test_gemma_is_served_as_text_if_its_tokenizer_does_not_name_the_image_tokens(tmp_path):
    path = write_vision_checkpoint(tmp_path, "gemma3") / "tokenizer_config.json"
    path.write_text(path.read_text().replace('"eoi_token"', '"other_token"'))
    assert plan(tmp_path).checkpoint.text_only_reason.endswith("names no eoi_token")


def test_lfm2_vl_asks_for_torchvision_and_plans_without_importing_it(tmp_path, monkeypatch):
    folder = write_vision_checkpoint(tmp_path, "lfm2_vl")
    model, tokenizer = describe_model(folder), read_tokenizer(folder)
    monkeypatch.setattr(describe, "find_spec", lambda name: None)
    with pytest.raises(describe.TextOnlyError, match=r"pip install \"\.\[torchvision\]\""):
        describe.with_vision(model, folder, tokenizer)
    monkeypatch.setattr(describe, "find_spec", lambda name: name)
    seeing = describe.with_vision(model, folder, tokenizer, {"max_tiles": 2})
    assert most_image_tokens(seeing.vision) == 3 * 16
    with pytest.raises(ConfigError, match=r"mm_processor_kwargs\.tiles: .* no such option"):
        describe.with_vision(model, folder, tokenizer, {"tiles": 2})


def test_the_processors_options_are_tried_and_change_the_models_identity(qwen):
    models = [
        plan(qwen, *more).checkpoint.model for more in ([], ["mm_processor_kwargs.max_pixels=1024"])
    ]
    assert [most_image_tokens(each.vision) for each in models] == [64, 16]
    assert models[0].identity != models[1].identity
    with pytest.raises(ConfigError, match=r"^mm_processor_kwargs: .* fails with them"):
        plan(qwen, "mm_processor_kwargs.max_pixels=many")


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3", "mistral3"])
def test_the_estimate_of_the_largest_image_is_the_processors(family, tmp_path):
    spec = plan(write_vision_checkpoint(tmp_path, family)).checkpoint.model.vision
    text = ImageProcessor(spec).process(Image.new("RGB", (512, 512))).text
    assert most_image_tokens(spec) == text.count(spec.feature_token)


def test_only_the_first_rank_of_a_worker_with_the_tower_pays_for_it(qwen):
    plans = [plan(qwen, "prefill.tensor_parallel_size=2", *more) for more in ([], [TEXT_ONLY])]
    tower = tower_memory(plans[0].workers[0].engine_settings())
    assert min(tower) > 0
    assert plans[0].memory_bytes - plans[1].memory_bytes == sum(tower) + (500 << 20)
    for index, held in enumerate([tower, type(tower)()]):
        seeing, text = (
            GpuMemory(each.workers[index].spec, each.resources.config.prefill) for each in plans
        )
        assert seeing._reserved_bytes - text._reserved_bytes == held.activation_bytes
        assert (
            seeing.rank_bytes(1) - text.rank_bytes(1) == held.weight_bytes + held.activation_bytes
        )


def test_a_cluster_that_fits_only_without_the_tower_serves_text(qwen):
    small = Machine(MACHINE.cores, plan(qwen, TEXT_ONLY).memory_bytes)
    planned = plan(qwen, machine=small)
    assert served_model(planned).text_only_reason == "the cluster has no room for its vision tower"
    assert "With it, model: the plan needs" in planned.warnings[0]
    assert not any(towers(planned).values())
    with pytest.raises(ConfigError, match="`language_model_only: true`"):
        plan(qwen, "mm_processor_kwargs.max_pixels=4096", machine=small)


@pytest.mark.parametrize(
    ("override", "kind"),
    [
        ("limit_mm_per_prompt.image=3", Kind.AT_ONCE),
        ("router.allowed_media_domains=example.com", Kind.AT_ONCE),
        ("prefill.replicas=2", Kind.REPLICAS),
        ("prefill.replicas=0", Kind.WORKERS),
        ("limit_mm_per_prompt.image=0", Kind.MODEL),
        (TEXT_ONLY, Kind.MODEL),
        ("mm_processor_kwargs.max_pixels=1024", Kind.MODEL),
    ],
)
def test_a_change_replaces_workers_only_if_their_towers_change(qwen, override, kind):
    old, new = plan(qwen), plan(qwen, override)
    for changes in (found(old, new), found(new, old)):
        assert max((each for _, each, _ in changes), key=list(Kind).index) is kind


def test_check_says_where_the_tower_is(qwen, command):
    assert (
        "images     up to 999 a request" in command("check", str(qwen), "--gpus-per-host", "2")[1]
    )
    _, output = command("check", str(qwen), "--json", "--gpus-per-host", "2")
    shown = json.loads(output[output.index("{\n") :].rpartition("}")[0] + "}")
    prefill, decode = shown["roles"]["prefill"], shown["roles"]["decode"]
    more_bytes = prefill["weight_bytes_per_rank"] - decode["weight_bytes_per_rank"]
    assert more_bytes == prefill["vision_tower_bytes"] > decode["vision_tower_bytes"] == 0
    assert shown["max_images"] == 999


@pytest.mark.parametrize(
    "written",
    [
        "{image: 4, video: 0, audio: 0}",
        """'{"image": {"count": 4, "width": 512}, "video": {"count": 0}}' """,
        "'image=4, video=0'",
    ],
)
def test_vllms_spellings_of_the_limit_are_read(written):
    assert load_config("org/m", [f"limit-mm-per-prompt={written}"]).limit_mm_per_prompt.image == 4


@pytest.mark.parametrize(
    ("written", "limit", "note"),
    [
        ("{image: 3, video: 1}", 3, "video: it is ignored: only text and images are served"),
        ("{image: 2000}", 1024, "image: it is lowered to 1024"),
        ("{image: many}", None, "image: it is ignored, because it is not a whole number"),
        ("{images: 2}", None, "images: it is ignored"),
        ("4", None, "it is not of the form {image: 4}"),
        ("'{image'", None, "it is not of the form {image: 4}"),
    ],
)
def test_a_limit_that_earlier_releases_ignored_still_opens(written, limit, note):
    overrides, errors = [f"limit_mm_per_prompt={written}"], ConfigErrors()
    config, notes = read_config("org/m", overrides, errors)
    assert (config.limit_mm_per_prompt.image, errors.messages) == (limit, [])
    assert [note in each for each in notes] == [True]


@pytest.mark.parametrize(
    "host", ["*.example.com", "https://example.com", "example.com:80", "a..b", "127.1"]
)
def test_a_domain_must_be_one_host(host):
    with pytest.raises(ConfigError, match="one host without a scheme, port or"):
        load_config("org/m", [f"router.allowed_media_domains='{host}'"])


def test_a_vllm_command_keeps_its_options_for_images_except_local_files(tmp_path):
    (script := tmp_path / "serve.sh").write_text(
        "vllm serve org/m --limit-mm-per-prompt.image 4 --limit-mm-per-prompt.video 1"
        """ --mm-processor-kwargs '{"max_pixels": 1024}' --allowed-local-media-path /data"""
        " --allowed-media-domains Bücher.Example. 0::1 --language-model-only"
    )
    text, left_out = import_cluster_file(script, None)
    (file := tmp_path / "cluster.yaml").write_text(text)
    config = load_config(str(file))
    assert (config.limit_mm_per_prompt.image, config.language_model_only) == (4, True)
    assert config.mm_processor_kwargs == {"max_pixels": 1024}
    assert config.router.allowed_media_domains == ("xn--bcher-kva.example", "::1")
    assert [line.split()[2] for line in left_out] == ["allowed_local_media_path:"]
    assert "# limit_mm_per_prompt.video: it is ignored" in text
