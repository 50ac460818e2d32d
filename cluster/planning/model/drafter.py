"""Adds the drafter that `decode.speculative_config` asks for to the model's spec.

Both roles get the same spec, since prefill computes the drafter's KV and hands it over.
"""

import hashlib
from pathlib import Path

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.planning.node.slots import ROLES
from engine.errors import ConfigError
from engine.models.drafters.describe import describe_draft_model, describe_eagle3, describe_mtp
from engine.models.hub import find_model, read_json
from engine.models.limits import sharding_problem
from engine.models.spec import DrafterSpec, ModelSpec

_KEY = "decode.speculative_config"


def with_drafter(config: ClusterConfig, model: ModelSpec) -> ModelSpec:
    """Returns the model as it is, unless the method has a model. No weights are fetched here."""
    given = config.decode.speculative_config
    method, name = given.method or "suffix", given.model
    if name and method in ("suffix", "mtp"):
        raise ConfigError(
            f"{_KEY}.model: only two methods take a model. Write `method: draft_model` or"
            " `method: eagle3`, or remove the key"
        )
    if method == "suffix":
        return model
    folder = Path(model.folder) if model.folder else find_model(config.model, config.revision)
    if method == "mtp":
        drafter = DrafterSpec(method, describe_mtp(model, folder, config.hf_overrides))
        model = replace(model, prediction_layers=max(model.prediction_layers, 1))
    elif not name:
        raise ConfigError(
            f"{_KEY}: the method {method} needs a `model`. Give its hub name or folder"
        )
    elif method == "eagle3":
        drafter = DrafterSpec(method, describe_eagle3(model, _find(name)), name)
    else:
        drafter = DrafterSpec(method, describe_draft_model(model, own := _find(name)), name)
        _require_same_tokens(folder, own)
    _require_divisible(config, drafter.model)
    identities = f"{model.identity} {method} {drafter.model.identity}".encode()
    return replace(model, drafter=drafter, identity=hashlib.sha256(identities).hexdigest()[:16])


def _find(name: str) -> Path:
    try:
        return find_model(name, None)
    except ConfigError as error:
        raise ConfigError(f"{_KEY}.{error}") from error


def _require_same_tokens(model: Path, drafter: Path) -> None:
    """Only the learnt tokens count, because a base model and its fine-tune name markers apart."""
    paths = [folder / "tokenizer.json" for folder in (model, drafter)]
    if not all(path.is_file() for path in paths):
        return
    ours, theirs = (read_json(path) for path in paths)
    markers = {t["id"] for each in (ours, theirs) for t in each.get("added_tokens") or ()}

    def learnt(tokenizer: dict[str, object]) -> object:
        inner = tokenizer.get("model")
        vocab = inner.get("vocab") if isinstance(inner, dict) else None
        if not isinstance(vocab, dict):
            return vocab
        return {token: index for token, index in vocab.items() if index not in markers}

    if learnt(ours) != learnt(theirs):
        raise ConfigError(
            f"{_KEY}.model: its tokenizer gives tokens other ids than the model's does."
            " Use a drafter with the model's own vocabulary"
        )


def _require_divisible(config: ClusterConfig, drafter: ModelSpec) -> None:
    for role in ROLES:
        ranks = config.section(role).tensor_parallel_size
        if problem := sharding_problem(drafter, ranks):
            raise ConfigError(
                f"{role}.tensor_parallel_size: {ranks} ranks cannot divide the drafter's {problem}."
                f" Use fewer ranks, or another drafter in {_KEY}"
            )
