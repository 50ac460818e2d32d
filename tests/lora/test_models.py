"""Adapters in a worker's model give peft's tokens."""

import pytest
import torch

from engine.backends.base import BackendOptions
from engine.backends.cpu import _kernels
from engine.backends.cpu.native import ISA_VARIABLE
from engine.backends.loader import create_backend
from engine.lora.targets import lora_bytes, lora_targets
from engine.models.spec import LoraSpec
from engine.protocol.messages import Capacity
from gpucheck import lora
from tests.support.adapters import found, peft_oracle, write_adapter
from tests.support.models import engine_settings, in_block_fp8, random_prompt
from tests.support.stepping import Stepper


def stepper_for(folder, slots, **options):
    options = {"capture_sizes": (1, 4, 12)} | options
    return Stepper(
        engine_settings(folder, Capacity(96, 8, 12), lora=LoraSpec(slots, 16), **options)
    )


def adapters_of(stepper, folders):
    return [folder and found(folder, stepper.runner.settings.model) for folder in folders]


@pytest.mark.parametrize(
    ("slots", "options"),
    [
        (8, {}),
        (8, {"backend": "reference"}),
        (3, {"async_scheduling": True, "speculative_tokens": 2}),
    ],
)
def test_eight_adapters_and_the_base_give_pefts_tokens(
    tiny, oracle, folders, oracles, slots, options
):
    stepper, prompt = stepper_for(tiny, slots, **options), random_prompt(21, 0)
    wanted = [each.greedy(prompt, 10) for each in (oracle, *oracles)]
    assert len({tuple(each) for each in wanted}) == 9
    adapters = adapters_of(stepper, [None, *folders])
    assert stepper.generate([(prompt, 10)] * 9, adapters) == wanted
    if slots == 8:
        assert stepper.counters.prefix_hit_tokens == 0
    assert stepper.generate([(prompt, 10)] * 9, adapters[::-1]) == wanted[::-1]
    assert stepper.counters.prefix_hit_tokens >= 9 * 16
    assert bool(stepper.counters.graph_steps) == ("backend" not in options)


def test_triton_replays_a_graph_with_adapters(tiny, oracle, folders, oracles):
    stepper, prompt = (
        stepper_for(tiny, 2, backend="triton", capture_sizes=(4,)),
        random_prompt(3, 0),
    )
    answers = stepper.generate(
        [(prompt, 2)] * 3, adapters_of(stepper, [folders[3], None, folders[1]])
    )
    assert answers == [each.greedy(prompt, 2) for each in (oracles[3], oracle, oracles[1])]
    assert stepper.counters.graph_steps


@pytest.mark.parametrize(
    "architecture", ["phi3", "qwen3_next", "qwen3_5", "deepseek_v3", "lfm2", "gemma4_text"]
)
def test_fused_and_divided_projections_give_pefts_logprobs(architecture, checkpoint, tmp_path):
    base, oracle = checkpoint(architecture)
    stepper, prompt = stepper_for(base, 2), random_prompt(40, 1)
    model = stepper.runner.settings.model
    names = [
        target.name.removeprefix("model.") for target in lora_targets(model, 16).modules.values()
    ]
    folder = write_adapter(tmp_path / "adapter", base, target_modules=names)
    stepper.generate([(prompt, 4)] * 2, adapters_of(stepper, [folder, None]), logprobs=0)
    ours = [[token.logprob.value for token in tokens] for tokens in stepper.tokens]
    for each, tokens, values in zip(
        (peft_oracle(base, folder), oracle), stepper.tokens, ours, strict=True
    ):
        best = each.logprobs(prompt + [token.token_id for token in tokens])[-5:-1].amax(1)
        assert values == pytest.approx(best.tolist(), abs=2e-4)
    assert ours[0] != pytest.approx(ours[1], abs=1e-2)

    products = {id(part.weights): part.weights for part in stepper.runner.loaded.lora._parts}
    held_bytes = sum(each.a.nbytes + each.b.nbytes for each in products.values())
    assert held_bytes <= lora_bytes(model) <= 1.3 * held_bytes


def test_a_quantised_base_takes_an_adapter(tiny, folders, tmp_path):
    quantised, exact = in_block_fp8(tiny, tmp_path)
    stepper, prompt = stepper_for(quantised, 1), random_prompt(20, 2)
    assert stepper.runner.settings.model.quantization
    answers = stepper.generate([(prompt, 8)], adapters_of(stepper, folders[:1]))
    assert answers == [peft_oracle(exact, folders[0]).greedy(prompt, 8)]


def test_logprobs_have_the_same_bits_in_any_batch(tiny, folders):
    def logprobs(others, **options):
        stepper = stepper_for(tiny, 4, dtype="bfloat16", **options)
        requests = [(random_prompt(size, 3), 5) for size in (*range(5, 5 + len(others)), 30)]
        stepper.generate(requests, adapters_of(stepper, [*others, folders[3]]), logprobs=5)
        return [token.logprob for token in stepper.tokens[-1]]

    others = [folders[0], None, folders[3], folders[3], folders[2]]
    assert logprobs([]) == logprobs(others, threads=2, max_num_batched_tokens=7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("instruction_set", _kernels.instruction_sets())
def test_the_cpu_kernel_is_exact_and_has_one_order(instruction_set, dtype, monkeypatch):
    monkeypatch.setenv(ISA_VARIABLE, instruction_set)
    backend = create_backend("cpu", BackendOptions(dtype, threads=2))
    torch.manual_seed(0)
    weights = lora.random_weights(backend, 75, (37, 50, 131))
    slots = torch.tensor([0, 0, 0, 0, 0, 0, 0, -1, 2, 1, 1, 1, 2], dtype=torch.int32)
    x, before = torch.randn(len(slots), 75), torch.randn(len(slots), 131)
    backend.matmul.add_lora(together := before.clone(), x, weights, slots)
    torch.testing.assert_close(together, lora.expected(before, x, weights, slots))
    for row in range(len(slots)):
        alone = before[row : row + 1].clone()
        backend.matmul.add_lora(alone, x[row : row + 1], weights, slots[row : row + 1])
        assert torch.equal(alone[0], together[row])
