"""What planning, the routers and the workers know of a model that gives vectors or scores."""

from typing import Any, Literal

import msgspec

# These are sentence-transformers' names.
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
# These are classes of torch.nn.
Activation = Literal["Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"]
ScoreActivation = Literal["Identity", "Sigmoid", "Tanh"]


class PoolerModule(msgspec.Struct, frozen=True):
    """One of sentence-transformers' modules that follow the pooling."""

    kind: Literal["Dense", "LayerNorm", "Normalize"]
    path: str = ""  # Its weights are in this folder of the checkpoint.
    in_features: int = 0
    out_features: int = 0
    bias: bool = True
    use_residual: bool = False
    activation: Activation = "Identity"


class TextRules(msgspec.Struct, frozen=True):
    """How a router turns texts into the model's input."""

    max_length: int | None = None  # The checkpoint is meant for inputs of up to so many tokens.
    lowers_case: bool = False
    prompts: dict[str, str] = {}  # A request may name one, which then goes before each text.
    default_prompt: str = ""
    pools_prompt: bool = True
    # A single text goes through the chat template too, as a user's message.
    is_chat: bool = False
    template_kwargs: dict[str, Any] = {}
    is_qwen3_reranker: bool = False  # It has a known prompt, which its tokenizer may lack.


class PoolingSpec(msgspec.Struct, frozen=True):
    task: Literal["embed", "score"]
    # An input's result comes from the pooled final states, from the checkpoint's own classifier,
    # or from the logits of `answer_ids` after its last token.
    head: Literal["pooler", "classifier", "answers"]
    modes: tuple[PoolingMode, ...] = ()  # The vectors of several modes are joined end to end.
    modules: tuple[PoolerModule, ...] = ()
    answer_ids: tuple[int, ...] = ()  # The score is the first one's logit, less any second one's.
    dimensions: int = 1  # A worker returns so many numbers for each input.
    # A router takes the last step, since a request may ask for the numbers without it.
    normalizes: bool = False
    activation: ScoreActivation = "Identity"
    matryoshka_dimensions: tuple[int, ...] = ()  # If there are any, a vector is cut only to these.
    text: TextRules = msgspec.field(default_factory=TextRules)
