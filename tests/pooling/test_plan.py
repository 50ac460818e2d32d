"""Which checkpoints pool, and what the plan of such a cluster has and refuses."""

import json
import shutil

import pytest

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.autoscale import scaling_limits
from cluster.planning.changes import compare
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.described_hosts import AMPLE_MACHINE, DescribedHosts, place_on
from cluster.planning.model.pooling import with_runner
from engine.errors import ConfigError
from engine.models.hub import fetch_weights
from tests.support.pooling import POSITIONS, pooling_plan, write_pooling_model

TRANSFORMER = {"type": "sentence_transformers.models.Transformer", "path": ""}
POOLING = {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}
DENSE = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    write_pooling_model(folder := tmp_path_factory.mktemp("bert"))
    return folder


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))


@pytest.mark.parametrize(
    ("architecture", "has_modules", "runner"),
    [
        ("BertModel", False, "pooling"),
        ("RobertaForMaskedLM", False, "pooling"),
        ("Qwen3ForSequenceClassification", False, "pooling"),
        ("Qwen3ForCausalLM", True, "pooling"),
        ("Qwen3ForCausalLM", False, None),
        ("GPT2LMHeadModel", False, None),
    ],
)
def test_the_checkpoint_says_whether_it_pools(tmp_path, architecture, has_modules, runner):
    write_files(tmp_path, {"config.json": {"architectures": [architecture]}})
    write_files(tmp_path, {"modules.json": [TRANSFORMER, POOLING]} if has_modules else {})
    config = with_runner(load_config(str(tmp_path)))
    assert (config.runner, config.decode.replicas) == (runner, 0 if runner else 1)
    assert with_runner(load_config(str(tmp_path), ["runner=generate"])).decode.replicas == 1


@pytest.mark.parametrize("modules", [[TRANSFORMER, DENSE], {"not": "a list"}])
def test_other_modules_leave_a_model_that_generates_as_it_is(tiny, tmp_path, modules):
    write_files(folder := shutil.copytree(tiny, tmp_path / "model"), {"modules.json": modules})
    fetch_weights(str(folder), folder)
    assert pooling_plan(folder).resources.replicas == {"prefill": 1, "decode": 1}


def test_a_pooling_cluster_has_only_prefill_workers(bert):
    plan = pooling_plan(bert, "prefill.replicas=2", "decode.replicas=0", "autoscale.max_workers=3")
    assert [worker.engine_id for worker in plan.workers] == ["prefill-0", "prefill-1"]
    assert scaling_limits(plan.resources.config, None, start_s=0).min_workers == 1


def test_a_colocated_file_gives_it_as_many_workers(bert):
    workers = pooling_plan(
        bert, "prefill.replicas=0", "decode={replicas: 2, max_num_seqs: 8}"
    ).workers
    assert [(each.role, each.capacity.max_num_seqs) for each in workers] == [("prefill", 8)] * 2
    with pytest.raises(ConfigError, match="needs a prefill worker"):
        pooling_plan(bert, "prefill.replicas=0", "decode.replicas=0")


def test_it_is_planned_on_gpus_too(bert):
    config = with_runner(load_config(str(bert), ["backend=triton", "prefill.replicas=2"]))
    plan = plan_deployment(plan_resources(config, AMPLE_MACHINE, for_other_hosts=True))
    replicas = place_on(plan, DescribedHosts(2)).replicas
    assert {name: each.first.gpu_share for name, each in replicas.items()} == {
        "prefill-0": 1,
        "prefill-1": 1,
    }


def test_the_default_length_is_the_one_that_the_checkpoint_is_meant_for(tmp_path):
    write_pooling_model(tmp_path, "roberta")
    assert pooling_plan(tmp_path).checkpoint.max_model_len == POSITIONS - 2
    write_files(tmp_path, {"sentence_bert_config.json": {"max_seq_length": 64}})
    assert pooling_plan(tmp_path).checkpoint.max_model_len == 64
    assert pooling_plan(tmp_path, "max_model_len=100").checkpoint.max_model_len == 100
    with pytest.raises(ConfigError, match=f"more than the model's {POSITIONS - 2} positions"):
        pooling_plan(tmp_path, f"max_model_len={POSITIONS}")


