"""`model_impl: transformers` on tiny checkpoints. scripts/sweep_transformers.py has every type."""

import functools
import json
import shutil

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from torch.nn import functional
from torch.testing import assert_close
from transformers.models.gpt_neox import modeling_gpt_neox

from engine.backends.base import BackendOptions
from engine.backends.loader import create_backend
from engine.backends.reference.attention import ReferenceAttention
from engine.config import EngineSettings
from engine.errors import ConfigError
from engine.models.hf_config import describe_model
from engine.models.transformers_impl.packing import PackedWeight
from engine.protocol.messages import Capacity
from engine.runner.model_runner import ModelRunner
from scripts.tiny_models import WINDOW, tiny_config, write_tiny_model
from tests.support.models import Oracle, edit_config, random_prompt
from tests.support.stepping import Stepper

REQUESTS = [(random_prompt(size, "transformers"), 10) for size in (70, 5, 33)]


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    @functools.cache
    def write(model_type):
        write_tiny_model(folder := tmp_path_factory.mktemp(model_type), tiny_config(model_type))
        return folder

    return write


@pytest.fixture
def neox(tiny_model, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(tiny_model("gpt_neox"), tmp_path / "neox")


@pytest.fixture
def describe_tiny(tmp_path):
    def describe(model_type, **changes):
        tiny_config(model_type).save_pretrained(tmp_path)
        edit_config(tmp_path, **changes)
        return describe_model(tmp_path, model_impl="transformers")

    return describe


def settings_of(folder, backend="cpu", speculative_tokens=0, **options):
    model = describe_model(folder, model_impl="transformers", **options)
    limits = Capacity(64, 16, 4), 128, 32
    return EngineSettings(
        model, backend, *limits, poison_free_blocks=True, speculative_tokens=speculative_tokens
    )


@pytest.mark.parametrize(
    ("model_type", "backend"),
    [
        ("gpt2", "cpu"),  # Its positions are learned, and its matrices are held transposed.
        ("gemma2", "cpu"),  # It has windows and soft caps.
        ("gpt_oss", "cpu"),  # It has sinks and transposed experts.
        ("gemma4", "cpu"),  # It is a multimodal wrapper, and its layers share keys and values.
        ("deepseek_v2", "reference"),  # Its values are narrower than its keys.
    ],
)
def test_batched_chunks_and_cached_prefixes_give_transformers_tokens(
    model_type, backend, tiny_model
):
    folder = tiny_model(model_type)
    engine, oracle = Stepper(settings_of(folder, backend)), Oracle(folder)
    for _ in ("cold", "warm"):
        assert engine.generate(REQUESTS) == [oracle.greedy(*request) for request in REQUESTS]
    assert engine.counters.prefix_hit_tokens and not engine.counters.graph_steps


def test_the_spec_has_each_layers_window_and_only_the_text_models_weights(tiny_model):
    folder = tiny_model("gemma3")
    spec = describe_model(folder, model_impl="transformers")
    assert [cache.window for cache in spec.cache_specs] == [WINDOW, WINDOW, WINDOW, None]
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    assert spec.weight_bytes == sum(t.nbytes for n, t in tensors.items() if "vision_tower" not in n)


def test_layers_that_share_keys_and_values_share_a_cache(describe_tiny):
    calls = describe_tiny("gemma4_text").transformers.calls
    assert [call.cache for call in calls] == [0, 1, 0, 1]


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 12, "long_factor": [1.5] * 12}


@pytest.mark.parametrize(
    ("model_type", "changes", "positions"),
    [
        ("llama4_text", {}, 48),  # It attends in chunks.
        # The scale of its queries grows with the length of transformers' cache.
        ("llama4_text", {"floor_scale": 300, "attention_chunk_size": 1000}, 299),
        ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 100}, 100),
        ("llama", {"sliding_window": 60}, 60),  # Only transformers' cache applies that.
    ],
)
def test_the_context_ends_where_the_model_would_be_misread(
    model_type, changes, positions, describe_tiny
):
    spec = describe_tiny(model_type, **changes)
    assert spec.max_positions == positions and spec.transformers.context_limit


