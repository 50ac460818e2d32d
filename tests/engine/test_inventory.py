"""A checkpoint's tensors are read as transformers reads them, and any others are named."""

import os
import shutil

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from cluster.config.loader import load_config
from cluster.planning.model.checkpoint import find_checkpoint
from engine.errors import ConfigError
from engine.models.digests import WeightDigests
from engine.models.hf_config import describe_model
from engine.models.hub import weight_files
from engine.models.inventory import HEAD, Inventory
from engine.protocol.messages import Capacity
from tests.support.models import (
    Oracle,
    edit_config,
    edit_json,
    engine_settings,
    random_prompt,
    write_checkpoint,
)
from tests.support.stepping import logits_at

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"
PROMPT = random_prompt(20, 0)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return write_checkpoint(tmp_path / "sharded", shard_size="500KB")


def rewrite(path, change):
    tensors = change(safetensors.torch.load(path.read_bytes()))
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def planned_like_transformers(folder):
    """Returns the plan's view of the checkpoint, once a worker has given transformers' logits."""
    actual = logits_at(engine_settings(folder, Capacity(16, 16, 1)), PROMPT, [len(PROMPT)])
    assert_close(actual, Oracle(folder).logits(PROMPT)[-1:], rtol=0, atol=3e-4)
    return find_checkpoint(load_config(str(folder), ()))


def with_one_other_value(tensors):
    head = tensors[EMBEDDING].clone()
    head[-1, -1] += 1
    return tensors | {HEAD: head}


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        (lambda tensors: tensors, False),
        (with_one_other_value, False),
        (lambda tensors: tensors | {HEAD: tensors[EMBEDDING].clone()}, True),
        (lambda tensors: {name: t for name, t in tensors.items() if name != EMBEDDING}, True),
    ],
    ids=["a trained head", "nearly a copy", "a copy", "the head alone"],
)
def test_a_stored_head_counts_even_if_the_config_ties_it(folder, change, is_tied):
    edit_config(folder, tie_word_embeddings=True)
    rewrite(folder / "model.safetensors", change)
    planned = planned_like_transformers(folder)
    assert planned.model.tied_embeddings == is_tied
    assert ["lm_head.weight differs" in line for line in planned.warnings] == [True][is_tied:]


def test_a_multimodal_checkpoints_text_model_is_found_and_its_tower_is_not_named(folder):
    settings = engine_settings(folder, Capacity(16, 16, 1))
    expected = logits_at(settings, PROMPT, [len(PROMPT)])
    tower = {f"{name}.0.weight": torch.ones(1) for name in ("vision_tower", "mm_projector")}
    rewrite(
        folder / "model.safetensors",
        lambda tensors: {f"language_model.{name}": t for name, t in tensors.items()} | tower,
    )
    assert logits_at(settings, PROMPT, [len(PROMPT)]).equal(expected)
    assert Inventory(settings.model).warnings() == []


@pytest.mark.parametrize("rename", [lambda n: n.removeprefix("model."), lambda n: f"model.{n}"])
def test_names_may_have_one_prefix_less_or_more(folder, rename):
    rewrite(folder / "model.safetensors", lambda all: {rename(n): t for n, t in all.items()})
    assert planned_like_transformers(folder).warnings == []


def test_an_unused_tensor_is_named_by_the_plan_and_by_the_worker(folder, caplog):
    extra = {
        "model.layers.1.self_attn.o_proj.bias": torch.ones(96),
        "lm_head.bias": torch.ones(300),
    }
    harmless = ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.3.eh_proj.weight"]
    edit_config(folder, num_nextn_predict_layers=1)
    added = extra | {name: torch.ones(1) for name in harmless}
    rewrite(folder / "model.safetensors", lambda tensors: tensors | added)
    [warning] = planned_like_transformers(folder).warnings
    assert warning.endswith("does not call for them: " + ", ".join(sorted(extra)))
    assert warning in caplog.messages


def test_layers_that_the_config_leaves_out_are_counted(tiny):
    [warning] = Inventory(describe_model(tiny, overrides={"num_hidden_layers": 1})).warnings()
    assert "model.layers.1.input_layernorm.weight" in warning
    assert warning.endswith("and 15 more")


def test_the_last_listed_file_wins_and_an_unlisted_one_is_ignored(sharded):
    first, *_, last = weight_files(sharded)
    assert EMBEDDING in safetensors.torch.load_file(first)
    other = torch.randn(300, 96, generator=torch.Generator().manual_seed(0))
    rewrite(last, lambda tensors: tensors | {EMBEDDING: other})
    safetensors.torch.save_file({NORM: torch.zeros(96)}, sharded / "stray.safetensors")
    [warning] = planned_like_transformers(sharded).warnings
    assert warning.endswith(f"the last counts: {EMBEDDING}")


def test_an_index_cannot_name_a_file_outside_its_folder(sharded):
    edit_json(sharded / "model.safetensors.index.json", weight_map={NORM: "../model.safetensors"})
    with pytest.raises(ConfigError, match="outside its folder"):
        describe_model(sharded)


def test_one_changed_byte_is_refused_even_if_the_files_time_is_put_back(tmp_path):
    path, digests = tmp_path / "model.safetensors", WeightDigests()
    path.write_bytes(bytes(16 << 20))
    before, expected = path.stat(), digests.of(tmp_path)
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"\1", 5_000_000)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(ConfigError, match=r"model\.safetensors differs"):
            digests.require(tmp_path, expected)
    path.write_bytes(bytes(16 << 20))
    digests.require(tmp_path, expected)
