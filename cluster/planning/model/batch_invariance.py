"""Refuses `batch_invariant: true` wherever a row's logits would still depend on its batch."""

from collections.abc import Iterator, Mapping

from cluster.config.schema import ClusterConfig
from cluster.planning.node.slots import ROLES
from engine.backends.registry import attention_info, backend_info
from engine.errors import ConfigError
from engine.models.spec import ModelSpec, MoeSpec
from engine.protocol.messages import Role


def require_batch_invariance(
    config: ClusterConfig, model: ModelSpec, backend: str | None, replicas: Mapping[Role, int]
) -> None:
    """`backend` is None while it depends on nodes that are not known yet."""
    if not config.batch_invariant:
        return
    obstacles = [
        *_kernel_obstacles(config, model, backend),
        *_rank_obstacles(config, model, replicas),
    ]
    if obstacles:
        raise ConfigError(*(f"batch_invariant: {each}, or remove the key" for each in obstacles))


def _kernel_obstacles(
    config: ClusterConfig, model: ModelSpec, backend: str | None
) -> Iterator[str]:
    if backend and not backend_info(backend).can_be_batch_invariant:
        yield f"the backend {backend} does not offer it. Choose another `backend`"
    if (
        config.attention_backend
        and not attention_info(config.attention_backend).can_be_batch_invariant
    ):
        yield (
            f"attention_backend: {config.attention_backend} may add in another order in each batch."
            " Remove attention_backend"
        )
    for key in ("chunked_scan", "expand_latents"):
        if getattr(config, key):
            yield f"with {key}, prefill adds in another order than decode. Remove {key}"
    if model.transformers:
        yield (
            "this model runs on transformers, whose sums depend on the batch. Use a model that can"
            " run with `model_impl: native`"
        )


def _rank_obstacles(
    config: ClusterConfig, model: ModelSpec, replicas: Mapping[Role, int]
) -> Iterator[str]:
    if replicas["prefill"]:  # A resume computes on prefill's ranks what decode's had computed.
        if config.prefill.tensor_parallel_size != config.decode.tensor_parallel_size:
            yield (
                "the roles differ in tensor_parallel_size, so a resumed answer would be summed in"
                " other parts. Give both roles the same"
            )
        if config.prefill.divides_experts != config.decode.divides_experts:
            yield (
                "only one role divides the experts, so a resumed answer would be summed in other"
                " parts. Give both roles several ranks and enable_expert_parallel, or neither"
            )
    has_shared = any(isinstance(each, MoeSpec) and each.shared for each in model.sublayers)
    for role in ROLES:
        section = config.section(role)
        is_sliced = section.divides_experts and section.tensor_parallel_size > 1
        if has_shared and is_sliced and replicas[role]:
            yield (
                f"with {role}.enable_expert_parallel and a tensor_parallel_size above 1, the batch"
                " decides which rank adds a token's experts to its shared expert. Use"
                " data_parallel_size in place of tensor_parallel_size"
            )
