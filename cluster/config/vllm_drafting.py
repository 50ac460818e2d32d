"""Rewrites vLLM's `speculative_config` with our names for its methods."""

import re

from cluster.config.yaml_reader import Text, normal_key
from decode.speculation.drafter import DRAFTERS
from engine.errors import ConfigError

Options = dict[Text, object]

# These change only how fast vLLM drafts.
_TUNINGS = re.compile(
    "prompt_lookup|suffix_dec|enforce_eager$|disable_padded_drafter_batch$|draft_tensor_parallel"
)


def adopt_drafting(given: Options, subject: str) -> tuple[Options, list[str]]:
    """Returns the block, and notes on what has changed. It raises for a method that we lack."""
    texts = {normal_key(key): value for key, value in given.items() if isinstance(value, str)}
    written, model = texts.get("method", "").lower().replace("-", "_"), texts.get("model", "")
    dropped = [key for key in given if _TUNINGS.match(normal_key(key))]
    notes = [f"`{normal_key(key)}` is ignored, since it only tunes vLLM" for key in dropped]
    if not written and model in ("ngram", "[ngram]", "mtp"):  # vLLM once named methods like this.
        written, model = model.strip("[]"), ""
        dropped += [key for key in given if normal_key(key) == "model"]
    method = _our_method(written, model, is_tuned=bool(dropped))
    if method and method not in DRAFTERS:
        raise ConfigError(
            f"{subject}: `method: {written[:40]}` is not supported. Write one of"
            f" {', '.join(DRAFTERS)}, or remove it. No answer changes"
        )
    options = {key: value for key, value in given.items() if key not in dropped}
    if method != texts.get("method", "").lower():
        options = {key: value for key, value in options.items() if normal_key(key) != "method"}
        options = {Text("method", subject): Text(method, subject), **options}
        notes.insert(0, f"it is read as `method: {method}`")
    return options, notes


def _our_method(written: str, model: str, is_tuned: bool) -> str:
    if written in ("ngram", "ngram_gpu") and written not in DRAFTERS:
        return "suffix"
    if written.endswith("_mtp"):  # vLLM has a name for each family, such as deepseek_mtp.
        return "mtp"
    if not written and model:  # vLLM goes by the checkpoint's name too.
        return "eagle3" if "eagle3" in model.lower() else "draft_model"
    return written or ("suffix" if is_tuned else "")
