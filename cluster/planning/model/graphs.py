"""The sizes of a decode worker's graphs, and the length of its drafts."""

from cluster.config.schema import DecodeConfig
from engine.errors import ConfigError
from engine.models.spec import ModelSpec

_DEFAULT_SPECULATIVE_TOKENS = 3
_DEFAULT_VERIFIED_TOKENS = 64


def speculative_tokens(decode: DecodeConfig, model: ModelSpec) -> int:
    tokens = _longest_draft(decode)
    if tokens and _has_graphs(decode, model) and set(decode.cudagraph_capture_sizes or ()) == {1}:
        raise ConfigError(
            "decode.cudagraph_capture_sizes: sizes count tokens, so a graph of 1 has no room for"
            f" speculative_config's draft tokens. Add {1 + tokens}"
        )
    return tokens


def capture_sizes(decode: DecodeConfig, model: ModelSpec, max_num_seqs: int) -> tuple[int, ...]:
    """The sizes count tokens. decode/buckets.py makes the graphs' shapes from them."""
    if not _has_graphs(decode, model):
        return ()
    sizes, most = decode.cudagraph_capture_sizes, max_num_seqs * (1 + _longest_draft(decode))
    if sizes == ():
        raise ConfigError(
            "decode.cudagraph_capture_sizes: the list is empty. For no graphs, write"
            " `cudagraph_mode: NONE`"
        )
    if sizes is None:
        most = min(most, max(max_num_seqs, _DEFAULT_VERIFIED_TOKENS))
        sizes = (1, 2, 4, *range(8, most + 8, 8))
    return tuple(sorted({min(size, most) for size in sizes}))


def _has_graphs(decode: DecodeConfig, model: ModelSpec) -> bool:
    return decode.cudagraph_mode != "NONE" and model.can_be_captured


def _longest_draft(decode: DecodeConfig) -> int:
    given = decode.speculative_config
    return given.num_speculative_tokens or (_DEFAULT_SPECULATIVE_TOKENS if given.method else 0)
