"""What differs in the plan of a pooling model: it has prefill workers only, and no KV cache."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig, RoleConfig, SpeculativeConfig
from engine.errors import ConfigError
from engine.models.architectures.common import UnsupportedModelError
from engine.models.hf_config import identity_of
from engine.models.hub import find_model, model_at_hand
from engine.models.pooling.checkpoint import VLLM_KEYS, read_pooling, says_pooling
from engine.models.spec import ModelSpec
from engine.models.transformers_impl.launcher import Question, describe_on_transformers
from engine.protocol.messages import Role

_NO_CACHE = "it has no KV cache"
_ON_TRANSFORMERS = "it runs on transformers' modules, with torch's attention"
_ONE_RANK = "each of its workers is one rank, so raise `prefill.replicas` instead"


def with_runner(config: ClusterConfig, may_fetch: bool = True) -> ClusterConfig:
    """Works out `runner: auto`, and takes a pooling model's decode worker away.

    It comes before `plan_resources`. A model that cannot be read is reported later, with all else.
    """
    if config.runner is None and config.model:
        with contextlib.suppress(ConfigError):
            folder = model_at_hand(config.model, config.revision)
            if not folder and may_fetch:
                folder = find_model(config.model, config.revision)
            if folder and says_pooling(folder, config.hf_overrides):
                config = replace(config, runner="pooling")
    if config.runner != "pooling":
        return config
    prefill, decode = config.prefill, config.decode
    if not prefill.replicas:  # The file is for colocated workers, as `cluster import` writes it.
        own = {key: getattr(decode, key) for key in RoleConfig.__struct_fields__}
        prefill = replace(prefill, **own)
    elif decode.replicas > 1:  # One is the default, but a file that asks for more is refused.
        return config
    return replace(config, prefill=prefill, decode=replace(decode, replicas=0))


def require_generating(config: ClusterConfig, command: str) -> None:
    if with_runner(config, may_fetch=False).runner == "pooling":
        raise ConfigError(f"`{command}` is for models that generate text, but {config.model} pools")


def final_role(config: ClusterConfig) -> Role:
    """Returns the role that ends every request, and of which the cluster needs a worker."""
    return "prefill" if config.runner == "pooling" else "decode"


def require_roles(config: ClusterConfig, replicas: Mapping[Role, int]) -> None:
    if config.runner != "pooling":
        if not replicas["decode"]:
            raise ConfigError(
                "decode.replicas: a model that generates text needs a decode worker. Write 1 or"
                " more, or `runner: pooling` for embeddings"
            )
    elif replicas["decode"]:
        raise ConfigError(
            "decode.replicas: a pooling model has only prefill workers. Change their number instead"
        )
    elif not replicas["prefill"]:
        raise ConfigError(
            "prefill.replicas: a pooling model needs a prefill worker. Give 1 or more"
        )


def pooling_problems(config: ClusterConfig) -> Iterator[str]:
    if config.runner != "pooling":
        return
    prefill = config.prefill
    for key, is_set, reason in (
        ("quantization", config.quantization, _ON_TRANSFORMERS),
        ("model_impl", config.model_impl == "native", _ON_TRANSFORMERS),
        ("attention_backend", config.attention_backend, _ON_TRANSFORMERS),
        ("batch_invariant", config.batch_invariant, _ON_TRANSFORMERS),
        ("chunked_scan", config.chunked_scan, _ON_TRANSFORMERS),
        ("expand_latents", config.expand_latents, _ON_TRANSFORMERS),
        ("lora_modules", config.lora_modules, _ON_TRANSFORMERS),
        (
            "router.allow_runtime_lora_updating",
            config.router.allow_runtime_lora_updating,
            _ON_TRANSFORMERS,
        ),
        ("kv_cache_dtype", config.kv_cache_dtype, _NO_CACHE),
        ("kv_pool", config.kv_pool.size, _NO_CACHE),
        ("prefill.tensor_parallel_size", prefill.tensor_parallel_size > 1, _ONE_RANK),
        ("prefill.data_parallel_size", prefill.data_parallel_size > 1, _ONE_RANK),
        ("prefill.enable_expert_parallel", prefill.enable_expert_parallel, _ONE_RANK),
        (
            "decode.speculative_config",
            config.decode.speculative_config != SpeculativeConfig(),
            "it generates no tokens",
        ),
    ):
        if is_set:
            yield f"{key}: a pooling model cannot have it, since {reason}. Remove the key"


def pools(config: ClusterConfig, folder: Path) -> bool:
    """Returns whether the model is to pool. Raises if the plan was not made by `with_runner`."""
    if config.runner is None and says_pooling(folder, config.hf_overrides):
        raise ConfigError(
            f"runner: {config.model} is a pooling model, but this plan is for one that generates"
            " text. To serve it, write `runner: pooling`"
        )
    return config.runner == "pooling"


def describe_pooling_model(config: ClusterConfig, folder: Path) -> ModelSpec:
    pooling = read_pooling(config.model, folder, config.hf_overrides)
    overrides = {key: value for key, value in config.hf_overrides.items() if key not in VLLM_KEYS}
    try:
        model = describe_on_transformers(Question(str(folder), config.dtype, overrides, pooling))
    except UnsupportedModelError as refusal:
        needs = "; ".join(refusal.needs)
        raise ConfigError(f"model: to pool, it would need {needs}. Use another model") from refusal
    if config.load_format == "dummy":
        model = replace(model, folder=None)
    return replace(model, identity=identity_of(model, folder))
