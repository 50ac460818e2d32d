"""The shapes that the kernels can compute, and the degrees of tensor parallelism that fit them."""

from collections.abc import Iterator

from engine.models.spec import HEAD_SIZES, ModelSpec


def shape_problems(spec: ModelSpec) -> Iterator[str]:
    def sized(name: str, size: int, most: int) -> Iterator[str]:
        if size % 16 or not 0 < size <= most:
            yield f"{name} of {size} (not a multiple of 16 up to {most})"

    if latent := spec.latent:
        yield from sized("a kv_lora_rank", latent.rank, 512)
        yield from sized("a qk_rope_head_dim", spec.head_size, 128)
    elif spec.heads:
        if spec.head_size not in HEAD_SIZES:
            yield f"a head size of {spec.head_size} (not one of {', '.join(map(str, HEAD_SIZES))})"
        if spec.heads % spec.kv_heads:
            yield f"{spec.heads} attention heads over {spec.kv_heads} KV heads"
        if not 0 < spec.rotary_size <= spec.head_size or spec.rotary_size % 2:
            yield f"a partial_rotary_factor of {spec.traits.rotary_share}"
    if spec.recurrence:
        state = spec.recurrence.state
        yield from sized("a state's key size", state.key_size, 256)
        yield from sized("a state's value size", state.value_size, 256)
        if state.heads % state.groups:
            yield f"{state.heads} recurrent heads in {state.groups} groups"
        if not 2 <= state.taps <= 8:
            yield f"a convolution over {state.taps} tokens (not 2 to 8)"
    if experts := spec.experts:
        rule = experts.routing
        size, left = divmod(experts.count, rule.groups)
        is_grouped = not left and rule.kept_groups <= rule.groups and (size > 1 or rule.groups == 1)
        if not (is_grouped and experts.chosen <= min(32, size * rule.kept_groups)):
            groups = f" in {rule.kept_groups} of {rule.groups} groups" * (rule.groups > 1)
            yield f"choosing {experts.chosen} of {experts.count} experts{groups}"
        if experts.count > 1024:
            yield f"a layer of {experts.count} experts (more than 1024)"


def sharding_problem(spec: ModelSpec, ranks: int) -> str | None:
    experts = spec.experts
    sizes = {
        "attention heads": spec.heads,
        "groups of recurrent heads": spec.recurrence.state.groups if spec.recurrence else 0,
        "MLP columns": spec.intermediate_size,
        "columns of an expert": experts.inner_size if experts else 0,
        "columns of its shared expert": experts.shared_size if experts else 0,
    }
    if spec.kv_heads and ranks % spec.kv_heads:  # Otherwise, several ranks hold each.
        sizes["KV heads"] = spec.kv_heads
    return next((f"{size} {name}" for name, size in sizes.items() if size % ranks), None)
