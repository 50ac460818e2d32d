"""Reads what a checkpoint says about pooling, as sentence-transformers would. It needs no torch."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec
from msgspec.structs import replace

from engine.errors import ConfigError
from engine.models.hub import listed_modules, read_json
from engine.models.spec.pooling import (
    Activation,
    PoolerModule,
    PoolingSpec,
    ScoreActivation,
    TextRules,
)

Keys = Mapping[str, Any]

# vLLM's users write these under `hf_overrides`, though no config of transformers has them.
VLLM_KEYS = (
    "classifier_from_token", "is_original_qwen3_reranker", "is_matryoshka", "matryoshka_dimensions"
)  # fmt: skip
_CLASSIFIER = "ForSequenceClassification"
_GENERATORS = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_LONGEST_STATED = 1 << 24  # A tokenizer without a limit states a huge one.


def says_pooling(folder: Path, overrides: Keys) -> bool:
    """A model that could generate text pools only if one of its modules, or vLLM's key, says so."""
    keys = _config(folder, overrides)
    if "classifier_from_token" in keys:
        return True
    names = keys.get("architectures")
    if isinstance(names, list) and any(str(name).endswith(_GENERATORS) for name in names):
        return any(kind.endswith((".Pooling", ".LogitScore")) for kind, _ in _readable(folder))
    has_no_text_head = _architecture(keys).endswith(("Model", _CLASSIFIER, "ForMaskedLM"))
    return has_no_text_head or bool(_readable(folder))


def read_pooling(name: str, folder: Path, overrides: Keys) -> PoolingSpec:
    """`name` is the model's. The result's `dimensions` are not known yet."""
    keys, modules = _config(folder, overrides), _modules(folder)
    with _checked(folder):
        whole = _optional_json(folder / "config_sentence_transformers.json")
        if modules and modules[0][0] == "Pooling":
            spec = _with_pooler(folder, modules)
        elif modules:
            spec = _with_logit_score(folder, modules)
        else:
            spec = _without_modules(name, folder, keys)
        text = _text_rules(folder, whole, spec.text)
        if spec.task == "embed":
            cuts = tuple(keys.get("matryoshka_dimensions") or ())
            spec = replace(spec, text=text, matryoshka_dimensions=cuts)
        else:
            is_qwen3 = spec.head == "answers" and keys.get("model_type") == "qwen3"
            text = replace(text, is_qwen3_reranker=is_qwen3)
            spec = replace(spec, text=text, activation=_score_activation(keys, whole))
        # Only a conversion checks the types of what the files gave.
        return msgspec.convert(msgspec.to_builtins(spec), PoolingSpec)


@contextlib.contextmanager
def _checked(folder: Path) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(
            f"model: the settings for pooling in {folder} are not valid ({error!r})"
        ) from error


def _readable(folder: Path) -> list[tuple[str, str]]:
    with contextlib.suppress(ConfigError):  # If the model pools anyway, `read_pooling` says so.
        return listed_modules(folder)
    return []


def _config(folder: Path, overrides: Keys) -> Keys:
    return {**_optional_json(folder / "config.json"), **overrides}


def _optional_json(path: Path) -> Keys:
    return read_json(path) if path.is_file() else {}


