"""What `cluster check`, `cluster apply` and `cluster import` make of adapters."""

import json
import os
import re
import shutil

import pytest
import safetensors.torch
import torch

from cluster.config.loader import load_config
from cluster.config.vllm_import import import_cluster_file
from cluster.host.machine import Machine
from cluster.planning.changes import Kind, compare
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.node.gpu_memory import GpuMemory
from engine.backends.info import BackendInfo
from engine.errors import ConfigError
from engine.lora.files import CONFIG, WEIGHTS, read_adapter
from engine.lora.targets import lora_bytes, lora_targets
from engine.models.spec import LoraSpec
from tests.support.adapters import write_adapter
from tests.support.models import edit_json

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


def plan(base, *overrides, **adapters):
    overrides += tuple(f"lora_modules.{name}={folder}" for name, folder in adapters.items())
    config = load_config(str(base), overrides)
    return plan_deployment(plan_resources(config, Machine(((0,), (1,)), 8 << 30)))


def changes(old, new):
    return [(each.key, each.kind) for each in compare(old, new).changes]


@pytest.fixture
def copy(folders, tmp_path):
    return shutil.copytree(folders[0], tmp_path / "copy")


def edit_tensors(folder, changes):
    tensors = safetensors.torch.load((folder / WEIGHTS).read_bytes()) | changes
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, folder / WEIGHTS)


def test_slots_exist_only_if_they_can_be_used_and_their_memory_is_planned(tiny, folders):
    without, with_one = plan(tiny, "max_loras=4"), plan(tiny, a=folders[1])
    assert without.checkpoint.model.lora is None
    assert any(each.startswith("max_loras: it has no effect") for each in without.warnings)
    assert with_one.checkpoint.model.lora == LoraSpec(8, 16)
    size_bytes = lora_bytes(with_one.checkpoint.model)
    assert with_one.memory_bytes - without.memory_bytes == 2 * size_bytes > 0
    section = without.resources.config.decode
    less, more = (GpuMemory(p.workers[1].spec, section).rank_bytes(1) for p in (without, with_one))
    assert more - less == size_bytes
    allowed = plan(tiny, "router.allow_runtime_lora_updating=true", "max_lora_rank=64")
    assert allowed.checkpoint.model.lora == LoraSpec(8, 64)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "DoRA (use_dora)"),
        ({"modules_to_save": ["lm_head"]}, "(modules_to_save)"),
        ({"target_modules": ["lm_head"]}, "it changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
        ({"trainable_token_indices": [3]}, "(trainable_token_indices)"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: pissa"),
        ({"rank_pattern": {"v_proj": 17}}, "the rank 17, but max_lora_rank is 16"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_wrote_and_we_cannot_apply_is_refused_by_name(tiny, tmp_path, config, named):
    with pytest.raises(ConfigError, match=f"^lora_modules.mine: .*{re.escape(named)}"):
        plan(tiny, "max_lora_rank=16", mine=write_adapter(tmp_path, tiny, **config))


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda at: edit_json(at / CONFIG, peft_type="IA3"), "peft_type is IA3"),
        (lambda at: edit_json(at / CONFIG, bias="all"), "bias: all"),
        (lambda at: edit_json(at / CONFIG, r=8), "call for (8, 136)"),
        (lambda at: edit_json(at / CONFIG, r="8"), "`$.r`"),
        (lambda at: edit_json(at / CONFIG, alpha_pattern={"(": 1}), "broken pattern"),
        (lambda at: edit_json(at / CONFIG, target_modules=["c_attn"]), "no LoRA matrices"),
        (lambda at: (at / CONFIG).write_bytes(b"\xff"), "is not PEFT's"),
        (lambda at: edit_json(at / CONFIG, lora_alpha=float("nan")), "`$.lora_alpha`"),
        (lambda at: os.truncate(at / WEIGHTS, 1 << 30), "MiB that LoRA matrices can take"),
        (lambda at: (at / CONFIG).unlink(), f"has no {CONFIG}"),
        (lambda at: (at / WEIGHTS).rename(at / "adapter_model.bin"), "Only safetensors"),
        (lambda at: (at / WEIGHTS).write_bytes((at / WEIGHTS).read_bytes()[:-1]), "cut short"),
        (lambda at: (at / WEIGHTS).write_bytes(b"\xff" * 99), "damaged"),
        (lambda at: edit_tensors(at, {f"{Q_PROJ}.lora_B.weight": None}), "q_proj.lora_B"),
        (
            lambda at: edit_tensors(at, {f"{Q_PROJ}.lora_A.weight": torch.ones(16, 96).char()}),
            "holds I8",
        ),
    ],
)
def test_broken_files_are_refused_by_name(tiny, copy, damage, named):
    damage(copy)
    with pytest.raises(ConfigError, match=f"^lora_modules.mine: .*{re.escape(named)}"):
        plan(tiny, mine=copy)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_an_editor_has_saved_is_the_same_adapter(tiny, copy, encoding):
    before = plan(tiny, mine=copy).checkpoint.adapters
    (copy / CONFIG).write_text((copy / CONFIG).read_text(), encoding)
    assert plan(tiny, mine=copy).checkpoint.adapters == before


