"""Whether a role's ranks can divide a model as the file asks, and the model that they then hold."""

import contextlib
from collections.abc import Iterator

from cluster.config.schema import ClusterConfig
from engine.errors import ConfigError
from engine.models.divided_experts import divide_experts, require_movable_experts
from engine.models.limits import sharding_problem
from engine.models.spec import ModelSpec
from engine.protocol.messages import Role


def role_model(config: ClusterConfig, role: Role, model: ModelSpec) -> ModelSpec:
    """With expert parallelism, the result counts only the experts that one rank holds."""
    section = config.section(role)
    if not section.enable_expert_parallel:
        return model
    redundant = section.eplb_config.num_redundant_experts
    with _under(role):
        return divide_experts(model, section.replica_ranks, redundant)


def require_backend(config: ClusterConfig, role: Role, backend: str) -> None:
    if config.section(role).enable_eplb:
        with _under(role):
            require_movable_experts(backend)


def require_divisible(config: ClusterConfig, role: Role, model: ModelSpec) -> None:
    model, tp_size = role_model(config, role, model), config.section(role).tensor_parallel_size
    if problem := sharding_problem(model, tp_size):
        possible = [str(size) for size in range(1, 65) if not sharding_problem(model, size)]
        raise ConfigError(
            f"{role}.tensor_parallel_size: {tp_size} ranks cannot divide the model's {problem}."
            f" Use one of: {', '.join(possible)}"
        )


@contextlib.contextmanager
def _under(role: Role) -> Iterator[None]:
    """The engine's errors name a key, but not its section."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{role}.{error}") from error
