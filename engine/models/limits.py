"""Whether the kernels can compute a model's shapes, and whether a TP size fits them."""

from engine.models.spec import ModelSpec


def shape_problem(spec: ModelSpec) -> str | None:
    return next((problem for sublayer in spec.sublayers for problem in sublayer.problems()), None)


def sharding_problem(spec: ModelSpec, ranks: int) -> str | None:
    """Names a count that so many ranks cannot divide."""
    sizes = (size for sublayer in spec.sublayers for size in sublayer.sharded_sizes(ranks).items())
    return next((f"{size} {name}" for name, size in sizes if size % ranks), None)