def _architecture(keys: Keys) -> str:
    names = keys.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def _refusal(what: str) -> ConfigError:
    return ConfigError(f"model: {what}, which is not supported. Use another model")


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Returns the class name and the folder of each module after the transformer."""
    listed = listed_modules(folder)
    if foreign := [kind for kind, _ in listed if not kind.startswith("sentence_transformers.")]:
        raise ConfigError(
            f"model: its module {foreign[0]} is the checkpoint's own code, which is never run"
        )
    modules = [(kind.rpartition(".")[2], path) for kind, path in listed]
    if modules and modules[0] != ("Transformer", ""):
        kind, path = modules[0]
        raise _refusal(f"its first module is a {kind}" + (f" in the folder {path}" if path else ""))
    return [module for module in modules[1:] if module[0] != "Dropout"]


def _with_pooler(folder: Path, modules: list[tuple[str, str]]) -> PoolingSpec:
    keys = read_json(folder / modules[0][1] / "config.json")
    older = [mode for key, mode in _OLDER_MODES.items() if keys.get(key)]
    modes = keys.get("pooling_mode") or older or "mean"
    later, gives_scores = [], False
    for kind, path in modules[1:]:
        if kind not in ("Dense", "LayerNorm", "Normalize"):
            raise _refusal(f"it has a {kind} module")
        own = _optional_json(folder / path / "config.json") if path else {}
        if own.get("module_input_name", "sentence_embedding") != "sentence_embedding":
            raise _refusal(f"its {kind} module reads {own['module_input_name']}")
        gives_scores = own.get("module_output_name") == "scores"
        later.append(_pooler_module(kind, path, own))
    normalizes = bool(later) and later[-1].kind == "Normalize"
    return PoolingSpec(
        task="score" if gives_scores else "embed",
        head="pooler",
        modes=(modes,) if isinstance(modes, str) else tuple(modes),  # type: ignore[arg-type]
        modules=tuple(later[:-1] if normalizes else later),
        normalizes=normalizes,
        text=TextRules(pools_prompt=keys.get("include_prompt", True)),
    )


def _pooler_module(kind: str, path: str, keys: Keys) -> PoolerModule:
    if kind == "Normalize":
        return PoolerModule("Normalize")
    if kind == "LayerNorm":
        return PoolerModule("LayerNorm", path, keys["dimension"], keys["dimension"])
    activation = _activation(keys.get("activation_function", "torch.nn.Tanh"), Activation)
    sizes = keys["in_features"], keys["out_features"]
    options = keys.get("bias", True), keys.get("use_residual", False), activation
    return PoolerModule("Dense", path, *sizes, *options)


def _with_logit_score(folder: Path, modules: list[tuple[str, str]]) -> PoolingSpec:
    if others := [kind for kind, _ in modules if kind != "LogitScore"]:
        raise _refusal(f"it has a {others[0]} module straight after the transformer")
    keys = read_json(folder / modules[0][1] / "config.json")
    ids = (keys["true_token_id"], keys.get("false_token_id"))
    return PoolingSpec("score", "answers", answer_ids=tuple(i for i in ids if i is not None))


def _without_modules(name: str, folder: Path, keys: Keys) -> PoolingSpec:
    architecture = _architecture(keys)
    generates = architecture.endswith(_GENERATORS) and not keys.get("is_encoder_decoder")
    # Nothing but its name tells the first release of Qwen3-Reranker from a model for chats.
    is_named_reranker = generates and "rerank" in Path(name).name.lower()
    if tokens := keys.get("classifier_from_token") or (is_named_reranker and ["no", "yes"]):
        return PoolingSpec("score", "answers", answer_ids=_answer_ids(folder, tokens))
    if architecture.endswith(_CLASSIFIER):
        return PoolingSpec("score", "classifier")
    is_causal = generates and keys.get("is_causal", True)
    return PoolingSpec("embed", "pooler", ("lasttoken" if is_causal else "mean",))


def _answer_ids(folder: Path, tokens: Any) -> tuple[int, ...]:
    """vLLM lists the token for a bad match first."""
    from tokenizers import Tokenizer

    if not (isinstance(tokens, list) and len(tokens) == 2):
        raise ConfigError("hf_overrides.classifier_from_token: write two tokens, as in [no, yes]")
    # YAML reads these two words as truth values.
    words = [("yes" if t else "no") if isinstance(t, bool) else str(t) for t in reversed(tokens)]
    try:
        ids = list(map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, words))
    except Exception as error:  # The tokenizers library raises a bare Exception.
        raise ConfigError(f"model: cannot read tokenizer.json in {folder}: {error}") from error
    if None in ids:
        missing = words[ids.index(None)]
        raise ConfigError(f"model: it scores by the token {missing!r}, which its tokenizer lacks")
    return tuple(token_id for token_id in ids if token_id is not None)


def _score_activation(keys: Keys, whole: Keys) -> Any:
    named = (
        whole.get("activation_fn")
        or (keys.get("sentence_transformers") or {}).get("activation_fn")
        or keys.get("sbert_ce_default_activation_function")
    )
    return _activation(named or "torch.nn.Sigmoid", ScoreActivation)


def _activation(path: str, known: Any) -> Any:
    if not path.startswith("torch.") or (name := path.rpartition(".")[2]) not in get_args(known):
        raise _refusal(f"it has the activation {path}")
    return name


def _text_rules(folder: Path, whole: Keys, rules: TextRules) -> TextRules:
    keys = next(map(read_json, sorted(folder.glob("sentence_*_config.json"))), {})
    processing = dict(keys.get("processing_kwargs") or {})
    template_kwargs = processing.pop("chat_template", {})
    if any(processing.values()):
        raise _refusal(f"it has processing_kwargs for {' and '.join(processing)}")
    of_tokenizer = _optional_json(folder / "tokenizer_config.json").get("model_max_length")
    length = keys.get("max_seq_length") or of_tokenizer
    prompts = {name: text or "" for name, text in (whole.get("prompts") or {}).items()}
    default_name = whole.get("default_prompt_name")
    return replace(
        rules,
        max_length=int(length) if length and 0 < length < _LONGEST_STATED else None,
        lowers_case=bool(keys.get("do_lower_case")),
        prompts=prompts,
        default_prompt=prompts[default_name] if default_name else "",
        is_chat="message" in (keys.get("modality_config") or {}),
        template_kwargs=template_kwargs,
    )
