"""The model that a cluster serves, as `cluster up` finds it. No weights are fetched here."""

from pathlib import Path

import msgspec

from cluster.config.schema import ClusterConfig
from cluster.planning.slots import ROLES
from engine.errors import ConfigError
from engine.models.hf_config import GenerationDefaults, describe_model, generation_defaults
from engine.models.hub import find_model, find_tokenizer
from engine.models.limits import sharding_problem
from engine.models.spec import ModelSpec

_DEFAULT_MAX_MODEL_LEN = 8192


class Checkpoint(msgspec.Struct, frozen=True):
    name: str  # It is a hub name or an absolute path.
    folder: str
    model: ModelSpec
    max_model_len: int
    tokenizer_folder: str
    defaults: GenerationDefaults

    @property
    def commit(self) -> str | None:
        """Other nodes fetch this commit of a hub model. A model in a folder has none."""
        return None if Path(self.name).is_absolute() else Path(self.folder).name


def find_checkpoint(config: ClusterConfig, needs_tokenizer: bool = True) -> Checkpoint:
    folder = find_model(config.model, config.revision)
    model = describe_model(folder, config.dtype, config.hf_overrides, config.load_format == "dummy")
    max_model_len = config.max_model_len or min(model.max_positions, _DEFAULT_MAX_MODEL_LEN)
    if max_model_len > model.max_positions:
        raise ConfigError(
            f"max_model_len: {max_model_len} is more than the model's {model.max_positions}"
            f" positions. Write `max_model_len: {model.max_positions}`"
        )
    for role in ROLES:
        tp_size = config.section(role).tensor_parallel_size
        if problem := sharding_problem(model, tp_size):
            possible = [str(size) for size in range(1, 65) if not sharding_problem(model, size)]
            raise ConfigError(
                f"{role}.tensor_parallel_size: {tp_size} ranks cannot divide the model's {problem}."
                f" Use one of: {', '.join(possible)}"
            )
    if not needs_tokenizer:
        tokenizer = folder
    elif config.tokenizer:
        tokenizer = find_tokenizer(config.tokenizer, None)
    else:
        tokenizer = find_tokenizer(config.model, config.revision)
    defaults = generation_defaults(folder, config.hf_overrides, tokenizer)
    return Checkpoint(config.model, str(folder), model, max_model_len, str(tokenizer), defaults)
