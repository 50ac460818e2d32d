"""Quantised checkpoints and the FP8 cache through a real handoff, in float32."""

import asyncio
import functools
import json

import pytest
import torch
import transformers

from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from tests.support import quantized
from tests.support.clusters import ROOT
from tests.support.engine_client import connected_client, generate
from tests.support.models import Oracle, engine_settings, random_prompt, write_checkpoint
from tests.support.quantized import by_auto_round, by_compressed_tensors
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper, logits_at

PROMPTS = [random_prompt(size, "quantised") for size in (3, 50)]
CAPACITY = Capacity(16, 16, 1)
GROUPS = {"group_size": 64}  # Of two ranks, the second starts within one of down_proj's groups.
WRITERS = {
    "W8A8": lambda *at: by_compressed_tensors(*at, "W8A8"),
    "W4A8": lambda *at: by_compressed_tensors(*at, "W4A8", **GROUPS),
    "W4A8 unpacked": lambda *at: by_compressed_tensors(
        *at, "W4A8", "int-quantized", strategy="channel", group_size=None
    ),
    "W8A16": lambda *at: by_compressed_tensors(*at, "W8A16", **GROUPS),
    "W4A16": lambda *at: by_compressed_tensors(*at, "W4A16", **GROUPS),
    "W4A16_ASYM": lambda *at: by_compressed_tensors(*at, "W4A16_ASYM", **GROUPS),
    "FP8": lambda *at: by_compressed_tensors(*at, "FP8"),
    "FP8_DYNAMIC": lambda *at: by_compressed_tensors(*at, "FP8_DYNAMIC"),
    "FP8_BLOCK": lambda *at: by_compressed_tensors(*at, "FP8_BLOCK", block_structure=[32, 64]),
    "NVFP4A16": lambda *at: by_compressed_tensors(*at, "NVFP4A16"),
    "NVFP4": lambda *at: by_compressed_tensors(*at, "NVFP4"),
    "MXFP4A16": lambda *at: by_compressed_tensors(*at, "MXFP4A16"),
    "GPTQ": lambda *at: by_auto_round(*at, "auto_gptq", sym=False),
    "AWQ": lambda *at: by_auto_round(*at, "auto_awq", sym=False),
    "auto-round": lambda *at: by_auto_round(*at, "auto_round:gptqmodel", bits=8),
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A function that returns a quantised checkpoint, and a float32 one of what it stands for."""

    @functools.cache
    def plain(architecture):
        folder = tmp_path_factory.mktemp(architecture)
        return write_checkpoint(folder, architecture, **quantized.SIZES_OF[architecture])

    @functools.cache
    def write(architecture, layout):
        to = tmp_path_factory.mktemp("quantised")
        if layout == "activation order":
            return quantized.in_activation_order(*write(architecture, "GPTQ"), to)
        return WRITERS[layout](plain(architecture), to)

    return write


def handed_off(folder, tp_sizes, scratch, prompts=PROMPTS, **options):
    """Returns the answers, and the decode worker's counters."""

    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, prompt) for prompt in prompts))

    with workers_of(folder, tp_sizes, scratch, dtype="float32", **options) as workers:
        answers, counters = asyncio.run(ask(workers)), workers[1][0].counters
    assert not counters.prefill_tokens
    assert not counters.eager_steps or options.get("backend") == "reference"
    return answers, counters


def logits(folder, prompt, backend="cpu", every=1, **options):
    settings = engine_settings(folder, CAPACITY, "float32", backend, **options)
    return logits_at(settings, prompt, list(range(every, len(prompt) + 1, every)))


def mean_kl(expected, ours):
    expected, ours = expected.log_softmax(1), ours.log_softmax(1)
    return float((expected.exp() * (expected - ours)).sum(1).mean())


@pytest.mark.parametrize(
    ("architecture", "layout", "tp_sizes"),
    [
        ("llama", "W4A16_ASYM", (2, 1)),
        ("llama", "activation order", (1, 2)),
        ("llama", "FP8_DYNAMIC", (1, 1)),
        ("qwen3_moe", "GPTQ", (1, 1)),
        ("qwen3_moe", "activation order", (2, 1)),
        ("qwen3_moe", "MXFP4A16", (4, 2)),
        ("deepseek_v3", "AWQ", (2, 2)),
        ("deepseek_v3", "NVFP4A16", (1, 4)),
    ],
    ids=str,
)
def test_greedy_tokens_equal_transformers_on_the_dequantised_weights(
    written, architecture, layout, tp_sizes, tmp_path
):
    folder, exact = written(architecture, layout)
    expected = [Oracle(exact).greedy(prompt, 8) for prompt in PROMPTS]
    assert handed_off(folder, tp_sizes, tmp_path)[0] == expected


