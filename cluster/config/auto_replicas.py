"""`prefill.replicas: auto`: two for each decode replica, or as many as get GPUs of their own.

It is worked out as the file is read, so everything else sees a number.
"""

from msgspec.structs import replace

from cluster.config.schema import ClusterConfig
from cluster.config.vllm_options import Section, value_of
from cluster.config.yaml_reader import normal_key
from cluster.host.gpu_probe import find_gpus
from engine.backends.registry import auto_backends, backend_info

_FOR_EACH_DECODE = 2
_MOST_REPLICAS = 512


def take_auto_replicas(root: Section) -> bool:
    """Removes `prefill.replicas: auto` from a parsed file, and returns whether it was there."""
    prefill = value_of(root, "prefill")
    if not isinstance(prefill, dict) or str(value_of(prefill, "replicas")).lower() != "auto":
        return False
    del prefill[next(key for key in prefill if normal_key(key) == "replicas")]
    return True


def with_auto_replicas(config: ClusterConfig, gpus: int | None) -> tuple[ClusterConfig, list[str]]:
    """Also returns a note if GPUs limit the number. With `gpus` None, it counts this host's."""
    wanted = min(_FOR_EACH_DECODE * config.decode.replicas, _MOST_REPLICAS)
    if config.ray.spans_hosts:  # The hosts and their GPUs are not known yet.
        gpus = 0
    elif gpus is None:
        gpus = _count_gpus(config.backend or auto_backends("cuda")[0])
    count = min(wanted, prefills_beside_decode(config, gpus)) if gpus else wanted
    notes = []
    if count < wanted:
        effect = "" if count else ", so decode computes the prompts too"
        notes.append(
            f"prefill.replicas: auto is {count} with {gpus} GPU{'s' if gpus > 1 else ''}{effect}."
            " More would share a GPU, and each would load the weights again"
        )
    return replace(config, prefill=replace(config.prefill, replicas=count)), notes


def prefills_beside_decode(config: ClusterConfig, gpus: int) -> int:
    """Returns how many prefill replicas get GPUs of their own, beside decode's."""
    left = gpus - config.decode.replicas * config.decode.replica_ranks
    return max(0, left) // config.prefill.replica_ranks


def _count_gpus(backend: str) -> int:
    return len(find_gpus(backend).usable) if backend_info(backend).device == "cuda" else 0
