"""How MTP and EAGLE-3 fuse the served model's hidden states with the next token's embedding.

Such a drafter is a ModelSpec of one layer, with one of these in place of an embedding and a head.
"""

import msgspec

from engine.models.spec.sublayer import MatrixSpec, NormSpec


class MtpSpec(msgspec.Struct, frozen=True, tag="mtp"):
    """Projects the normed embedding and the normed final state. Both tables are the target's."""

    embedding_norm: NormSpec
    hidden_norm: NormSpec
    projection_name: str

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return self.embedding_norm, self.hidden_norm

    def matrices(self, hidden: int, ranks: int) -> dict[str, MatrixSpec]:
        # Quantised checkpoints keep it in 16 bits, though their configs often do not say so.
        return {self.projection_name: MatrixSpec(hidden, 2 * hidden, dense_rows=hidden)}

    @property
    def head_rows(self) -> int:
        return 0


class Eagle3Spec(msgspec.Struct, frozen=True, tag="eagle3"):
    """Projects the inputs of some of the target's layers. Its attention also sees the embedding."""

    tapped_layers: tuple[int, ...]
    target_hidden_size: int
    hidden_norm: NormSpec
    # With 0, it uses the target's table instead.
    embedding_rows: int
    head_rows: int
    maps_ids: bool  # Its head has only some tokens, and `d2t` has the offset to each one's id.
    input_norm: NormSpec | None = None  # It comes before the projection.
    norms_residual: bool = False  # The residual starts from the normed state.
    norms_output: bool = False  # The next pass gets the state after the final norm.

    @property
    def tapped_size(self) -> int:
        return len(self.tapped_layers) * self.target_hidden_size

    @property
    def norms(self) -> tuple[NormSpec, ...]:
        return (self.hidden_norm, self.input_norm) if self.input_norm else (self.hidden_norm,)

    def matrices(self, hidden: int, ranks: int) -> dict[str, MatrixSpec]:
        """Ranks divide the tables, and each holds the whole projection."""
        tables = {"model.embed_tokens": self.embedding_rows, "lm_head": self.head_rows}
        matrices = {
            name: MatrixSpec(-(-rows // ranks), hidden, is_sensitive=True)
            for name, rows in tables.items()
            if rows
        }
        return matrices | {"model.fc": MatrixSpec(hidden, self.tapped_size, is_sensitive=True)}


FusionSpec = MtpSpec | Eagle3Spec