@pytest.mark.parametrize(
    "override",
    [
        "decode.replicas=2",
        "quantization=int8",
        "kv_cache_dtype=fp8",
        "kv_pool={size: 1GiB}",
        "model_impl=native",
        "attention_backend=sdpa",
        "batch_invariant=true",
        "lora_modules={mine: org/adapter}",
        "router.allow_runtime_lora_updating=true",
        "prefill.tensor_parallel_size=2",
        "prefill.data_parallel_size=2",
        "decode.speculative_config={method: suffix}",
    ],
)
def test_what_a_pooling_model_cannot_have_is_refused_by_its_key(bert, override):
    with pytest.raises(ConfigError, match=f"{override.partition('=')[0]}: a pooling model"):
        pooling_plan(bert, override)


def test_a_model_that_generates_needs_a_decode_worker(tiny):
    with pytest.raises(ConfigError, match=r"decode\.replicas: a model that generates text needs"):
        pooling_plan(tiny, "decode.replicas=0")


def test_a_plan_with_decode_workers_is_refused_for_a_pooling_model(bert):
    with pytest.raises(ConfigError, match="is a pooling model"):
        plan_deployment(plan_resources(load_config(str(bert)), Machine.probe()))


@pytest.mark.parametrize(
    ("modules", "dense", "message"),
    [
        ([TRANSFORMER | {"type": "custom_st.Transformer"}], {}, "own code, which is never run"),
        ([POOLING], {}, "first module is a Pooling"),
        ([TRANSFORMER, POOLING, DENSE | {"type": "sentence_transformers.CNN"}], {}, "a CNN module"),
        ([TRANSFORMER, POOLING | {"path": "../other"}], {}, "outside its folder"),
        ({"a": 1}, {}, "must list modules"),
        ([TRANSFORMER, POOLING, DENSE], {"in_features": 7}, "takes 7 numbers, but is given 32"),
        ([TRANSFORMER, POOLING, DENSE], {"out_features": "many"}, "not valid"),
        ([TRANSFORMER, POOLING, DENSE], {"activation_function": "os.Tanh"}, "activation os.Tanh"),
    ],
)
def test_modules_that_cannot_be_followed_are_refused(bert, tmp_path, modules, dense, message):
    files = {
        "config.json": json.loads((bert / "config.json").read_text()),
        "modules.json": modules,
        "1_Pooling/config.json": {},
        "2_Dense/config.json": {"in_features": 32, "out_features": 8} | dense,
    }
    write_files(tmp_path, files)
    with pytest.raises(ConfigError, match=message):
        pooling_plan(tmp_path)


def test_a_classifier_of_several_labels_is_refused(tmp_path):
    write_pooling_model(tmp_path, kind="AutoModelForSequenceClassification", num_labels=3)
    with pytest.raises(ConfigError, match="it has 3 labels"):
        pooling_plan(tmp_path)


def test_apply_may_change_the_pooling_but_not_the_runner(tiny, tmp_path):
    generating = pooling_plan(tiny)
    assert "runner" in compare(generating, pooling_plan(tiny, "runner=pooling")).refusals[0]
    assert not compare(generating, pooling_plan(tiny, "runner=generate")).refusals

    write_pooling_model(tmp_path)
    before = pooling_plan(tmp_path)
    assert not compare(before, pooling_plan(tmp_path, "runner=pooling")).changes
    files = {
        "modules.json": [TRANSFORMER, POOLING],
        "1_Pooling/config.json": {"pooling_mode": "cls"},
    }
    write_files(tmp_path, files)
    assert compare(before, pooling_plan(tmp_path)).needs_new_model_version
