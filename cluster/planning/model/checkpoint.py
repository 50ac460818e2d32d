"""The model that a cluster serves, as `cluster up` finds it. No weights are fetched here."""

from pathlib import Path

import msgspec

from cluster.config.schema import ClusterConfig, RoleConfig
from cluster.config.values import WHOLE_CONTEXT
from cluster.planning.model.attention import require_attention_for_model
from cluster.planning.model.drafter import with_drafter
from cluster.planning.model.lora import lora_warnings, with_lora
from cluster.planning.model.parallelism import require_divisible
from cluster.planning.model.pooling import describe_pooling_model, pools
from cluster.planning.model.vision import plan_vision
from cluster.planning.model.weight_sources import WeightSource, weight_sources
from cluster.planning.node.slots import ROLES
from engine.errors import ConfigError
from engine.models.hf_config import GenerationDefaults, describe_model, generation_defaults
from engine.models.hub import find_model, find_tokenizer, weight_files
from engine.models.inventory import Inventory
from engine.models.prefill_options import with_prefill_options
from engine.models.spec import ModelSpec
from engine.models.spec.transformers import TransformersSpec
from engine.models.tokenizer import TokenizerSpec, read_tokenizer
from engine.protocol.messages import Adapter

_DEFAULT_MAX_MODEL_LEN = 8192


class Checkpoint(msgspec.Struct, frozen=True):
    """It holds all but the weights by value, so a change to the files reaches no process."""

    name: str  # It is a hub name or an absolute path.
    folder: str
    model: ModelSpec
    max_model_len: int
    tokenizer: TokenizerSpec
    defaults: GenerationDefaults
    warnings: list[str]
    adapters: tuple[Adapter, ...] = ()
    text_only_reason: str = ""  # It says why the model has no `vision`.

    @property
    def commit(self) -> str | None:
        return WeightSource(self.name, self.folder).commit

    @property
    def sources(self) -> list[WeightSource]:
        return weight_sources(self.name, self.model)


def find_checkpoint(config: ClusterConfig, needs_tokenizer: bool = True) -> Checkpoint:
    folder = find_model(config.model, config.revision)
    if pools(config, folder):
        return _pooling_checkpoint(config, folder, needs_tokenizer)
    model = describe_model(
        folder,
        config.dtype,
        config.hf_overrides,
        dummy_weights=config.load_format == "dummy",
        quantization=config.quantization,
        has_fp8_cache=config.kv_cache_dtype == "fp8",
        model_impl=config.model_impl,
    )
    max_model_len = _max_model_len(config, model)
    limit = model.transformers and model.transformers.context_limit
    for role in ROLES:
        if model.transformers:
            _require_possible_on_transformers(model.transformers, role, config.section(role))
        require_divisible(config, role, model)
    model = with_prefill_options(model, config.chunked_scan, config.expand_latents)
    model, warnings = _with_stored_tensors(model)
    model = with_drafter(config, model)
    model, adapters = with_lora(config, model)
    require_attention_for_model(config, model)
    if model.transformers:
        needs = "; ".join(model.transformers.native_needs)
        reason = f"our own layers lack {needs}" if needs else "model_impl says so"
        warnings.append(f"model: it runs eagerly on transformers, because {reason}")
    if limit and not config.max_model_len and max_model_len == model.max_positions:
        warnings.append(f"model: its context ends at {max_model_len} tokens, because {limit}")
    tokenizer = _tokenizer(config, folder, model) if needs_tokenizer else TokenizerSpec()
    model, text_only_reason, of_vision = plan_vision(config, model, folder, tokenizer)
    return Checkpoint(
        name=config.model,
        folder=str(folder),
        model=model,
        max_model_len=max_model_len,
        tokenizer=tokenizer,
        defaults=generation_defaults(
            folder, config.hf_overrides, tokenizer.eos_token_id, model.transformers
        ),
        warnings=[*warnings, *tokenizer.warnings, *lora_warnings(config), *of_vision],
        adapters=adapters,
        text_only_reason=text_only_reason,
    )


def _pooling_checkpoint(config: ClusterConfig, folder: Path, needs_tokenizer: bool) -> Checkpoint:
    model = describe_pooling_model(config, folder)
    tokenizer = _tokenizer(config, folder, model) if needs_tokenizer else TokenizerSpec()
    return Checkpoint(
        name=config.model,
        folder=str(folder),
        model=model,
        max_model_len=_max_model_len(config, model),
        tokenizer=tokenizer,
        defaults=GenerationDefaults(),
        warnings=list(tokenizer.warnings),
        text_only_reason=plan_vision(config, model, folder, tokenizer).text_only_reason,
    )


def _max_model_len(config: ClusterConfig, model: ModelSpec) -> int:
    meant_for = (model.pooling and model.pooling.text.max_length) or model.max_positions
    length = config.max_model_len or min(model.max_positions, meant_for, _DEFAULT_MAX_MODEL_LEN)
    if length == WHOLE_CONTEXT:
        return model.max_positions
    if length > model.max_positions:
        limit = model.transformers and model.transformers.context_limit
        why = f" on transformers ({limit})" if limit else ""
        raise ConfigError(
            f"max_model_len: {length} is more than the model's {model.max_positions}"
            f" positions{why}. Write `max_model_len: {model.max_positions}`"
        )
    return length


def _tokenizer(config: ClusterConfig, folder: Path, model: ModelSpec) -> TokenizerSpec:
    name = config.tokenizer or config.model
    # A snapshot's folder names its commit, which stays the same even if the branch moves now.
    tokenizer_folder = find_tokenizer(name, folder.name if name == config.model else None)
    return read_tokenizer(tokenizer_folder, model.vocab_size)


def _require_possible_on_transformers(
    model: TransformersSpec, role: str, section: RoleConfig
) -> None:
    if section.tensor_parallel_size > 1:
        raise ConfigError(
            f"{role}.tensor_parallel_size: this model runs on transformers, where ranks cannot"
            " divide it. Remove the key, and raise `replicas` instead"
        )
    for key in ("max_num_batched_tokens", "max_num_seqs"):
        model.require_step_size(getattr(section, key) or 0, f"{role}.{key}")


def _with_stored_tensors(model: ModelSpec) -> tuple[ModelSpec, list[str]]:
    """Returns the model as its weights show it to be, and the warnings about them.

    If the weights are yet to be fetched, each worker finds the same, and logs the warnings.
    """
    if not (model.folder and all(path.is_file() for path in weight_files(Path(model.folder)))):
        return model, []
    inventory = Inventory(model)
    # transformers has its own rules for tensors' names, and applies them only as it loads.
    warnings = [] if model.transformers else inventory.warnings()
    embedding, head = inventory.table_names()
    if model.tied_embeddings and head != embedding:
        model = msgspec.structs.replace(model, tied_embeddings=False)
        warnings.append(
            f"model: config.json ties the output head to the embedding, but the stored {head}"
            " differs from it. Both are used, as in transformers"
        )
    if Path(model.folder or "", "adapter_config.json").is_file():
        warnings.append(
            "model: the adapter in its folder is not applied. List it in `lora_modules`"
        )
    return model, warnings
