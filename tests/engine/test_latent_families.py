"""The models that build on DeepSeek-V3, against transformers on tiny checkpoints."""

import asyncio
import functools
import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from torch.testing import assert_close

from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from gpucheck.tiny_checkpoints import LATENT_FAMILIES as SIZES
from tests.decode.test_speculation import foresee
from tests.kvtransfer.test_ranks import LONGER, PROMPTS, answers
from tests.support.engine_client import connected_client, generate
from tests.support.models import (
    ARCHITECTURES,
    Oracle,
    edit_config,
    engine_settings,
    in_block_fp8,
    random_prompt,
    write_checkpoint,
)
from tests.support.quantized import (
    SIZES_OF,
    WEIGHTS,
    by_compressed_tensors,
    quantization_config,
    with_tensors,
)
from tests.support.ranks import workers_of
from tests.support.stepping import Stepper, logits_at

LATENT = ARCHITECTURES["deepseek_v3"]
SPARSE = SIZES["deepseek_v32"]
CAPACITY = Capacity(16, 16, 1)
PROMPT, ENDS = random_prompt(100, 0), [1, 11, 13, 45, 46, 78, 100]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    @functools.cache
    def make(name):
        folder = write_checkpoint(tmp_path_factory.mktemp(name), name, **SIZES[name])
        return folder, Oracle(folder)

    return make


def assert_logits(folder, oracle, backend="cpu", ends=ENDS):
    assert Inventory(describe_model(folder)).warnings() == []
    settings = engine_settings(folder, CAPACITY, backend=backend, max_num_batched_tokens=ends[-1])
    expected = oracle.logits(PROMPT[: ends[-1]])[[end - 1 for end in ends]]
    assert_close(logits_at(settings, PROMPT, ends), expected, rtol=0, atol=5e-4)


def assert_handoff(folder, oracle, tp_sizes, scratch):
    with workers_of(folder, tp_sizes, scratch, async_scheduling=tp_sizes[1] == 2) as workers:
        assert answers(workers) == [oracle.greedy(prompt, 8) for prompt in [*PROMPTS, LONGER]]
        counters = workers[1][0].counters
    assert counters.graph_steps and not (counters.eager_steps or counters.prefill_tokens)
    assert counters.prefix_hit_tokens and not counters.transfer_failures


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("name", SIZES)
def test_logits_match_in_one_chunk_and_in_several(family, name, backend):
    assert_logits(*family(name), backend)
    assert_logits(*family(name), backend, [100])