@pytest.mark.parametrize(
    ("model_type", "changes", "need"),
    [
        ("bloom", {}, "AttentionInterface"),
        ("doge", {}, "a mask or bias of the model.s own making"),
        ("gpt_neox", {"is_causal": False}, "attention to later tokens"),
        ("roberta", {}, "positions that do not follow"),
        ("gpt_neox", {"num_attention_heads": 1, "hidden_size": 528}, "a head size of 528"),
        ("gpt_neox", {"architectures": ["GPTNeoXModel"]}, "a head that generates text"),
        ("lfm2", {"quantization_config": {"quant_method": "awq"}}, "'conv'; quantised weights"),
    ],
)
def test_a_model_is_refused_with_what_it_would_need(model_type, changes, need, describe_tiny):
    with pytest.raises(ConfigError, match=f"on transformers, it would need .*{need}"):
        describe_tiny(model_type, **changes)


def with_previous_token(x):
    return x + 0.1 * x.roll(1, 1)


def within_capacity(x):
    return x * (torch.arange(x.shape[1]) < 64)[:, None]


@pytest.mark.parametrize(
    ("change", "need"),
    [(with_previous_token, "a state outside attention"), (within_capacity, "expert capacity")],
)
def test_tokens_that_meet_outside_attention_are_found(change, need, describe_tiny, monkeypatch):
    mlp, forward = modeling_gpt_neox.GPTNeoXMLP, modeling_gpt_neox.GPTNeoXMLP.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: change(forward(self, x)))
    with pytest.raises(ConfigError, match=need):
        describe_tiny("gpt_neox")


def test_what_only_the_models_own_attention_does_is_found(describe_tiny, monkeypatch):
    eager = modeling_gpt_neox.eager_attention_forward

    def sharper(module, query, *others, **keywords):
        return eager(module, 1.1 * query, *others, **keywords)

    monkeypatch.setattr(modeling_gpt_neox, "eager_attention_forward", sharper)
    with pytest.raises(ConfigError, match="attention of a kind of its own"):
        describe_tiny("gpt_neox")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_worker_whose_logits_differ_does_not_start(dtype, neox, monkeypatch):
    settings = settings_of(neox, "reference", dtype=dtype)
    ModelRunner(settings)
    attend = ReferenceAttention.paged_attention

    def unscaled(self, out, qkv, cache, batch, options):
        attend(self, out, qkv, cache, batch, type(options)(scale=1, cos_sin=options.cos_sin))

    monkeypatch.setattr(ReferenceAttention, "paged_attention", unscaled)
    with pytest.raises(ConfigError, match="logits differ from plain transformers'"):
        ModelRunner(settings)


def test_a_model_whose_eager_attention_overflows_starts_all_the_same(neox, monkeypatch):
    """pythia-70m's does in float16, which is its own dtype."""
    settings = settings_of(neox)

    def overflowing(module, query, *others, **keywords):
        return torch.full_like(query.transpose(1, 2), torch.nan), None

    monkeypatch.setattr(modeling_gpt_neox, "eager_attention_forward", overflowing)
    assert Stepper(settings).generate(REQUESTS[1:2]) == [Oracle(neox).greedy(*REQUESTS[1])]


@pytest.mark.parametrize(
    ("stored", "message"), [(None, "lack"), (torch.ones(3), "have another shape for")]
)
def test_a_missing_tensor_is_not_made_up(stored, message, neox):
    name, path = "gpt_neox.final_layer_norm.weight", neox / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes()) | {name: stored}
    safetensors.torch.save_file({k: v for k, v in tensors.items() if v is not None}, path)
    with pytest.raises(ConfigError, match=f"{message} {name}"):
        ModelRunner(settings_of(neox))


