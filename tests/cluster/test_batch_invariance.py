"""Which cluster files may ask for `batch_invariant`."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_for_checkpoint, plan_resources
from cluster.planning.model.batch_invariance import require_batch_invariance
from cluster.planning.model.checkpoint import find_checkpoint
from engine.errors import ConfigError

MACHINE = Machine(tuple((cpu,) for cpu in range(8)), 32 << 30)
# It has latent attention and a shared expert.
MODEL = json.loads((Path(__file__).parent / "deepseek-v3.json").read_text())
MODEL |= {"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 128}
MODEL |= {"moe_intermediate_size": 256, "vocab_size": 512, "quantization_config": None}
TP_2 = ("prefill.tensor_parallel_size=2", "decode.tensor_parallel_size=2")
DP_2 = ("prefill.data_parallel_size=2", "decode.data_parallel_size=2")
EP = ("prefill.enable_expert_parallel=true", "decode.enable_expert_parallel=true")


@pytest.fixture
def plan(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))

    def plan(*overrides, for_other_hosts=False):
        usual = ["max_model_len=64", "load_format=dummy", "batch_invariant=true"]
        config = load_config(str(tmp_path), [*usual, *overrides])
        checkpoint = find_checkpoint(config, needs_tokenizer=False)
        return plan_for_checkpoint(plan_resources(config, MACHINE, for_other_hosts), checkpoint)

    return plan


@pytest.mark.parametrize("overrides", [(), TP_2, DP_2 + EP, (TP_2[1], "prefill.replicas=0")])
def test_a_plan_that_can_be_invariant_reaches_every_worker(plan, overrides):
    assert all(worker.engine_settings().batch_invariant for worker in plan(*overrides).workers)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["backend=reference"], "the backend reference does not offer it"),
        (["expand_latents=true"], "with expand_latents, .* Remove expand_latents"),
        (TP_2[1:], "the roles differ in tensor_parallel_size"),
        (DP_2 + EP[1:], "only one role divides the experts"),
        (TP_2 + EP, "with decode.enable_expert_parallel .* Use data_parallel_size"),
    ],
)
def test_what_would_depend_on_the_batch_is_refused_only_with_the_key(plan, overrides, message):
    for for_other_hosts in (False, True):
        with pytest.raises(ConfigError, match=f"batch_invariant: {message}"):
            plan(*overrides, for_other_hosts=for_other_hosts)
    assert plan(*overrides, "batch_invariant=false").workers


def test_torchs_kernels_are_refused_and_all_causes_are_named_at_once(tiny):
    model = find_checkpoint(load_config(str(tiny), [])).model
    model = replace(model, transformers="it stands for a spec")
    config = replace(
        load_config(str(tiny), ["batch_invariant=true", "chunked_scan=true"]),
        attention_backend="sdpa",
    )
    with pytest.raises(ConfigError) as refusal:
        require_batch_invariance(config, model, None, {"prefill": 1, "decode": 1})
    fixes = ("Remove attention_backend", "Remove chunked_scan", "`model_impl: native`")
    assert all(fix in line for fix, line in zip(fixes, refusal.value.args, strict=True))
