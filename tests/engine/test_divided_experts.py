"""What planning learns of divided experts, without a tensor."""

import subprocess
import sys

import msgspec
import pytest
from msgspec.structs import replace

from engine.config import EngineSettings, EplbConfig
from engine.errors import ConfigError
from engine.models.divided_experts import dispatch_bytes, divide_experts
from engine.models.limits import sharding_problem
from engine.models.spec import MlpSpec, ModelSpec
from engine.protocol.messages import Capacity
from engine.quantization.scheme import Quantization, Scheme
from gpucheck.shapes import DEEPSEEK_V3, MAMBA2
from tests.support.replicas import divided

GIB = 1 << 30
EXPERT_BYTES = 3 * 2048 * 7168 * 2


def deepseek():
    """Returns all of DeepSeek-V3's layers at their full sizes, in bfloat16."""
    sparse, dense = DEEPSEEK_V3.layers
    mixer, moe = replace(sparse.mixer, heads=128), sparse.mlp
    expert, shared = (replace(each, inner_size=2048) for each in (moe.expert, moe.shared))
    dense = replace(dense, mixer=mixer, mlp=MlpSpec("mlp", 18432))
    sparse = replace(sparse, mixer=mixer, mlp=replace(moe, expert=expert, shared=shared))
    return replace(DEEPSEEK_V3, vocab_size=129_280, layers=(dense,) * 3 + (sparse,) * 58)


def test_a_rank_counts_its_own_experts_whole_and_all_else_as_before():
    whole = deepseek()
    model = divide_experts(whole, 16, 32)
    for rank, tp_size in [(0, 1), (0, 8), (3, 8)]:
        others = whole.shard(rank, tp_size).weight_bytes - 58 * 256 * EXPERT_BYTES // tp_size
        assert model.shard(rank, tp_size).weight_bytes == others + 58 * 18 * EXPERT_BYTES
    assert (model.identity, model.cache_specs) == (whole.identity, whole.cache_specs)
    assert model.activation_bytes(64, 4) < whole.activation_bytes(64, 4)
    assert msgspec.json.decode(msgspec.json.encode(model), type=ModelSpec) == model
    assert divide_experts(whole, 1, 0) == whole


def test_a_tp_size_need_not_divide_the_columns_of_whole_experts():
    layer = deepseek().layers[-1]
    moe = replace(layer.mlp, expert=MlpSpec("experts", 2047))
    model = replace(DEEPSEEK_V3, layers=(replace(layer, mlp=moe),))
    assert sharding_problem(model, 8) == "2047 columns of an expert"
    assert sharding_problem(divide_experts(model, 8, 0), 8) is None


@pytest.mark.parametrize(
    ("model", "ranks", "redundant", "message"),
    [
        (MAMBA2, 2, 0, "enable_expert_parallel: this mamba2 model has no experts. Remove"),
        (DEEPSEEK_V3, 24, 0, "24 ranks cannot divide 256 experts.*num_redundant_experts: 8}"),
        (DEEPSEEK_V3, 32, 8, "num_redundant_experts: 32 ranks cannot divide .* Write 32"),
        (DEEPSEEK_V3, 2, 258, "with 256, each of the 2 ranks already holds all 256 experts"),
    ],
)
def test_a_division_that_cannot_work_is_refused_with_its_fix(model, ranks, redundant, message):
    with pytest.raises(ConfigError, match=message):
        divide_experts(model, ranks, redundant)


@pytest.mark.parametrize(
    ("groups", "tp_size", "tokens", "capture_sizes", "redundant"),
    [(2, 8, 16_384, (), 16), (32, 1, 256, (1, 256), 32)],
)
def test_deepseek_in_fp8_leaves_an_80_gib_card_room_for_its_cache(
    groups, tp_size, tokens, capture_sizes, redundant
):
    names = tuple(name for name, _ in deepseek().matrices() if "proj" in name)
    model = replace(deepseek(), quantization=Quantization("fp8", ((Scheme("fp8", 128), names),)))
    whole = EngineSettings(model, "triton", Capacity(64, 16, 256), 4096, tokens, 1, capture_sizes)
    assert dispatch_bytes(whole) == 0
    engine = divided(whole, groups, tp_size, "", EplbConfig(num_redundant_experts=redundant))[0]
    own = engine.own_model
    held = own.weight_bytes + own.activation_bytes(tokens, 256, 2) + dispatch_bytes(engine)
    assert GIB < dispatch_bytes(engine) < 4 * GIB and held < 56 * GIB


def test_planning_imports_no_torch():
    code = "import sys, engine.models.divided_experts; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