def test_matrices_that_peft_would_not_apply_to_text_are_left_out(tiny, copy):
    edit_json(copy / CONFIG, target_modules=["q_proj", "up_proj", "fc"], layers_to_transform=1)
    edit_tensors(copy, {"base_model.model.model.vision_tower.1.fc.lora_A.weight": torch.ones(1)})
    checkpoint = plan(tiny, mine=copy).checkpoint
    modules = read_adapter(checkpoint.adapters[0], lora_targets(checkpoint.model, 16))
    names = ["model.layers.1.mlp.up_proj", "model.layers.1.self_attn.q_proj"]
    assert [module.name for module in modules] == names


def test_models_backends_and_names_that_cannot_work_are_refused(
    tiny, checkpoint, folders, tmp_path, monkeypatch
):
    latent, _ = checkpoint("deepseek_v3")
    with pytest.raises(ConfigError, match=r"lora_modules.a: it changes .*kv_b_proj"):
        plan(latent, a=write_adapter(tmp_path, latent, target_modules=["kv_b_proj"]))
    with pytest.raises(ConfigError, match=r"lora_modules.a: that is the base model's name"):
        plan(tiny, "served_model_name=a", a=folders[0])
    with pytest.raises(ConfigError, match=r"lora_modules.a: there is no folder"):
        plan(tiny, a=tmp_path / "none")
    monkeypatch.setattr("cluster.planning.roles.backend_info", lambda _: BackendInfo("plug:in"))
    with pytest.raises(ConfigError, match=r"lora_modules: the backend cpu cannot apply adapters"):
        plan(tiny, a=folders[0])


def test_apply_needs_new_workers_only_if_the_slots_change(tiny, folders, copy, tmp_path):
    old = plan(tiny, a=copy)
    assert changes(old, plan(tiny, a=copy, b=folders[1])) == [("lora_modules.b", Kind.AT_ONCE)]
    assert changes(old, plan(tiny, "max_loras=8", a=copy)) == [("max_loras", Kind.AT_ONCE)]
    assert changes(old, plan(tiny, "max_loras=9", a=copy)) == [("max_loras", Kind.MODEL)]
    for other in (plan(tiny), plan(tiny, a=write_adapter(tmp_path / "wide", tiny, r=32))):
        assert changes(old, other) == [("lora_modules.a", Kind.AT_ONCE), ("max_loras", Kind.MODEL)]
    edit_json(copy / CONFIG, lora_dropout=0.5)
    assert changes(old, plan(tiny, a=copy)) == []
    edit_json(copy / CONFIG, lora_alpha=1)
    assert changes(old, plan(tiny, a=copy)) == [("lora_modules.a", Kind.AT_ONCE)]


@pytest.mark.parametrize(
    ("modules", "meant"),
    [
        ("sql=org/sql", {"sql": "org/sql"}),
        ("My-SQL=org/sql chat=org/chat", {"My-SQL": "org/sql", "chat": "org/chat"}),
        (f"'{json.dumps({'name': 'a', 'path': 'o/a', 'base_model_name': 'm'})}'", {"a": "o/a"}),
    ],
)
def test_import_takes_vllms_flags(tmp_path, modules, meant):
    flags = f"--enable-lora --lora-modules {modules} --max-loras 4 --max-lora-rank 32"
    command = f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve org/m {flags} --max-cpu-loras 9"
    (script := tmp_path / "serve.sh").write_text(command)
    text, left_out = import_cluster_file(script, None)
    (path := tmp_path / "cluster.yaml").write_text(text)
    config = load_config(str(path))
    assert (config.lora_modules, config.max_loras, config.max_lora_rank) == (meant, 4, 32)
    assert config.router.allow_runtime_lora_updating and left_out == []
