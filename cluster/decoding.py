"""A decode worker's graphs, and how far it speculates."""

from cluster.config import DecodeConfig
from engine.errors import ConfigError
from engine.models.spec import ModelSpec

_DEFAULT_SPECULATIVE_TOKENS = 3


def speculative_tokens(decode: DecodeConfig, model: ModelSpec) -> int:
    given = decode.speculative_config
    return given.num_speculative_tokens or (_DEFAULT_SPECULATIVE_TOKENS if given.method else 0)


def capture_sizes(decode: DecodeConfig, max_num_seqs: int) -> tuple[int, ...]:
    if decode.cudagraph_mode == "NONE":
        return ()
    sizes = decode.cudagraph_capture_sizes
    if sizes == ():
        raise ConfigError(
            "decode.cudagraph_capture_sizes: the list is empty. For no graphs, write"
            " `cudagraph_mode: NONE`"
        )
    if sizes is None:
        sizes = (1, 2, 4, *range(8, max_num_seqs + 8, 8))
    return tuple(sorted({min(size, max_num_seqs) for size in sizes}))
