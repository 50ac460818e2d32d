"""What planning counts for a drafter, and what it refuses."""

import json
import shutil

import msgspec
import pytest

from cluster.config.schema import PrefillConfig
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.models.spec import ModelSpec
from tests.support.clusters import ROOT
from tests.support.drafters import drafted
from tests.support.models import edit_config, edit_json


def test_deepseek_v3s_mtp_layer_is_planned_in_fp8(tmp_path):
    shutil.copy(ROOT / "tests/cluster/deepseek-v3.json", tmp_path / "config.json")
    plain = describe_model(tmp_path)
    model = drafted(plain, "mtp")
    assert model.cache_specs == (*plain.cache_specs, plain.cache_specs[0])
    added = model.weight_bytes_by_scheme() - plain.weight_bytes_by_scheme()
    in_16_bits = added.pop(None)
    ((scheme, in_fp8),) = added.items()
    # It has 257 experts, and attention. Its projection, its router and the keys' matrix are dense.
    assert scheme.format == "fp8" and in_fp8 == pytest.approx(11.5e9 * (1 + 4 / 128), rel=0.01)
    assert in_16_bits == 2 * (2 * 7168 * 7168 + 256 * 7168 + 128 * 128 * 512)
    of_a_rank = model.shard(3, 8).weight_bytes - plain.shard(3, 8).weight_bytes
    assert in_fp8 / 8 < of_a_rank < in_fp8 / 6


def test_the_totals_count_a_drafter_that_has_its_own_checkpoint(tiny, small, eagle3):
    plain, alone = describe_model(tiny), describe_model(small)
    model = drafted(plain, "draft_model", small)
    assert (model.drafter.name, model.drafter.model.folder) == (str(small), str(small))
    assert model.weight_bytes == plain.weight_bytes + alone.weight_bytes
    assert model.kv_token_bytes == plain.kv_token_bytes + alone.kv_token_bytes
    assert model.activation_bytes(8, 2) == plain.activation_bytes(8, 2) + alone.activation_bytes(
        8, 2
    )
    assert "sliding_window" in model.features - plain.features
    head = drafted(plain, "eagle3", eagle3)
    stored_bytes = (eagle3 / "model.safetensors").stat().st_size
    assert head.weight_bytes - plain.weight_bytes == pytest.approx(stored_bytes, rel=0.02)
    assert len({plain.identity, model.identity, head.identity}) == 3
    assert msgspec.json.decode(msgspec.json.encode(head), type=ModelSpec) == head
    assert drafted(plain, "suffix") is plain


@pytest.mark.parametrize(
    ("target", "method", "draft", "changes", "message"),
    [
        ("llama", "mtp", None, {}, "mtp serves DeepSeek-V3.* this model is llama. Use `method"),
        ("glm4_moe", "mtp", None, {}, r"no MTP layer.* Use `method: suffix`"),
        ("qwen3_5", "mtp", None, {}, r"lacks mtp.fc.weight"),
        ("llama", "suffix", "small", {}, "only two methods take a model"),
        ("llama", "eagle3", None, {}, "eagle3 needs a `model`"),
        ("llama", "eagle3", "small", {}, "model: it is no EAGLE-3 checkpoint"),
        (
            "llama",
            "draft_model",
            "eagle3",
            {},
            "model: it is an EAGLE head. Write `method: eagle3`",
        ),
        ("llama", "draft_model", "mamba2", {}, "it has recurrent layers"),
        (
            "llama",
            "draft_model",
            "small",
            {"vocab_size": 301},
            "has 301 tokens, and the model's has 300",
        ),
        (
            "llama",
            "draft_model",
            "small",
            {"model_type": "gpt2"},
            r"^decode.*model: the model type",
        ),
        ("llama", "eagle3", "eagle3", {"target_hidden_size": 64}, "hidden size is 64"),
        ("llama", "eagle3", "eagle3", {"fc_norm": True}, "head with fc_norm is not supported"),
        ("llama", "eagle3", "eagle3", {"num_hidden_layers": 2}, "more than one layer"),
        ("llama", "eagle3", "eagle3", {"draft_vocab_size": "all"}, "config.json cannot be used"),
        (
            "llama",
            "eagle3",
            "eagle3",
            {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 9, 17]}},
            "layers 1, 9, 17, and this model has 3",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(
    checkpoint, small, eagle3, tmp_path, target, method, draft, changes, message
):
    if draft:
        source = {"small": small, "eagle3": eagle3}.get(draft) or checkpoint(draft)[0]
        edit_config(draft := shutil.copytree(source, tmp_path / "draft"), **changes)
    with pytest.raises(ConfigError, match=message):
        drafted(describe_model(checkpoint(target)[0]), method, draft)


def test_a_draft_model_with_other_token_ids_is_refused(tiny, small, tmp_path):
    path = shutil.copytree(small, tmp_path / "draft") / "tokenizer.json"
    model = json.loads(path.read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(path, model=model)
    with pytest.raises(ConfigError, match="gives tokens other ids"):
        drafted(describe_model(tiny), "draft_model", path.parent)


def test_ranks_must_divide_the_drafter_too(tiny, eagle3):
    with pytest.raises(ConfigError, match="4 ranks cannot divide the drafter's 2 attention heads"):
        drafted(
            describe_model(tiny), "eagle3", eagle3, prefill=PrefillConfig(tensor_parallel_size=4)
        )