def test_a_running_worker_depends_on_no_file(neox):
    expected, settings = Oracle(neox).greedy(*REQUESTS[1]), settings_of(neox)
    (neox / "config.json").write_text("changed since `cluster up`")
    engine, weights = Stepper(settings), neox / "model.safetensors"
    with weights.open("r+b") as file:
        file.write(bytes(weights.stat().st_size))
    assert engine.generate(REQUESTS[1:2]) == [expected]


def test_a_checkpoints_own_code_is_never_run(neox):
    (neox / "custom_generate").mkdir()
    for name in ("own.py", "custom_generate/generate.py"):
        (neox / name).write_text(f"open({str(neox / 'ran')!r}, 'w')")
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(neox, auto_map=code, _attn_implementation_internal="no/kernel")
    ModelRunner(settings_of(neox))
    edit_config(neox, model_type="own")
    with pytest.raises(ConfigError, match="the checkpoint's own code, which is never run"):
        settings_of(neox)
    assert not (neox / "ran").exists()


def test_drafts_change_no_answer(neox):
    request = [7, 8, 9] * 6, 40
    engine = Stepper(settings_of(neox, speculative_tokens=3))
    assert engine.generate([request]) == [Oracle(neox).greedy(*request)]
    assert engine.counters.spec_draft_tokens


def test_log_probabilities_are_transformers_after_its_soft_cap(tiny_model):
    folder, (prompt, _) = tiny_model("gemma2"), REQUESTS[0]
    engine = Stepper(settings_of(folder))
    [answer] = engine.generate([(prompt, 1)], logprobs=1, prompt_logprobs=1)
    [[token]] = engine.tokens
    expected = Oracle(folder).logprobs(prompt)[range(len(prompt)), prompt[1:] + answer]
    values = [each.value for each in (*token.prompt_logprobs, token.logprob)]
    assert values == pytest.approx(expected.tolist(), abs=1e-4)


def test_dummy_weights_are_alike_in_every_worker_and_the_cache_may_be_fp8(neox):
    (neox / "model.safetensors").unlink()
    settings = settings_of(neox, dummy_weights=True, has_fp8_cache=True, dtype="bfloat16")
    first, second = (Stepper(settings) for _ in range(2))
    assert first.generate(REQUESTS) == second.generate(REQUESTS)
    assert first.runner.cache.layers[0].keys.dtype == torch.float8_e4m3fn


def test_overrides_reach_the_model_and_keep_its_rope(neox):
    scaling = {"rope_type": "linear", "factor": 4.0}
    overrides = {"rope_scaling": scaling, "num_hidden_layers": 2}
    engine = Stepper(settings_of(neox, overrides=overrides))
    rope = json.loads((neox / "config.json").read_text())["rope_parameters"]
    edit_config(neox, rope_parameters=rope | scaling, num_hidden_layers=2)
    assert engine.generate(REQUESTS[:1]) == [Oracle(neox).greedy(*REQUESTS[0])]
    with pytest.raises(ConfigError, match="Did you mean `num_hidden_layers`"):
        settings_of(neox, overrides={"num_hiden_layers": 2})


def test_a_worker_that_changes_its_role_keeps_its_model(neox):
    settings = settings_of(neox)
    larger = replace(settings, capacity=Capacity(64, 16, 9))
    runner = ModelRunner(larger, loaded=ModelRunner(settings).loaded)
    assert len(runner.model.logits) == 9


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_packed_weight_still_acts_as_its_values(is_transposed):
    values, x = torch.randn(37, 21).bfloat16(), torch.randn(3, 21).bfloat16()
    backend = create_backend("cpu", BackendOptions(torch.bfloat16))
    packed = PackedWeight(values.T if is_transposed else values, backend, is_transposed)
    product = x @ packed if is_transposed else functional.linear(x, packed)
    assert_close(product, (x.float() @ values.float().T).bfloat16())
    assert packed.float().equal((values.T if is_transposed else values).float())