def test_logits_match_on_triton(tmp_path):
    sizes = SIZES["glm_moe_dsa"] | {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
    sizes |= {"first_k_dense_replace": 2, "index_topk": 3, "index_n_heads": 16}
    folder = write_checkpoint(tmp_path, "glm_moe_dsa", **sizes)
    assert_logits(folder, Oracle(folder), "triton", [6, 7])


def test_the_tiny_models_are_sparse_enough_for_a_wrong_choice_to_show(family):
    folder, oracle = family("deepseek_v32")
    wider = describe_model(folder, overrides={"index_topk": 13})
    settings = engine_settings(folder, CAPACITY)
    logits = logits_at(replace(settings, model=wider), PROMPT, [12, 40])
    errors = (logits - oracle.logits(PROMPT)[[11, 39]]).abs().amax(1)
    assert errors[0] < 5e-4 and errors[1] > 0.05


@pytest.mark.parametrize(
    ("name", "tp_sizes"),
    [
        ("deepseek_v32", (1, 1)),
        ("deepseek_v32", (4, 2)),
        ("glm_moe_dsa", (1, 2)),
        ("glm4_moe_lite", (2, 1)),
    ],
    ids=str,
)
def test_greedy_tokens_match_through_a_handoff(family, name, tp_sizes, tmp_path):
    assert_handoff(*family(name), tp_sizes, tmp_path)


def test_only_a_layer_with_an_indexer_caches_its_keys(family):
    model = describe_model(family("glm_moe_dsa")[0])
    assert model.kv_token_bytes == 4 * (4 * (48 + 16) + 2 * 32)
    assert "sparse_attention" in model.features


def test_stored_indexers_of_layers_that_reuse_a_choice_get_no_warning(family, tmp_path):
    folder, _ = family("glm_moe_dsa")
    spare = {"model.layers.1.self_attn.indexer.wk.weight": torch.ones(1)}
    stored = with_tensors(folder, tmp_path / "spare", load_file(folder / WEIGHTS) | spare)
    assert Inventory(describe_model(stored)).warnings() == []


def test_a_resume_record_goes_through_the_handoff_to_the_same_answer(family, tmp_path):
    """Decode has no room for all the answers, so the router resumes one with its output so far."""
    folder, oracle = family("glm_moe_dsa")
    prompts = [random_prompt(110, seed) for seed in range(4)]

    async def ask(workers):
        async with connected_client(*(ranks[0].settings.address for ranks in workers)) as client:
            return await asyncio.gather(*(generate(client, prompt, 50) for prompt in prompts))

    with workers_of(folder, (1, 1), tmp_path) as workers:
        replies, counters = asyncio.run(ask(workers)), workers[1][0].counters
    assert counters.preemptions and not counters.prefill_tokens
    for prompt, reply in zip(prompts, replies, strict=True):
        assert oracle.logits(prompt + reply)[len(prompt) - 1 : -1].argmax(1).tolist() == reply


REQUESTS = [(random_prompt(9 + 9 * i, "sparse"), 30 - 2 * i) for i in range(5)]


def test_graphs_padding_and_preemption_change_no_answer(family):
    folder, oracle = family("glm_moe_dsa")
    options = {"capture_sizes": (1, 5), "async_scheduling": True}
    engine = Stepper(engine_settings(folder, Capacity(12, 16, 5), **options))
    assert engine.generate(REQUESTS) == [oracle.greedy(*request) for request in REQUESTS]
    counters = engine.counters
    assert counters.preemptions and counters.padding_rows and not counters.eager_steps


@pytest.mark.parametrize(
    "precision", [{"dtype": "bfloat16"}, {"has_fp8_cache": True, "quantization": "int8"}], ids=str
)
def test_drafts_preemption_blocks_and_threads_change_no_bit(family, precision, monkeypatch):
    def scores(capacity, **options):
        engine = Stepper(engine_settings(family("glm_moe_dsa")[0], capacity, **precision | options))
        tokens = engine.generate(REQUESTS, logprobs=1)
        return tokens, [[each.logprob for each in of] for of in engine.tokens], engine.counters

    *expected, _ = scores(Capacity(64, 16, 1), max_num_batched_tokens=64)
    foresee(monkeypatch, [prompt for prompt, _ in REQUESTS], expected[0])
    options = {"speculative_tokens": 3, "capture_sizes": (1, 4, 8, 16), "threads": 2}
    *actual, counters = scores(Capacity(30, 4, 4), **options)
    assert actual == expected
    assert 0 < counters.spec_accepted_tokens < counters.spec_draft_tokens
    assert counters.preemptions and not counters.eager_steps


def test_an_fp8_cache_holds_the_indexers_keys_as_the_reference_does(family):
    ours, theirs = (
        logits_at(
            engine_settings(family("deepseek_v32")[0], CAPACITY, backend=name, has_fp8_cache=True),
            PROMPT,
            [20, 21],
        )
        for name in ("cpu", "reference")
    )
    assert_close(ours, theirs, rtol=0, atol=5e-4)


def test_block_fp8_is_read_with_the_indexer_as_it_is_published(family, tmp_path):
    """There, wq_b and wk are quantised, and weights_proj is not, though no list exempts it."""

    def renamed(folder, to, *pairs):
        tensors = load_file(folder / WEIGHTS)
        for old, new in pairs:
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        return with_tensors(folder, tmp_path / to, tensors)

    # `in_block_fp8` quantises the matrices that have "proj" in their names.
    there = (("weights_proj", "by_head"), ("indexer.w", "indexer.proj_w"))
    disguised = renamed(family("deepseek_v32")[0], "disguised", *there)
    quantised, exact = (
        renamed(folder, f"real-{folder.name}", *(pair[::-1] for pair in there))
        for folder in in_block_fp8(disguised, tmp_path, scale_fmt="ue8m0")
    )
    assert "model.layers.0.self_attn.indexer.wk.weight_scale_inv" in load_file(quantised / WEIGHTS)
    assert_logits(quantised, Oracle(exact))


def test_kimi_k2_is_deepseek_v3_by_another_name(checkpoint, tmp_path):
    folder, oracle = checkpoint("deepseek_v3")
    kimi = with_tensors(folder, tmp_path / "k2", load_file(folder / WEIGHTS), model_type="kimi_k2")
    assert_logits(kimi, oracle)


def test_kimi_k25_serves_its_text_model_with_int4_experts(tmp_path):
    plain = write_checkpoint(tmp_path / "plain", "deepseek_v3", **SIZES_OF["deepseek_v3"])
    packed, meant = by_compressed_tensors(plain, tmp_path, "W4A16", group_size=32)

    def with_experts_of(folder):
        experts = {n: t for n, t in load_file(folder / WEIGHTS).items() if ".experts." in n}
        return {
            n: t for n, t in load_file(plain / WEIGHTS).items() if ".experts." not in n
        } | experts

    ignored = ["self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head"]
    rules = quantization_config(packed) | {"ignore": [f"re:.*{each}.*" for each in ignored]}
    text = json.loads((plain / "config.json").read_text())
    tensors = {f"language_model.{name}": t for name, t in with_experts_of(packed).items()}
    tensors |= dict.fromkeys(["vision_tower.a.weight", "mm_projector.b.weight"], torch.ones(1))
    kimi = with_tensors(plain, tmp_path / "kimi", tensors)
    config = {
        "model_type": "kimi_k25",
        "architectures": ["KimiK25ForConditionalGeneration"],
        "text_config": text | {"model_type": "kimi_k2", "quantization_config": rules},
        "vision_config": {"vt_hidden_size": 1152},
    }
    (kimi / "config.json").write_text(json.dumps(config))
    oracle = Oracle(with_tensors(plain, tmp_path / "oracle", with_experts_of(meant)))
    assert {s and s.format for s in describe_model(kimi).weight_bytes_by_scheme()} == {None, "int4"}
    assert_logits(kimi, oracle)
    assert_handoff(kimi, oracle, (2, 1), tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["shared", "full", "full", "full"]}, "no earlier choice"),
        ({"indexer_types": ["full"]}, "lists 1 of 4 layers"),
        ({"indexer_types": ["full", "none", "full", "full"]}, "indexer_types"),
        ({"index_head_dim": 40}, "index_head_dim of 40"),
        ({"index_head_dim": 16, "qk_rope_head_dim": 32}, "below the qk_rope_head_dim"),
        ({"index_n_heads": 129}, "129 indexer heads"),
        ({"index_topk": 0}, "index_topk"),
        ({"q_lora_rank": None}, "q_lora_rank"),
    ],
)
def test_an_indexer_that_we_would_get_wrong_is_refused(family, tmp_path, changes, message):
    (tmp_path / "config.json").write_bytes((family("glm_moe_dsa")[0] / "config.json").read_bytes())
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        describe_model(tmp_path)