def assert_is_read(folder, exact, backend):
    assert Inventory(describe_model(folder)).warnings() == []
    expected = Oracle(exact).logits(PROMPTS[1])[9::10]
    torch.testing.assert_close(logits(folder, PROMPTS[1], backend, 10), expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("layout", [name for name in WRITERS if name != "AWQ"])
def test_every_layout_is_read_and_planned_at_its_size(written, layout):
    """The reference backend rounds no input."""
    folder, exact = written("llama", layout)
    assert_is_read(folder, exact, "reference" if "A8" in layout else "cpu")
    size_bytes = (folder / quantized.WEIGHTS).stat().st_size
    share = describe_model(folder, "float32").weight_bytes / size_bytes
    assert (0.75 if "unpacked" in layout else 0.95) < share < 1.03


def test_the_triton_backend_serves_experts_and_latents(written):
    folder, exact = written("deepseek_v3", "NVFP4A16")
    ours = logits_at(engine_settings(folder, CAPACITY, "float16", "triton"), [7, 9], [2])
    torch.testing.assert_close(ours, Oracle(exact).logits([7, 9])[1:], rtol=0, atol=0.03)


def test_modelopt(written, tmp_path):
    folder, exact = written("deepseek_v3", "NVFP4A16")
    assert_is_read(quantized.as_modelopt(folder, tmp_path / "model"), exact, "cpu")


@pytest.mark.parametrize("kind", ["W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC"])
def test_modelslim(written, kind, tmp_path):
    unpacked, exact = written("deepseek_v3", "W4A8 unpacked" if "W4" in kind else "W8A8")
    assert_is_read(quantized.as_modelslim(unpacked, tmp_path / "model", kind), exact, "reference")


@pytest.mark.parametrize(
    ("layout", "config", "side_file"),
    [
        ("FP8", {"quant_method": "fp8", "activation_scheme": "static"}, None),
        ("FP8_DYNAMIC", {"quant_method": "fbgemm_fp8"}, None),
        ("FP8", {"quantization": {"quant_algo": "FP8"}}, "hf_quant_config.json"),
        ("GPTQ", {"bits": 4, "group_size": 32, "sym": False}, "quantize_config.json"),
        (
            "auto-round",
            {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
            | {"bits": 8, "group_size": 32},
            None,
        ),
    ],
)
def test_other_configs_of_the_same_tensors(written, layout, config, side_file, tmp_path):
    folder, exact = written("llama", layout)
    rules = None if side_file else config
    folder = quantized.edited(folder, tmp_path / "model", dict, quantization_config=rules)
    if side_file:
        (folder / side_file).write_text(json.dumps(config))
    assert_is_read(folder, exact, "cpu")


def with_idle_tensors(weight_scale, **others):
    depth = 8 * others["weight_packed"].shape[1]
    zeros, no_order = torch.zeros_like(weight_scale, dtype=torch.int8), torch.full((depth,), -1)
    idle = {"weight_zero_point": zeros, "weight_g_idx": no_order.int(), "act_scale": torch.ones(1)}
    return others | idle | {"weight_scale": weight_scale}


def test_tensors_that_change_nothing_are_accepted(written, tmp_path):
    folder, exact = written("llama", "W4A16")
    assert_is_read(quantized.edited(folder, tmp_path / "model", with_idle_tensors), exact, "cpu")


def test_gptqs_zeros_count_even_if_its_config_calls_it_symmetric(written, tmp_path):
    folder, exact = written("llama", "GPTQ")
    rules = {"quant_method": "gptq", "bits": 4, "group_size": 32}
    assert_is_read(
        quantized.edited(folder, tmp_path / "m", dict, quantization_config=rules), exact, "cpu"
    )


@pytest.mark.parametrize(
    ("layout", "rules", "message"),
    [
        ("auto-round", {"quant_method": "gptq", "bits": 8, "group_size": 32}, "zeros are 1"),
        ("W8A8", None, "lack its weight_zero_point"),
    ],
)
def test_zeros_that_contradict_the_config_are_refused(written, layout, rules, message, tmp_path):
    folder, _ = written("llama", layout)
    if rules is None:
        rules = quantized.quantization_config(folder)
        rules["config_groups"]["group_0"]["weights"]["symmetric"] = False
    with pytest.raises(ConfigError, match=message):
        logits(quantized.edited(folder, tmp_path / "model", dict, quantization_config=rules), [1])


def rounding_oracle(exact):
    """Returns transformers' model, with compressed-tensors rounding each projection's input."""
    from compressed_tensors import quantization
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    rule = quantization.preset_name_to_scheme("W8A8", []).input_activations

    def rounded(x):
        scale, zero = compute_dynamic_scales_and_zp(x[None], rule, torch.nn.Module())
        return quantization.fake_quantize(x[None], scale, zero, rule)[0]

    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_pretrained(exact, **options)
    # Latents are never expanded here, so kv_b_proj has no such input.
    names = [
        n for n, _ in model.named_parameters() if ("_proj" in n or "_mqa" in n) and "kv_b" not in n
    ]
    storages = {model.get_parameter(name).untyped_storage().data_ptr() for name in names}

    class Rounding(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            is_linear = function is torch.nn.functional.linear
            if is_linear and args[1].untyped_storage().data_ptr() in storages:
                args = (rounded(args[0].flatten(0, -2)).view_as(args[0]), *args[1:])
            return function(*args, **kwargs or {})

    @torch.no_grad()
    def logits_of(prompt):
        with Rounding():
            return model(torch.tensor([prompt])).logits[0]

    return logits_of


@pytest.mark.parametrize(
    ("architecture", "layout", "limit"),
    [
        ("llama", "W8A8", 0.001),
        ("llama", "W4A8", 0.001),
        ("qwen3_moe", "W8A8", 0.001),
        ("deepseek_v3", "W8A8", 0.03),  # Its heads round another input of kv_b_proj.
    ],
)
def test_rounded_inputs_stay_near_transformers_rounding_them(
    written, architecture, layout, limit, tmp_path
):
    (folder, exact), prompt = written(architecture, layout), PROMPTS[1]
    answer = handed_off(folder, (1, 1), tmp_path, [prompt])[0][0]
    ours = logits(folder, prompt + answer)
    assert ours[len(prompt) - 1 : -1].argmax(1).tolist() == answer
    assert mean_kl(rounding_oracle(exact)(prompt + answer), ours) < limit


@pytest.mark.parametrize(
    ("architecture", "format"), [("llama", "int4"), ("deepseek_v3", "int8"), ("qwen3_next", "fp8")]
)
def test_no_handoff_batch_chunk_or_resume_changes_an_answer(
    checkpoint, architecture, format, tmp_path
):
    folder, options = checkpoint(architecture)[0], {"quantization": format, "has_fp8_cache": True}
    whole = logits(folder, PROMPTS[1], every=25, **options)
    assert logits(folder, PROMPTS[1], **options)[24::25].equal(whole)

    requests = [(random_prompt(5 + 9 * i, format), 30 - 2 * i) for i in range(6)]
    crowded = Stepper(engine_settings(folder, Capacity(14, 16, 5), capture_sizes=(5,), **options))
    together = crowded.generate(requests)
    assert crowded.counters.preemptions
    alone = Stepper(engine_settings(folder, CAPACITY, **options))
    assert together == [alone.generate([request])[0] for request in requests]
    answers, _ = handed_off(folder, (1, 1), tmp_path, [each for each, _ in requests], **options)
    assert answers == [answer[:8] for answer in together]


@pytest.mark.parametrize(
    ("architecture", "backend", "tp_sizes"),
    [("llama", "cpu", (2, 1)), ("llama", "reference", (1, 2)), ("deepseek_v3", "cpu", (1, 1))],
)
def test_an_fp8_cache_halves_the_handoff(checkpoint, architecture, backend, tp_sizes, tmp_path):
    folder, options = checkpoint(architecture)[0], {"backend": backend, "has_fp8_cache": True}
    answers, counters = handed_off(folder, tp_sizes, tmp_path, **options)
    alone = Stepper(engine_settings(folder, CAPACITY, **options))
    assert answers == [alone.generate([(prompt, 8)])[0] for prompt in PROMPTS]
    tokens = 1 + sum(map(len, PROMPTS))  # The trial request has one.
    assert 2 * counters.transfer_bytes == tokens * describe_model(folder, "bfloat16").kv_token_bytes


def english(smollm, tokens):
    text = (ROOT / "benchmarks/english.txt").read_text()
    return transformers.AutoTokenizer.from_pretrained(smollm).encode(text)[:tokens]


def test_the_real_model_in_w4a16_gives_transformers_tokens(smollm, tmp_path):
    folder, exact = by_compressed_tensors(smollm, tmp_path, "W4A16", **GROUPS)
    prompt = english(smollm, 20)
    assert handed_off(folder, (1, 1), tmp_path, [prompt])[0] == [Oracle(exact).greedy(prompt, 8)]


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"quantization": "int8"}, 0.01),
        ({"quantization": "int4"}, 0.2),
        ({"has_fp8_cache": True}, 0.02),
    ],
    ids=str,
)
def test_the_real_model_stays_near_float32(smollm, smollm_oracle, options, limit):
    prompt = english(smollm, 128)
    ours = logits(smollm, prompt, every=4, **options)
    assert 0 < mean_kl(smollm_oracle.logits(prompt)[3::4], ours) < limit
