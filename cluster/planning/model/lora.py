"""Finds and checks the cluster file's LoRA adapters, and gives the model's spec room for them."""

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from engine.errors import AdapterError, ConfigError, ConfigErrors
from engine.lora.files import find_adapter
from engine.lora.targets import lora_targets
from engine.models.spec import LoraSpec, ModelSpec
from engine.protocol.messages import Adapter

# Neither depends on the number of adapters, so that adding one seldom needs new workers.
_DEFAULT_SLOTS, _LEAST_DEFAULT_RANK = 8, 16
_MOST_RANK, _LONGEST_NAME = 512, 256


def with_lora(config: ClusterConfig, model: ModelSpec) -> tuple[ModelSpec, tuple[Adapter, ...]]:
    """Returns the model as it is, unless it can ever get an adapter. Hub adapters are fetched."""
    if not (key := lora_key(config)):
        return model, ()
    if model.transformers:
        raise ConfigError(
            f"{key}: this model runs on transformers, where adapters are not applied."
            " Merge the adapter into the model"
        )
    targets = lora_targets(model, config.max_lora_rank or _MOST_RANK)
    errors, adapters = ConfigErrors(), []
    for name, source in config.lora_modules.items():
        try:
            _require_usable_name(name, config)
            adapters.append(find_adapter(name, source, targets))
        except AdapterError as error:
            errors.add(f"lora_modules.{name}: {error}")
    errors.raise_any()
    rank = config.max_lora_rank or max([_LEAST_DEFAULT_RANK, *(each.rank for each in adapters)])
    return replace(model, lora=LoraSpec(config.max_loras or _DEFAULT_SLOTS, rank)), tuple(adapters)


def lora_key(config: ClusterConfig) -> str | None:
    """Returns the key that asks for adapters, if any does."""
    if config.lora_modules:
        return "lora_modules"
    return (
        "router.allow_runtime_lora_updating" if config.router.allow_runtime_lora_updating else None
    )


def lora_warnings(config: ClusterConfig) -> list[str]:
    return [
        f"{key}: it has no effect without `lora_modules` or `router.allow_runtime_lora_updating`"
        for key in ("max_loras", "max_lora_rank")
        if getattr(config, key) and not lora_key(config)
    ]


def _require_usable_name(name: str, config: ClusterConfig) -> None:
    if name in config.served_model_name:
        raise AdapterError("that is the base model's name. Give the adapter another")
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise AdapterError(f"a name has 1 to {_LONGEST_NAME} printable characters")
