"""What `cluster check` makes of the two keys and of a checkpoint's config, before any weights."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from tests.support.clusters import ROOT, free_ports
from tests.support.models import Oracle, edit_config, engine_settings, in_block_fp8
from tests.support.quantized import with_tensors
from tests.support.stepping import logits_at

FILE = str(ROOT / "deploy/2p1d.yaml")
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
CAPACITY = Capacity(16, 16, 1)


def plan(*overrides):
    return plan_deployment(
        plan_resources(load_config(FILE, overrides), Machine(((0,), (1,)), 8 << 30))
    )


def compressed(format="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"g": group}}


@pytest.fixture
def config_alone(tiny, tmp_path):
    def write(rules):
        shutil.copy(tiny / "config.json", tmp_path)
        edit_config(tmp_path, quantization_config=rules)
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("rules", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "quark"}, "quark"),
        ({"quant_method": ["gptq"]}, "gptq"),
        ("fp8", "quant_method"),
        (GPTQ | {"bits": 3}, "3 bits"),
        (GPTQ | {"group_size": "many"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "pattern"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "gemv"),
        ({"quant_method": "awq", "bits": 8}, "8 bits"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "bits": 4, "sym": False}, "without a packing_format"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        ({"quant_method": "modelslim", "lm_head.weight": "W4A4_DYNAMIC"}, "W4A4_DYNAMIC"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("mxfp8-quantized", type="float", num_bits=8), "mxfp8"),
        (compressed(num_bits=2), "2 bits"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            compressed()
            | {"transform_config": {"config_groups": {"v": {"apply": [{"location": "input"}]}}}},
            "rotates activations",
        ),
    ],
)
def test_any_other_layout_is_refused_by_name_from_its_config(config_alone, rules, named):
    with pytest.raises(ConfigError, match=f"^model: .*not supported.*{named}"):
        describe_model(config_alone(rules))


def test_experts_in_different_formats_are_refused_from_the_config(checkpoint):
    rules = GPTQ | {"dynamic": {r".*\.experts\.3\..*": {"bits": 8}}}
    with pytest.raises(ConfigError, match=r"experts in other formats than .*layers\.0"):
        describe_model(checkpoint("qwen3_moe")[0], overrides={"quantization_config": rules})


@pytest.mark.parametrize(
    ("rules", "label"),
    [
        (
            compressed("float-quantized", type="float", num_bits=8, block_structure="64x16"),
            "fp8 in groups of 16",
        ),
        (
            {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4", "exclude_modules": None},
            "fp4 in groups of 16",
        ),
        (
            {"quant_method": "auto-round", "bits": 4, "packing_format": "auto_round:awq"}
            | {"act_bits": None, "extra_config": None, "data_type": "int_sym"},
            "int4 in groups of 128",
        ),
    ],
)
def test_other_writers_spellings_are_understood(config_alone, rules, label):
    schemes = describe_model(config_alone(rules)).quantization.schemes
    assert [scheme.label for scheme, _ in schemes] == [label]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("quant_config.json", '{"note": "unrelated"}'),
        (
            "hf_quant_config.json",
            '{"quantization": {"quant_algo": null, "kv_cache_quant_algo": "FP8"}}',
        ),
    ],
)
def test_a_side_file_that_quantises_no_weights_is_ignored(config_alone, name, text):
    (config_alone(None) / name).write_text(text)
    assert describe_model(config_alone(None)).quantization is None


@pytest.mark.parametrize("name", ["gptq", "gptq_marlin", "GPTQ", "int4"])
def test_the_key_may_name_the_checkpoints_own_layout(config_alone, name):
    folder = config_alone(GPTQ)
    key = load_config(FILE, [f"quantization={name}"]).quantization
    assert describe_model(folder, quantization=key) == describe_model(folder)


@pytest.mark.parametrize(
    ("rules", "key", "message"),
    [
        (GPTQ, "awq", "already quantised with gptq"),
        (GPTQ, "fp8", "already quantised with gptq"),
        (None, "gptq", "not quantised.*int8, fp8, int4"),
    ],
)
def test_a_key_that_does_not_match_the_checkpoint_is_refused(config_alone, rules, key, message):
    with pytest.raises(ConfigError, match=f"^quantization: .*{message}"):
        describe_model(config_alone(rules), quantization=key)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("kv_cache_dtype=fp8_e5m2", "kv_cache_dtype: .*fp8"),
        ("quantization=gguf", "quantization: .*int8"),
        ("decode.kv_cache_dtype=fp8", "top level"),
    ],
)
def test_a_bad_value_or_place_is_refused(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config(FILE, [override])


def test_what_the_config_leaves_out_is_planned_in_16_bits(config_alone):
    def formats(rules):
        model = describe_model(config_alone(rules))
        schemes = {name: model.quantization.scheme(name) for name, _ in model.matrices()}
        return [
            scheme and scheme.format
            for name, scheme in schemes.items()
            if name in ("lm_head", *(f"model.layers.{i}.mlp.up_proj" for i in range(3)))
        ]

    assert formats(GPTQ) == [None, "int4", "int4", "int4"]
    exceptions = {r"-:.*\.0\.mlp.*": {}, r"+:.*\.1\..*": {"bits": 8}}
    assert formats(GPTQ | {"lm_head": True, "dynamic": exceptions}) == [
        "int4",
        None,
        "int8",
        "int4",
    ]
    ignored = {"ignore": ["lm_head", r"re:.*\.2\.mlp"]}
    assert formats(compressed() | ignored) == [None, "int4", "int4", None]


def test_every_format_gives_blocks_and_handoffs_another_identity(tiny):
    keys = ["quantization=auto", "quantization=int8", "quantization=int4", "kv_cache_dtype=fp8"]
    assert len({plan(f"model={tiny}", key).checkpoint.model.identity for key in keys}) == 4


def test_an_fp8_cache_holds_twice_the_tokens(tiny):
    keys = (f"model={tiny}", "dtype=bfloat16", f"decode.kv_cache_memory_bytes={768 * 8192}")
    plans = (plan(*keys, f"kv_cache_dtype={dtype}") for dtype in ("auto", "fp8"))
    assert [each.workers[-1].capacity.tokens for each in plans] == [8192, 16384]


@pytest.mark.parametrize(
    ("backend", "weights"),
    [("cpu", "in int4 in groups of 32"), ("reference", "dequantised from int4 to float32")],
)
def test_check_shows_how_the_weights_and_the_cache_are_held(command, tiny, backend, weights):
    keys = (f"model={tiny}", f"backend={backend}", "quantization=int4", "kv_cache_dtype=fp8")
    keys += (f"router.port={free_ports()}",)
    status, shown = command("check", FILE, *(word for key in keys for word in ("--set", key)))
    assert not status and weights in shown and "384 bytes a token in fp8" in shown, shown


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight_scale_inv": None}, "lack its weight_scale"),
        ({"weight": torch.zeros(96, 136, dtype=torch.int8)}, "has the type torch.int8"),
        ({"pre_quant_scale": torch.ones(136)}, "it has a pre_quant_scale"),
    ],
)
def test_tensors_that_are_not_as_the_config_says_are_refused(tiny, tmp_path, change, message):
    folder, _ = in_block_fp8(tiny, tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.1.mlp.down_proj.{part}": each for part, each in change.items()}
    kept = {name: each for name, each in tensors.items() if each is not None}
    with pytest.raises(ConfigError, match=f"layers.1.mlp.down_proj.*{message}"):
        ModelRunner(engine_settings(with_tensors(folder, tmp_path / "changed", kept), CAPACITY))


def test_one_expert_in_16_bits_makes_its_stack_dense(checkpoint, tmp_path, caplog):
    """Its scales are left over, as they are after some conversions."""
    folder, exact = in_block_fp8(checkpoint("qwen3_moe")[0], tmp_path)
    tensors, name = (
        load_file(folder / "model.safetensors"),
        "model.layers.0.mlp.experts.5.up_proj.weight",
    )
    tensors[name] = load_file(exact / "model.safetensors")[name]
    mixed, prompt = with_tensors(folder, tmp_path / "mixed", tensors), list(range(30))
    ours = logits_at(engine_settings(mixed, CAPACITY), prompt, [30])
    torch.testing.assert_close(ours, Oracle(exact).logits(prompt)[-1:], rtol=0, atol=2e-4)
    assert "layers.0.mlp.experts differ" in caplog.text


def test_dummy_weights_take_the_configs_formats(config_alone):
    folder = config_alone(GPTQ)
    settings = engine_settings(folder, CAPACITY, dummy_weights=True)
    assert settings.model.weight_bytes < describe_model(config_alone(None)).weight_bytes / 2
    assert logits_at(settings, [1, 2, 3], [3]).isfinite().all()
